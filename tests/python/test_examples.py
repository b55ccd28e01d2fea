"""The examples."""

import os
import re
import sys
from pathlib import Path

import pytest

import jobs
import manual
import roundel

# What the manual's samples take for granted.
AROUND_SAMPLES = """
roundel::Tensor gradient_of(const roundel::Tensor& rows) { return rows; }
int main() {
  std::vector<std::int64_t> keys{7, 1, 7};
  const roundel::Tensor ids{keys.data(), roundel::DType::Int64, {3}};
  SAMPLES
  return values[999] != 3 || table.steps() != 1 || rows.shape != std::vector<std::int64_t>{3, 64};
}
"""


def test_digits_example():
    output = jobs.succeed(
        jobs.ROUNDELRUN, "-np", 2, sys.executable, jobs.ROOT / "examples/digits.py"
    )
    assert "20/20" in output
    assert float(re.search(r"held-out images: ([\d.]+)% \(2 ranks\)", output)[1]) >= 96


@pytest.mark.matrix
def test_a_two_tower_model_resumes_on_more_ranks_and_is_served_without_roundel():
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    output = jobs.succeed(jobs.ROOT / "examples/two-tower", 2, PATH=path)
    lines = re.findall(r"Recall@50: ([\d.]+); by popularity: ([\d.]+) \((.*)\)", output)
    recall = {label: float(value) for value, _, label in lines}
    assert recall["epoch 1, ranks: 2"] != recall["epoch 2, ranks: 3"] > float(lines[0][1])
    assert recall["served without Roundel"] == recall["epoch 2, ranks: 3"]
    assert abs(recall["epoch 2, ranks: 1"] - recall["epoch 2, ranks: 3"]) < 0.001


def test_c_and_cpp_examples_build_against_an_installation(tmp_path):
    prefix, build = tmp_path / "installed here", tmp_path / "build"
    jobs.succeed("cmake", "--install", jobs.ROOT / "build/release", "--prefix", prefix)
    source = jobs.ROOT / "examples/cpp"
    jobs.succeed("cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    jobs.succeed("cmake", "--build", build)
    launcher = [prefix / "bin/roundelrun", "-np", 3, "--no-prefix"]
    assert jobs.succeed(*launcher, build / "fit_line") == "3 ranks: y = 3.000x -1.000\n"
    assert jobs.succeed(*launcher, build / "sum_ranks") == "the ranks add up to 3\n"


def test_the_manuals_cpp_samples_run_against_the_python_package(tmp_path):
    samples = "".join(manual.samples_of("cpp", "cpp"))
    includes = re.compile(r"^#include.*\n", re.MULTILINE)
    body = AROUND_SAMPLES.replace("SAMPLES", includes.sub("", samples))
    (tmp_path / "main.cpp").write_text("".join(includes.findall(samples)) + body)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(samples CXX)\n"
        "add_executable(my_program main.cpp)\n" + manual.samples_of("cpp", "cmake")[0]
    )
    build = tmp_path / "build"
    jobs.succeed("cmake", "-S", tmp_path, "-B", build, f"-DCMAKE_PREFIX_PATH={roundel.__path__[0]}")
    jobs.succeed("cmake", "--build", build)
    jobs.succeed(jobs.ROUNDELRUN, "-np", 3, build / "my_program")
