"""Reads the cards through a child process, so that a hang in NVML cannot stop the agent."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Callable

import anyio
from anyio.abc import UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from msgspec.structs import replace

from hpd.protocol import async_framing
from hpd.protocol.hardware import Card, Cards

#: Seconds that a reading may take. Without persistence mode, the first call wakes every card.
_FIRST_TIMEOUT, _TIMEOUT = 20.0, 5.0


class GpuReader:
    def __init__(self, fixed: Cards | None, select: Callable[[Cards], Cards] = lambda x: x) -> None:
        """With `fixed` cards, NVML is never asked. `select` narrows each reading."""
        self._select, self._fixed = select, fixed
        self.changes = fixed is None  # whether it is worth reading again and again
        self._reader: tuple[subprocess.Popen[bytes], UNIXSocketStream] | None = None
        self._killed: subprocess.Popen[bytes] | None = None
        self._last: tuple[Card, ...] = ()

    async def read(self) -> Cards:
        """Returns in bounded time, and reports trouble in the result."""
        return self._select(await self.read_all())

    async def read_all(self) -> Cards:
        if self._fixed is not None:
            return self._fixed
        cards = Cards(fault="NVML does not answer. See whether nvidia-smi hangs too")
        # A process that is stuck in the driver outlasts SIGKILL, and another would only join it.
        if self._killed is None or self._killed.poll() is not None:
            with (
                anyio.move_on_after(_TIMEOUT if self._reader else _FIRST_TIMEOUT),
                contextlib.suppress(*async_framing.GONE, ValueError),
            ):
                cards = await self._ask()
        if cards.absent or cards.fault:
            await self.aclose()  # a new process will load the driver's library afresh
        if cards.absent and not self._last:
            self.changes = False
        elif cards.absent or cards.fault:
            fault = cards.fault or "the NVIDIA driver has gone. Load or reinstall it"
            return Cards(tuple(replace(card, fault=fault) for card in self._last), fault=fault)
        self._last = cards.cards
        return cards

    async def aclose(self) -> None:
        if self._reader is not None:
            (self._killed, stream), self._reader = self._reader, None
            self._killed.kill()
            with anyio.move_on_after(1, shield=True):
                await stream.aclose()
                while self._killed.poll() is None:
                    await anyio.sleep(0.005)

    async def _ask(self) -> Cards:
        if self._reader is None:
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", "-m", "hpd.agent.gpus.nvml"]
                process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno())
            self._reader = process, await UNIXSocketStream.from_socket(ours)
        stream = self._reader[1]
        await stream.send(b"?")
        cards: Cards = await async_framing.receive(BufferedByteReceiveStream(stream), Cards)
        return cards
