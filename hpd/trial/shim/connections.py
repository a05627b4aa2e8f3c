"""The connections to a shim's socket, from the daemon and from the attempt's processes."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
from collections.abc import Callable

from hpd.trial import codec, sockets, wire
from hpd.trial.shim.event_loop import EventLoop
from hpd.trial.shim.journal import Journal
from hpd.trial.shim.validation import GARBLED, validate
from hpd.trial.structs import Message


class Peer:
    def __init__(self, sock: socket.socket, pid: int) -> None:
        self.socket, self.pid = sock, pid
        self.unframer = codec.Unframer()
        #: It has sent a `Question`, and waits for the answer.
        self.is_asking = False
        #: It is to go on waiting after its question has been handled.
        self.is_held = False

    def answer(self, is_yes: bool) -> None:
        if self.is_asking:
            self.is_asking = self.is_held = False
            with contextlib.suppress(OSError):
                self.socket.send(b"1" if is_yes else b"0", socket.MSG_NOSIGNAL)

    def send(self, data: bytes) -> None:
        self.socket.settimeout(10)
        self.socket.sendall(data, socket.MSG_NOSIGNAL)
        self.socket.setblocking(False)


class Connections:
    def __init__(
        self,
        listener: socket.socket,
        loop: EventLoop,
        journal: Journal,
        on_message: Callable[[Peer, Message], None],
        after_reading: Callable[[], None],
    ) -> None:
        self._listener, self._loop, self._journal = listener, loop, journal
        self._on_message, self._after_reading = on_message, after_reading
        self._peers: list[Peer] = []
        self.daemons: set[Peer] = set()
        listener.setblocking(False)
        loop.watch(listener.fileno(), self._accept)

    def read_all(self) -> None:
        self._accept()
        for peer in list(self._peers):
            for _ in range(1024):  # bounded, as another process may report without end
                if not self._read(peer):
                    break

    def wake_daemons(self) -> None:
        for daemon in self.daemons:
            with contextlib.suppress(OSError):  # a full socket has wake-ups enough in it
                daemon.socket.send(b"!", socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._listener.close()
        for peer in self._peers:
            peer.socket.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                pid, uid = sockets.peer(sock)
                if uid != os.geteuid():
                    sock.close()
                    continue
                sock.setblocking(False)
                self._peers.append(peer := Peer(sock, pid))
                self._loop.watch(sock.fileno(), functools.partial(self._read, peer))

    def _read(self, peer: Peer) -> bool:
        """Says whether there may be more to read."""
        try:
            data = peer.socket.recv(2**16)
            received = [codec.unpack(body) for body in peer.unframer.feed(data)]
        except BlockingIOError:
            return False
        except (OSError, ValueError):
            data, received = b"", []  # a garbled peer loses its connection, and nothing else
        is_open = bool(data)
        for item in received:
            try:
                self._handle(peer, validate(item))
            except (OSError, *GARBLED) as error:
                # The fault may be ours and the message a result, so it is not dropped in silence.
                text = f"hpd could not take in a message from a trial ({error!r:.200})."
                self._journal.note("garbled", text)
                is_open &= peer in self.daemons  # a trial may be waiting for an answer
        if not is_open:
            self._loop.forget(peer.socket.fileno())
            self._peers.remove(peer)
            self.daemons.discard(peer)
            peer.socket.close()
        self._after_reading()
        return is_open

    def _handle(self, peer: Peer, message: Message | None) -> None:
        if isinstance(message, wire.Question):
            peer.is_asking, message = True, message.about
        if message:
            self._on_message(peer, message)
        if not peer.is_held:
            peer.answer(False)
