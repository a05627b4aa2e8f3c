"""Turns a file's bytes into a tree of nodes, whatever its encoding and format."""

import datetime
import json
import math
import re
import stat
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hpctl.studyfile.node import (
    MAX_DEPTH,
    Node,
    Place,
    Source,
    add_entry,
    parse_number,
    too_deep,
)
from hpctl.studyfile.toml_lines import KeyPath, key_lines, masked
from hpctl.studyfile.yaml_document import read_yaml

MAX_BYTES = 2**20

_JSON_MARK = re.compile(r'"(?:[^"\\]|\\.)*+"(?P<key>(?=\s*:))?|\n')
_TOML_LONG_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{MAX_DEPTH}}}")


def read_document(path: Path, source: Source) -> Node:
    place = Place(source)
    text = _undo_pasting(_decode(_read_bytes(path, place), place), place)
    if not text.strip():
        return Node(place, None)
    reader = {".json": _read_json, ".toml": _read_toml}.get(path.suffix.lower(), read_yaml)
    try:
        return reader(text, place)
    except RecursionError:
        raise too_deep(place) from None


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
    encoding = json.detect_encoding(data)  # YAML tells UTF-8, -16 and -32 apart by the same rules
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        place = place.at(data.count(b"\n", 0, error.start) + 1)
        text = data.decode("cp1252", "replace")
        if encoding != "utf-8" or "\0" in text or "\N{REPLACEMENT CHARACTER}" in text:
            raise place.refusal("this is not UTF-8 text. Save the file as UTF-8.") from None
        place.note("this is not UTF-8, so it is read as Windows-1252. Save the file as UTF-8.")
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))


def _undo_pasting(text: str, place: Place) -> str:
    """Text copied from a web page or a chat brings a code fence and spaces that only look plain."""
    if "\xa0" in text:
        place.at(text.count("\n", 0, text.index("\xa0")) + 1).note(
            'no-break spaces are read as plain ones. To keep one, write "\\u00a0".'
        )
    fenced = re.fullmatch(r"```\w*(\n.*\n)```", text.rstrip(), re.DOTALL)
    return (fenced[1] if fenced else text).replace("\xa0", " ")


class _Pairs(list[tuple[str, Any]]):
    """A JSON object with its repeated keys still in it."""


def _read_json(text: str, place: Place) -> Node:
    try:
        data = json.loads(text, object_pairs_hook=_Pairs, parse_int=parse_number)
    except json.JSONDecodeError as error:
        raise place.at(error.lineno).refusal(
            f"this is not valid JSON: {error.msg} (column {error.colno}). JSON needs double quotes "
            "and allows no comments or trailing commas; a .yaml file is less strict."
        ) from None
    lines = _json_key_lines(text)
    return _tree(data, place, lambda path: next(lines) if isinstance(path[-1], str) else None)


def _json_key_lines(text: str) -> Iterator[int]:
    """The line of each key, in the order in which `_tree` meets them."""
    line = 1
    for found in _JSON_MARK.finditer(text):
        if found[0] == "\n":
            line += 1
        elif found["key"] is not None:
            yield line


def _read_toml(text: str, place: Place) -> Node:
    # tomllib's time and memory grow with the square of a dotted key's length.
    if _TOML_LONG_KEY.search(masked(text)):
        raise too_deep(place)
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
    return _tree(data, place, key_lines(text).get)


def _tree(
    data: Any, place: Place, line_of: Callable[[KeyPath], int | None], path: KeyPath = ()
) -> Node:
    def child(key: str | int, item: Any) -> Node:
        inner = (*path, key)
        return _tree(item, place.child(key, line_of(inner) or place.line), line_of, inner)

    match data:
        case _Pairs() | dict():
            entries: dict[str, Node] = {}
            for key, item in data.items() if isinstance(data, dict) else data:
                add_entry(entries, key, child(key, item))
            return Node(place, entries)
        case list():
            return Node(place, [child(index, item) for index, item in enumerate(data)])
        case datetime.date() | datetime.time():
            return Node(place, data.isoformat())
        case int() if data.bit_length() > 1000:  # too long even to print
            return Node(place, math.inf)
        case str():
            place.check_text(data)
    return Node(place, data)
