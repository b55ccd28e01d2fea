"""Hostfiles and config files, as people type them."""

import sys

import pytest

import jobs
import manual

STARTS = jobs.WITHOUT_TORCH + "init()"
HOSTS = "127.0.0.2 slots=2\n127.0.0.3 slots=1\n"
CONFIG = """\
controller: mpi
params:
  fusion_threshold_mb: 32
stall_check:
  enabled: false
timeline:
  filename: a b.json
"""


@pytest.fixture
def plan(tmp_path):
    def of(flag, contents, *more):
        path = tmp_path / "the file"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        status, output = jobs.run(jobs.ROUNDELRUN, "--dry-run", "-np", 3, *more, flag, path, "true")
        return status, output.replace(str(path), "FILE")

    return of


@pytest.mark.parametrize(
    "text",
    [
        "# my hosts\n\n127.0.0.2 slots=2  # the big one\n\n127.0.0.3 slots=1",
        "\ufeff127.0.0.2 slots=2\r\n127.0.0.3 slots=1\r\n",
        "\t127.0.0.2\tslots=2\t\n  127.0.0.3  \n",
        "127.0.0.2:2\n127.0.0.3:4\n127.0.0.4\n",
        "127.0.0.2 slots = 2\r127.0.0.3 : 1\r",
        "127.0.0.2\n127.0.0.2\n127.0.0.3\n",
    ],
)
def test_hostfiles_that_mean_the_same(plan, text):
    status, clean = plan("--hostfile", HOSTS)
    assert status == 0
    assert "ranks 0 to 1: 127.0.0.2\nrank 2: 127.0.0.3\n" in clean
    assert plan("-hostfile", text) == (0, clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\r\n\r\nb slot=2", "FILE:3: 'slot' is not a key; did you mean 'slots'?"),
        ("a slots=two", "FILE:1: the slots must be a whole number from 1 to 65536, not 'two'"),
        ("a:0", "FILE:1: the slots must be"),
        ("a:99999999999999999999", "FILE:1: the slots must be"),
        ("a 4", "FILE:1: '4' follows the host's name"),
        ("a slots=2 gpus=2", "FILE:1: 'gpus=2' follows the slots"),
        ("#\n-oProxyCommand=x", "FILE:2: '-oProxyCommand=x' is not a host name"),
        ("me@a", "FILE:1: 'me@a' is not a host name: set the user in ~/.ssh/config"),
        ("# nothing\n", "FILE: there is no host in it"),
        ("a\n".encode("utf-16"), "FILE:1: this is not UTF-8 text"),
        pytest.param("a\n" * 2**21 + "a", "FILE: a hostfile may have at most 4 MiB", id="large"),
    ],
)
def test_bad_hostfiles(plan, text, message):
    status, output = plan("--hostfile", text)
    assert status == 2
    assert message in output


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CONFIG.replace("\n", "\r\n"),
        "---\n# tuned\n" + CONFIG.replace("  ", "    ").replace("\n", "  # why\n\n") + "...\n",
        CONFIG.replace("false", "No").replace("32", "'32'").replace("a b.json", '"a b.json"'),
        CONFIG.replace("false", "OFF").replace("32", "32.0").replace("a b", ">\n    a\n    b"),
        CONFIG + "autotune:\nlogging:\n  level: ~\n",
        "params: {fusion_threshold_mb: 3.2e1}\nstall_check: {enabled: False}\n"
        "timeline: {'filename': &name a b.json}",
        '{"params": {"fusion_threshold_mb": 32}, "stall_check": {"enabled": false},\n'
        ' "timeline": {"filename": "a b.json"}}',
    ],
)
def test_config_files_that_mean_the_same(plan, text):
    status, clean = plan("--config-file", CONFIG)
    assert status == 0
    for setting in ["FUSION_THRESHOLD=33554432", "STALL_CHECK_DISABLE=1", "TIMELINE='a b.json'"]:
        assert f"setting: ROUNDEL_{setting}\n" in clean
    assert plan("--config-file", text) == (0, clean)


def test_the_manuals_config_file(plan):
    [text] = manual.samples_of("roundelrun", "yaml")
    status, output = plan("--config-file", text)
    assert status == 0
    assert "FUSION_THRESHOLD=67108864\n" in output


def test_each_of_horovods_keys_equals_its_flag(plan):
    text = """
params: {fusion_threshold_mb: 1, cycle_time_ms: 2, cache_capacity: 3, torus_allreduce: true,
  hierarchical_allreduce: true, hierarchical_allgather: false}
autotune: {enabled: true, log_file: a, warmup_samples: 4, steps_per_sample: 5,
  bayes_opt_max_samples: 6, gaussian_process_noise: 0.5}
timeline: {filename: b, mark_cycles: true}
stall_check: {enabled: true, warning_time_seconds: 7, shutdown_time_seconds: 8}
library_options: {mpi_threads_disable: true, num_nccl_streams: 9, thread_affinity: 0,
  gloo_timeout_seconds: 10}
logging: {level: INFO, with_timestamp: true}
"""
    flags = """
--fusion-threshold-mb 1 --cycle-time-ms 2 --cache-capacity 3 --torus-allreduce
--hierarchical-allreduce --no-hierarchical-allgather
--autotune --autotune-log-file a --autotune-warmup-samples 4 --autotune-steps-per-sample 5
--autotune-bayes-opt-max-samples 6 --autotune-gaussian-process-noise 0.5
--timeline-filename b --timeline-mark-cycles
--stall-check --stall-check-warning-time-seconds 7 --stall-check-shutdown-time-seconds 8
--mpi-threads-disable --num-nccl-streams 9 --thread-affinity 0 --gloo-timeout-seconds 10
--log-level info --log-with-timestamp
"""
    status, output = plan("--config-file", text)
    assert output.count("setting: ") >= flags.count("--")
    assert (status, output) == plan("--config-file", "", *flags.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parms:\n  cycle_time_ms: 1", "FILE:1: 'parms' is not a section; did you mean 'params'?"),
        ("logging:\n\n  levle: info", "FILE:3: 'levle' is not a key of 'logging'; did you mean"),
        ("params:\ncycle_time_ms: 1", "FILE:2: 'cycle_time_ms' is not a section; indent it under"),
        ("params:\n  cycle_time_ms:1", "FILE:2: 'params' must hold lines such as 'key: value'"),
        ("autotune:\n  enabled: maybe", "FILE:2: autotune.enabled must be true or false"),
        ("params:\n  cache_capacity: [1]", "FILE:2: params.cache_capacity must be a single value"),
        ("params:\n  cycle_time_ms: .nan", "FILE:2: params.cycle_time_ms must be a number"),
        ("params:\nlogging:\nparams:", "FILE:3: 'params' is given twice"),
        ("controller: nccl", "FILE:1: the controller must be mpi or gloo"),
        ("params:\n---\nlogging:", "FILE:3: a second document"),
        ("params:\n  a: b: c", "FILE:2: this is not valid YAML"),
        pytest.param("[" * 60_000, "FILE:1: this is not valid YAML", id="deep"),
        pytest.param("#" * 65_537, "FILE: a config file may have at most 64 KiB", id="large"),
    ],
)
def test_bad_config_files(plan, text, message):
    status, output = plan("--config-file", text)
    assert status == 2
    assert message in output


def test_flags_beat_the_file(plan):
    _, output = plan("--config-file", CONFIG, "--fusion-threshold-mb", 1, "--stall-check")
    assert "FUSION_THRESHOLD=1048576\n" in output
    assert "STALL_CHECK_DISABLE=0\n" in output
    assert "TIMELINE='a b.json'\n" in output


@pytest.mark.parametrize("flag", ["--hostfile", "--config-file"])
@pytest.mark.parametrize(
    ("path", "cause"),
    [("/dev/zero", "may have at most"), ("/no/file", "No such file"), ("/", "Is a directory")],
)
def test_what_is_no_such_file(flag, path, cause):
    status, output = jobs.run(jobs.ROUNDELRUN, "-np", 1, flag, path, "true")
    assert status == 2
    assert path in output
    assert cause in output


@pytest.mark.parametrize("flag", ["--state-dir", "--output-filename", "--timeline-filename"])
def test_a_url_is_no_path_and_a_tilde_is_the_home_folder(flag, tmp_path):
    status, output = jobs.run(jobs.ROUNDELRUN, "-np", 1, flag, "s3://bucket/run", "true")
    assert status != 0
    assert "'s3://bucket/run' is a URL" in output
    jobs.succeed(
        jobs.ROUNDELRUN, "-np", 1, f"{flag}=~/run", sys.executable, "-c", STARTS, HOME=str(tmp_path)
    )
    assert (tmp_path / "run").exists()
