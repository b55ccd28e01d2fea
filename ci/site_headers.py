"""Turns a public header into a page of the reference. It relies on clang-format's layout."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

_LEFT_OUT = re.compile(
    r"^(?:namespace detail \{$.*?^\}[^\n]*| private:$.*?(?=^\};))"
    r"|^(?:#(?!define \w+ )|namespace |extern |struct \w+;"
    r"|\}(?:$|  // namespace)| public:|/\* NOLINT)[^\n]*"
    r"|\s*// NOLINT[^\n]*|ROUNDEL_API |\[\[nodiscard\]\] ",
    re.MULTILINE | re.DOTALL,
)
_COMMENT = re.compile(r" *(?:///?|/\*|\*(?!\w)) ?(.*?)(?: \*/)?")
_TRAILING_COMMENT = re.compile(r"(.*;) +(?:///<|/\*) (.*?)(?: \*/)?")
_OPENING = re.compile(r" *(?:class|(?:typedef )?struct) .*")
_CLOSING = re.compile(r" *\}(?: \w+)?;")
_TEMPLATE_ARGUMENTS = re.compile(r"(?<=\w)<.*?>+(?= \w)")
# A type or macro, a pointer to a function, an operator, and a function or field.
_NAME = re.compile(
    r"(?:class|struct|enum class|using|#define|typedef \w+_t) (\w+)|\(\*(\w+)\)"
    r"|(operator[^\w(][^(]*)|(\w+)(?:[(\[;]|\{\}| =)"
)
_TAGS = {
    r"^@param (\w+) ": r"\n- `\1`: ",
    r"^@return ": r"\n- **Returns:** ",
    r"^@throws (\w+) ": r"\n- **Throws** `\1`: ",
}


def _is_whole(code: str) -> bool:
    bare = re.sub(r"//.*|/\*.*\*/", "", code).rstrip()
    if _OPENING.fullmatch(bare) or bare.startswith("#define"):
        return not bare.endswith("\\")
    return not bare or (bare.count("{") == bare.count("}") and bare.endswith((";", "}")))


def _declarations(text: str) -> Iterator[tuple[str, str]]:
    """Yields each comment with the code below it. A type's members come one by one."""
    comment: list[str] = []
    code = ""
    for line in [*_LEFT_OUT.sub("", text).splitlines(), ""]:
        if not code and (words := _COMMENT.fullmatch(line)):
            comment.append(words[1])
            continue
        if not code and (both := _TRAILING_COMMENT.fullmatch(line)):
            comment.append(both[2])
            code = both[1]
        elif code or not _CLOSING.fullmatch(line):
            code += line.replace("///<", "//") + "\n"
        if _is_whole(code):
            yield "\n".join(comment), code.rstrip().removesuffix(" {")
            comment, code = [], ""


def page_of_header(path: Path, name: str) -> str:
    parts = [f"# roundel/{name}"]
    for comment, code in _declarations(path.read_text()):
        if code.startswith("enum {"):
            first, *_, last = re.findall(r"(\w+) = ", code)
            parts.append(f"## `{first}` to `{last}`")
        elif found := _NAME.search(_TEMPLATE_ARGUMENTS.sub("", code)):
            depth = (len(code) - len(code.lstrip())) // 2
            parts.append(f"{'#' * (2 + depth)} `{max(found.groups(''))}`")
        if code:
            parts.append(f"```cpp\n{textwrap.dedent(code)}\n```")
        for tag, replacement in _TAGS.items():
            comment = re.sub(tag, replacement, comment, flags=re.MULTILINE)
        parts.append(comment)
    return "\n\n".join(parts)
