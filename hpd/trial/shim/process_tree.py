"""Finds, measures and signals the descendants of a process. One that has gone reads as empty."""

from __future__ import annotations

import contextlib
import os
import re

from hpd.trial.prctl import stat_fields
from hpd.trial.timeout_clock import uptime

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
    return [pid for pid in descendants() if int(_stat(pid)[4]) == os.getpid()]


def stopped(pids: list[int]) -> list[int]:
    """Those that a signal or a debugger has stopped."""
    return [pid for pid in pids if _stat(pid)[3] in (b"T", b"t")]


def age(pid: int) -> float:
    return uptime() - int(_stat(pid)[22]) / _TICKS


def name(pid: int) -> str:
    return _read(pid, "comm").strip()


def signal_all(number: int, only_if_handled: bool = False) -> None:
    for pid in descendants():
        with contextlib.suppress(OSError):
            if not only_if_handled or _handles(pid, number):
                os.kill(pid, number)


def cpu_seconds(pids: list[int]) -> float:
    """Their CPU time, with that of the children that they have waited for."""
    return sum(int(ticks) for pid in pids for ticks in _stat(pid)[14:18]) / _TICKS


def words(pid: int) -> list[str]:
    """The words of its command."""
    return _read(pid, "cmdline").split("\0")


def sleeps(pid: int) -> int:
    """How often its main thread has gone to sleep."""
    return _total("voluntary_ctxt_switches", _read(pid, "status"))


def bytes_written(pid: int) -> int | None:
    text = _read(pid, "io")
    return _total("wchar", text) if text else None


def ram(pids: list[int]) -> int:
    """Their fair share of the pages that only swap could free. Mapped files don't count."""
    texts = [_read(pid, "smaps_rollup") for pid in pids]
    return 1024 * sum(_total("Pss_Anon|Pss_Shmem" if "Pss_Anon" in x else "Pss", x) for x in texts)


def added_ram(pids: list[int]) -> int:
    """What they hold beyond the pages that they were forked with, as this process was."""
    private = sum(_total("Private_Dirty", _read(pid, "smaps_rollup")) for pid in pids)
    return max(1024 * private, ram(pids) - len(pids) * ram([os.getpid()]))


def resident() -> int:
    return 1024 * _total("VmRSS", _read(os.getpid(), "status"))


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


def _total(keys: str, text: str) -> int:
    """Adds up the lines of a file in /proc that have one of these keys."""
    return sum(map(int, re.findall(rf"^(?:{keys}):\s*(\d+)", text, re.M)))


def _stat(pid: int) -> list[bytes]:
    with contextlib.suppress(OSError):
        if (fields := stat_fields(pid))[3:]:
            return fields
    return [b"0"] * 52


def _children(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        threads = os.listdir(f"/proc/{pid}/task")
        return [int(x) for thread in threads for x in _read(pid, f"task/{thread}/children").split()]
    return []


def _by_parent() -> dict[int, list[int]]:
    """This serves on kernels that don't list a process's children."""
    found: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        found.setdefault(int(_stat(pid)[4]), []).append(pid)
    return found


def _read(pid: int, name: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read().decode("latin-1")
    return ""
