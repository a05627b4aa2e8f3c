"""Reads a study's copy of its code, which hpd.agent.snapshot.create lays out.

`sources` is every file, end to end. `index` is a marshalled dict:

    folders    real path -> {name: (offset, size)}, with an entry for each folder above those too
    homes      a script's offset -> its `sys.path[0]`
    cells      a notebook's offset -> [(suffix, number of lines)]. Each cell is also a file, named
               as the notebook with that suffix
    editable   top-level module -> its path without a suffix, for installs that a finder serves
    listed     the entries of `sys.path` that hold frozen code
    cwd        where the study was submitted
    roots      the folders that were searched, which may since have been moved and left a link
    links      a link to a folder of code -> where it led
    reached    the files that the command is seen to use
    notebooks  path -> a digest of its code cells
    numba      whether the code may use Numba's cache
    handled    the names of the files that a shell script gives to programs other than Python

A copy by the first release has only the keys up to `listed`.

Trials add `bytecode/`, `copies/` with the files that they have opened after an edit, and `written/`
with a mark for each module that an attempt has written.
"""

from __future__ import annotations

import marshal
import os
import posix  # hpd wraps the functions of `os` in trials

from hpd.trial.files.path_classification import is_users, is_within
from hpd.trial.files.unwrapped import exists, real_path, write

#: Stored cells import these. They are part of the format, and name no module until they are read.
STORED_SHELL, STORED_DISPLAY = "hpd.trial.frozen.shell", "hpd.trial.frozen.display"


class File:
    def __init__(self, snapshot: Snapshot, path: str, offset: int, size: int) -> None:
        self.path = path
        self._place, self._offset, self.size = snapshot.place, offset, size
        #: Exists once this attempt has written the file, which then is not frozen for it.
        self.mark = f"{snapshot.place}/written/{snapshot.attempt}-{offset}"
        self.bytecode = f"{snapshot.place}/bytecode/{offset}"
        self.home = snapshot.homes.get(offset)
        self.cells = snapshot.cells.get(offset, [])

    def read(self) -> bytes:
        source = _read(f"{self._place}/sources", self.size, self._offset)
        if self.cells or ".ipynb[" in self.path:
            for stored, module in ((STORED_SHELL, "shell"), (STORED_DISPLAY, "display")):
                source = source.replace(stored.encode(), f"{__package__}.ipython_{module}".encode())
        return source

    def is_at(self, path: str) -> bool:
        try:
            return _read(path, self.size + 1, 0) == self.read()
        except OSError:
            return False

    def copy(self) -> str:
        """Returns the path of a file with the same name and the frozen content."""
        folder = f"{self._place}/copies/{self._offset}"
        copy = f"{folder}/{os.path.basename(self.path)}"
        if not self.is_at(copy):
            write(scratch := f"{folder}/.{os.urandom(8).hex()}", self.read())
            posix.rename(scratch, copy)
        return copy


def _read(path: str, size: int, offset: int) -> bytes:
    fd = posix.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.pread(fd, size, offset)
    finally:
        os.close(fd)


class Snapshot:
    def __init__(self, place: str) -> None:
        """Without a place, it has no files."""
        index = {}
        if place:
            with open(f"{place}/index", "rb") as file:
                index = marshal.loads(file.read())
        self.place = place
        self.folders: dict[str, dict[str, tuple[int, int]]] = index.get("folders", {})
        self.homes: dict[int, str] = index.get("homes", {})
        self.cells: dict[int, list[tuple[str, int]]] = index.get("cells", {})
        self.editable: dict[str, str] = index.get("editable", {})
        self.listed: list[str] = index.get("listed", [])
        self.cwd: str = index.get("cwd", "/")
        self.reached: list[str] = index.get("reached", [])
        self.notebooks: dict[str, str] = index.get("notebooks", {})
        self.uses_numba: bool = index.get("numba", False)
        self.handled: list[str] = index.get("handled", [])
        self._roots: list[str] = index.get("roots", [])
        self._links: dict[str, str] = index.get("links", {})
        self.attempt = ""
        self._real: dict[str, str] = {}

    def folder(self, path: str) -> dict[str, tuple[int, int]] | None:
        """The files that are frozen in it. It is None if there are none, at any depth."""
        return self.folders.get(self._as_submitted(path))

    def _as_submitted(self, path: str) -> str:
        if not self.folders or not is_users(path):
            return ""
        try:
            path = path if path.startswith("/") else os.path.join(os.getcwd(), path)
            if path not in self._real:
                self._real[path] = path if path in self.folders else self._resolve(path)
        except (OSError, ValueError):
            return ""
        return self._real[path]

    def _resolve(self, path: str) -> str:
        for link, target in self._links.items():
            if is_within(path, link):
                path = target + path[len(link) :]
        real = real_path(path)
        for root in self._roots if real not in self.folders else ():
            now = real_path(root)
            if now != root and is_within(real, now):
                return root + real[len(now) :]
        return real

    def find(self, path: object) -> File | None:
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(path, str):
            return None
        folder, name = os.path.split(path)
        folder = self._as_submitted(folder)
        span = self.folders.get(folder, {}).get(name)
        file = File(self, os.path.join(folder, name), *span) if span else None
        return None if file is None or exists(file.mark) else file

    def source(self, path: str) -> bytes:
        """The code that trials run, frozen or not. A notebook's is its cells, joined."""
        if file := self.find(path):
            return file.read()
        with open(path, "rb") as on_disk:
            return on_disk.read()

    def locate(self, path: str, line: int) -> str:
        """Names a line of `source` as the user knows it."""
        for suffix, length in file.cells if (file := self.find(path)) else ():
            if line <= length:
                return f"{path}{suffix}:{line}"
            line -= length
        return f"{path}:{line}"


#: That of the study for which this process runs.
current = Snapshot("")
