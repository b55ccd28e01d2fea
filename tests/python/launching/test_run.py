"""roundel.run(), in a process of its own so that it has a deadline."""

import sys
import textwrap

import pytest

import jobs


def call(code, **environment):
    program = jobs.WITHOUT_TORCH + "import roundel\n" + textwrap.dedent(code)
    return jobs.run(sys.executable, "-c", program, **environment)


def test_results_come_in_rank_order():
    code = """
        large = os.urandom(5_000_000)
        def work(first, *, second):
            init()
            print("working")
            return allgather_object(rank() * first + second), large[rank():]
        results = roundel.run(work, (10,), {"second": 1}, np=3)
        assert results == [([1, 11, 21], large[rank:]) for rank in range(3)]
        assert roundel.run(lambda: None) == [None]
    """
    status, output = call(code)
    assert status == 0, output
    assert "[2]<stdout>:working" in output


def test_arguments_become_flags(tmp_path):
    (tmp_path / "hosts").write_text("localhost slots=2")
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nSEEN=yes exec "{sys.executable}" "$@"')
    python.chmod(0o755)
    code = f"""
        def work():
            print(*(os.environ[name] for name in ["SEEN", "GIVEN", "ROUNDEL_START_TIMEOUT"]))
        os.chdir({str(tmp_path)!r})
        roundel.run(work, np=2, hostfile="hosts", output_filename="out", start_timeout=99,
                    mpi_args="-genv GIVEN too", executable="./python", verbose=1)
    """
    status, output = call(code)
    assert status == 0, output
    assert (tmp_path / "out/rank.1/stdout").read_text() == "yes too 99\n"


def test_under_horovods_names_with_a_module_beside_the_script(tmp_path):
    (tmp_path / "beside.py").write_text("def work(): import horovod; return horovod.__version__")
    script = tmp_path / "main.py"
    script.write_text(
        "import beside, horovod, horovod.runner\n"
        "assert horovod.run is horovod.runner.run\n"
        "print(horovod.run(beside.work, num_proc=2, hosts='localhost:2', use_gloo=True))"
    )
    output = jobs.succeed(sys.executable, "-m", "roundel.as_horovod", script)
    assert output == "['0.28.1', '0.28.1']\n"


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (
            "lambda: (init(), 1 / (rank() - 1), barrier()), np=2",
            "rank 1 on host localhost failed first: it raised ZeroDivisionError",
        ),
        ("sys.exit, np=2", "RuntimeError: rank 0 exited before the function had returned"),
        ("print, np=2, hosts='a'", "ValueError: too few slots"),
        ("print, np=2, num_proc=3", "ValueError: np=2 and num_proc=3"),
        ("'train.py'", "TypeError: func must be callable"),
    ],
)
def test_failures_are_raised(arguments, error):
    status, output = call(f"roundel.run({arguments})")
    assert status == 1
    assert error in output.splitlines()[-1]


def test_the_job_ends_with_its_caller(tmp_path):
    code = "import roundel, time; roundel.run(lambda: (print('runs'), time.sleep(1000)))"
    with jobs.started(sys.executable, "-c", code, TMPDIR=str(tmp_path)) as caller:
        jobs.read_until(caller, "runs")
        caller.kill()
        assert "the job was ended by signal 15" in caller.communicate(timeout=10)[0]


def test_the_manuals_sample():
    code = """
        import manual
        assert manual.run_sample("roundelrun", 0)["results"] == [0, 1]
    """
    status, output = call(code, PYTHONPATH=str(jobs.ROOT / "tests/python"))
    assert status == 0, output
