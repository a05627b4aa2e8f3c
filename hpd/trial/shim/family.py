"""Finds and signals the descendants of this process."""

from __future__ import annotations

import contextlib
import os

from hpd.trial.process import stat_fields


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, IndexError):  # it ended meanwhile
            children.setdefault(int(stat_fields(pid)[4]), []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:  # grows as it is walked
        found += children.pop(pid, [])
    return found


def signal_all(number: int) -> None:
    for pid in descendants():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
