"""Reaches the disk, and the shim, without going through the wrappers."""

from __future__ import annotations

import os
import posix
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LARGEST_TABLE = 2**26


def holds_open(pid: int, path: str) -> bool:
    try:
        fds = posix.listdir(f"/proc/{pid}/fd")
    except OSError:
        return False
    return any(link_at(f"/proc/{pid}/fd/{fd}") == path and _writes(pid, fd) for fd in fds)


def _writes(pid: int, fd: str) -> bool:
    try:
        return bool(posix.lstat(f"/proc/{pid}/fd/{fd}").st_mode & stat.S_IWUSR)
    except OSError:
        return False


def exists(path: str) -> bool:
    return posix.access(path, os.F_OK, follow_symlinks=False)


def link_at(path: str) -> str | None:
    try:
        return posix.readlink(path)
    except OSError:
        return None


def read_table(path: str) -> bytes:
    """Empty if it is missing, or too large for one."""
    try:
        fd = posix.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
    except OSError:
        return b""
    try:
        status = posix.fstat(fd)
        is_fit = stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_TABLE
        return posix.read(fd, status.st_size) if is_fit else b""
    finally:
        posix.close(fd)


def make_way(place: str) -> None:
    folder = place.rpartition("/")[0]
    if not exists(folder):
        make_way(folder)
        try:
            posix.mkdir(folder)
        except FileExistsError:
            return


def write(place: str, data: bytes) -> None:
    make_way(place)
    with open(posix.open(place, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666), "wb") as file:
        file.write(data)


def spelt_as(given: Any, path: str) -> str | bytes:
    return os.fsencode(path) if isinstance(os.fspath(given), bytes) else path


def tell_shim(kind: str, **fields: Any) -> bool:
    try:
        from hpd.trial import channel

        return channel.send(kind, **fields)
    except Exception:  # the script may have shadowed a module that the channel needs
        return False
