"""What `os.scandir` gives for a folder that a trial sees otherwise than the disk has it."""

from __future__ import annotations

import os
import posix

from hpd.trial.files.reads import View
from hpd.trial.files.unwrapped import spelt_as

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


class Scan:
    """`names` is from `View.listing`. Files that lie in the folder itself keep real entries."""

    def __init__(self, view: View, folder: Any, names: dict[str, str]) -> None:
        real, elsewhere = view.resolve(folder or ".")[1], dict(names)
        entries: list[Any] = []
        if real in names.values() and view.spelt(folder, real, None) is folder:
            found = posix.scandir(folder)
            entries = [x for x in found if names.get(os.fsdecode(x.name)) == real]
            elsewhere = {name: at for name, at in names.items() if at != real}
        entries += [_PrivateEntry(os.fspath(folder or "."), name) for name in elsewhere]
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Scan:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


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
