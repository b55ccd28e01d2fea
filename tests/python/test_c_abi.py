"""Binaries that were built for a released C ABI keep working."""

import re
from pathlib import Path

import jobs
import public_names
import roundel

PACKAGE = Path(roundel.__file__).parent


def declarations_in(header):
    """Constants, functions, and the fields of structs with their places."""
    text = re.sub(r"/\*.*?\*/", "", header.read_text(), flags=re.DOTALL)
    text = " ".join(text.split())
    yield from re.findall(r"ROUNDEL_\w+ = \d+", text)
    yield from re.findall(r"typedef [^{;]+", re.sub(r"typedef struct \w+ {", "", text))
    yield from re.findall(r"ROUNDEL_API ([^;]+)", text)
    for name, body in re.findall(r"struct (\w+) {(.*?)}", text):
        for place, field in enumerate(body.split(";")[:-1]):
            yield f"{name}[{place:02}]{field}"


def test_symbols():
    library = next(PACKAGE.glob("lib/libroundel.so*"))
    symbols = jobs.succeed("nm", "--dynamic", "--defined-only", "--format=just-symbols", library)
    public_names.check_lines("c", {name for name in symbols.split() if not name.startswith("_Z")})


def test_declarations():
    headers = [PACKAGE / "include/roundel" / name for name in ("roundel.h", "backend.h")]
    lines = {line for header in headers for line in declarations_in(header)}
    public_names.check_lines("c-headers", lines)


def test_a_program_and_a_back_end_of_version_1(tmp_path):
    library = next(PACKAGE.glob("lib/libroundel.so*"))
    compiler = jobs.built_with("CMAKE_C_COMPILER")
    build = [compiler, public_names.RECORDS / "version1.c", library, f"-Wl,-rpath,{library.parent}"]
    jobs.succeed(*build, "-o", tmp_path / "program")
    jobs.succeed(*build, "-shared", "-fPIC", "-o", tmp_path / "plugin.so")
    job = [jobs.ROUNDELRUN, "-np", 2, tmp_path / "program"]
    output = jobs.succeed(*job, ROUNDEL_CUDA_PLUGIN=str(tmp_path / "plugin.so"))
    assert len(re.findall("30, 7: .*the old back end has no card", output)) == 2, output
