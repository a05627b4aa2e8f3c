"""Parses a YAML, TOML or JSON file into a tree of nodes."""

import json
import re
import stat
import tomllib
from collections.abc import Iterator
from pathlib import Path

from hpctl.studyfile.node import MAX_DEPTH, Node, Place, Source, parse_number, too_deep
from hpctl.studyfile.python_values import Pairs, read_python_value
from hpctl.studyfile.toml_lines import key_lines, masked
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
    return read_python_value(data, place, key_lines(text).get)
