"""Follows one attempt's shim until its journal is read to the end.

The shim is known by its listening socket, which nothing else holds. So a connection proves that it
is alive, its closing proves that it is gone, and a reused pid can never be taken for it.
"""

import contextlib
import logging
import os
import shutil
import signal
import socket
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

import anyio
import psutil
from anyio.abc import UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from msgspec import DecodeError, msgpack
from msgspec.structs import replace

from hpd.agent.job import Job
from hpd.model.events import Event, Journaled, Lost
from hpd.protocol import framing, streams
from hpd.protocol.attempts import (
    Attach,
    Busy,
    Disclose,
    Entry,
    Exit,
    News,
    Searching,
    Start,
    Stop,
    Verdict,
    Withheld,
)
from hpd.protocol.home import Home
from hpd.protocol.machine import AttemptId
from hpd.trial import sockets
from hpd.trial.codec import Unframer

log = logging.getLogger(__name__)

T = TypeVar("T")

_CHUNK = 2**16
_entry = msgpack.Decoder(Entry).decode


class Observer(Protocol):
    @property
    def emit(self) -> Callable[[Event], None]: ...

    @property
    def on_output(self) -> Callable[[AttemptId], None]: ...

    @property
    def provide(self) -> Callable[[Job], Awaitable[None]]:
        """Puts in place what an attempt needs from another machine."""

    async def before_failure(self) -> None:
        """A chance to look at the cards, which may be what is to blame."""


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except IsADirectoryError:
        shutil.rmtree(path, ignore_errors=True)


async def is_woken(line: socket.socket) -> bool:
    """False once the shim has hung up."""
    await anyio.wait_readable(line)
    try:
        return bool(line.recv(_CHUNK))
    except OSError as error:
        return isinstance(error, BlockingIOError)


async def _patiently(read: Callable[[], Awaitable[T]], path: str) -> T:
    while True:
        try:
            return await read()
        except OSError as error:  # out of descriptors, say. The result must not be lost for it
            log.warning("cannot read %s yet: %s", path, error)
            await anyio.sleep(1)


class Shim:
    def __init__(self, attempt: AttemptId, home: Home, observer: Observer) -> None:
        self.attempt = attempt
        self.socket = f"{home.running}/{attempt}.sock"
        self.journal = f"{home.running}/{attempt}.journal"
        self.group = f"{home.running}/{attempt}.group"
        self.pause = f"{home.running}/{attempt}.pause"
        self.processes = f"{home.running}/{attempt}.processes"
        self._pid: int | None = None
        self._preparing: anyio.CancelScope | None = None
        self._observer, self._emit = observer, observer.emit
        self._line: socket.socket | None = None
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
        """Covers a wait for files or a template, which a stop simply cuts short."""
        self._preparing = anyio.CancelScope()
        if self.is_stopping:
            self._preparing.cancel()
        return self._preparing

    def listen(self) -> socket.socket:
        """The socket to hand to a new shim, with our line already waiting on it."""
        listener = sockets.listen(self.socket)
        try:
            self.connect()
        except OSError:
            listener.close()
            raise
        return listener

    def connect(self) -> None:
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            self._line = sockets.connect(self.socket, timeout=0)
        self.say(Attach())
        if self.is_stopping:
            self.say(Stop())

    def stop(self) -> None:
        self.is_stopping = True
        if self._preparing:
            self._preparing.cancel()
        self.say(Stop())

    def vouch(self) -> None:
        self.say(Busy())

    async def follow(self, adopted: bool = False) -> None:
        witnessed = self._line is not None
        if self._line is not None:
            with self._line as line:
                if adopted:
                    await self._read_journal()
                    self._observer.on_output(self.attempt)
                while await is_woken(line):
                    await self._read_journal()
                    self._observer.on_output(self.attempt)
            self._line = None
        await self._read_journal()
        if not self._exited:
            await self._end_survivors(self.pid if witnessed else None)
            why = "its shim was killed" if self.pid else "its shim could not be started"
            blameless = not witnessed or (adopted and not self.pid)
            self._emit(Lost(self.attempt, why, blameless))

    def remove_files(self) -> None:
        for path in (self.socket, self.journal, self.group, self.pause, self.processes):
            remove(path)

    def say(self, message: Attach | Stop | Busy | News | Verdict) -> None:
        if self._line is not None:
            with contextlib.suppress(OSError):  # it has gone, which `follow` will find
                self._line.send(framing.encode(message), socket.MSG_NOSIGNAL)

    async def _read_journal(self) -> None:
        while not self._is_torn and (data := await _patiently(self._read_chunk, self.journal)):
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
        """What can't be decoded was torn by a power cut, and nothing after it can be trusted."""
        entries = []
        try:
            for body in self._unframer.feed(data):
                entries.append(_entry(body))
        except (ValueError, DecodeError, RecursionError) as error:
            self._is_torn = True
            whole = self._entries + len(entries)
            log.warning("%s cannot be read past its entry %d: %s", self.journal, whole, error)
        return entries

    async def _pass_on(self, entry: Entry) -> None:
        if isinstance(entry, Searching) and not entry.env:
            withheld = await _patiently(self._ask_for_withheld, self.socket)
            if withheld is None:
                return  # the script has gone with its shim, so there is no search to run
            entry = replace(entry, argv=withheld.argv, env=withheld.env)
        if isinstance(entry, Exit) and entry.status and not entry.stopped_for:
            await self._observer.before_failure()
        self._exited |= isinstance(entry, Exit)
        self._emit(Journaled(self.attempt, self._entries, entry))

    async def _ask_for_withheld(self) -> Withheld | None:
        try:
            line = sockets.connect(self.socket, timeout=0)
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        async with await UNIXSocketStream.from_socket(line) as stream:
            with contextlib.suppress(*streams.GONE):
                await stream.send(framing.encode(Disclose()))
                found: Withheld = await streams.receive(BufferedByteReceiveStream(stream), Withheld)
                return found
        return None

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
