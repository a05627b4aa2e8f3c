"""Orders as they travel from the daemon to a template, and on to a shim."""

from __future__ import annotations

import array
import contextlib
import socket

from hpd.trial import codec


def receive(line: socket.socket) -> tuple[bytes, int] | None:
    """An order's body and the descriptor of its listening socket. None once the line has ended."""
    with contextlib.suppress(OSError):
        header, rights, _, _ = line.recvmsg(
            codec.HEADER.size, socket.CMSG_LEN(4), socket.MSG_WAITALL | socket.MSG_CMSG_CLOEXEC
        )
        if len(header) == codec.HEADER.size and rights:
            (size,) = codec.HEADER.unpack(header)
            body = line.recv(size, socket.MSG_WAITALL)
            if len(body) == size:
                return body, array.array("i", rights[0][2])[0]
    return None


def send(line: socket.socket, body: bytes, listener: int) -> None:
    data = codec.frame(body)
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [listener])
    sent = line.sendmsg([data], [rights], socket.MSG_NOSIGNAL)
    if sent < len(data):
        line.sendall(data[sent:], socket.MSG_NOSIGNAL)
