"""Finds, measures and signals the descendants of a process."""

from __future__ import annotations

import contextlib
import os
import re

from hpd.trial.clock import uptime
from hpd.trial.prctl import stat_fields

_TICKS = os.sysconf("SC_CLK_TCK")
_oom_kills, _oom_kills_at = 0, float("-inf")


def descendants(root: int | None = None) -> list[int]:
    own = os.getpid()
    root = root or own
    everyone = None if os.path.exists(f"/proc/{own}/task/{own}/children") else _by_parent()
    found = [root]
    for pid in found:  # grows as it is walked
        found += _children(pid) if everyone is None else everyone.pop(pid, [])
    return found[1:]


def children() -> list[int]:
    return [pid for pid in descendants() if _field(pid, 4) == b"%d" % os.getpid()]


def stopped(pids: list[int]) -> list[int]:
    """Those that a signal or a debugger has stopped."""
    return [pid for pid in pids if _field(pid, 3) in (b"T", b"t")]


def age(pid: int) -> float:
    return uptime() - int(_field(pid, 22) or 0) / _TICKS


def name(pid: int) -> str:
    with contextlib.suppress(OSError):
        return _read(pid, "comm").strip()
    return ""


def signal_all(number: int, only_if_handled: bool = False) -> None:
    for pid in descendants():
        with contextlib.suppress(OSError):
            if not only_if_handled or _handles(pid, number):
                os.kill(pid, number)


def cpu_seconds(pids: list[int]) -> float:
    """Their CPU time, with that of the children that they have waited for."""
    ticks = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            ticks += sum(map(int, stat_fields(pid)[14:18]))
    return ticks / _TICKS


def words(pid: int) -> list[str]:
    """The words of its command."""
    with contextlib.suppress(OSError):
        return _read(pid, "cmdline").split("\0")
    return []


def sleeps(pid: int) -> int:
    """How often its main thread has gone to sleep."""
    with contextlib.suppress(OSError):
        return sum(
            map(int, re.findall(r"^voluntary_ctxt_switches:\s*(\d+)", _read(pid, "status"), re.M))
        )
    return 0


def ram(pids: list[int]) -> int:
    """Their fair share of the pages that only swap could free. Mapped files don't count."""
    kib = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            text = _read(pid, "smaps_rollup")
            parts = re.findall(r"^Pss_(?:Anon|Shmem): *(\d+)", text, re.M)
            kib += sum(map(int, parts or re.findall(r"^Pss: *(\d+)", text, re.M)))
    return kib * 1024


def oom_kills(max_age: float = 0) -> int:
    """The count for the whole machine. Short trials share a reading, which is slow to take."""
    global _oom_kills, _oom_kills_at
    if uptime() - _oom_kills_at >= max_age:
        with contextlib.suppress(OSError), open("/proc/vmstat", "rb", buffering=0) as file:
            count = file.read(2**14).partition(b"\noom_kill ")[2].partition(b"\n")[0]
            _oom_kills, _oom_kills_at = int(count or 0), uptime()
    return _oom_kills


def _handles(pid: int, number: int) -> bool:
    handled = re.search(r"SigCgt:\s*(\w+)", _read(pid, "status"))
    return bool(handled and int(handled[1], 16) >> (number - 1) & 1)


def _field(pid: int, number: int) -> bytes:
    with contextlib.suppress(OSError, IndexError):
        return stat_fields(pid)[number]
    return b""


def _children(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(OSError):  # it ended meanwhile
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                found += map(int, _read(pid, f"task/{thread}/children").split())
    return found


def _by_parent() -> dict[int, list[int]]:
    """This serves on kernels that don't list a process's children."""
    found: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, IndexError):
            found.setdefault(int(stat_fields(pid)[4]), []).append(pid)
    return found


def _read(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read().decode("latin-1")
