"""Connects a trial to the script that runs its search on another node, by way of the daemon."""

import asyncio
import contextlib
import secrets
import socket

import anyio
from anyio.abc import TaskGroup, UNIXSocketStream

from hpd.agent.shim_connection import remove
from hpd.cluster.link import Link
from hpd.cluster.messages import RelayData, RelayOpen
from hpd.protocol import async_framing
from hpd.protocol.hardware import AttemptId
from hpd.store.folders import Folders
from hpd.trial import sockets


class Relay:
    def __init__(self, link: Link, running: str, folders: Folders, tasks: TaskGroup) -> None:
        self._link, self._running, self._folders, self._tasks = link, running, folders, tasks
        self._listening: dict[AttemptId, anyio.TaskHandle[None]] = {}
        self._inboxes: dict[int, asyncio.Queue[bytes]] = {}  # by connection

    def path(self, attempt: AttemptId) -> str:
        return f"{self._running}/{attempt}.driver"

    def listen(self, attempt: AttemptId) -> None:
        remove(self.path(attempt))
        sock = sockets.listen(self.path(attempt))
        self._listening[attempt] = self._tasks.start_soon(self._accept, attempt, sock)

    def close(self, attempt: AttemptId) -> None:
        if task := self._listening.pop(attempt, None):
            task.cancel()
            remove(self.path(attempt))

    async def _accept(self, attempt: AttemptId, sock: socket.socket) -> None:
        with sock:
            while True:
                await anyio.wait_readable(sock)
                connection = secrets.randbits(63)
                self._open(connection, sock.accept()[0])
                self._link.send(RelayOpen(connection, attempt))

    def on_message(self, message: RelayOpen | RelayData) -> None:
        if isinstance(message, RelayOpen):
            script = f"{self._folders.search(message.attempt.study)}/driver.sock"
            try:
                self._open(message.connection, sockets.connect(script, 0))
            except OSError:
                self._link.send(RelayData(message.connection, b""))
        elif inbox := self._inboxes.get(message.connection):
            inbox.put_nowait(message.data)

    def _open(self, connection: int, sock: socket.socket) -> None:
        self._inboxes[connection] = asyncio.Queue()
        self._tasks.start_soon(self._carry, connection, sock)

    async def _carry(self, connection: int, sock: socket.socket) -> None:
        async def deliver() -> None:
            with contextlib.suppress(*async_framing.GONE):
                while data := await self._inboxes[connection].get():
                    await stream.send(data)
            tasks.cancel_scope.cancel()

        stream = await UNIXSocketStream.from_socket(sock)
        async with stream, anyio.create_task_group() as tasks:
            tasks.start_soon(deliver)
            with contextlib.suppress(*async_framing.GONE):
                async for data in stream:
                    self._link.send(RelayData(connection, data))
            tasks.cancel_scope.cancel()
        del self._inboxes[connection]
        self._link.send(RelayData(connection, b""))
