"""Reaches the disk and the shim without going through the wrappers of `open` and `os`."""

from __future__ import annotations

import _thread
import io
import os
import posix
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: Seconds by which the clock that sets files' times may lag.
CLOCK_LAG = 0.02
_LARGEST_TABLE = 2**26
_open = io.open  # before it is wrapped
#: The threads that are inside a `bypassed` block.
bypassing: set[int] = set()


class bypassed:
    """In this block, the wrappers pass this thread's calls straight through."""

    def __enter__(self) -> None:
        self._is_outermost = _thread.get_ident() not in bypassing
        bypassing.add(_thread.get_ident())

    def __exit__(self, *_: object) -> None:
        if self._is_outermost:
            bypassing.discard(_thread.get_ident())


def exists(path: str) -> bool:
    return posix.access(path, os.F_OK, follow_symlinks=False)


def lstat(path: str) -> os.stat_result | None:
    try:
        return posix.lstat(path)
    except (OSError, ValueError):
        return None


def file_type(path: str) -> int | None:
    return stat.S_IFMT(status.st_mode) if (status := lstat(path)) else None


def is_empty(path: str) -> bool:
    return (status := lstat(path)) is not None and not status.st_size


def names_in(folder: str) -> list[str]:
    try:
        return posix.listdir(folder)
    except OSError:
        return []


def link_at(path: str) -> str | None:
    try:
        return posix.readlink(path)
    except OSError:
        return None


def real_path(path: str) -> str:
    """Does what `os.path.realpath` does for an absolute path."""
    try:
        fd = posix.open(path, os.O_PATH)
    except OSError:
        folder, name = os.path.split(path.rstrip("/"))
        return os.path.normpath(os.path.join(real_path(folder), name)) if folder and name else path
    try:
        return posix.readlink(f"/proc/self/fd/{fd}")
    finally:
        posix.close(fd)


def is_open_for_writing(pid: int, path: str) -> bool:
    links = [f"/proc/{pid}/fd/{fd}" for fd in names_in(f"/proc/{pid}/fd")]
    statuses = [lstat(link) for link in links if link_at(link) == path]
    return any(x and x.st_mode & stat.S_IWUSR for x in statuses)


def read_small(path: str, limit: int) -> bytes | None:
    """Returns None if it is larger than that, unreadable, or no regular file."""
    try:
        status = posix.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            return None
        with _open(path, "rb") as file:
            return file.read(posix.fstat(file.fileno()).st_size)  # it may have just been replaced
    except (OSError, ValueError):
        return None


def read_table(path: str) -> bytes:
    return read_small(path, _LARGEST_TABLE) or b""


def make_parents(path: str) -> None:
    folder = path.rpartition("/")[0]
    if folder and not exists(folder):
        make_parents(folder)
        try:
            posix.mkdir(folder)
        except FileExistsError:
            return


def write(path: str, data: bytes) -> None:
    make_parents(path)
    with open(posix.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666), "wb") as file:
        file.write(data)


def write_records(fd: int, *records: str) -> None:
    """Each has a NUL at both ends, so that one which a power cut has torn spoils no other."""
    data = os.fsencode("\0".join(["", *records, ""]))
    while data:
        data = data[posix.write(fd, data) :]


def read_records(fd: int, offset: int) -> tuple[list[str], int]:
    """Returns the whole records from that offset on, and the offset at which they end."""
    data = bytearray()
    while chunk := posix.pread(fd, 2**16, offset + len(data)):
        data += chunk
    size = data.rfind(0) + 1
    return [x for x in os.fsdecode(bytes(data[:size])).split("\0") if x], offset + size


def spelt_as(given: Any, path: str) -> str | bytes:
    """Returns the path as bytes if the script gave bytes."""
    return os.fsencode(path) if isinstance(os.fspath(given), bytes) else path


def tell_shim(message: Callable[[Any], Any], waits: bool = False) -> bool:
    """`message` makes one from hpd.trial.wire, which a process loads only once it needs to."""
    try:
        from hpd.trial import channel, wire

        return (channel.ask if waits else channel.tell)(message(wire))
    except Exception:  # the script may have shadowed a module that the channel needs
        return False
