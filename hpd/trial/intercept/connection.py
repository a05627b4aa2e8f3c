"""Messages between a script and its trials."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections import deque
from typing import Any, NoReturn

from hpd.trial import codec, intercept, sockets


class Line:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.settimeout(None)
        self._unframer = codec.Unframer()
        self._unread: deque[dict[str, Any]] = deque()

    def send(self, kind: str, **fields: Any) -> None:
        self.post({"type": kind, **fields})

    def post(self, message: object) -> None:
        self.socket.sendall(codec.encode(message), socket.MSG_NOSIGNAL)

    def receive(self) -> dict[str, Any]:
        while not self._unread:
            self._unread += self.read_some()
        return self._unread.popleft()

    def read_some(self) -> list[dict[str, Any]]:
        """Blocks only until the first bytes. Raises ConnectionError at the end."""
        data = self.socket.recv(2**20)
        if not data:
            raise ConnectionResetError("the other side has gone")
        return [codec.unpack(body) for body in self._unframer.feed(data)]


class Link:
    """To the driver. Each process of a trial has a line of its own."""

    def __init__(self) -> None:
        self._path = os.environ.get("HPD_DRIVER") or f"{intercept.folder}/driver.sock"
        self._who = [int(os.environ["HPD_TRIAL"]), int(os.environ["HPD_ATTEMPT"]), intercept.rank()]
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.lock, self._serial = threading.RLock(), 0
        self._line: Line | None = None

    def void(self, why: str) -> NoReturn:
        """The search must go on in place. There is no answer, as hpd ends this process."""
        self.converse("void", why=why)
        os._exit(1)

    def send(self, kind: str, **fields: Any) -> None:
        with self.lock, contextlib.suppress(OSError):
            if self._line:
                self._line.send(kind, **fields)

    def converse(self, kind: str, **fields: Any) -> dict[str, Any]:
        """A line to another node breaks whenever the daemon restarts, so it asks until it is
        answered. If the driver has gone, hpd stops this trial: ending would count as a failure."""
        with self.lock:
            self._serial += 1
            while True:
                try:
                    self._line = self._line or Line(sockets.connect(self._path))
                    who = [*self._who, os.getpid()]
                    self._line.send(kind, who=who, serial=self._serial, **fields)
                    return self._line.receive()
                except OSError:
                    if self._line:
                        self._line.socket.close()
                    self._line = None
                    time.sleep(0.2)
