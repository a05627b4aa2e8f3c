"""The options of a submission, which the command line and Python read by the same rules."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypedDict

import click

from hpd.protocol.errors import Refusal
from hpd.protocol.units import parse_duration, parse_size

_WHOLE = 2**31


class Options(TypedDict, total=False):
    """The keyword arguments of `submit` and `dry_run`. None is the same as leaving one out."""

    name: str | None
    gpus: int | None
    ranks: int | None
    gpu_memory: str | None
    cpus: float | None
    memory: str | None
    max_concurrent: int | None
    priority: int | None
    timeout: float | str | None
    stall_timeout: float | str | None
    warm_start: bool | None
    intercept: bool | None
    on_end: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


def _whole(low: int, high: int) -> Callable[[str], Any]:
    """As a function, so that the help doesn't show bounds that nobody meets."""

    def read(text: str) -> int:
        try:
            number = int(text)
        except ValueError:
            raise ValueError(f"{text!r} is not a valid integer. Give a whole number.") from None
        if not low <= number <= high:
            limit = f"at least {low}" if number < low else f"at most {high}"
            raise ValueError(f"{number} is out of range. Give {limit}.")
        return number

    return read


def _size_or(*words: str) -> Callable[[str], int | str]:
    return lambda text: text.lower() if text.lower() in words else parse_size(text)


def _patience(text: str) -> float:
    return math.inf if text.lower() == "off" else parse_duration(text)


def _cores(text: str) -> float:
    if not 0.001 <= float(text) < math.inf:
        raise ValueError(f"{text} is not a number of cores. Give one above 0.")
    return float(text)


TYPES: dict[str, Any] = {
    "name": click.STRING,
    "gpus": _whole(0, _WHOLE),
    "ranks": _whole(1, 1024),
    "gpu_memory": _size_or("auto", "exclusive"),
    "cpus": _cores,
    "memory": _size_or("auto"),
    "max_concurrent": _whole(1, _WHOLE),
    "priority": _whole(-_WHOLE, _WHOLE),
    "timeout": parse_duration,
    "stall_timeout": _patience,
    "warm_start": click.BOOL,
    "intercept": click.BOOL,
    "on_end": click.STRING,
}


def read_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Python's values are read as if they had been typed, so 1.5 GPUs are refused, not rounded."""
    settings: dict[str, Any] = {}
    for name, value in given.items():
        if name not in TYPES:
            raise Refusal(f"There is no option {name!r}. {_instead_of(name)}")
        if name == "on_end" and value is not None:
            settings[name] = value  # it may be a list, and is read as a study file's is
        elif value is not None:
            try:
                settings[name] = TYPES[name](str(value))
            except (ValueError, click.BadParameter) as error:
                raise Refusal(f"Invalid value for {name}: {error}") from None
    return settings


def _instead_of(name: str) -> str:
    if name == "wait":
        return "Call .wait() on the study that submit() returns."
    if name == "dry_run":
        return "Call hpctl.dry_run() instead."
    if close := get_close_matches(name, TYPES, 1, 0.75):
        return f"Did you mean {close[0]}?"
    return f"A study's other keys go in its file or dict. The options are {', '.join(TYPES)}."
