"""Messages on a socket, in both directions."""

from __future__ import annotations

import socket
from collections import deque
from typing import Any

from hpd.trial import codec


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
