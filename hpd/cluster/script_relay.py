"""Connects a trial to the script that runs its search on another node, by way of the daemon."""

import contextlib
import math
import secrets

import anyio
from anyio.abc import SocketListener, SocketStream, TaskGroup, UNIXSocketStream
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from hpd.agent.shim_connection import remove
from hpd.cluster.link import Link
from hpd.cluster.messages import RelayData, RelayOpen
from hpd.protocol import streams
from hpd.protocol.machine import AttemptId
from hpd.store.folders import Folders
from hpd.trial import sockets


class Relay:
    def __init__(self, link: Link, running: str, folders: Folders, tasks: TaskGroup) -> None:
        self._link, self._running, self._folders, self._tasks = link, running, folders, tasks
        self._listening: dict[AttemptId, anyio.CancelScope] = {}
        self._inboxes: dict[int, MemoryObjectSendStream[bytes]] = {}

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
                        stream, connection = await listener.accept(), secrets.randbits(63)
                        self._link.send(RelayOpen(connection, attempt))
                        self._tasks.start_soon(
                            self._carry, connection, self._open(connection), stream
                        )

        self._tasks.start_soon(serve)

    def close(self, attempt: AttemptId) -> None:
        if scope := self._listening.pop(attempt, None):
            scope.cancel()
            remove(self.path(attempt))

    def on_message(self, message: RelayOpen | RelayData) -> None:
        if isinstance(message, RelayOpen):
            self._tasks.start_soon(self._connect_to_script, message, self._open(message.connection))
        elif inbox := self._inboxes.get(message.connection):
            inbox.send_nowait(message.data)

    def _open(self, connection: int) -> MemoryObjectReceiveStream[bytes]:
        self._inboxes[connection], inbox = anyio.create_memory_object_stream[bytes](math.inf)
        return inbox

    def _hang_up(self, connection: int) -> None:
        self._inboxes.pop(connection).close()
        self._link.send(RelayData(connection, b""))

    async def _connect_to_script(
        self, request: RelayOpen, inbox: MemoryObjectReceiveStream[bytes]
    ) -> None:
        try:
            sock = sockets.connect(f"{self._folders.search(request.attempt.study)}/driver.sock", 0)
        except OSError:
            self._hang_up(request.connection)
            inbox.close()
        else:
            await self._carry(request.connection, inbox, await UNIXSocketStream.from_socket(sock))

    async def _carry(
        self, connection: int, inbox: MemoryObjectReceiveStream[bytes], stream: SocketStream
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
                    self._link.send(RelayData(connection, data))
            tasks.cancel_scope.cancel()
        self._hang_up(connection)
        inbox.close()
