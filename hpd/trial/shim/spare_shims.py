"""Takes orders from the daemon, and hands each to a shim: a spare one, or else a new fork.

A shim runs none of the user's code, so after an uneventful attempt it is as good as new. Using it
again saves each trial one of two forks.
"""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import socket
import time
import traceback
from typing import NoReturn

from hpd.trial import codec, prctl, sockets, wire
from hpd.trial.shim.main import Shim, give_up, receive_order, send_order
from hpd.trial.shim.signals import WATCHED

_SPARE_TIME = 10.0


def serve(control: socket.socket, door: socket.socket | None = None) -> wire.Order | None:
    """Returns an order in the process that is to run it, and None here once `control` has ended.
    Orders come through that, or each on a connection of its own to `door`."""
    gc.freeze()  # or a child's first collection would copy every page that it shares with us
    gc.collect()  # this only empties the free lists, which each trial would do as it exits
    if hasattr(prctl.libc, "malloc_trim"):
        prctl.libc.malloc_trim(0)  # a fork takes time for each page that is mapped
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the shims
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    line = _Dispatcher(control, door).run()
    if line is None:
        return None
    try:
        return Shim(line, on_child, mask).run()
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def serve_cold(control_fd: int) -> NoReturn:
    """The server for commands that start afresh. It runs in the daemon's interpreter."""
    control = socket.socket(fileno=control_fd)
    prctl.show_as(["hpd launcher"])
    control.sendall(codec.encode(wire.Ready()))
    order = serve(control)
    if order is None:
        os._exit(0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(order.argv[0], order.argv, {**order.env, **order.overlay})
    except (OSError, ValueError) as error:
        give_up(f"cannot run {order.program}", error)


def _is_the_owner(caller: socket.socket) -> bool:
    return sockets.peer(caller)[1] == os.geteuid()


class _Dispatcher:
    def __init__(self, control: socket.socket, door: socket.socket | None) -> None:
        self._control, self._door = control, door
        self._lines: dict[int, socket.socket] = {}  # to the shims
        self._spares: dict[int, float] = {}  # since when, oldest first
        self._poll = select.poll()
        for source in filter(None, (control, door)):
            self._poll.register(source, select.POLLIN)

    def run(self) -> socket.socket | None:
        """Returns in a new shim, with its line."""
        while True:
            ready = [fd for fd, _ in self._poll.poll(1000 if self._spares else None)]
            for fd in ready:
                if fd in self._lines:
                    self._hear(fd)
            received = None
            if self._control.fileno() in ready:
                if (received := receive_order(self._control)) is None:
                    return None
            elif self._door and self._door.fileno() in ready:
                with self._door.accept()[0] as caller:
                    caller.setblocking(True)
                    received = receive_order(caller) if _is_the_owner(caller) else None
            if received:
                try:
                    # If this fails, the daemon sees the socket close, and tries again.
                    with contextlib.suppress(OSError):
                        if not self._spares and (line := self._fork()):
                            return line
                        send_order(self._lines[self._spares.popitem()[0]], *received)
                finally:
                    os.close(received[1])
            for fd, since in list(self._spares.items()):
                if time.monotonic() - since > _SPARE_TIME:
                    self._dismiss(fd)

    def _hear(self, fd: int) -> None:
        with contextlib.suppress(OSError):
            if self._lines[fd].recv(1):
                self._spares[fd] = time.monotonic()
                return
        self._dismiss(fd)

    def _dismiss(self, fd: int) -> None:
        self._poll.unregister(fd)
        self._spares.pop(fd, None)
        self._lines.pop(fd).close()

    def _fork(self) -> socket.socket | None:
        ours, theirs = socket.socketpair()
        for line in (ours, theirs):
            line.setblocking(True)  # an import may have set a default timeout
        # Before the fork, so that it also holds for any thread that a library then starts.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED)
        try:
            pid = os.fork()
        except OSError:
            pid = -1
        if pid == 0:
            for line in filter(None, (self._control, self._door, ours, *self._lines.values())):
                line.close()
            return theirs
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()  # if there is no child, the order can't be sent
        self._lines[ours.fileno()], self._spares[ours.fileno()] = ours, time.monotonic()
        self._poll.register(ours, select.POLLIN)
        return None
