"""Recognises a data set or a model's weights again, from a small sample of either."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping
from typing import Any

_ROWS, _NUMBERS = 16, 8
_numbered: list[Any] = []


def is_same_data(one: Any, other: Any) -> bool:
    """A script may build its validation set anew for each stage."""
    if one is other or one is None or other is None:
        return one is other
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same_data(one[x], other[x]) for x in one)
    try:
        return len(one) == len(other) and _rows(one) == _rows(other)
    except Exception:  # a data set may run any code, or be a stream
        return False


def number_of(data: Any) -> int:
    """Numbers data sets from 1, in the order in which they are first asked about."""
    for number, known in enumerate(_numbered, 1):
        if is_same_data(data, known):
            return number
    _numbered.append(data)
    return len(_numbered)


def weights(model: Any, is_trainable: bool = False, most: int = 32) -> list[tuple[float, ...]]:
    """A few numbers from each of its tensors, or from the `most` of those that training changes."""
    try:
        tensors = [x for x in model.parameters() if x.requires_grad or not is_trainable]
        some = tensors[:: -(len(tensors) // most + 1)] if is_trainable else tensors
        # Of a sharded tensor only this rank's part is read, or it would wait for the others.
        own = (x.to_local() if hasattr(x, "to_local") else x for x in some)
        flat = (x.detach().flatten() for x in own)
        return [tuple(x[:: len(x) // _NUMBERS + 1].tolist()) for x in flat]
    except Exception:  # sharded or offloaded weights may not be there to be read
        return []


def _rows(data: Any) -> list[Any]:
    """Reading a row may draw random numbers, which must not change the script's result."""
    torch, numpy = sys.modules.get("torch"), sys.modules["numpy"]
    states = random.getstate(), numpy.random.get_state(), torch and torch.get_rng_state()
    try:
        rows = getattr(data, "iloc", data)  # of a pandas table
        return [_plain(rows[at]) for at in range(0, len(data), len(data) // _ROWS + 1)]
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


def _plain(row: Any) -> Any:
    if isinstance(row, Mapping):
        return {name: _plain(value) for name, value in row.items()}
    if isinstance(row, (list, tuple)):
        return [_plain(value) for value in row]
    row = row if hasattr(row, "tolist") or not hasattr(row, "numpy") else row.numpy()  # TensorFlow
    return repr(row.tolist()) if hasattr(row, "tolist") else row  # as text, NaN equals NaN
