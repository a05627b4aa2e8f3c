"""Parses a YAML, TOML or JSON file into a tree of nodes, each with its line."""

import json
import re
import stat
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from hpctl.studyfile.node import MAX_DEPTH, KeyPath, Node, Place, Source, parse_number
from hpctl.studyfile.python_values import Pairs, read_python_value
from hpctl.studyfile.yaml_document import read_yaml

MAX_BYTES = 2**20

_JSON_MARK = re.compile(r'"(?:[^"\\]|\\.)*+"(?P<key>(?=\s*:))?|\n')
_TOML_LONG_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{MAX_DEPTH}}}")
_TOML_TEXT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*",
    re.DOTALL,
)
_TOML_STATEMENT = re.compile(r"[ \t]*+(?:(?P<opening>\[\[?)(?P<table>[^\]]++)|(?P<key>[^=#]++)=)")


def read_document(path: Path, source: Source) -> Node:
    place = Place(source)
    text = _undo_pasting(_decode(_read_bytes(path, place), place), place)
    if not text.strip():
        return Node(place, None)
    reader = {".json": _read_json, ".toml": _read_toml}.get(path.suffix.lower(), read_yaml)
    try:
        return reader(text, place)
    except RecursionError:
        raise place.too_deep() from None


def _read_bytes(path: Path, place: Place) -> bytes:
    try:
        # Opening a pipe or a terminal could wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise place.refusal("this is not a regular file. Name a YAML, TOML or JSON file.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise place.refusal(f"cannot read this file: {cause}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise place.refusal(
            "a study file may hold 1 MiB at most. Keep data in a file of its own and pass its path."
        )
    return data


def _decode(data: bytes, place: Place) -> str:
    try:
        text = data.decode(json.detect_encoding(data))  # YAML has the same rule as JSON
    except UnicodeDecodeError as error:
        place.note("this is not UTF-8, so it is read as Windows-1252. Save the file as UTF-8.")
        text = error.object.decode("cp1252", "surrogateescape")  # undefined bytes are refused later
    if "\0" in text:
        raise place.refusal("this is not UTF-8 text. Save the file as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def _undo_pasting(text: str, place: Place) -> str:
    """Removes the code fence and no-break spaces that come with text copied from a web page."""
    if "\xa0" in text:
        place.at(text.count("\n", 0, text.index("\xa0")) + 1).note(
            'no-break spaces are read as plain ones. To keep one, write "\\u00a0".'
        )
    fenced = re.fullmatch(r"```\w*(\n.*\n)```", text.rstrip(), re.DOTALL)
    return (fenced[1] if fenced else text).replace("\xa0", " ")


def _read_json(text: str, place: Place) -> Node:
    try:
        data = json.loads(text, object_pairs_hook=Pairs, parse_int=parse_number)
    except json.JSONDecodeError as error:
        raise place.at(error.lineno).refusal(
            f"this is not valid JSON: {error.msg} (column {error.colno}). JSON needs double quotes "
            "and allows no comments or trailing commas; a .yaml file is less strict."
        ) from None
    lines = _json_key_lines(text)
    return read_python_value(
        data, place, lambda path: next(lines) if isinstance(path[-1], str) else None
    )


def _json_key_lines(text: str) -> Iterator[int]:
    """The line of each key, in the order in which they stand in the text."""
    line = 1
    for found in _JSON_MARK.finditer(text):
        if found[0] == "\n":
            line += 1
        elif found["key"] is not None:
            yield line


def _read_toml(text: str, place: Place) -> Node:
    # tomllib's time and memory grow with the square of a dotted key's length.
    if _TOML_LONG_KEY.search(_masked_toml(text)):
        raise place.too_deep()
    try:
        data = tomllib.loads(text)
    except ValueError as error:
        found = re.search(r" \(at line (\d+), column \d+\)$", str(error))
        cause = str(error)[: found.start()] if found else str(error)
        if re.match("Cannot (overwrite|declare)|Duplicate", cause):
            remedy = "A key or table is given twice: remove one."
        else:
            remedy = "Write `key = value`, with text in quotes and numbers like 0.5 or 1e-5."
        line = int(found[1]) if found else text.rstrip().count("\n") + 1
        raise place.at(line).refusal(f"this is not valid TOML: {cause}. {remedy}") from None
    return read_python_value(data, place, _toml_key_lines(text).get)


def _masked_toml(text: str) -> str:
    """The text with its strings and comments blanked out, and all else at the same offsets."""
    return _TOML_TEXT.sub(lambda found: ("#" if found[0][0] == "#" else "s") * len(found[0]), text)


def _toml_key_lines(text: str) -> dict[KeyPath, int]:
    """tomllib keeps no lines. Keys inside `{...}` are left out, and take their parent's line."""
    lines: dict[KeyPath, int] = {}
    lengths: Counter[KeyPath] = Counter()  # of the arrays of tables
    table: KeyPath = ()
    start, number, depth = 0, 1, 0
    for syntax in _masked_toml(text).split("\n"):
        original = text[start : start + len(syntax)]
        if depth == 0 and (found := _TOML_STATEMENT.match(syntax)):
            path = table if found["key"] else ()
            start_of_name, end_of_name = found.span("key" if found["key"] else "table")
            for name in _toml_names(original[start_of_name:end_of_name]):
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


def _toml_names(key: str) -> list[str]:
    names, inner = [], tomllib.loads(f"{key} = 0")
    while inner:
        ((name, inner),) = inner.items()
        names.append(name)
    return names
