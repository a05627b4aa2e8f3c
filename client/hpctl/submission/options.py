"""Reads the options of a submission, from the command line or from Python, as study-file keys."""

import os
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypedDict, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from hpctl.studyfile.keys import Field, blocks, fields_of, read_value
from hpctl.studyfile.node import Node, Place, Source
from hpd.protocol.errors import Refusal
from hpd.protocol.spec import Key, Objective, StudySpec

_S = TypeVar("_S", bound=Struct)


class Options(TypedDict, total=False):
    """The keyword arguments of `submit` and `dry_run`. None is the same as leaving one out."""

    intercept: bool | None
    isolate: bool | None
    goal: str | None
    # Type checkers can't follow the keys' declarations, so scripts/study-keys writes the rest.
    name: str | None
    max_concurrent: int | None
    priority: int | None
    timeout: float | str | None
    stall_timeout: float | str | None
    warm_start: bool | None
    on_end: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
    gpus: int | None
    gpu_memory: str | None
    cpus: float | None
    memory: str | None
    ranks: int | None


#: The keys that are also options.
OPTIONS = {
    name: field
    for block in [StudySpec, *blocks().values()]
    for name, field in fields_of(block).items()
    if field.key.is_option
}
_FIELDS = OPTIONS | dict.fromkeys(("intercept", "isolate"), Field(Key(""), "boolean"))
_FIELDS["goal"] = fields_of(Objective)["goal"]


def read_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Values are read as if they had been typed, so 1.5 GPUs are refused, not rounded."""
    if unknown := next((name for name in given if name not in _FIELDS), None):
        raise Refusal(f"There is no option {unknown!r}. {_instead_of(unknown)}")
    options = {name: value for name, value in given.items() if value is not None}
    for name, value in options.items():
        if _FIELDS[name].syntax != "command":  # that is read with the request, as it may give notes
            options[name] = read_value(_FIELDS[name], Node(Place(Source(name)), str(value)))
    return options


def with_options(block: _S, options: Mapping[str, Any]) -> _S:
    """A copy of a spec, or of a Struct within it, in which the options override their keys."""
    changes = {}
    for name, field in fields_of(type(block)).items():
        if field.key.is_option and name in options:
            changes[field.attribute] = options[name]
        elif field.block and isinstance(inner := getattr(block, field.attribute), field.block):
            changes[field.attribute] = with_options(inner, options)
    return replace(block, **changes)


def _instead_of(name: str) -> str:
    if name == "wait":
        return "Call .wait() on the study that submit() returns."
    if name == "dry_run":
        return "Call hpctl.dry_run() instead."
    if close := get_close_matches(name, _FIELDS, 1, 0.75):
        return f"Did you mean {close[0]}?"
    return f"A study's other keys go in its file or dict. The options are {', '.join(_FIELDS)}."
