"""The manual's links lead somewhere, and its samples are tested."""

import re

import pytest

import jobs
import manual

NEED_A_GPU = {("gpu", 0), ("jax", 1), ("tensorflow", 2)}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", manual.PAGES.values(), ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r'\]\((?!http)([\w./-]*)(?:#([\w-]+))?(?: "(\w+)")?\)', page.read_text())
    for path, anchor, test in links:
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
        assert not test or f"def {test}(" in target.read_text()


def test_some_test_runs_each_sample():
    tests = "".join(path.read_text() for path in jobs.ROOT.glob("tests/python/**/test_*.py"))
    calls = re.findall(r'sample\(\s*"([\w-]+)",\s*(\d)', tests)
    samples = {(page, at) for page in manual.PAGES for at in range(len(manual.samples_of(page)))}
    samples.remove(("tutorial", 0))  # test_tutorial.py runs it as a script.
    assert samples - NEED_A_GPU == {(page, int(at)) for page, at in calls}
