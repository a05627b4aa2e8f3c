"""Looks for anything that imports left behind which would not survive a fork, or be shared."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import resource
import signal
import stat
import sys
import time
from typing import Any

from hpd.trial.forkserver import Unsafe

_CUDA_NOT_INITIALIZED = 3
_HARMLESS_THREADS = {"jemalloc_bg_thd"}  # the allocator sets itself right in a child


def open_files() -> dict[int, str]:
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own descriptor
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def settings() -> dict[str, object]:
    """What each trial is given afresh from its submitter."""
    os.umask(mask := os.umask(0))
    kinds = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    limits = list(map(resource.getrlimit, kinds))
    return {"the directory": os.getcwd(), "the umask": mask, "a resource limit": limits}


def check(files_before: dict[int, str], settings_before: dict[str, object]) -> None:
    for name, value in settings().items():
        if value != settings_before[name]:
            raise Unsafe(f"an import changes {name}")
    if _cuda_is_initialised():
        raise Unsafe("an import initialises CUDA")
    if len(sys._current_frames()) > 1:
        raise Unsafe("an import starts a thread")
    for fd, name in open_files().items():
        # Devices such as /dev/urandom have no position for trials to fight over.
        if files_before.get(fd) != name and not stat.S_ISCHR(os.fstat(fd).st_mode):
            raise Unsafe(f"an import keeps {name} open")
    with contextlib.suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        raise Unsafe("an import starts a process")
    if any(signal.getitimer(signal.ITIMER_REAL)):
        raise Unsafe("an import sets an alarm")
    _rehearse_fork()


def is_held(word: str) -> bool:
    """Whether any object refers to text that has this word in it."""
    wanted: dict[type, Any] = {str: word, bytes: word.encode()}
    level, seen = gc.get_objects(), {id(wanted)}
    while level:
        parts, level = gc.get_referents(*level), []
        for part in parts:
            kind = type(part)
            if kind is str or kind is bytes:
                if wanted[kind] in part:
                    return True
            elif (kind is dict or kind is tuple) and not (gc.is_tracked(part) or id(part) in seen):
                seen.add(id(part))
                level.append(part)
    return False


def _cuda_is_initialised() -> bool:
    """Asks the driver itself, so it holds for any library. The call does not initialise it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)
    except (OSError, AttributeError):
        return False


def _rehearse_fork() -> None:
    """Pools that expect forks, as OpenBLAS's does, stop their threads now. Any other would hang a
    child that waits for it, as OpenMP's does."""
    if _foreign_threads():
        child = os.fork()
        if child == 0:
            os._exit(0)
        os.waitpid(child, 0)
    for _ in range(100):  # a joined thread stays listed for a moment
        if not _foreign_threads():
            return
        time.sleep(0.002)
    raise Unsafe("an import computes on a thread pool")


def _foreign_threads() -> bool:
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as file:
            if int(task) != os.getpid() and file.read().strip() not in _HARMLESS_THREADS:
                return True
    return False
