"""roundelrun's command line and output, on one host."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest

import jobs
import roundel

PRINT_ARGUMENTS = "import json, sys; print(json.dumps(sys.argv[1:]))"


def launch(*arguments, **options):
    command = [jobs.ROUNDELRUN, *map(str, arguments)]
    options.setdefault("input", b"")
    return subprocess.run(command, capture_output=True, timeout=jobs.DEADLINE, **options)


@pytest.mark.parametrize("flag", [["-np", "2"], ["-np=2"], ["--num-proc", "2"], ["-np", "2", "--"]])
def test_each_rank_is_told_its_number(flag):
    script = 'echo "$HOROVOD_RANK/$HOROVOD_SIZE $ROUNDEL_LOCAL_RANK/$ROUNDEL_LOCAL_SIZE"'
    output = jobs.succeed(jobs.ROUNDELRUN, *flag, "sh", "-c", script)
    assert sorted(output.splitlines()) == ["[0]<stdout>:0/2 0/2", "[1]<stdout>:1/2 1/2"]


def test_arguments_stay_text():
    words = [":", "", "a b", "$HOME", "'\"", "-np", "3", "--help", "--", "*", "ü\n"]
    assert json.loads(jobs.succeed(*jobs.python(1, PRINT_ARGUMENTS), *words)) == words


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"])
def test_ranks_share_the_cores_unless_the_user_has_chosen(variable):
    command = [jobs.ROUNDELRUN, "-np", 2, "--no-prefix", "printenv", variable]
    shares = jobs.succeed("env", "-u", "OMP_NUM_THREADS", *command).split()
    assert shares[0] == shares[1]
    assert 1 <= int(shares[0]) <= max(1, len(os.sched_getaffinity(0)) // 2)
    assert jobs.succeed(*command, **{variable: "7"}).split() == ["7"] * 2


@pytest.mark.parametrize("program", ["roundelrun", "roundel-shim"])
def test_the_launcher_has_no_code_to_listen_on_a_port(program):
    symbols = jobs.succeed("nm", "-Du", jobs.ROOT / "build/release/src/launcher" / program)
    assert " fork@" in symbols
    assert not re.search(r" (listen|accept4?)@", symbols)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("true", 2, "-np N is missing"),
        ("-np 0 true", 2, "from 1 to 65536, not '0'"),
        ("-np two true", 2, "'two'"),
        ("-np 2", 2, "command to run is missing"),
        ("-np 2 --hostfile", 2, "--hostfile needs a value"),
        ("-np 2 --hostfle x true", 2, "did you mean '--hostfile'?"),
        ("-np 2 --start_timeout 5 true", 2, "did you mean '--start-timeout'?"),
        ("-n 2 true", 2, "did you mean '-np'?"),
        ("-np 2 --log-level loud true", 2, "--log-level must be trace, debug"),
        ("-np 2 --fusion-threshold-mb -1 true", 2, "--fusion-threshold-mb must be a number"),
        ("-np 2 -p 70000 true", 2, "--ssh-port must be a whole number from 1 to 65535"),
        ("-np 2 -i /no/key true", 2, "cannot open '/no/key'"),
        ("-np 2 --network-interface 10.0.0.0/33 true", 2, "10.0.0.0/33"),
        ("-np 2 --network-interface absent0 true", 127, "no interface matches"),
        ("-np 2 -H a --hostfile b true", 2, "not both"),
        ("-np 4 -H a:2,b true", 2, "too few slots: -np is 4, and the hosts have 3"),
        ("-np 1 --hosts=-oProxyCommand=x true", 2, "is not a host name"),
        ("-np 1 -H a;b true", 2, "is not a host name"),
        ("-np 1 -H $(id) true", 2, "is not a host name"),
        ("-np 2 --mpi-args=-prepend-rank true", 2, "roundelrun handles the output"),
        ("-np 2 --mpi-args=-nonsense true", 255, "nonsense"),
        ("-np 2 --output-filename /dev/null/x true", 2, "cannot make '/dev/null/x/rank.0'"),
        ("--help", 0, "usage: roundelrun -np N"),
        ("-h", 0, "usage: roundelrun -np N"),
        ("--version", 0, roundel.__version__),
        ("-v", 0, roundel.__version__),
        ("-cb", 0, "[X] MPI"),
        ("--dry-run -np 2 --min-num-proc 1 --max-num-proc 3 true", 0, "elastic: 1 to 3"),
        ("--dry-run -np 2 --jsrun --log-hide-timestamp true", 0, "LOG_HIDE_TIME=1"),
        ("-np 1 --prefix-output-with-timestamp echo word", 0, "[0]<stdout>:word"),
    ],
)
def test_status_and_message(arguments, status, message):
    got_status, output = jobs.run(jobs.ROUNDELRUN, *arguments.split())
    assert got_status == status
    assert message in output


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("--start-timeout 90", "START_TIMEOUT=90"),
        ("--fusion-threshold-mb 32", "FUSION_THRESHOLD=33554432"),
        ("--cycle-time-ms=3.5 --cache-capacity 0", "CYCLE_TIME=3.5 CACHE_CAPACITY=0"),
        ("--timeline-filename t --timeline-mark-cycles", "TIMELINE=t TIMELINE_MARK_CYCLES=1"),
        ("--no-autotune --autotune-log-file log.csv", "AUTOTUNE=0 AUTOTUNE_LOG=log.csv"),
        (
            "--autotune --autotune-warmup-samples 1 --autotune-steps-per-sample 2"
            " --autotune-bayes-opt-max-samples 3 --autotune-gaussian-process-noise 0.5",
            "AUTOTUNE=1 AUTOTUNE_WARMUP_SAMPLES=1 AUTOTUNE_STEPS_PER_SAMPLE=2"
            " AUTOTUNE_BAYES_OPT_MAX_SAMPLES=3 AUTOTUNE_GAUSSIAN_PROCESS_NOISE=0.5",
        ),
        ("--log-level DEBUG --log-without-timestamp", "LOG_LEVEL=debug LOG_HIDE_TIME=1"),
        ("--log-level WARN", "LOG_LEVEL=warn"),
        ("--log-with-timestamp", "LOG_HIDE_TIME=0"),
        ("--no-log-hide-timestamp", "LOG_HIDE_TIME=0"),
        ("--no-stall-check", "STALL_CHECK_DISABLE=1"),
        (
            "--stall-check --stall-check-warning-time-seconds 5"
            " --stall-check-shutdown-time-seconds 9",
            "STALL_CHECK_DISABLE=0 STALL_CHECK_TIME_SECONDS=5 STALL_SHUTDOWN_TIME_SECONDS=9",
        ),
        (
            "--hierarchical-allreduce --no-hierarchical-allgather --torus-allreduce",
            "HIERARCHICAL_ALLREDUCE=1 HIERARCHICAL_ALLGATHER=0 TORUS_ALLREDUCE=1",
        ),
        (
            "--mpi-threads-disable --num-nccl-streams 2 --thread-affinity 0",
            "MPI_THREADS_DISABLE=1 NUM_NCCL_STREAMS=2 THREAD_AFFINITY=0",
        ),
        ("--gloo --gloo-timeout-seconds 9 --disable-cache", "GLOO_TIMEOUT_SECONDS=9"),
        ("--mpi --tcp --verbose -H localhost:4", "HOSTNAME=localhost LOCAL_SIZE=1"),
    ],
)
def test_horovodruns_flags_set_its_variables(flags, variables):
    output = jobs.succeed(jobs.ROUNDELRUN, "-np", 1, "--no-prefix", *flags.split(), "env")
    assert {f"HOROVOD_{entry}" for entry in variables.split()} <= set(output.splitlines())


@pytest.mark.parametrize(
    ("command", "mode", "hint"),
    [
        ("train.py", 0o644, "not executable, so put its interpreter, such as 'python', first"),
        ("./train.py", 0o644, "not executable, so put its interpreter, such as 'python', first"),
        ("train.py", 0o755, "not in PATH, so put './' or its interpreter, such as 'python', first"),
    ],
)
def test_a_script_given_as_the_command_gets_a_hint(tmp_path, command, mode, hint):
    (tmp_path / "train.py").touch(mode)
    job = launch("-np", 2, command, cwd=tmp_path)
    assert job.returncode == 127
    assert job.stderr.decode().endswith(f"cannot run '{command}': the file is {hint}\n")


def test_a_file_does_not_hide_the_program_of_its_name(tmp_path):
    (tmp_path / "true").touch()
    assert launch("-np", 1, "true", cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("ROUNDEL_TIMLINE", "ROUNDEL_TIMELINE"),
        ("ROUNDLE_TIMELINE", "ROUNDEL_TIMELINE"),
        ("roundel_log_level", "ROUNDEL_LOG_LEVEL"),
        ("HOROVOD_FUSION_TRESHOLD", "HOROVOD_FUSION_THRESHOLD"),
        ("ROUNDEL_PEER_TIMEOUT", "ROUNDEL_PEER_TIMEOUT_SECONDS"),
        ("ROUNDEL_START_TIMEOUT_SECONDS", "ROUNDEL_START_TIMEOUT"),
    ],
)
def test_a_misspelt_setting_gets_one_warning(given, meant):
    command = [jobs.ROUNDELRUN, "-np", 2, "true"]
    warning = f"roundelrun: warning: '{given}' is not a setting; did you mean '{meant}'?\n"
    assert jobs.succeed(*command, **{given: "1"}) == warning
    assert jobs.succeed(*command, **{given: "1"}, ROUNDEL_LOG_LEVEL="error") == ""


def test_other_variables_get_no_warning():
    names = "CACHE CUDA DEVICE ELASTIC FIRST_MPIEXEC LOG_FILE SIZE TEST_TIMEOUT TIMEOUT WERROR"
    variables = {f"ROUNDEL_{name}": "1" for name in names.split()}
    flags = ["--timeline-mark-cycles", "--gloo-timeout-seconds", 9, "--start-timeout", 90]
    assert jobs.succeed(jobs.ROUNDELRUN, "-np", 1, *flags, "true", **variables) == ""


def test_each_setting_of_the_manual_can_be_suggested():
    pages = [("running.md", "## Settings"), ("gpu.md", "| `ROUNDEL_DEVICE_BUFFER`")]
    settings = set()
    for page, start in pages:
        text = (jobs.ROOT / "docs" / page).read_text()
        settings.update(
            re.findall(r"`(ROUNDEL_[A-Z_]+)`", text[text.index(start) :].split("\n#")[0])
        )
    assert {"ROUNDEL_TIMELINE", "ROUNDEL_MPIEXEC", "ROUNDEL_CUDA_PLUGIN"} <= settings
    variables = dict.fromkeys(settings, "") | {f"{name}X": "1" for name in settings}
    output = jobs.succeed(jobs.ROUNDELRUN, "--dry-run", "-np", 1, "true", **variables)
    warnings = re.findall(r"'(\w+)' is not a setting; did you mean '(\w+)'", output)
    assert sorted(warnings) == sorted((f"{name}X", name) for name in settings)


@pytest.mark.parametrize(
    ("flags", "variable", "files"),
    [
        (["--timeline-filename", ""], "trace", []),
        (["--timeline-filename", "0"], "trace", []),
        jobs.in_matrix(["--config-file", "config"], "trace", []),
        jobs.in_matrix([], "0", []),
        jobs.in_matrix([], "trace", ["trace"]),
    ],
)
def test_a_timeline_of_0_or_of_nothing_is_off(tmp_path, monkeypatch, flags, variable, files):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config").write_text("timeline: {filename: 0}")
    jobs.succeed(*jobs.bare(1, "init(); barrier()", *flags), HOROVOD_TIMELINE=variable)
    assert sorted(os.listdir(tmp_path)) == ["config", *files]


@pytest.mark.parametrize("flags", [[], ["--as-horovod"]])
def test_horovodrun_makes_horovod_an_alias(flags):
    code = "import horovod, roundel; print(horovod.__version__, horovod.run is roundel.run)"
    command = [jobs.BIN / "horovodrun", "-np", 1, *flags, sys.executable, "-c", code]
    assert jobs.succeed(*command) == "[0]<stdout>:0.28.1 True\n"


def test_mpi_args_reach_mpiexec():
    flags = ["--mpi-args", "-genv GREETING 'a b'", "--binding-args", "-bind-to none"]
    output = jobs.succeed(jobs.ROUNDELRUN, "-np", 1, *flags, "printenv", "GREETING")
    assert output == "[0]<stdout>:a b\n"


def test_a_dry_run_shows_the_job_and_starts_nothing(tmp_path):
    flags = ["-np", 3, "-H", "127.0.0.2:2,127.0.0.3:4", "--output-filename", tmp_path / "logs"]
    output = jobs.succeed(jobs.ROUNDELRUN, "--dry-run", *flags, "touch", tmp_path / "a b")
    assert f"command: touch '{tmp_path}/a b'\n" in output
    assert "ranks 0 to 1: 127.0.0.2\nrank 2: 127.0.0.3\n" in output
    assert not list(tmp_path.iterdir())


def test_check_build_finds_the_frameworks_of_its_environment():
    output = jobs.succeed(jobs.ROUNDELRUN, "--check-build")
    assert "Available Frameworks:\n    [ ] TensorFlow\n    [X] PyTorch\n" in output
    assert "Available Controllers:\n    [X] MPI\n" in output
    assert re.search(r"Available Tensor Operations:\n    \[[ X]\] NCCL\n", output)


def test_streams_stay_apart_and_each_rank_has_its_files(tmp_path):
    script = "echo out $ROUNDEL_RANK; printf 'error \\377\\0' >&2"
    folder = tmp_path / "my logs"
    job = launch("-np", 2, "-prefix-timestamp", "--output-filename", folder, "sh", "-c", script)
    assert job.returncode == 0
    stamp = rb"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}"
    for rank in (0, 1):
        assert re.search(stamp + rb"\[%d\]<stdout>:out %d\n" % (rank, rank), job.stdout)
        assert re.search(stamp + rb"\[%d\]<stderr>:error \xff\0" % rank, job.stderr)
        assert (folder / f"rank.{rank}/stdout").read_text() == f"out {rank}\n"
        assert (folder / f"rank.{rank}/stderr").read_bytes() == b"error \xff\0"


def test_much_output_arrives_whole_and_in_order():
    job = launch("-np", 3, "seq", 100_000)
    assert job.returncode == 0
    for rank in range(3):
        numbers = re.findall(rb"^\[%d\]<stdout>:(\d+)$" % rank, job.stdout, re.MULTILINE)
        assert list(map(int, numbers)) == list(range(1, 100_001))


def test_a_progress_bar_shows_before_its_line_ends():
    script = "printf '\\r50%%'; sleep 1000"
    with jobs.started(jobs.ROUNDELRUN, "-np", 1, "sh", "-c", script) as job:
        assert jobs.read_until(job, "50%") == "\r[0]<stdout>:50%"


def test_rank_0_alone_gets_the_input():
    job = launch("-np", 2, "cat", input=b"hello\n")
    assert (job.returncode, job.stdout) == (0, b"[0]<stdout>:hello\n")


@pytest.mark.parametrize(
    ("script", "output"), [("sleep 0.3; wc -c", b"1000000\n"), ("sleep 0.3", b"")]
)
def test_a_long_input_waits_for_rank_0(script, output):
    job = launch("-np", 1, "--no-prefix", "sh", "-c", script, input=bytes(1_000_000))
    assert (job.returncode, job.stdout) == (0, output)


def test_lost_output_is_reported():
    output = jobs.succeed("sh", "-c", '"$0" -np 1 echo hello >/dev/full', jobs.ROUNDELRUN)
    assert "output is being lost: No space left on device" in output


def test_a_full_disk_in_the_middle_of_a_line_does_not_end_the_job(tmp_path):
    script = 'printf "Epoch 1: 10%% done"; sleep 0.5; echo; touch "$0/$ROUNDEL_RANK"'
    redirected = '"$0" -np 2 sh -c "$1" "$2" >/dev/full'
    output = jobs.succeed("sh", "-c", redirected, jobs.ROUNDELRUN, script, tmp_path)
    assert output.count("output is being lost") == 1
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


@pytest.mark.parametrize("way", ["command", "function"])
def test_a_job_under_nohup_outlives_a_hang_up(tmp_path, way):
    script = f"echo started; until [ -e {shlex.quote(str(tmp_path))}/go ]; do sleep 0.05; done"
    code = "import os, sys, roundel; roundel.run(os.system, [sys.argv[1]], num_proc=2)"
    start = (
        [jobs.ROUNDELRUN, "-np", 2, "sh", "-c"]
        if way == "command"
        else [sys.executable, "-c", code]
    )
    with jobs.started("nohup", *start, script) as job:
        jobs.read_until(job, "started")
        os.killpg(job.pid, signal.SIGHUP)
        (tmp_path / "go").touch()
        assert job.wait(jobs.DEADLINE) == 0, job.stdout.read()


def test_the_job_ends_when_its_reader_leaves():
    script = '"$0" -np 2 yes | head -n 1 >/dev/null; echo "${PIPESTATUS[0]}"'
    assert jobs.succeed("bash", "-c", script, jobs.ROUNDELRUN) == "141\n"


def test_a_job_may_start_a_job():
    inner = "import roundel; print(roundel.run(lambda: os.environ['ROUNDEL_SIZE'], num_proc=3))"
    output = jobs.succeed(*jobs.bare(2, f"init(); barrier(); {inner}"))
    assert output == "['3', '3', '3']\n" * 2
