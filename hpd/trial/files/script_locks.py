"""Tracks the file locks that the process holds. What a script does under one, it means to share."""

from __future__ import annotations

import fcntl
import os
import posix

from hpd.trial.files import path_classification
from hpd.trial.files.unwrapped import is_empty, link_at

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: The path of each descriptor that has been locked. It may have been closed since.
held: dict[int, str] = {}


def wrap(original: Callable[..., None], path_of_version: Callable[[str], str | None]) -> Any:
    """Wraps `flock` or `lockf`. `path_of_version` gives the path that a private version is of."""

    def lock(file: Any, operation: int, *rest: Any) -> None:
        fd = file if isinstance(file, int) else file.fileno()
        shared = path_of_version(_path_of(fd))
        if shared and not posix.fstat(fd).st_size and is_empty(shared):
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
    """Whether a held lock lies beside it, or is named after its folder. No model is ever shared."""
    for fd, lock in list(held.items()):
        is_beside = os.path.dirname(lock) == os.path.dirname(path)
        if _path_of(fd) != lock:
            held.pop(fd, None)
        elif is_beside or path.startswith(os.path.splitext(lock)[0] + "/"):
            return not path_classification.is_model(path)
    return False


def _path_of(fd: int) -> str:
    return link_at(f"/proc/self/fd/{fd}") or ""
