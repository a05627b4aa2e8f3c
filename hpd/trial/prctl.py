"""Linux's controls over the current process that the standard library lacks."""

from __future__ import annotations

import ctypes
import os
import signal
import struct
import sys
from collections.abc import Mapping, Sequence

libc = ctypes.CDLL(None)
libc.sbrk.restype = libc.malloc.restype = ctypes.c_void_p

_SET_PDEATHSIG, _SET_MM, _SET_MM_MAP, _SET_CHILD_SUBREAPER = 1, 35, 14, 36
_ZERO = ctypes.c_ulong(0)
_FILE_NAMES = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
_layout: list[int] = []  # addresses, as `show_as` last gave them


def adopt_orphans() -> None:
    """Descendants whose parents die become our children, even after `setsid`."""
    if not _prctl(_SET_CHILD_SUBREAPER, 1):
        raise OSError("this kernel does not support child subreapers")


def die_with_parent(enabled: bool = True) -> None:
    _prctl(_SET_PDEATHSIG, signal.SIGKILL if enabled else 0)


def show_as(argv: Sequence[str], env: Mapping[bytes, bytes] | None = None) -> None:
    """Sets what `ps` and /proc show, so that `pkill -f train.py` finds trials and nothing else.
    Without `env`, the variables stay as they are shown.

    Where the kernel refuses (it needs CONFIG_CHECKPOINT_RESTORE), the old text stays.
    """
    if not _layout:
        stat = stat_fields(os.getpid())
        _layout.extend(map(int, [*stat[26:28], *stat[45:48], b"0", stat[28], *stat[48:52]]))
    _layout[7:9] = _place("\0".join([*argv, ""]).encode(*_FILE_NAMES))
    if env is not None:
        _layout[9:11] = _place(b"\0".join([*map(b"=".join, env.items()), b""]))
    _layout[5] = libc.sbrk(_ZERO)
    # struct prctl_mm_map, which keeps the auxiliary vector and the executable
    layout = struct.pack("11QPIi", *_layout, 0, 0, -1)
    libc.prctl(_SET_MM, ctypes.c_ulong(_SET_MM_MAP), layout, ctypes.c_ulong(len(layout)), _ZERO)


def _place(text: bytes) -> tuple[int, int]:
    """It is never freed, as `ps` may be reading it at any time."""
    start = libc.malloc(ctypes.c_size_t(len(text) + 1))
    ctypes.memmove(start, text, len(text))
    return start, start + len(text)


def stat_fields(pid: int) -> list[bytes]:
    """/proc/PID/stat, indexed by the field numbers of proc(5), from 3."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return [b""] * 3 + file.read().rpartition(b")")[2].split()


def _prctl(option: int, value: int) -> bool:
    return not libc.prctl(option, ctypes.c_ulong(value), _ZERO, _ZERO, _ZERO)
