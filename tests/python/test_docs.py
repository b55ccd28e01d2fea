"""The manual's links lead somewhere."""

import re

import pytest

import jobs


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*jobs.ROOT.glob("*.md"), *jobs.ROOT.glob("docs/*.md")], ids=lambda page: page.name
)
def test_links(page):
    links = re.findall(r'\]\((?!http)([\w./-]*)(?:#([\w-]+))?(?: "(\w+)")?\)', page.read_text())
    for path, anchor, test in links:
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
        assert not test or f"def {test}(" in target.read_text()
