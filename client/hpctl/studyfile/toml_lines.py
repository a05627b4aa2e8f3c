"""Finds the line of each key in a TOML file, which tomllib does not keep."""

import re
import tomllib
from collections import Counter

from hpctl.studyfile.node import KeyPath

_TEXT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*",
    re.DOTALL,
)
_STATEMENT = re.compile(r"[ \t]*+(?:(?P<opening>\[\[?)(?P<table>[^\]]++)|(?P<key>[^=#]++)=)")


def masked(text: str) -> str:
    """The text with its strings and comments blanked out, and all else at the same offsets."""
    return _TEXT.sub(lambda found: ("#" if found[0][0] == "#" else "s") * len(found[0]), text)


def key_lines(text: str) -> dict[KeyPath, int]:
    """Takes valid TOML. Keys inside `{...}` are left out, and take their parent's line."""
    lines: dict[KeyPath, int] = {}
    lengths: Counter[KeyPath] = Counter()  # of the arrays of tables
    table: KeyPath = ()
    start, number, depth = 0, 1, 0
    for syntax in masked(text).split("\n"):
        original = text[start : start + len(syntax)]
        if depth == 0 and (found := _STATEMENT.match(syntax)):
            path = table if found["key"] else ()
            for name in _names(original[slice(*found.span("key" if found["key"] else "table"))]):
                if path in lengths:
                    path += (lengths[path] - 1,)
                path += (name,)
                lines.setdefault(path, number)
            if found["opening"] == "[[":
                lines[(*path, lengths[path])] = number
                lengths[path] += 1
            if found["opening"]:
                table = path
        depth += sum(map(syntax.count, "[{")) - sum(map(syntax.count, "]}"))
        start += len(syntax) + 1
        number += original.count("\n") + 1
    return lines


def _names(key: str) -> list[str]:
    names, inner = [], tomllib.loads(f"{key} = 0")
    while inner:
        ((name, inner),) = inner.items()
        names.append(name)
    return names
