"""Holds a trial at a report until the daemon has said whether it is pruned there."""

from __future__ import annotations

import contextlib
import socket
import time

#: Past this many, reports are held only while that takes under this share of the time. The rest
#: are judged just the same, but the trial hears of it by a signal.
_ALWAYS, _SHARE = 200, 0.05


class Verdicts:
    def __init__(self) -> None:
        self._held: list[socket.socket] = []
        self._count, self._spent = 0, 0.0
        self._began = self._since = time.monotonic()

    def hold(self, peer: socket.socket, can_ask: bool) -> bool:
        """Says whether the daemon is to be asked. If not, the trial has been let go."""
        now = time.monotonic()
        if not can_ask or (self._count > _ALWAYS and self._spent > (now - self._began) * _SHARE):
            answer(peer, False)
            return False
        self._held.append(peer)
        self._count, self._since = self._count + 1, now
        return True

    def waited(self) -> float:
        """Seconds since the last one was held."""
        return time.monotonic() - self._since

    def release(self, is_pruned: bool) -> bool:
        """Says whether anyone was waiting."""
        held, self._held = self._held, []
        self._spent += (time.monotonic() - self._since) * bool(held)
        for peer in held:
            answer(peer, is_pruned)
        return bool(held)


def answer(peer: socket.socket, is_to_leave: bool) -> None:
    with contextlib.suppress(OSError):
        peer.send(b"1" if is_to_leave else b"0", socket.MSG_NOSIGNAL)
