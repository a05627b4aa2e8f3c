"""Carries messages in order between the daemon and an agent, and questions in both directions.

A link never resumes. Once it breaks, a new one begins as after a restart of the daemon.
"""

import asyncio
import contextlib
import itertools
import logging
import sqlite3
import time
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream, TaskGroup
from msgspec import DecodeError, Raw, Struct, msgpack

from hpd.cluster.messages import Ask, Heartbeat, Message, Question, Reply
from hpd.protocol import async_framing, framing
from hpd.trial.codec import Unframer

log = logging.getLogger(__name__)

_MISMATCH = "the other side runs another hpd ({}). Install the same on every node"
_decode = msgpack.Decoder(Message | Heartbeat | Ask | Reply).decode
_NOTHING = Raw(msgpack.encode(None))


class Link:
    def __init__(
        self,
        on_message: Callable[[Message], None],
        answer: Callable[[Question], Awaitable[object]],
        timeout: float,
    ) -> None:
        self._on_message, self._answer, self._timeout = on_message, answer, timeout
        self._unsent: list[bytes] = []
        self._has_unsent = anyio.Event()
        self._numbers = itertools.count()
        self._waits: dict[int, asyncio.Future[Reply | None]] = {}  # None if the link breaks
        self._is_broken = False
        self.heard_at = anyio.current_time()
        #: The other side's clock is at least this many seconds ahead of ours.
        self.clock_offset = 0.0

    def send(self, message: Struct) -> None:
        if not self._is_broken:
            self._unsent.append(framing.encode(message))
            self._has_unsent.set()

    def send_heartbeat(self) -> None:
        self.send(Heartbeat(time.time()))

    async def ask(self, question: Question, kind: Any) -> Any:
        """Raises OSError, which is a ConnectionError if the link is broken."""
        number, reply = next(self._numbers), None
        if not self._is_broken:
            self._waits[number] = asyncio.Future()
            self.send(Ask(number, question))
            reply = await self._waits[number]
        if reply is None:
            raise ConnectionResetError("the link to the other machine is broken")
        if reply.error:
            raise OSError(reply.error)
        try:
            return msgpack.decode(reply.value, type=kind)
        except DecodeError as error:
            raise OSError(_MISMATCH.format(error)) from error

    async def run(self, incoming: ByteReceiveStream, outgoing: ByteSendStream) -> None:
        """Returns once the other side has hung up, or has been silent for too long."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._write, outgoing)
                tasks.start_soon(self._send_heartbeats)
                await self._read(incoming, tasks)
                tasks.cancel_scope.cancel()
        finally:
            self._is_broken = True
            for number in list(self._waits):
                self._wake(number, None)

    def _wake(self, number: int, reply: Reply | None) -> None:
        if (wait := self._waits.pop(number, None)) and not wait.cancelled():
            wait.set_result(reply)

    async def _read(self, stream: ByteReceiveStream, tasks: TaskGroup) -> None:
        unframer = Unframer()
        while True:
            try:
                with anyio.fail_after(self._timeout):
                    data = await stream.receive(2**20)
                messages = [_decode(body) for body in unframer.feed(data)]
            except async_framing.GONE:
                return
            except DecodeError as error:
                log.warning(_MISMATCH.format(error))
                return
            self.heard_at = anyio.current_time()
            for message in messages:
                match message:
                    case Heartbeat(now):
                        self.clock_offset = now - time.time()
                    case Ask():
                        tasks.start_soon(self._reply, message)
                    case Reply(number):
                        self._wake(number, message)
                    case _:
                        self._on_message(message)

    async def _reply(self, ask: Ask) -> None:
        try:
            self.send(Reply(ask.number, Raw(msgpack.encode(await self._answer(ask.question)))))
        except (OSError, ValueError, sqlite3.Error) as error:
            self.send(Reply(ask.number, _NOTHING, ascii(str(error))[1:-1] or "it failed"))

    async def _write(self, stream: ByteSendStream) -> None:
        with contextlib.suppress(*async_framing.GONE):  # the reader will find that too
            while True:
                await self._has_unsent.wait()
                data, self._unsent, self._has_unsent = b"".join(self._unsent), [], anyio.Event()
                await stream.send(data)

    async def _send_heartbeats(self) -> None:
        while True:
            await anyio.sleep(min(self._timeout / 4, 2))
            self.send_heartbeat()
