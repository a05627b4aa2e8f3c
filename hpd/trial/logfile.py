"""An attempt's output on disk, capped: its head, then only its latest two pieces.

The head is the file itself. Pieces lie in the folder `FILE.tail`, each named for its offset in the
output, so a reader can keep its place while old pieces are dropped.
"""

from __future__ import annotations

import contextlib
import os

from hpd.trial import fsync

HEAD = 8 * 2**20
PIECE = 4 * 2**20


class LogWriter:
    def __init__(self, path: str) -> None:
        self._path = path
        self.fd = _create(path)
        self._offset = 0
        self._end = HEAD

    def write(self, data: bytes) -> None:
        """Output that the disk won't take is dropped: that must not stop the trial."""
        with contextlib.suppress(OSError):
            while data:
                if self._offset == self._end:
                    self._next_piece()
                written = os.write(self.fd, data[: self._end - self._offset])
                self._offset += written
                data = data[written:]

    def sync(self) -> None:
        if self._offset > HEAD:
            fsync.sync(self._path)
            fsync.sync_tree(self._path + ".tail")
        elif self._offset:
            os.fsync(self.fd)

    def _next_piece(self) -> None:
        folder = self._path + ".tail"
        os.makedirs(folder, 0o700, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{folder}/{self._offset - 2 * PIECE}")
        fd = _create(f"{folder}/{self._offset}")
        os.close(self.fd)
        self.fd = fd
        self._end += PIECE


def read_log(path: str, offset: int, limit: int) -> tuple[int, bytes]:
    """The first output that is still kept at or after `offset`, with the offset where it starts."""
    pieces = [(0, path)]
    with contextlib.suppress(FileNotFoundError):
        names = filter(str.isdigit, os.listdir(path + ".tail"))
        pieces += sorted((int(name), f"{path}.tail/{name}") for name in names)
    for start, piece in pieces:
        with contextlib.suppress(FileNotFoundError), open(piece, "rb") as file:
            file.seek(max(offset - start, 0))
            data = file.read(limit)
            if data:
                return max(offset, start), data
    return offset, b""


def write_log(path: str, offset: int, data: bytes) -> None:
    """Puts what `read_log` gave on another machine where it lies there."""
    start = 0 if offset < HEAD else offset - (offset - HEAD) % PIECE
    piece = f"{path}.tail/{start}" if start else path
    os.makedirs(os.path.dirname(piece), 0o700, exist_ok=True)
    with open(os.open(piece, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(offset - start)
        file.write(data)
    for name in filter(str.isdigit, os.listdir(f"{path}.tail")) if start else ():
        if int(name) < start - PIECE:
            os.unlink(f"{path}.tail/{name}")


def _create(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
