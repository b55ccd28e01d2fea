"""Runs the manual's code samples, as they stand there."""

import linecache
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = {page.stem: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def blocks_in(text, language):
    return re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def samples_of(page, language="python"):
    """Blank lines come before each, so that a traceback gives the page's own line."""
    text = PAGES[page].read_text()
    return [
        "\n" * text.count("\n", 0, found.start(1)) + found[1] for found in blocks_in(text, language)
    ]


def command_lines(but):
    """Those of all pages but one, without their comments."""
    text = "".join(sample for page in PAGES if page != but for sample in samples_of(page, "sh"))
    lines = text.replace("\\\n", "").splitlines()
    return sorted({line.partition("#")[0].strip() for line in lines} - {""})


def run_sample(page, index, **names):
    """`names` are what the sample takes for granted. Returns them with those that it made."""
    source, path = samples_of(page)[index], f"{PAGES[page]}, sample {index}"
    # AutoGraph reads a function's source.
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    names["__name__"] = "sample"
    exec(compile(source, path, "exec"), names)
    return names
