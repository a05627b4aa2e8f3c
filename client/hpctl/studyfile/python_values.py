"""Builds nodes from Python values: those of a dict, or those parsed from TOML or JSON."""

import datetime
import enum
import math
import os
from collections.abc import Callable, Mapping

from hpctl.studyfile.node import KeyPath, Node, Place, add_entry, shorten


class Pairs(list[tuple[str, object]]):
    """A JSON object with its repeated keys still in it."""


def read_python_value(
    item: object,
    place: Place,
    line_of: Callable[[KeyPath], int | None] | None = None,
    path: KeyPath = (),
) -> Node:
    """`line_of` gives the line of each key, if the value comes from a file."""

    def child(key: str | int, value: object) -> Node:
        line = (line_of and line_of((*path, key))) or place.line
        return read_python_value(value, place.child(key, line), line_of, (*path, key))

    match item:
        case enum.Enum():
            return read_python_value(item.value, place)
        case datetime.date() | datetime.time() if line_of:  # TOML has dates
            return Node(place, item.isoformat())
        case None | bool():
            return Node(place, item)
        case int():  # a huge one could not even be printed
            return Node(place, math.inf if item.bit_length() > 1000 else int(item))
        case float():
            return Node(place, float(item))
        case str() | os.PathLike():
            text = str(os.fsdecode(item))
            place.check_text(text)
            return Node(place, text)
        case Mapping() | Pairs():
            entries: dict[str, Node] = {}
            for key, value in item.items() if isinstance(item, Mapping) else item:
                if not isinstance(key, str | int | float):
                    raise place.refusal(f"the key {shorten(repr(key))} is not text. Make it text.")
                add_entry(entries, str(key), child(str(key), value))
            return Node(place, entries)
        case list() | tuple() | range():
            return Node(place, [child(index, value) for index, value in enumerate(item)])
        case set() | frozenset():
            raise place.refusal("a set has no order, so a seed could not repeat it. Give a list.")
    if hasattr(type(item), "tolist"):  # an array or a number of NumPy, pandas or torch
        plain = item.tolist()  # type: ignore[attr-defined]
        if type(plain) is not type(item):
            return read_python_value(plain, place)
    raise place.refusal(
        f"{shorten(repr(item))} cannot be passed to a trial, which is a process of its own. "
        "Give numbers, text, booleans, None, lists and dicts, and let the script build the rest."
    )
