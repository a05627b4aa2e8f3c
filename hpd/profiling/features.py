"""A trial's parameters in the form from which its memory is predicted."""

import math
from collections.abc import Mapping
from typing import Any

#: Positive numbers as their logarithms; all else as text.
Point = dict[str, float | str]


def point_of(params: Mapping[str, Any]) -> Point:
    return {
        name: math.log(value) if type(value) in (int, float) and value > 0 else _level(value)
        for name, value in flatten(params).items()
    }


def _level(value: object) -> str:
    return "negative" if isinstance(value, float) and value < 0 else repr(value)


def flatten(params: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in params.items():
        flat |= (
            flatten(value, f"{prefix}{name}.")
            if isinstance(value, dict)
            else {prefix + name: value}
        )
    return flat
