"""Writes CSV in which no cell is a formula."""

import csv
import json
from collections.abc import Iterable, Sequence
from typing import TextIO

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # the last four are the full-width forms


def create(path: str) -> TextIO:
    return open(path, "w", encoding="utf-8", errors="backslashreplace", newline="")


def write(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Text is always quoted, or a spreadsheet that splits at `;` would find new cells inside it.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    may_run = value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if may_run else value
