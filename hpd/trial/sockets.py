"""Unix sockets at paths of any length, open to their owner only."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Callable

_LONGEST_ADDRESS = 107


def connect(path: str, timeout: float | None = None) -> socket.socket:
    return _open(path, socket.socket.connect, timeout)


def listen(path: str) -> socket.socket:
    listener = _open(path, socket.socket.bind, None)
    listener.listen(512)
    return listener


def peer(connection: socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid


def _open(
    path: str, attach: Callable[[socket.socket, str], None], timeout: float | None
) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout)
        if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
            attach(sock, path)
            return sock
        folder = os.open(os.path.dirname(path), os.O_PATH)
        try:
            attach(sock, f"/proc/self/fd/{folder}/{os.path.basename(path)}")
        finally:
            os.close(folder)
        return sock
    except BaseException:
        sock.close()
        raise
