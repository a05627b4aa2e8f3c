"""Finds the cores and RAM that this process may use, by its affinity and its cgroups."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def cores(root: Path = Path("/")) -> int:
    limits = [len(os.sched_getaffinity(0))]
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdigit():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return min(limits)


def memory(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().total]
    for group in _cgroups(root, "memory"):
        words = _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / x for x in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
