"""Follows one attempt's shim until its journal is read to the end.

The shim is known by its listening socket, which nothing else holds. So a connection proves that it
is alive, its closing proves that it is gone, and a reused pid can never be taken for it.
"""

import contextlib
import logging
import os
import re
import shutil
import signal
import socket
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol, TypeVar

import anyio
import psutil
from anyio.abc import TaskGroup
from msgspec import DecodeError, msgpack

from hpd.agent.interface import Listener
from hpd.model.events import Journaled, Lost
from hpd.protocol import framing
from hpd.protocol.hardware import AttemptId
from hpd.protocol.home import Home
from hpd.protocol.wire_structs import (
    Attach,
    Busy,
    Entry,
    Exit,
    News,
    Start,
    Stop,
    Verdict,
)
from hpd.trial import sockets
from hpd.trial.codec import Unframer

log = logging.getLogger(__name__)

T = TypeVar("T")

NEVER_STARTED = "its shim could not be started"
#: An attempt's files in the folder `running` are named for it, with these suffixes.
_SUFFIXES = "sock", "journal", "group", "pause", "processes", "driver"
_FILE = re.compile(rf"(?P<attempt>(?P<study>\d+)\.(\d+|job)\.\d+)\.({'|'.join(_SUFFIXES)})")
#: Seconds to wait for a stray shim to end, which is well over the grace that it gives its trial.
_STRAY_TIMEOUT = 15.0
_CHUNK = 2**16
_decode_entry = msgpack.Decoder(Entry).decode


class Observer(Listener, Protocol):
    async def before_failure(self) -> None:
        """Called before a failed exit is passed on, as the cards or the disk may be to blame."""


def end_strays(
    home: Home, adopted: Iterable[AttemptId], tasks: TaskGroup
) -> list[tuple[int, anyio.Event]]:
    """Stops all other attempts, which would hold their cards for nothing, and removes their files.
    Returns the study of each that still runs, with an event that is set once it has ended."""

    async def end(connection: socket.socket, has_ended: anyio.Event) -> None:
        with connection, anyio.move_on_after(_STRAY_TIMEOUT), contextlib.suppress(OSError):
            connection.sendall(framing.encode(Stop()))
            await _wait_for_news(connection)
        has_ended.set()

    os.makedirs(home.running, exist_ok=True)
    kept, strays = set(map(str, adopted)), []
    for name in os.listdir(home.running):
        if (found := _FILE.fullmatch(name)) and found["attempt"] not in kept:
            if name.endswith(".sock"):
                with contextlib.suppress(OSError):
                    connection = sockets.connect(f"{home.running}/{name}", 1)
                    tasks.start_soon(end, connection, has_ended := anyio.Event())
                    strays.append((int(found["study"]), has_ended))
            remove(f"{home.running}/{name}")
    return strays


def remove(path: str | bytes) -> None:
    try:
        os.unlink(path)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except IsADirectoryError:
        shutil.rmtree(path, ignore_errors=True)


async def _wait_for_news(connection: socket.socket) -> bool:
    """Waits until the journal or the log has grown. Returns False once the shim has hung up."""
    await anyio.wait_readable(connection)
    try:
        return bool(connection.recv(_CHUNK))
    except OSError as error:
        return isinstance(error, BlockingIOError)


async def _retrying(read: Callable[[], Awaitable[T]], path: str) -> T:
    while True:
        try:
            return await read()
        except OSError as error:  # a shortage of descriptors, say, must not lose the result
            log.warning("cannot read %s yet: %s", path, error)
            await anyio.sleep(1)


class Shim:
    def __init__(self, attempt: AttemptId, home: Home, observer: Observer) -> None:
        self.attempt = attempt
        self._files = [f"{home.running}/{attempt}.{suffix}" for suffix in _SUFFIXES]
        self.socket, self.journal, self.group, self._pause = self._files[:4]
        self._pid: int | None = None
        self._preparing: anyio.CancelScope | None = None
        self._observer, self._post = observer, observer.post
        self._connection: socket.socket | None = None
        self.is_stopping = False
        self._unframer = Unframer()
        self._offset = self._entries = 0
        self._exited = self._is_torn = False

    @property
    def pid(self) -> int | None:
        """Known as soon as the attempt can have a process, since the shim records it first."""
        if self._pid is None:
            with (
                contextlib.suppress(OSError, EOFError, ValueError),
                open(self.journal, "rb") as file,
            ):
                self._pid = framing.read(file, Start).pid
        return self._pid

    def preparing(self) -> anyio.CancelScope:
        """A scope for waiting on files or a template, which `stop` cancels."""
        self._preparing = anyio.CancelScope()
        if self.is_stopping:
            self._preparing.cancel()
        return self._preparing

    def listen(self) -> socket.socket:
        """The socket to hand to a new shim, with our connection already waiting on it."""
        listener = sockets.listen(self.socket)
        try:
            self.connect()
        except OSError:
            listener.close()
            raise
        return listener

    def connect(self) -> None:
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            self._connection = sockets.connect(self.socket, timeout=0)
        self.send(Attach())
        if self.is_stopping:
            self.send(Stop())

    def stop(self) -> None:
        self.is_stopping = True
        if self._preparing:
            self._preparing.cancel()
        self.send(Stop())

    def ask_to_pause(self, is_asked: bool) -> None:
        """The request is a file, which a trial can look for at every step at next to no cost."""
        if is_asked:
            with contextlib.suppress(OSError), open(self._pause, "w"):
                pass
        else:
            remove(self._pause)

    async def follow(self, adopted: bool = False) -> None:
        was_connected = self._connection is not None
        if self._connection is not None:
            with self._connection as connection:
                if adopted:
                    self._observer.on_output(self.attempt)
                while await _wait_for_news(connection):
                    await self.read_journal()
                    self._observer.on_output(self.attempt)
            self._connection = None
        await self.read_journal()
        if not self._exited:
            await self._end_survivors(self.pid if was_connected else None)
            why = "its shim was killed" if self.pid else NEVER_STARTED
            blameless = not was_connected or (adopted and not self.pid)
            self._post(Lost(self.attempt, why, blameless))

    def remove_files(self) -> None:
        for path in self._files:
            remove(path)

    def send(self, message: Attach | Stop | Busy | News | Verdict) -> None:
        if self._connection is not None:
            with contextlib.suppress(OSError):  # it has gone, which `follow` will find
                self._connection.send(framing.encode(message), socket.MSG_NOSIGNAL)

    async def read_journal(self) -> None:
        while not self._is_torn and (data := await _retrying(self._read_chunk, self.journal)):
            self._offset += len(data)
            for entry in self._decode(data):
                await self._pass_on(entry)
                self._entries += 1
            if len(data) < _CHUNK:
                return  # the shim wakes us for whatever it has added since
            await anyio.lowlevel.checkpoint()

    async def _read_chunk(self) -> bytes:
        with contextlib.suppress(FileNotFoundError), open(self.journal, "rb", buffering=0) as file:
            return os.pread(file.fileno(), _CHUNK, self._offset)
        return b""

    def _decode(self, data: bytes) -> list[Entry]:
        """An entry that can't be decoded was torn by a power cut, and none after it counts."""
        entries = []
        try:
            for body in self._unframer.feed(data):
                entries.append(_decode_entry(body))
        except (ValueError, DecodeError, RecursionError) as error:
            self._is_torn = True
            whole = self._entries + len(entries)
            log.warning("%s cannot be read past its entry %d: %s", self.journal, whole, error)
        return entries

    async def _pass_on(self, entry: Entry) -> None:
        has_failed = isinstance(entry, Exit) and entry.status and not entry.stopped_for
        if has_failed:
            await self._observer.before_failure()
        self._exited |= isinstance(entry, Exit)
        self._post(Journaled(self.attempt, self._entries, entry))

    async def _end_survivors(self, session: int | None) -> None:
        """With the shim dead, its descendants are known by their session or their variables."""
        with anyio.move_on_after(10):
            while survivors := await anyio.to_thread.run_sync(self._survivors, session):
                for process in survivors:
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(signal.SIGKILL)
                await anyio.sleep(0.02)

    def _survivors(self, session: int | None) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.status() != psutil.STATUS_ZOMBIE and (
                    os.getsid(process.pid) == session
                    or process.environ().get("HPD_CHANNEL") == self.socket
                ):
                    found.append(process)
        return found
