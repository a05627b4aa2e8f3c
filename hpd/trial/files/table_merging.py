"""Adds a trial's rows to a table that every trial loads, adds to and saves.

A table is recognised by its content: the trial's version holds all that it had read, and more.
"""

from __future__ import annotations

import csv
import io
import json
import math
import pickle
import re
import struct
from typing import Any

from hpd.trial.files.path_classification import is_named_as_a_table

_SHEETS = (".csv", ".tsv")
_LINES = (".jsonl", ".txt", ".md", ".log", ".yaml", ".yml")
_PICKLES = (".pkl", ".pickle")
_INDEX = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # the columns that pandas numbers its rows in


class NotATable(Exception):
    pass


def merged(path: str, base: bytes, own: bytes, current: bytes, is_sure: bool) -> bytes | None:
    """Returns `current` with the rows that `own` adds to `base`, which is what the trial read, or
    None if hpd cannot edit the format. With `is_sure`, the file is known to be a table."""
    if own == base:
        raise NotATable
    if path.endswith(_SHEETS):
        return _merge_sheets(path, base, own, current, is_sure)
    if path.endswith(_LINES):
        return _merge_lines(path, base, own, current, is_sure)
    try:
        read = json.loads if path.endswith(".json") else _unpickle
        old, new, now = (read(x) if x else None for x in (base, own, current))
    except Exception:  # either reader raises whatever it meets
        is_a_sheet = path.endswith((".xlsx", ".parquet", ".feather")) or b"pandas" in own[:200]
        has_grown = base and len(own) > len(base) * (0.9 if is_a_sheet else 1)
        if path.endswith(".json") or not has_grown or not (is_a_sheet or is_named_as_a_table(path)):
            raise NotATable from None
        return own if current == base else None
    are_rows = is_sure and isinstance(new, list) and isinstance(now, list)
    if new == old or (old is None and not (are_rows or _is_first_row(new, now))):
        raise NotATable
    whole = _merge(old, new, now, is_named_as_a_table(path))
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


def _merge(old: Any, new: Any, now: Any, may_have_totals: bool) -> Any:
    if old is not None and _is_equal(old, new):
        return now
    if isinstance(new, list) and isinstance(now, list) and isinstance(old or [], list):
        return now + _added(old or [], new)
    if isinstance(new, dict) and isinstance(now, dict) and isinstance(old := old or {}, dict):
        grown = [x for x in new if isinstance(new[x], list) and new[x] != old.get(x)]
        totals = new.keys() - grown if may_have_totals and grown else set()  # such as a date
        kinds = {float if type(x) is int else type(x) for x in new.values() if x is not None}
        is_mixed = len(kinds) > 1 and old.keys() < new.keys() and not totals  # as settings are
        if is_mixed or not old.keys() <= new.keys():
            raise NotATable
        shared = [x for x in new if x in now and x not in totals]
        return {**now, **new, **{x: _merge(old.get(x), new[x], now[x], False) for x in shared}}
    if old is not None:
        raise NotATable
    return new


def _added(old: list[Any], new: list[Any]) -> list[Any]:
    """Returns the rows that are new. The script may have sorted them among the old ones."""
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


def _merge_lines(path: str, base: bytes, own: bytes, current: bytes, is_sure: bool) -> bytes:
    between = rb"\n(?![ \t])" if path.endswith((".yaml", ".yml")) else rb"\n"
    old, new, now = (re.split(between, x.rstrip(b"\n")) if x else [] for x in (base, own, current))
    if not old:
        old = new[:1] if len(new) > 1 and new[:1] == now[:1] else []  # a heading
        is_one_row = len(new) == 1 and path.endswith((".jsonl", ".yaml", ".yml"))
        if is_one_row and not (path.endswith(".jsonl") or new[0].startswith(b"- ")):
            is_one_row = new[0].partition(b":")[0] not in [x.partition(b":")[0] for x in now]
        if not (is_sure or is_one_row):
            raise NotATable
    if not (rows := _added(old, new)):
        raise NotATable
    return own if current == base else b"".join(line + b"\n" for line in now + rows)


def _merge_sheets(path: str, base: bytes, own: bytes, current: bytes, is_sure: bool) -> bytes:
    dialect = "excel-tab" if path.endswith(".tsv") else "excel"
    try:
        sheets = [_sheet(x, dialect) for x in (base, own, current)]
    except csv.Error:
        raise NotATable from None
    (old_names, old), (new_names, new), (names, now) = sheets
    keys = [x for x in old_names if not _INDEX.fullmatch(x)]
    if not base and new_names != names and is_sure and not set(new_names) & set(names):
        return current + own  # lines that were appended, with no heading
    if not set(keys) <= set(new_names) or not (base or is_sure or len(new) == 1):
        raise NotATable
    cells = [[[_number(row.get(x) or "") for x in keys] for row in rows] for rows in (old, new)]
    extra = set(map(id, _added(*cells)))
    rows = [row for row, key in zip(new, cells[1]) if id(key) in extra]
    columns = [x for x in new_names if x not in old_names and not _INDEX.fullmatch(x)]
    if not rows and not (columns and len(now) == len(new) and _is_for_one_trial(columns, names)):
        raise NotATable
    if current == base:
        return own
    for row, mine in zip(now, new) if not rows else ():
        row.update({x: mine[x] for x in columns})
    added = [x for x in new_names if x not in names and not _INDEX.fullmatch(x)]
    text, ending = io.StringIO(), "\r\n" if b"\r\n" in own else "\n"
    writer = csv.DictWriter(text, names + added, "", "ignore", dialect, lineterminator=ending)
    is_appended = not added and rows and current.endswith(b"\n")
    writer.writerows(rows if is_appended else [{x: x for x in writer.fieldnames}, *now, *rows])
    return current * bool(is_appended) + text.getvalue().encode("latin-1")


def _is_for_one_trial(columns: list[str], present: list[str]) -> bool:
    """A column that every trial would add to its data is a feature, and not a result."""
    return all(re.search(r"\d", x) for x in columns) and set(columns).isdisjoint(present)


def _sheet(data: bytes, dialect: str) -> tuple[list[str], list[dict[str, str]]]:
    reader = csv.DictReader(io.StringIO(data.decode("latin-1"), newline=""), dialect=dialect)
    return list(reader.fieldnames or []), list(reader)


def _number(cell: str) -> float | str:
    try:
        return float(cell)
    except ValueError:
        return cell


def _unpickle(data: bytes) -> Any:
    """Reads plain values only, so that nothing is imported. NumPy's numbers become Python's."""

    class Kind:
        def __init__(self, code: str, *_: object) -> None:
            self.format = {"f8": "d", "f4": "f", "i8": "q", "i4": "i"}[code]

        def __setstate__(self, state: object) -> None:
            pass

    class Plain(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            known = {"dtype": Kind, "scalar": lambda kind, raw: struct.unpack(kind.format, raw)[0]}
            if not module.startswith("numpy") or name not in known:
                raise pickle.UnpicklingError("only plain values are read")
            return known[name]

    return Plain(io.BytesIO(data)).load()
