"""Adds a trial's rows to a table that every trial loads, adds to and saves.

A table is told by its content: the trial's version holds all that it had read, and more.
"""

from __future__ import annotations

import csv
import io
import json
import math
import pickle
from typing import Any

_LINES = (".csv", ".tsv", ".jsonl", ".txt", ".md")
_PICKLES = (".pkl", ".pickle")


class NotATable(Exception):
    pass


def merged(path: str, base: bytes, own: bytes, current: bytes, is_appended: bool) -> bytes | None:
    """What the path is to hold. The trial read `base` there, which was empty if there was no file,
    and wrote `own`. None if other trials have added rows since, in a format that hpd can't edit."""
    if path.endswith(_LINES):
        return _merge_lines(path, base, own, current, is_appended)
    try:
        read = json.loads if path.endswith(".json") else _unpickle
        old, new, now = (read(x) if x else None for x in (base, own, current))
    except Exception:  # either reader raises whatever it meets
        if path.endswith(".json") or not base or len(own) <= len(base) * 0.9 or own == base:
            raise NotATable from None
        if path.endswith(_PICKLES) and b"pandas" not in own[:200]:
            raise NotATable from None
        return own if current == base else None
    if new == old or (old is None and not _is_first_row(new, now)):
        raise NotATable
    whole = _merge(old, new, now)
    if current == base:
        return own
    if path.endswith(_PICKLES):
        return pickle.dumps(whole, 4)
    second_line = own.partition(b"\n")[2]
    indent = len(second_line) - len(second_line.lstrip(b" ")) or None
    return json.dumps(whole, indent=indent).encode() + b"\n" * own.endswith(b"\n")


def _is_first_row(new: Any, now: Any) -> bool:
    """Whether a file that the trial found missing has one row, of a kind with those there now."""
    if type(new) is not type(now) or not isinstance(new, (list, dict)) or len(new) != 1:
        return False
    if isinstance(new, list):
        return True
    ((key, value),) = new.items()
    return key not in now or _is_first_row(value, now[key])


def _merge(old: Any, new: Any, now: Any) -> Any:
    if old is not None and _is_equal(old, new):
        return now
    if isinstance(new, list) and isinstance(now, list) and isinstance(old or [], list):
        return now + _added(old or [], new)
    if isinstance(new, dict) and isinstance(now, dict) and isinstance(old or {}, dict):
        kinds = {float if type(x) is int else type(x) for x in new.values() if x is not None}
        is_mixed = len(kinds) > 1 and (old or {}).keys() < new.keys()  # as settings are
        if is_mixed or not (old or {}).keys() <= new.keys():
            raise NotATable
        both = {x: _merge((old or {}).get(x), new[x], now[x]) for x in new if x in now}
        return {**now, **new, **both}
    if old is not None:
        raise NotATable
    return new


def _added(old: list[Any], new: list[Any]) -> list[Any]:
    """The script may have sorted the rows."""
    rest = list(new)
    for row in old:
        at = next((at for at, x in enumerate(rest) if _is_equal(row, x)), None)
        if at is None:
            raise NotATable
        del rest[at]
    return rest


def _is_equal(one: Any, other: Any) -> bool:
    """Numbers that have been read and written again may differ in their last digit."""
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-12) or (one != one and other != other)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_equal, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_equal(one[x], other[x]) for x in one)
    return bool(one == other)


def _merge_lines(path: str, base: bytes, own: bytes, current: bytes, is_appended: bool) -> bytes:
    old, new, now = (x.splitlines() for x in (base, own, current))
    has_header = path.endswith((".csv", ".tsv"))
    if not old:
        old = new[:1] if (has_header or is_appended) and new[:1] == now[:1] else []
        is_one_row = len(new) == len(old) + 1 and (path.endswith(".jsonl") or bool(old))
        if not (is_one_row or is_appended):
            raise NotATable
    cells = {line: _cells(line, path) if has_header else line for line in (*old, *new)}
    rows = _added([cells[x] for x in old], [cells[x] for x in new])
    if not rows:
        raise NotATable
    if current == base:
        return own
    lines = [next(line for line in new if cells[line] is row) for row in rows]
    ending = b"\r\n" if b"\r\n" in own else b"\n"
    return b"".join(line + ending for line in now + lines)


def _cells(line: bytes, path: str) -> list[Any]:
    def read(cell: str) -> Any:
        try:
            return float(cell)
        except ValueError:
            return cell

    text = line.decode("latin-1")
    return [read(x) for x in next(csv.reader([text], "excel-tab" if path[-3] == "t" else "excel"))]


def _unpickle(data: bytes) -> Any:
    class Plain(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            raise pickle.UnpicklingError("only plain values are read")

    return Plain(io.BytesIO(data)).load()
