"""Rebuilds each message that a shim receives, so that nothing unreadable gets into its journal.

An annotation in hpd.trial.wire is evaluated with a `_Check` in place of each type. The result is a
function that makes a value fit that annotation, or raises one of `GARBLED`.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from hpd.trial import wire
from hpd.trial.structs import Message, Row

#: What a message of the wrong shape raises.
GARBLED = (ValueError, TypeError, KeyError, AttributeError, OverflowError)
_Fit = Callable[[Any], Any]


def validate(received: Any) -> Message | None:
    """Gives None for a kind that this shim does not know, as a newer daemon may send."""
    kind = wire.KINDS.get(received["type"])
    return _rebuild(kind, received) if kind else None


def _rebuild(kind: Any, received: Any) -> Any:
    fields = _fields(kind)
    if issubclass(kind, Row):
        return kind(*[fit(value) for (_, fit, _), value in zip(fields, received)])
    return kind(
        **{x: fit(received[x]) for x, fit, is_needed in fields if is_needed or x in received}
    )


@functools.cache
def _fields(kind: Any) -> list[tuple[str, _Fit, bool]]:
    """Each field's name and check, and whether it must be given."""
    return [(x, _evaluate(text).fit, x not in kind.defaults) for x, text in kind.fields.items()]


class _Check:
    """Stands for a type in an annotation."""

    def __init__(self, fit: _Fit) -> None:
        self.fit = fit

    def __or__(self, other: _Check | None) -> _Check:
        """The only unions are `X | None`, and a number or else a word."""
        if other is None:
            return _Check(lambda value: None if value is None else self.fit(value))
        return _Check(lambda value: (other if isinstance(value, str) else self).fit(value))


class _Generic:
    """Stands for a type that takes arguments, which `fit` is given before the value."""

    def __init__(self, fit: Callable[[Any, Any], Any]) -> None:
        self._fit = fit

    def __getitem__(self, arguments: Any) -> _Check:
        return _Check(functools.partial(self._fit, arguments))


def _parameter(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name)[:200]: _parameter(x) for name, x in value.items()}
    return value if value is None or isinstance(value, (int, float)) else str(value)[:1000]


_TYPES: dict[str, _Check | _Generic] = {
    **{kind.__name__: _Check(kind) for kind in (bool, int, float, str)},
    "bytes": _Check(os.fsencode),
    "Count": _Check(lambda number: min(max(int(number), 0), 2**62)),
    "Cores": _Check(lambda number: max(0.001, float(number))),
    "Name": _Check(lambda text: str(text)[:200]),
    "Text": _Check(lambda text: str(text)[:2000]),
    "Path": _Check(lambda text: str(text)[:4096]),
    "Any": _Check(_parameter),
    "Message": _Check(validate),
    "Literal": _Generic(lambda words, word: words[words.index(word)]),
    "list": _Generic(lambda item, values: [item.fit(x) for x in values]),
    "dict": _Generic(lambda of, pairs: {of[0].fit(x): of[1].fit(y) for x, y in pairs.items()}),
}


class _Names(dict):  # type: ignore[type-arg]
    def __missing__(self, name: str) -> _Check:
        """Any other name in hpd.trial.wire is a record, or an alias that is written as text."""
        found = getattr(wire, name)
        return (
            _evaluate(found) if type(found) is str else _Check(functools.partial(_rebuild, found))
        )


def _evaluate(annotation: str) -> _Check:
    check: _Check = eval(annotation, {}, _Names(_TYPES))
    return check
