"""A station's ends of the lines between trials and drivers that run on different nodes."""

import contextlib
import math
import secrets

import anyio
from anyio.abc import SocketListener, SocketStream, TaskGroup, UNIXSocketStream
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from hpd.agent.shim_connection import remove
from hpd.cluster.link import Link
from hpd.cluster.messages import Dial, Said
from hpd.protocol import streams
from hpd.protocol.machine import AttemptId
from hpd.store.folders import Folders
from hpd.trial import sockets


class Relay:
    def __init__(self, link: Link, running: str, folders: Folders, tasks: TaskGroup) -> None:
        self._link, self._running, self._folders, self._tasks = link, running, folders, tasks
        self._listening: dict[AttemptId, anyio.CancelScope] = {}
        self._lines: dict[int, MemoryObjectSendStream[bytes]] = {}

    def path(self, attempt: AttemptId) -> str:
        return f"{self._running}/{attempt}.driver"

    def listen(self, attempt: AttemptId) -> None:
        remove(self.path(attempt))
        sock = sockets.listen(self.path(attempt))
        scope = self._listening[attempt] = anyio.CancelScope()

        async def serve() -> None:
            with scope, sock:
                async with await SocketListener.from_socket(sock) as listener:
                    while True:
                        stream, line = await listener.accept(), secrets.randbits(63)
                        self._link.send(Dial(line, attempt))
                        self._tasks.start_soon(self._carry, line, self._open(line), stream)

        self._tasks.start_soon(serve)

    def close(self, attempt: AttemptId) -> None:
        if scope := self._listening.pop(attempt, None):
            scope.cancel()
            remove(self.path(attempt))

    def take(self, message: Dial | Said) -> None:
        if isinstance(message, Dial):
            self._tasks.start_soon(self._call_driver, message, self._open(message.line))
        elif inbox := self._lines.get(message.line):
            inbox.send_nowait(message.data)

    def _open(self, line: int) -> MemoryObjectReceiveStream[bytes]:
        self._lines[line], inbox = anyio.create_memory_object_stream[bytes](math.inf)
        return inbox

    def _hang_up(self, line: int) -> None:
        self._lines.pop(line).close()
        self._link.send(Said(line, b""))

    async def _call_driver(self, dial: Dial, inbox: MemoryObjectReceiveStream[bytes]) -> None:
        try:
            sock = sockets.connect(f"{self._folders.search(dial.attempt.study)}/driver.sock", 0)
        except OSError:
            self._hang_up(dial.line)
            inbox.close()
        else:
            await self._carry(dial.line, inbox, await UNIXSocketStream.from_socket(sock))

    async def _carry(
        self, line: int, inbox: MemoryObjectReceiveStream[bytes], stream: SocketStream
    ) -> None:
        async def deliver() -> None:
            with contextlib.suppress(*streams.GONE):
                while data := await inbox.receive():
                    await stream.send(data)
            tasks.cancel_scope.cancel()

        async with stream, anyio.create_task_group() as tasks:
            tasks.start_soon(deliver)
            with contextlib.suppress(*streams.GONE):
                async for data in stream:
                    self._link.send(Said(line, data))
            tasks.cancel_scope.cancel()
        self._hang_up(line)
        inbox.close()
