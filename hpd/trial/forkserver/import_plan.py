"""A study's plan: the libraries that one trial went on to import, which its templates then do.

The first trial to end writes it. After that it only gets shorter. An empty file says that nothing
was worth learning.
"""

from __future__ import annotations

import marshal
import os
import posix
from typing import Any, NamedTuple

from hpd.trial.files.unwrapped import lstat, read_small, write

_LARGEST = 2**24
#: Changes to the environment, in which None deletes a variable.
Variables = dict[bytes, Any]


class Step(NamedTuple):
    """An import that was no part of another library's, with what the script had set up for it."""

    name: str
    variables: Variables  # since the trial began
    path: list[str]  # of `sys`, with NUL for the environment's folder
    is_logging: bool  # the root logger has a handler, which libraries ask before they add theirs


def path(inputs: str) -> str:
    """It belongs to one state of the study's inputs."""
    return f"{inputs}.imports" if inputs else ""


def size(plan: str) -> int:
    """Negative while there is none."""
    status = lstat(plan)
    return status.st_size if status else -1


def read(plan: str) -> tuple[list[Step], str | None]:
    """With the steps comes a note for the user, if slow ones have been left out."""
    try:
        steps, advice = marshal.loads(read_small(plan, _LARGEST) or b"")
        return [Step(*step) for step in steps], advice
    except (EOFError, ValueError, TypeError):  # a power cut may have torn it
        return [], None


def publish(plan: str, steps: list[Step], advice: str | None, replaces: bool = False) -> None:
    new = f"{plan}.{os.getpid()}"
    write(new, marshal.dumps((list(map(tuple, steps)), advice)) if steps or advice else b"")
    if replaces or size(plan) < 0:
        posix.rename(new, plan)
    else:
        posix.unlink(new)


def cut(plan: str, count: int, why: str) -> None:
    """Keeps so many steps."""
    steps, _ = read(plan)
    if count < len(steps) or not steps:
        publish(plan, steps[:count], advice_on([x.name for x in steps[count:]], why), True)


def advice_on(left_out: list[str], why: str) -> str | None:
    libraries = list(dict.fromkeys(name.partition(".")[0] for name in left_out))
    names = left_out[:1] + libraries[1:5]
    return f"Each trial imports {', '.join(names)} by itself, as {why}." if names else None
