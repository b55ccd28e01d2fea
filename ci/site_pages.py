"""MkDocs hooks that add the README, the reference, and the source files that pages link to.

The pages' links are written for the repository. These hooks point them into the site.
"""

import json
import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from site_headers import page_of_header

ROOT = Path(__file__).resolve().parent.parent
OUTSIDE = {
    "README.md": "index.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
}
# Private classes whose instances a public function returns.
RETURNED = json.loads((ROOT / "tests/api/returned_classes.json").read_text())
# The first choice passes over code.
LINK = re.compile(r"(`+).*?\1|(?<=\]\()(?!https?:)(?P<path>[\w./-]+)(?=[#) ])", re.DOTALL)
ADAPTER_NAME = re.compile(r"#roundel\.(?:torch|tensorflow|keras|jax)\.(\w+)$")


def _place_of(path: Path) -> str:
    """Returns where a file or folder of the repository lies in the site."""
    name = os.path.relpath(path, ROOT)
    if name.startswith("docs/"):
        return name.removeprefix("docs/")
    # MkDocs leaves out names that start with a dot.
    return OUTSIDE.get(name) or f"source/{name.lstrip('.')}.md"


def _target_of(link: str, page: Path) -> Path:
    return Path(os.path.normpath(page.parent / link))


def _source_page(path: Path) -> str:
    """Shows a file, or all files of a folder."""
    page = f"---\nsearch:\n  exclude: true\n---\n# {path.relative_to(ROOT)}\n"
    for file in sorted(filter(Path.is_file, [path, *path.glob("*")])):
        page += f"\n## {file.name}\n" * (file != path)
        page += f"\n`````{file.suffix[1:] or 'text'}\n{file.read_text()}`````\n"
    return page


def _reference_page(name: str) -> str:
    if name.endswith((".h", ".hpp")):
        return page_of_header(ROOT / "include/roundel" / name, name)
    page = f"---\ntitle: {name}\n---\n::: {name}\n"
    for function, kind in RETURNED.get(name, {}).items():
        options = "{heading_level: 3, show_root_heading: false, show_root_toc_entry: false}"
        page += f"\n## What {function} returns\n\n::: {kind}\n    options: {options}\n"
    return page


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {place: (ROOT / name).read_text() for name, place in OUTSIDE.items()}
    for name in re.findall(r"reference/([\w./]+)\.md", str(config.nav)):
        pages[f"reference/{name}.md"] = _reference_page(name)
    for page in [*map(ROOT.joinpath, OUTSIDE), *ROOT.glob("docs/*.md")]:
        for target in (
            _target_of(link, page) for _, link in LINK.findall(page.read_text()) if link
        ):
            # MkDocs reports a target that is missing.
            is_there = target.is_relative_to(ROOT) and target.exists()
            if is_there and (place := _place_of(target)).startswith("source/"):
                pages[place] = _source_page(target)
    for place, text in pages.items():
        files.append(File.generated(config, place, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if "/" in (place := page.file.src_uri):
        return markdown
    origin = next((name for name in OUTSIDE if OUTSIDE[name] == place), f"docs/{place}")
    return LINK.sub(
        lambda found: _place_of(_target_of(found[0], ROOT / origin)) if found["path"] else found[0],
        markdown,
    )


def on_post_build(config: MkDocsConfig) -> None:
    """Tags the reference's entries as scripts spell them, so that a search for hvd.init works."""
    path = Path(config.site_dir, "search/search_index.json")
    index = json.loads(path.read_text())
    for entry in index["docs"]:
        if found := ADAPTER_NAME.search(entry["location"]):
            entry["tags"] = [f"hvd.{found[1]}"]
    path.write_text(json.dumps(index))
