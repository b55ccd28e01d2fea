import json
import os
import re
import sys

import pytest

import jobs
import roundel


@pytest.mark.parametrize("flag", [["-np", "2"], ["-np=2"], ["--num-proc", "2"], ["-np", "2", "--"]])
def test_each_rank_is_told_its_number(flag):
    script = 'echo "$HOROVOD_RANK/$HOROVOD_SIZE $ROUNDEL_LOCAL_RANK/$ROUNDEL_LOCAL_SIZE"'
    output = jobs.succeed(jobs.ROUNDELRUN, *flag, "sh", "-c", script)
    assert sorted(output.splitlines()) == ["0/2 0/2", "1/2 1/2"]


def test_arguments_stay_text():
    words = [":", "", "a b", "$HOME", "'\"", "-np", "3", "--help", "--", "*", "ü\n"]
    code = "import json, sys; print(json.dumps(sys.argv[1:]))"
    assert json.loads(jobs.succeed(*jobs.python(1, code), *words)) == words


def test_ranks_share_the_cores_unless_the_user_has_chosen():
    command = [jobs.ROUNDELRUN, "-np", 2, "printenv", "OMP_NUM_THREADS"]
    share = str(max(1, len(os.sched_getaffinity(0)) // 2))
    assert jobs.succeed("env", "-u", "OMP_NUM_THREADS", *command).split() == [share] * 2
    assert jobs.succeed(*command, OMP_NUM_THREADS="7").split() == ["7"] * 2


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["true"], 2, "-np N is missing"),
        (["-np", "0", "true"], 2, "at least 1 rank"),
        (["-np", "two", "true"], 2, "'two'"),
        (["-np", "2"], 2, "command to run is missing"),
        (["-np", "2", "--nonsense", "true"], 2, "--nonsense"),
        (["-np", "2", "no-such-program"], 127, "cannot run 'no-such-program'"),
        (["-np", "1", "sh", "-c", "echo out; exit 3"], 3, "out"),
        (["--help"], 0, "usage: roundelrun -np N"),
        (["--version"], 0, roundel.__version__),
    ],
)
def test_launcher_status_and_message(arguments, status, message):
    got_status, output = jobs.run(jobs.ROUNDELRUN, *arguments)
    assert got_status == status
    assert message in output


def test_digits_example():
    output = jobs.succeed(
        jobs.ROUNDELRUN, "-np", 2, sys.executable, jobs.ROOT / "examples/digits.py"
    )
    assert "20/20" in output
    assert float(re.search(r"held-out images: ([\d.]+)% \(2 ranks\)", output)[1]) >= 96


def test_c_and_cpp_examples_build_against_an_installation(tmp_path):
    prefix, build = tmp_path / "installed here", tmp_path / "build"
    jobs.succeed("cmake", "--install", jobs.ROOT / "build/release", "--prefix", prefix)
    source = jobs.ROOT / "examples/cpp"
    jobs.succeed("cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    jobs.succeed("cmake", "--build", build)
    launcher = [prefix / "bin/roundelrun", "-np", 3]
    assert jobs.succeed(*launcher, build / "fit_line") == "3 ranks: y = 3.000x -1.000\n"
    assert jobs.succeed(*launcher, build / "sum_ranks") == "the ranks add up to 3\n"
