"""Keeps a script that sets CUDA_VISIBLE_DEVICES on the cards that it was leased."""

from __future__ import annotations

import os
from typing import Any

_NAME = "CUDA_VISIBLE_DEVICES"


def confine() -> None:
    """Mends what a shell script has set, and whatever this process sets from now on."""
    environ: Any = type(os.environ)
    put, given_at_start = environ.__setitem__, os.environ["HPD_GPUS"]

    def put_within_lease(self: Any, name: Any, value: Any) -> None:
        is_text = isinstance(name, str)
        if name == (_NAME if is_text else _NAME.encode()) and isinstance(value, type(name)):
            asked, leased = (
                os.fsdecode(value),
                os.environ.get("HPD_GPUS", given_at_start).split(","),
            )
            if (given := within(leased, asked)) != asked:
                _tell(asked)
                value = given if is_text else os.fsencode(given)
        put(self, name, value)

    environ.__setitem__ = put_within_lease
    os.environ[_NAME] = os.environ.get(_NAME, given_at_start)


def within(leased: list[str], asked: str) -> str:
    """Cards that are not its own are counted among those that are. It may always hide some."""
    words = [word.strip() for word in asked.split(",")]
    named = 0
    while named < len(words) and (words[named].isdigit() or words[named][:4] in ("GPU-", "MIG-")):
        named += 1  # CUDA reads no further than a word such as -1
    if set(words[:named]) <= set(leased) and asked != os.environ.get("LOCAL_RANK"):
        return asked
    if named >= len(leased):
        return ",".join(leased)
    first = int(words[0]) if words[0].isdigit() else 0
    return ",".join(leased[(first + at) % len(leased)] for at in range(named))


def _tell(asked: str) -> None:
    from hpd.trial import channel

    text = (
        f"The script sets {_NAME}={asked}. Each trial runs on the cards that it was leased "
        "instead. To choose how many, submit with --gpus; to choose which, use `hpd start --gpus`."
    )
    channel.note("devices", text)
