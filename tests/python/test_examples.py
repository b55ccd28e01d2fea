"""The examples."""

import re
import sys

import jobs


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
    launcher = [prefix / "bin/roundelrun", "-np", 3, "--no-prefix"]
    assert jobs.succeed(*launcher, build / "fit_line") == "3 ranks: y = 3.000x -1.000\n"
    assert jobs.succeed(*launcher, build / "sum_ranks") == "the ranks add up to 3\n"
