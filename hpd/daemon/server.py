"""Serves the daemon's socket. Whatever one client does affects only its own connection."""

import contextlib
import logging
import os
import resource
import sys

import anyio
from anyio.abc import SocketAttribute, SocketListener, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

import hpd
from hpd.daemon.handlers import Handlers
from hpd.protocol import async_framing, framing
from hpd.protocol.errors import Refusal
from hpd.protocol.messages import VERSION, Answer, Done, Envelope, Refused, Request
from hpd.trial import sockets

log = logging.getLogger(__name__)

_REQUEST_TIMEOUT = 30.0  # seconds
_LONGEST_REFUSAL = 2**20  # characters


async def serve(listener: SocketListener, handlers: Handlers) -> None:
    # Half the descriptors are kept for trials. Further clients wait in the socket's queue.
    slots = anyio.Semaphore(min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, 10_000))

    async def serve_one(stream: SocketStream) -> None:
        try:
            await _serve_client(handlers, stream)
        finally:
            slots.release()

    async with anyio.create_task_group() as tasks:
        while True:
            await slots.acquire()
            try:
                tasks.start_soon(serve_one, await listener.accept())
            except (OSError, anyio.BrokenResourceError) as error:
                slots.release()
                log.warning("cannot accept a client yet: %r", error.__cause__ or error)
                await anyio.sleep(0.5)


async def _serve_client(handlers: Handlers, stream: SocketStream) -> None:
    last: Answer = Done()
    async with stream, anyio.create_task_group() as tasks:
        with contextlib.suppress(*async_framing.GONE):
            try:
                request, key = await _receive(stream)
                tasks.start_soon(_cancel_on_hang_up, stream, tasks.cancel_scope)
                await _answer(handlers, request, key, stream)
            except Refusal as refusal:  # it may quote a name of any length, in any encoding
                last = Refused(str(refusal)[:_LONGEST_REFUSAL].encode(errors="replace").decode())
            await stream.send(framing.encode(last))
        tasks.cancel_scope.cancel()


async def _receive(stream: SocketStream) -> tuple[Request, bytes]:
    if sockets.peer(stream.extra(SocketAttribute.raw_socket))[1] != os.geteuid():
        raise Refusal("This daemon is another user's. Start your own, with another HPD_HOME.")
    try:
        with anyio.fail_after(_REQUEST_TIMEOUT):
            envelope = await async_framing.receive(BufferedByteReceiveStream(stream), Envelope)
        if envelope.version < VERSION:
            raise Refusal(
                f"This client is too old for the daemon (hpd {hpd.__version__}). "
                f"Upgrade it, or use the hpctl in {os.path.dirname(sys.executable)}"
            )
        if envelope.version > VERSION:
            raise ValueError(f"it speaks protocol {VERSION}, not {envelope.version}")
        request: Request = framing.decode(envelope.request, Request)
    except ValueError as error:
        raise Refusal(
            f"The daemon (hpd {hpd.__version__}) cannot read the request: {error}. "
            "After an upgrade, restart it: hpd stop && hpd start"
        ) from error
    return request, envelope.key[:64]


async def _answer(handlers: Handlers, request: Request, key: bytes, stream: SocketStream) -> None:
    try:
        with handlers.db.stopping_on_damage():
            async with contextlib.aclosing(handlers.answers(request, key)) as answers:
                async for answer in answers:
                    await stream.send(framing.encode(answer))
    except (anyio.BrokenResourceError, Refusal):
        raise
    except Exception as error:
        log.exception("%s failed", type(request).__name__)
        text = f"The daemon failed at this ({error!r}). See hpd.log and `hpd doctor`."
        raise Refusal(text) from error


async def _cancel_on_hang_up(stream: SocketStream, scope: anyio.CancelScope) -> None:
    with contextlib.suppress(*async_framing.GONE):
        await stream.receive()
    scope.cancel()
