"""Hands the daemon's latest news to a driver, one piece each time that it asks."""

from __future__ import annotations

import contextlib
import socket
from typing import Any

from hpd.trial import codec


class NewsDesk:
    def __init__(self) -> None:
        self._unread: dict[str, Any] | None = None
        self._listener: socket.socket | None = None

    def post(self, news: dict[str, Any]) -> None:
        self._unread = news
        self._deliver()

    def listen(self, peer: socket.socket) -> None:
        self._listener = peer
        self._deliver()

    def _deliver(self) -> None:
        if self._unread is not None and self._listener is not None:
            with contextlib.suppress(OSError):
                self._listener.settimeout(10)
                self._listener.sendall(codec.frame(codec.pack(self._unread)), socket.MSG_NOSIGNAL)
                self._listener.setblocking(False)
            self._unread = self._listener = None
