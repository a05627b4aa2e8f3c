"""Knows which file locks the process holds. What it does under one, it means to share."""

from __future__ import annotations

import fcntl
import os
import posix

from hpd.trial.files import paths
from hpd.trial.files.ledger import stamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: The path of each descriptor that has been locked. It may have been closed since.
held: dict[int, str] = {}


def noting(
    original: Callable[..., None], shared_path: Callable[[str], str | None]
) -> Callable[..., None]:
    """For `fcntl.flock` and `fcntl.lockf`. `shared_path` says what a trial's own version is of."""

    def lock(file: Any, operation: int, *rest: Any) -> None:
        fd = file if isinstance(file, int) else file.fileno()
        shared = shared_path(_path_of(fd))
        if shared and not posix.fstat(fd).st_size and stamp(shared).split(",")[1:2] == ["0"]:
            # It is a lock file, whatever its name, and a lock on a copy would keep nobody out.
            posix.dup2(real := posix.open(shared, os.O_RDWR), fd, os.get_inheritable(fd))
            posix.close(real)
        original(file, operation, *rest)
        if operation & fcntl.LOCK_UN:
            held.pop(fd, None)
        else:
            held[fd] = _path_of(fd)

    return lock


def guards(path: str) -> bool:
    """Whether a lock lies beside it, or is named after it. A model is never meant to be shared."""
    for fd, lock in list(held.items()):
        if _path_of(fd) != lock:
            held.pop(fd, None)
        elif os.path.dirname(lock) == os.path.dirname(path) or path.startswith(_stem(lock)):
            return not paths.is_model(path)
    return False


def _stem(lock: str) -> str:
    return os.path.splitext(lock)[0] + "/"


def _path_of(fd: int) -> str:
    try:
        return posix.readlink(f"/proc/self/fd/{fd}")
    except OSError:
        return ""
