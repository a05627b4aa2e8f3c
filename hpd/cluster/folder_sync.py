"""Makes a folder on this machine a copy of the one at the same path on another.

In the daemon's home, people put files of their own into a trial's folder. So each folder there has
a record of what a node has had of it, and nothing else is deleted or overwritten.
"""

import asyncio
import contextlib
import errno
import hashlib
import itertools
import os
import shutil
import stat
import threading
from collections import deque
from collections.abc import Container, Iterator
from typing import Literal
from weakref import WeakValueDictionary

import anyio
from msgspec import DecodeError, Struct, msgpack

from hpd.agent.shim_connection import remove
from hpd.cluster.link import Link
from hpd.cluster.messages import Chunk, ListFiles, ReadFiles
from hpd.trial import fsync
from hpd.trial.fsync import replace_file

_PAGE = 20_000  # names
_BATCH = 2**21  # bytes
_AHEAD = 4  # batches on their way at once. Other messages wait behind them
_VANISHED = FileNotFoundError, IsADirectoryError, NotADirectoryError


class FileInfo(Struct, frozen=True, array_like=True):
    name: bytes  # below the folder
    kind: Literal["folder", "file", "link"]
    size: int = 0
    modified: int = 0
    mode: int = 0
    target: bytes = b""  # of a link; for a file, an earlier name that is a hard link to it
    inode: int = 0


class FolderSync:
    """Both ends of a copy. Only what lies in the folder of studies is shown or changed."""

    def __init__(self, studies: str, node: str, is_home: bool = False) -> None:
        self._root, self._node, self._is_home = os.fsencode(studies), node, is_home
        self._locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    async def answer(self, question: ListFiles | ReadFiles) -> object:
        if isinstance(question, ReadFiles):
            return await anyio.to_thread.run_sync(lambda: list(map(self._read, question.chunks)))
        found = await anyio.to_thread.run_sync(_list, _below(self._root, question.folder))
        if self._is_home and found is not None and not question.after:
            record = self._hidden_path(question.folder, b"synced/")
            await anyio.to_thread.run_sync(_record, record, found)
        return found and [x for x in found if x.name > question.after][:_PAGE]

    async def pull(self, link: Link, path: str, spare: str | None = None) -> set[str]:
        """Returns the folders below `path` that have arrived whole. Raises OSError.

        If the other side lacks it, it is left as it is. No name here is removed until all that is
        new has arrived and been synced, and the folder `spare` not even then.
        """
        folder = _below(self._root, os.fsencode(path))
        async with self._locks.setdefault(folder, asyncio.Lock()):
            for _ in range(3):  # its script may be deleting files just now
                copy = await self._pull(link, folder, os.fsencode(spare or ""))
                if copy is None or not copy.missed:
                    break
        return copy.whole_folders() if copy else set()

    async def _pull(self, link: Link, folder: bytes, spare: bytes) -> "_Copy | None":
        items = await link.ask(ListFiles(folder, b""), list[FileInfo] | None)
        if items is None:
            return None
        page = items
        while len(page) == _PAGE:
            page = await link.ask(ListFiles(folder, page[-1].name), list[FileInfo] | None) or []
            items += page
        record = self._hidden_path(folder, b"synced/") if self._is_home else None
        copy = _Copy(folder, items, self._hidden_path(folder, b"arriving-"), record)
        asked: deque[asyncio.Task[list[bytes | None]]] = deque()
        try:
            batches = await anyio.to_thread.run_sync(copy.plan)
            for at, batch in enumerate(batches):
                for coming in batches[at + len(asked) : at + _AHEAD]:
                    reply = link.ask(ReadFiles(coming), list[bytes | None])
                    asked.append(asyncio.create_task(reply))
                await anyio.to_thread.run_sync(copy.write, batch, await asked.popleft())
            await anyio.to_thread.run_sync(copy.finish, spare)
            return copy
        finally:
            for task in asked:
                task.cancel()  # which also keeps one that has failed from being logged
            copy.close()
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(copy.record)

    def _hidden_path(self, folder: bytes, kind: bytes) -> bytes:
        """The path never varies, so that each copy clears what a killed one has left."""
        below = folder[len(self._root) + 1 :]
        tag = hashlib.sha256(self._node.encode() + below).hexdigest()[:16].encode()
        return b"%b/%b/.%b%b" % (self._root, below.partition(b"/")[0], kind, tag)

    def _read(self, chunk: Chunk) -> bytes | None:
        path = _below(self._root, chunk.path)
        with contextlib.suppress(*_VANISHED), open(path, "rb") as file:
            if os.fstat(file.fileno()).st_ino == chunk.inode:  # else it has been replaced
                return os.pread(file.fileno(), chunk.size, chunk.offset)
        return None


class _Copy:
    def __init__(
        self, folder: bytes, items: list[FileInfo], unfinished: bytes, record: bytes | None
    ) -> None:
        self._folder, self._unfinished, self._record = folder, unfinished, record
        self._user_files: set[bytes] | None = None  # what the user has put or changed here
        self._items = {self._path(item): item for item in items}
        self._old: dict[bytes, FileInfo] = {}
        self.missed: set[bytes] = set()
        self._has_changed = False

    def plan(self) -> list[list[Chunk]]:
        """Makes the folders and links, and returns what must be read, in batches."""
        self.close()
        os.makedirs(self._folder, exist_ok=True)
        self._old = {self._path(item): item for item in _list(self._folder) or []}
        self._user_files = self._find_user_files(self._record) if self._record else set()
        self._check_room()
        batches: list[list[Chunk]] = []
        room = 0
        for path, item in self._items.items():
            old = self._old.get(path)
            if old and _is_same(old, item):
                if old.mode != item.mode:
                    with contextlib.suppress(OSError):
                        os.chmod(path, item.mode)
                continue
            self._has_changed = True
            is_file_over_file = old and old.kind == item.kind == "file"
            if old and (not is_file_over_file or path in self._user_files):
                inside = {x for x in self._old if _is_within(x, path)}
                if inside & self._user_files:
                    os.rename(path, _free_name(path + b".yours", self._items))
                remove(path)
                self._user_files -= inside
                self._old = {x: kept for x, kept in self._old.items() if x not in inside}
            if item.kind == "folder":
                os.makedirs(path, 0o700, exist_ok=True)
            elif item.kind == "link":
                os.symlink(item.target, path)
            elif not item.target:
                for offset in range(0, item.size or 1, _BATCH):
                    size = min(item.size - offset, _BATCH)
                    if room < size + 256:
                        batches.append([])
                        room = _BATCH
                    batches[-1].append(Chunk(path, item.inode, offset, size))
                    room -= size + 256
        return batches

    def write(self, chunks: list[Chunk], contents: list[bytes | None]) -> None:
        """A file takes its place once it is whole."""
        for chunk, content in zip(chunks, contents, strict=True):
            item = self._items[chunk.path]
            if content is None or len(content) < chunk.size or chunk.path in self.missed:
                self.missed.add(chunk.path)
                continue
            with open(self._unfinished, "ab" if chunk.offset else "wb") as file:
                file.write(content)
            if chunk.offset + chunk.size == item.size:
                os.chmod(file.name, item.mode)
                os.utime(file.name, ns=(item.modified, item.modified))
                self._put(chunk.path)

    def finish(self, spare: bytes) -> None:
        for path, item in self._items.items():
            old = self._old.get(path)
            is_hard_link = item.kind == "file" and item.target
            if is_hard_link and not (old and _is_same(old, item)):
                first = self._folder + b"/" + item.target
                if first not in self._items or first in self.missed:
                    self.missed.add(path)
                    continue
                with contextlib.suppress(FileNotFoundError):
                    self.close()
                    try:
                        os.link(first, self._unfinished)
                    except PermissionError:  # the file system has no hard links
                        shutil.copy2(first, self._unfinished)
                    self._put(path)
        if self._has_changed:
            fsync.sync_tree(os.fsdecode(self._folder))
        gone = self._old.keys() - self._items.keys() - (self._user_files or set())
        for path in sorted(gone, reverse=True) if not self.missed else ():
            if spare and (_is_within(path, spare) or _is_within(spare, path)):
                continue
            if self._old[path].kind != "folder":
                remove(path)
                continue
            with contextlib.suppress(OSError):  # it holds something of the user's
                os.rmdir(path)

    def record(self) -> None:
        if self._record and self._user_files is not None:
            known = (self._old.keys() | self._items.keys()) - self._user_files
            _record(self._record, [x for x in _list(self._folder) or [] if self._path(x) in known])

    def _find_user_files(self, record: bytes) -> set[bytes]:
        had = {self._path(item): _version(item) for item in _recorded(record)}
        there = {path: _version(item) for path, item in self._items.items()}
        here = {path: _version(item) for path, item in self._old.items()}
        return {path for path in here if here[path] not in (had.get(path), there.get(path))}

    def whole_folders(self) -> set[str]:
        folders = (path for path, item in self._items.items() if item.kind == "folder")
        return {os.fsdecode(x) for x in folders if not any(_is_within(y, x) for y in self.missed)}

    def close(self) -> None:
        remove(self._unfinished)

    def _check_room(self) -> None:
        """A copy that cannot end would only fill the disk."""
        new = {path: x.size for path, x in self._items.items() if not x.target}
        growth = sum(new.values()) - sum(x.size for path, x in self._old.items() if path in new)
        disk = os.statvfs(self._folder)
        if disk.f_blocks and growth > disk.f_bfree * disk.f_frsize:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _path(self, item: FileInfo) -> bytes:
        return _below(self._folder, self._folder + b"/" + item.name)

    def _put(self, path: bytes) -> None:
        try:
            os.replace(self._unfinished, path)
        except FileNotFoundError:  # its checkpoint has just been discarded
            self.missed.add(path)
            self.close()


def _below(folder: bytes, path: bytes) -> bytes:
    """Returns the path, which the other side may have sent, if it stays within the folder."""
    if not path.startswith(folder + b"/") or os.path.normpath(path) != path:
        raise OSError(f"{os.fsdecode(path)} is not in a study's folder")
    return path


def _version(item: FileInfo) -> tuple[object, ...]:
    return item.kind, item.size, item.modified, item.kind == "link" and item.target


def _recorded(path: bytes) -> list[FileInfo]:
    try:
        with open(path, "rb") as file:
            return msgpack.decode(file.read(), type=list[FileInfo])
    except (FileNotFoundError, DecodeError):
        return []


def _record(path: bytes, items: list[FileInfo]) -> None:
    if items == _recorded(path):
        return
    with contextlib.suppress(FileExistsError, FileNotFoundError):
        os.mkdir(os.path.dirname(path))
    suffix = str(threading.get_ident())  # several nodes may ask for a folder at once
    with contextlib.suppress(FileNotFoundError):  # its study has just been removed
        replace_file(os.fsdecode(path), msgpack.encode(items), suffix)


def _free_name(path: bytes, coming: Container[bytes]) -> bytes:
    names = (path + (b"-%d" % count if count > 1 else b"") for count in itertools.count(1))
    return next(x for x in names if x not in coming and not os.path.lexists(x))


def _is_within(path: bytes, folder: bytes) -> bool:
    return (path + b"/").startswith(folder + b"/")


def _is_same(old: FileInfo, new: FileInfo) -> bool:
    if old.kind == new.kind == "file":
        is_linked_alike = new.target in (b"", old.target)
        return is_linked_alike and (old.size, old.modified) == (new.size, new.modified)
    return (old.kind, old.target) == (new.kind, new.target)


def _list(folder: bytes) -> list[FileInfo] | None:
    """Lists by name, so that each folder comes before what is in it."""
    if not os.path.isdir(folder):
        return None
    items: list[FileInfo] = []
    firsts: dict[int, bytes] = {}
    for path in sorted(_walk(folder)):
        name = path[len(folder) + 1 :]
        with contextlib.suppress(*_VANISHED, PermissionError):
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                items.append(FileInfo(name, "folder"))
            elif stat.S_ISLNK(status.st_mode):
                items.append(FileInfo(name, "link", target=os.readlink(path)))
            elif stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK):
                first = firsts.setdefault(status.st_ino, name) if status.st_nlink > 1 else name
                mode, target = status.st_mode & 0o777, b"" if first == name else first
                size, modified = status.st_size, status.st_mtime_ns
                items.append(FileInfo(name, "file", size, modified, mode, target, status.st_ino))
    return items


def _walk(folder: bytes) -> Iterator[bytes]:
    def unless_gone(error: OSError) -> None:
        """What is left out of a list gets deleted on the other side."""
        if not isinstance(error, (*_VANISHED, PermissionError)):
            raise error

    for parent, folders, files in os.walk(folder, onerror=unless_gone):
        yield from (parent + b"/" + name for name in (*folders, *files))
