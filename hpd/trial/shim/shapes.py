"""Rebuilds what a trial sends, so that nothing unreadable gets into its journal."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any


def whole(number: Any) -> int:
    return min(max(int(number), 0), 2**62)


def _path(given: Any) -> str:
    return str(given)[:4096]


def params(given: Any) -> dict[str, Any]:
    plain = (bool, int, float, type(None))
    pairs = list(given.items())[:1000]
    return {
        str(name)[:200]: params(x)
        if isinstance(x, dict)
        else x
        if isinstance(x, plain)
        else str(x)[:1000]
        for name, x in pairs
    }


def _one_of(*words: str) -> Callable[[Any], str]:
    return lambda word: words[words.index(word)]


def _maybe(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else read(value)


def _each(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda values: [read(value) for value in values]


def origin(given: Any) -> tuple[int, str]:
    claim, label = given
    return whole(claim), str(label)[:100]


def _picks(given: Any) -> dict[str, Any]:
    rule = _one_of("min", "max", "mean", "last")
    return {str(name): rule(x) if isinstance(x, str) else float(x) for name, x in given.items()}


def _objective(given: Any) -> dict[str, str]:
    return {"name": str(given["name"]), "goal": _one_of("minimize", "maximize")(given["goal"])}


#: Entries that a trial may send, with what makes each field sound.
SHAPES: dict[str, dict[str, Callable[[Any], Any]]] = {
    "searching": {
        **dict.fromkeys(["search", "held", "ranks"], whole),
        **dict.fromkeys(["limit", "gpus", "at_once"], _maybe(whole)),
        **dict.fromkeys(["method", "cwd", "policy"], str),
        **dict.fromkeys(["continues", "is_command"], bool),
        "objectives": _each(_objective),
        "argv": _each(str),
        "env": lambda env: {os.fsencode(name): os.fsencode(x) for name, x in env.items()},
        "cpus": _maybe(lambda cpus: max(0.001, float(cpus))),
    },
    "wanted": {"serial": whole, "limit": _maybe(whole), "heard": _each(whole)},
    "returning": {},
    "checkpoint": {
        **dict.fromkeys(["twin", "needed"], _maybe(_path)),
        **dict.fromkeys(["resumable", "is_ours"], bool),
        "path": _path,
        "step": _maybe(whole),
        "size": whole,
        "siblings": _each(_path),
        "origin": origin,
    },
    "summary": {"picks": _picks, "origin": origin, "weights": _one_of("", "restored", "changed")},
    "fault": {
        "cause": _one_of("setup", "overruled", "crashed", "diverged"),
        "text": lambda text: str(text)[:2000],
    },
    "resumed": {"step": whole},
    "pausing": {"step": whole, "is_round": bool},
    "concluded": {
        "state": _one_of("completed", "pruned", "failed"),
        "values": _each(float),
        "reason": _maybe(lambda text: str(text)[:2000]),
        "expected": bool,
    },
}
