"""Makes files outlast a power cut."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from itertools import islice

#: Past this many files, one sync of the whole file system is quicker than one for each.
_MOST_FILES = 100


def sync(path: str) -> None:
    """Syncs a file's content, or a folder's list of names. It passes over links and the like."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        mode = os.lstat(path).st_mode
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
            fd = os.open(path, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)


def sync_tree(folder: str) -> None:
    """Syncs all that is in the folder, and the folders above it."""
    folder = os.path.realpath(folder)
    paths = list(islice(_walk(folder), _MOST_FILES + 1))
    if len(paths) > _MOST_FILES:
        _sync_file_system(folder)
        return
    for path in paths:
        sync(path)
    sync_way(folder)


def sync_way(folder: str) -> None:
    """Syncs the folder and those above it, any of which may be new."""
    folder = os.path.realpath(folder)
    sync(folder)
    while not os.path.ismount(folder):
        folder = os.path.dirname(folder)
        with contextlib.suppress(OSError):  # the upper ones are not ours, and may refuse
            sync(folder)


def replace_file(path: str, content: bytes, suffix: str = "new") -> None:
    """After a crash or a full disk, the file holds either the old content or the new."""
    with open(f"{path}.{suffix}", "wb") as file:
        file.write(content)
    sync(file.name)
    os.replace(file.name, path)


def _walk(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        for name in (*files, *folders):
            yield os.path.join(parent, name)


def _sync_file_system(folder: str) -> None:
    from hpd.trial.prctl import libc

    fd = os.open(folder, os.O_RDONLY)
    try:
        if libc.syncfs(fd) != 0:
            raise OSError(f"{folder} could not be written to disk")
    finally:
        os.close(fd)
