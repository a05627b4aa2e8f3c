"""Builds nodes from Python's own values, for a study that is given as a dict."""

import enum
import math
import os
from collections.abc import Mapping

from hpctl.studyfile.node import Node, Place, add_entry, shorten


def read_object(item: object, place: Place) -> Node:
    match item:
        case enum.Enum():
            return read_object(item.value, place)
        case None | bool():
            return Node(place, item)
        case int():
            return Node(place, math.inf if item.bit_length() > 1000 else int(item))
        case float():
            return Node(place, float(item))
        case str() | os.PathLike():
            text = str(os.fsdecode(item))
            place.check_text(text)
            return Node(place, text)
        case Mapping():
            entries: dict[str, Node] = {}
            for key, value in item.items():
                if not isinstance(key, str | int | float):
                    raise place.refusal(f"the key {shorten(repr(key))} is not text. Make it text.")
                add_entry(entries, str(key), read_object(value, place.child(str(key), None)))
            return Node(place, entries)
        case list() | tuple() | range():
            return Node(place, [read_object(x, place.child(at, None)) for at, x in enumerate(item)])
        case set() | frozenset():
            raise place.refusal("a set has no order, so a seed could not repeat it. Give a list.")
    if hasattr(type(item), "tolist"):  # an array or a number of NumPy, pandas or torch
        plain = item.tolist()  # type: ignore[attr-defined]
        if type(plain) is not type(item):
            return read_object(plain, place)
    raise place.refusal(
        f"{shorten(repr(item))} cannot be passed to a trial, which is a process of its own. "
        "Give numbers, text, booleans, None, lists and dicts, and let the script build the rest."
    )
