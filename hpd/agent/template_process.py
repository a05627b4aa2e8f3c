"""Runs one process that forks shims: a template with a script's imports done, or a cold one."""

import array
import contextlib
import logging
import math
import os
import signal
import socket
import subprocess
from collections.abc import Callable

import anyio
from anyio.abc import SocketAttribute, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from hpd import failpoints
from hpd.agent.attempt_spec import Env
from hpd.protocol import async_framing, framing
from hpd.protocol.units import format_duration
from hpd.protocol.wire_structs import Order, Ready, Unsafe
from hpd.trial import sockets
from hpd.trial.forkserver import EXTEND, stamp

log = logging.getLogger(__name__)

#: Takes the descriptor of the control socket, and returns the command and its variables.
CommandFor = Callable[[int], tuple[list[str], Env]]


class Template:
    def __init__(
        self, command_for: CommandFor, cwd: str, umask: int, timeout: float | None
    ) -> None:
        self._command_for, self._cwd, self._umask, self._timeout = command_for, cwd, umask, timeout
        self._answer: Ready | Unsafe = Unsafe("its template was closed")
        self._answered = anyio.Event()
        self._closing, self._deadline = anyio.CancelScope(), anyio.CancelScope()
        self._sending = anyio.Lock(fast_acquire=True)
        self._stream: UNIXSocketStream | None = None
        self._process: subprocess.Popen[bytes] | None = None

    async def run(self) -> None:
        """Returns once the process has ended."""
        try:
            ours, theirs = socket.socketpair()
            with self._closing, ours:
                with theirs:
                    argv, env = self._command_for(theirs.fileno())
                    # Its output is a pipe, as a trial's is, since Python sets up streams at start.
                    self._process = subprocess.Popen(
                        argv,
                        env=env,
                        cwd=self._cwd,
                        umask=self._umask,
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.STDOUT,
                        pass_fds=[theirs.fileno()],
                        start_new_session=True,
                    )
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._log_output, self._process)
                    self._start_clock()
                    with self._deadline:
                        await self._read_answers(await UNIXSocketStream.from_socket(ours))
                    if self._deadline.cancelled_caught:
                        took = format_duration(self._timeout or 0)
                        self._answer = Unsafe(f"its imports take more than {took}")
                    tasks.cancel_scope.cancel()
        except (OSError, ValueError) as error:
            self._answer = Unsafe(f"its template could not be started: {error}")
        finally:
            self._stream = None
            self._answered.set()
            await self._end_process()

    async def answer(self) -> Ready | Unsafe:
        await self._answered.wait()
        return self._answer

    @property
    def has_answered(self) -> bool:
        return self._answered.is_set()

    def is_current(self) -> bool:
        """False once a file that it relied on has changed, or its process has died."""
        if not self.has_answered:
            return True
        if isinstance(self._answer, Ready) and self._stream is None:
            return False
        return all(stamp(os.fsdecode(path)) == old for path, old in self._answer.files.items())

    async def send(self, order: Order, listener: socket.socket) -> None:
        """If the process has died, the attempt's socket closes, which is how that is noticed."""
        data = framing.encode(order)
        async with self._sending:
            with contextlib.suppress(*async_framing.GONE, anyio.ClosedResourceError):
                if stream := self._stream:
                    first = 4 if failpoints.is_chosen("half sent", order) else len(data)
                    await _send(stream, data[:first], listener)
                    failpoints.reach("half sent", order)

    async def extend(self) -> None:
        """Has a ready template do the imports of its study's plan too, and answer again."""
        if stream := self._stream:
            self._answered = anyio.Event()
            self._start_clock()
            with anyio.CancelScope(shield=True):  # other attempts wait for that answer
                async with self._sending:
                    with contextlib.suppress(*async_framing.GONE, anyio.ClosedResourceError):
                        await stream.send(EXTEND)

    def close(self) -> None:
        self._closing.cancel()

    def _start_clock(self) -> None:
        self._deadline.deadline = anyio.current_time() + (self._timeout or math.inf)

    async def _read_answers(self, stream: UNIXSocketStream) -> None:
        buffered = BufferedByteReceiveStream(stream)
        while True:
            try:
                self._answer = await async_framing.receive(buffered, Ready | Unsafe)
            except (*async_framing.GONE, ValueError):
                if not self.has_answered:
                    self._answer = Unsafe("its interpreter exited instead of becoming a template")
                return
            if isinstance(self._answer, Unsafe):
                return
            self._stream, self._deadline.deadline = stream, math.inf
            self._answered.set()

    async def _log_output(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout is not None
        fd = process.stdout.fileno()
        while True:
            await anyio.wait_readable(fd)
            output = os.read(fd, 65536)
            if not output:
                return
            log.info("template %d printed: %r", process.pid, output[-2000:])

    async def _end_process(self) -> None:
        """Its shims have sessions of their own, and so are not killed with it."""
        if self._process is None:
            return
        with anyio.CancelScope(shield=True):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with anyio.move_on_after(2):
                while self._process.poll() is None:
                    await anyio.sleep(0.005)
            assert self._process.stdout is not None
            self._process.stdout.close()


class ScriptTemplate:
    """One that a script keeps for its own search. It outlives the daemon, and listens at a path."""

    def __init__(self, path: str) -> None:
        self._path = path

    async def send(self, order: Order, listener: socket.socket) -> None:
        """If it has gone, the attempt's socket closes, which is how that is noticed."""
        with contextlib.suppress(*async_framing.GONE, FileNotFoundError, ConnectionRefusedError):
            connection = sockets.connect(self._path, timeout=0)
            async with await UNIXSocketStream.from_socket(connection) as stream:
                await _send(stream, framing.encode(order), listener)


async def _send(stream: UNIXSocketStream, data: bytes, passed: socket.socket) -> None:
    """Sends at once if there is room. The stream would first yield to every other task."""
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [passed.fileno()])
    try:
        sent = stream.extra(SocketAttribute.raw_socket).sendmsg([data], [rights])
    except BlockingIOError:
        sent = 1
        await stream.send_fds(data[:sent], [passed.fileno()])
    if sent < len(data):
        await stream.send(data[sent:])
