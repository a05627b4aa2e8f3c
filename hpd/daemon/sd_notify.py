"""Tells systemd that the daemon is ready, alive or stopping. Without systemd it does nothing."""

import contextlib
import os
import socket

import anyio

from hpd.protocol.terminal_text import one_line


class Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, so that no child takes itself for the service.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        period = os.environ.pop("WATCHDOG_USEC", "")
        is_ours = os.environ.pop("WATCHDOG_PID", None) in (None, str(os.getpid()))
        self._period = int(period) / 1e6 if period.isdecimal() and is_ours else 0.0

    def status(self, text: str) -> None:
        self.send(f"STATUS={one_line(text)[:1000]}")

    async def keep_alive(self) -> None:
        """It runs on the scheduler's loop, so a loop that is stuck is noticed."""
        while self._period:
            self.send("WATCHDOG=1")
            await anyio.sleep(self._period / 4)

    def send(self, message: str) -> None:
        if not self._address:
            return
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.settimeout(1)
            sock.sendto(message.encode(), self._address)
