"""Linux's controls over the current process that the standard library lacks."""

from __future__ import annotations

import ctypes
import os
import signal
import struct
from collections.abc import Mapping, Sequence

libc = ctypes.CDLL(None)
libc.sbrk.restype = libc.malloc.restype = ctypes.c_void_p

_SET_PDEATHSIG, _SET_MM, _SET_MM_MAP, _SET_CHILD_SUBREAPER = 1, 35, 14, 36


def adopt_orphans() -> None:
    """Descendants whose parents die become our children, even after `setsid`."""
    if not _prctl(_SET_CHILD_SUBREAPER, 1):
        raise OSError("this kernel does not support child subreapers")


def die_with_parent(enabled: bool = True) -> None:
    _prctl(_SET_PDEATHSIG, signal.SIGKILL if enabled else 0)


def show_as(argv: Sequence[str], env: Mapping[bytes, bytes]) -> None:
    """Sets what `ps` and /proc show, so that `pkill -f train.py` finds trials and nothing else.

    Where the kernel refuses (it needs CONFIG_CHECKPOINT_RESTORE), the old text stays.
    """
    words = b"".join(os.fsencode(word) + b"\0" for word in argv)
    text = words + b"".join(name + b"=" + value + b"\0" for name, value in env.items())
    start = libc.malloc(ctypes.c_size_t(len(text) + 1))  # the kernel reads it for good
    ctypes.memmove(start, text, len(text))
    stat = stat_fields(os.getpid())
    code, stack, data, heap = stat[26:28], stat[28], stat[45:47], stat[47]
    layout = struct.pack(
        "11QPIi",  # struct prctl_mm_map
        *map(int, [*code, *data, heap]),
        libc.sbrk(ctypes.c_long(0)),
        int(stack),
        *(start, start + len(words), start + len(words), start + len(text)),
        *(0, 0, -1),  # keep the auxiliary vector and the executable
    )
    buffer = ctypes.create_string_buffer(layout)
    _prctl(_SET_MM, _SET_MM_MAP, ctypes.addressof(buffer), len(layout))


def stat_fields(pid: int) -> list[bytes]:
    """/proc/PID/stat, indexed by the field numbers of proc(5), from 3."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return [b""] * 3 + file.read().rpartition(b")")[2].split()


def _prctl(option: int, *arguments: int) -> bool:
    padded = (*arguments, 0, 0, 0, 0)[:4]
    return bool(libc.prctl(option, *map(ctypes.c_ulong, padded)) == 0)
