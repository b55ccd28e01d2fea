"""Runs clang-tidy on a build's sources, skipping those that passed before with the same inputs.

usage: tidy.py CLANG_TIDY BUILD_DIRECTORY CACHE_DIRECTORY
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMPILER_FLAGS = [
    "-Wno-unknown-warning-option",  # The commands are those of g++.
    *["-Xclang", "-analyzer-config", "-Xclang", "mode=shallow"],  # Deep takes twice as long.
]
INCLUDE_DIRECTORIES = [ROOT / "include", ROOT / "src", ROOT / "plugins", ROOT / "tests/cpp"]


def with_own_headers(source: Path) -> set[Path]:
    found, unread = {source}, [source]
    while unread:
        file = unread.pop()
        for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE):
            candidates = [folder / name for folder in [file.parent, *INCLUDE_DIRECTORIES]]
            header = next(path for path in candidates if path.exists())
            if header not in found:
                found.add(header)
                unread.append(header)
    return found


def fingerprint(source: Path, setting: str) -> str:
    digest = hashlib.sha256(setting.replace(str(ROOT), "").encode())
    settings = {folder / ".clang-tidy" for folder in source.parents if ROOT in folder.parents}
    for file in sorted(with_own_headers(source) | {path for path in settings if path.exists()}):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def main(clang_tidy: Path, build: Path, cache: Path) -> int:
    cache.mkdir(parents=True, exist_ok=True)
    setting = subprocess.check_output([clang_tidy, "--version"], text=True).split("Host")[0]
    setting += (ROOT / ".clang-tidy").read_text()
    commands: dict[Path, str] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if (file := Path(entry["file"])).is_relative_to(ROOT):
            commands[file] = commands.get(file, "") + entry["command"]

    def passes(source: Path) -> bool:
        stamp = cache / fingerprint(source, setting + commands[source])
        if not stamp.exists():
            command = [str(clang_tidy), "--quiet", "-p", str(build), str(source)]
            command += [f"--extra-arg={flag}" for flag in COMPILER_FLAGS]
            run = subprocess.run(command, capture_output=True, text=True, check=False)
            if run.returncode != 0:
                print(run.stdout + run.stderr, flush=True)
                return False
            stamp.touch()
        return True

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, commands))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
