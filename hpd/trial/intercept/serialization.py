"""Turns a script's values into plain data and back. Nothing is pickled, imported or called.

A class or a function goes by its name, and Optuna's records by their fields. Any other object
becomes a stand-in that shows its text.
"""

from __future__ import annotations

import contextlib
import datetime
import enum
import pathlib
import re
import sys
from typing import Any

_LARGEST_ARRAY = 2**22  # bytes
_DEEPEST = 20
_RECORDS = ("optuna.distributions", "optuna.trial._frozen", "optuna.study._frozen")
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class StandIn:
    def __init__(self, text: str, place: int = 0) -> None:
        self.text, self.place = text, place  # the place tells apart choices that read the same

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StandIn) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.text)


def encode(value: Any, depth: int = 0, place: int = 0) -> Any:
    """Scalars stand for themselves, and all else is a list that begins with its kind."""
    kind, numpy = type(value), sys.modules.get("numpy")
    if value is None or kind in (bool, float, str, bytes):
        return value
    if kind is int:
        return value if abs(value) < 2**63 else ["int", hex(value)]
    if isinstance(value, enum.Enum) and _find(_name(kind)) is kind:
        return ["named", *_name(kind), value.name]
    if numpy and isinstance(value, (numpy.generic, numpy.ndarray)):
        if value.dtype.kind in "biufcU" and value.nbytes <= _LARGEST_ARRAY:
            shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
            return ["numpy", value.dtype.str, shape, value.tobytes()]
    elif isinstance(value, dict) and depth < _DEEPEST:
        pairs = ["dict", *(encode(x, depth + 1) for pair in value.items() for x in pair)]
        return pairs if kind is dict else ["like", pairs]
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection) and depth < _DEEPEST:
            items = [name, *(encode(x, depth + 1, at) for at, x in enumerate(value))]
            return items if kind is collection else ["like", items]
    for scalar in (int, float, str):
        if isinstance(value, scalar):
            return encode(scalar(value))
    if kind is datetime.datetime:
        return ["time", value.isoformat()]
    if isinstance(value, pathlib.PurePath):
        return ["path", str(value)]
    if isinstance(value, StandIn):
        return ["other", value.text, value.place]
    if kind.__name__ == "Tensor" and value.numel() <= 1000:
        return ["like", encode(value.tolist(), depth)]
    if kind.__module__ in _RECORDS:
        return ["record", _name(kind), encode(vars(value), depth + 1)]
    if _find(_name(value)) is value:
        return ["named", *_name(value)]
    return ["other", text_of(value), place]


def decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    kind, *parts = data
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](map(decode, parts))
    if kind == "dict":
        return dict(zip(map(decode, parts[::2]), map(decode, parts[1::2])))
    if kind == "like":
        return decode(parts[0])
    if kind == "record" and parts[0][0] in _RECORDS:
        record = object.__new__(_find(parts[0]))
        vars(record).update(decode(parts[1]))
        return record
    if kind == "int":
        return int(parts[0], 16)
    if kind == "time":
        return datetime.datetime.fromisoformat(parts[0])
    if kind == "path":
        return pathlib.Path(parts[0])
    if kind == "numpy" and "numpy" in sys.modules:
        flat = sys.modules["numpy"].frombuffer(parts[2], parts[0]).copy()
        return flat[0] if parts[1] is None else flat.reshape(parts[1])
    if kind == "named" and (found := _find(parts)) is not None:
        return found
    return StandIn(*parts) if kind == "other" else StandIn(".".join(map(str, parts[:3])))


def is_whole(data: Any) -> bool:
    """Whether it decodes to what it was, with no stand-in or mere likeness in it."""
    if not isinstance(data, list):
        return True
    if data[0] in (*_COLLECTIONS, "dict", "record"):
        return all(map(is_whole, data[1 + (data[0] == "record") :]))
    return data[0] not in ("other", "like")


def from_numpy(value: Any) -> Any:
    return value.item() if type(value).__module__ == "numpy" and value.size == 1 else value


def text_of(value: object) -> str:
    """Without addresses, which differ from one run to the next."""
    with contextlib.suppress(Exception):
        return re.sub(r" at 0x[0-9a-f]+", "", repr(value))[:500]
    return f"<{type(value).__name__}>"


def encode_error(error: BaseException) -> list[Any]:
    names = [_name(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)]
    arguments = encode(error.args)
    if not is_whole(arguments):
        arguments = encode((str(error),))
    return [type(error).__name__, names, arguments]


def decode_error(data: list[Any]) -> Exception:
    """Of the same class if this run has it, or else of a namesake of its nearest base."""
    title, names, arguments = data
    bases = [x for x in map(_find, names) if isinstance(x, type) and issubclass(x, Exception)]
    base = bases[0] if bases else Exception
    kind: Any = base if base.__name__ == title else type(title, (base,), {})
    try:
        error: Exception = kind.__new__(kind)
    except Exception:
        error = type(title, (Exception,), {})()
    error.args = decode(arguments)
    return error


def _name(value: Any) -> list[str]:
    with contextlib.suppress(Exception):
        if type(value).__name__ == "dtype" and type(value).__module__ == "torch":
            return str(value).split(".")
        name = getattr(value, "__qualname__", None) or value.__name__
        return [str(value.__module__), *str(name).split(".")]
    return [""]


def _find(name: list[str]) -> Any:
    found = sys.modules.get(name[0])
    for part in name[1:]:
        found = getattr(found, part, None)
    return found
