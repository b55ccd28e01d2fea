"""Follows docs/tutorial.md: it edits the script and runs the commands as the page says."""

import re
import shlex
import sys
from pathlib import Path

import pytest

import jobs
import manual

PROGRAMS = {"python": sys.executable, "roundelrun": jobs.ROUNDELRUN}
LOSS = re.compile(r"^(.*epoch \d): loss ([\d.]+)$", re.MULTILINE)


def blocks_of(step, language):
    section = re.split(r"^## ", manual.PAGES["tutorial"].read_text(), flags=re.MULTILINE)[step]
    return [found[1] for found in manual.blocks_in(section, language)]


def patched(script, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert script.count(old) == 1, old
        script = script.replace(old, new)
    return script


def edit_up_to(step):
    [script] = blocks_of(1, "python")
    for earlier in range(2, step + 1):
        for diff in blocks_of(earlier, "diff"):
            script = patched(script, diff)
    Path("train.py").write_text(script)


def commands_of(step):
    [block] = blocks_of(step, "sh")
    lines = block.replace("a:1,b:1", "host1:1,host2:1").splitlines()
    return [[PROGRAMS.get(word, word) for word in shlex.split(line)] for line in lines]


def follow(step):
    """Checks the losses against the page's, and returns them."""
    edit_up_to(step)
    output = "".join(jobs.succeed(*command) for command in commands_of(step))
    [shown] = blocks_of(step, "text")
    losses, expected = ({k: float(v) for k, v in LOSS.findall(text)} for text in (output, shown))
    assert expected
    # Other processors and versions of PyTorch round differently.
    assert losses == pytest.approx(expected, rel=0.05)
    return losses
