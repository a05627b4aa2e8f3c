"""Reads a study's copy of its code, which hpd.launch.freezing lays out.

`sources` is every file, end to end. `index` is a marshalled dict:

    folders    real path -> {name: (offset, size)}, with an entry for each folder above those too
    homes      a script's offset -> its `sys.path[0]`
    cells      a notebook's offset -> [(suffix, number of lines)]. Each cell is also a file, named
               as the notebook with that suffix
    editable   top-level module -> its path without a suffix, for installs that a finder serves
    listed     the entries of `sys.path` that hold frozen code

Trials add `bytecode/`, and `written/` with a mark for each frozen file that an attempt has written.
"""

from __future__ import annotations

import marshal
import os
import sys

_WRITES = os.O_WRONLY | os.O_RDWR


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


class File:
    def __init__(self, snapshot: Snapshot, offset: int, size: int) -> None:
        self._place, self._offset, self.size = snapshot.place, offset, size
        self.mark = f"{snapshot.place}/written/{snapshot.attempt}-{offset}"
        self.bytecode = f"{snapshot.place}/bytecode/{offset}"
        self.home = snapshot.homes.get(offset)
        self.cells = snapshot.cells.get(offset, [])

    def read(self) -> bytes:
        with open(f"{self._place}/sources", "rb", buffering=0) as sources:
            return os.pread(sources.fileno(), self.size, self._offset)


class Snapshot:
    def __init__(self, place: str) -> None:
        with open(f"{place}/index", "rb") as file:
            index = marshal.loads(file.read())
        self.place = place
        self.folders: dict[str, dict[str, tuple[int, int]]] = index["folders"]
        self.homes: dict[int, str] = index["homes"]
        self.cells: dict[int, list[tuple[str, int]]] = index["cells"]
        self.editable: dict[str, str] = index["editable"]
        self.listed: list[str] = index["listed"]
        self.attempt = ""
        self._real: dict[str, str] = {}
        self._watching = False

    def folder(self, path: str) -> dict[str, tuple[int, int]] | None:
        """What is frozen in it. None if nothing is, at any depth."""
        if is_installed(path + "/"):
            return None
        try:
            path = path if path.startswith("/") else os.path.join(os.getcwd(), path)
            if path not in self._real:
                self._real[path] = path if path in self.folders else os.path.realpath(path)
        except (OSError, ValueError):
            return None
        return self.folders.get(self._real[path])

    def find(self, path: object) -> File | None:
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(path, str):
            return None
        folder, name = os.path.split(path)
        span = (self.folder(folder) or {}).get(name)
        file = File(self, *span) if span else None
        return None if file is None or os.path.exists(file.mark) else file

    def will_run(self, source: bytes) -> None:
        """A module that a trial generates may be left from an earlier run, and so be frozen. An
        audit hook tells that write from an edit. As it slows `id()` and the like, it is added only
        for code that spells out the name of a Python file."""
        if not self._watching and (b'.py"' in source or b".py'" in source):
            self._watching = True
            sys.addaudithook(self._notice_write)

    def _notice_write(self, event: str, arguments: tuple[object, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if not (isinstance(flags, int) and flags & _WRITES):
                return
        elif event in ("os.rename", "os.link", "os.symlink"):
            path = arguments[1]
        else:
            return
        if str(path).endswith(".py") and (file := self.find(path)):
            os.close(os.open(file.mark, os.O_CREAT | os.O_WRONLY, 0o600))
