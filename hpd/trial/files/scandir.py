"""What `os.scandir` gives for a folder that a trial sees otherwise than the disk has it."""

from __future__ import annotations

import os
import posix
from itertools import chain  # is built in, so none of the script's modules can hide it

from hpd.trial.files.reads import View
from hpd.trial.files.unwrapped import spelt_as

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def scan(view: View, folder: Any, names: dict[str, str]) -> _Scan:
    """`names` is from `View.listing`. Files that lie in the folder itself keep real entries."""
    real, entries = view.resolve(folder or ".")[1], []
    if real in names.values() and view.spelt(folder, real, None) is folder:
        entries = [x for x in posix.scandir(folder) if names.get(os.fsdecode(x.name)) == real]
        names = {name: at for name, at in names.items() if at != real}
    return _Scan(entries, [_PrivateEntry(os.fspath(folder or "."), name) for name in names])


class _Scan(chain[object]):
    def __enter__(self) -> _Scan:
        return self

    def close(self, *_: object) -> None:
        list(self)  # a closed one has no entries left

    __exit__ = close


class _PrivateEntry:
    """Stands in for an `os.DirEntry`, for a file that lies in the trial's folder."""

    def __init__(self, folder: Any, name: str) -> None:
        self.name = spelt_as(folder, name)
        self.path = os.path.join(folder, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())
