"""The base classes of hpd.trial.wire, for interpreters that have no msgspec.

Nothing here calls `eval` or `namedtuple`. A trial may first import this as it exits, and either
would make Python forget that it is ending for a KeyboardInterrupt.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal


class _Fields:
    def __init_subclass__(cls, frozen: bool) -> None:
        #: The name and annotation of each field, in order.
        cls.fields = {**getattr(cls, "fields", {}), **getattr(cls, "__annotations__", {})}
        cls.defaults = {name: getattr(cls, name) for name in cls.fields if hasattr(cls, name)}


class Record(_Fields, frozen=True):
    """Travels as a map. A field that is not given is left out, and so has its default."""

    def __init__(self, *values: Any, **named: Any) -> None:
        if values:
            named.update(zip(self.fields, values))
        self.__dict__ = named

    def as_map(self) -> dict[str, Any]:
        return self.__dict__


class Message(Record, frozen=True):
    """A record whose map also has its `type`: the name of its class, in lower case."""

    def as_map(self) -> dict[str, Any]:
        return {"type": type(self).__name__.lower(), **self.__dict__}


class Row(_Fields, tuple, frozen=True):
    """Travels as an array. It can be hashed and ordered."""

    def __init_subclass__(cls, frozen: bool) -> None:
        super().__init_subclass__(frozen)
        for at, name in enumerate(cls.fields):
            setattr(cls, name, property(lambda self, at=at: self[at]))

    def __new__(cls, *values: Any) -> Any:
        if len(values) < len(cls.fields):
            values += tuple(cls.defaults.values())[len(values) :]
        return tuple.__new__(cls, values)


class Objective(Record, frozen=True):
    """The part of a study's `Objective` that a script can give."""

    name: str
    goal: Literal["minimize", "maximize"]
