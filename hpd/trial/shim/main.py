"""A shim's life: for each order it forks the command's processes, and supervises them."""

from __future__ import annotations

import array
import contextlib
import gc
import os
import posix
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Iterable
from typing import Any, NoReturn

from hpd.trial import codec, prctl, wire
from hpd.trial.logfile import LogWriter
from hpd.trial.shim.config_receipt import ConfigReceipt
from hpd.trial.shim.journal import Journal
from hpd.trial.shim.message_handler import Handler
from hpd.trial.shim.output import Output
from hpd.trial.shim.rank_group import Group
from hpd.trial.shim.shared_files import Sharing
from hpd.trial.shim.signals import Signals
from hpd.trial.shim.supervisor import Supervisor

#: What a shim holds at a fork is never collected, as each trial would pay for looking through it.
_MOST_ATTEMPTS = 200
#: In a trial, this keeps the variables of the calls that led to its fork. Freeing them would have
#: the kernel copy every page that they refer to.
kept_frames: list[object] = []


class Shim:
    def __init__(self, line: socket.socket, on_child: Any, mask: Iterable[int]) -> None:
        """`on_child` and `mask` are the handler of SIGCHLD and the blocked signals of trials."""
        os.setsid()
        os.chdir("/")
        prctl.adopt_orphans()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._line, self._on_child = line, on_child
        self._signals = Signals(mask)
        self._pid = os.getpid()
        self._limits: dict[int, tuple[int, int]] = {}

    def run(self) -> wire.Order:
        """Returns only in the process of a rank, with its variables added to the order."""
        for left in reversed(range(_MOST_ATTEMPTS)):
            order, listener = self._next_order()
            supervisor = self._start(order, listener)
            if supervisor is None:
                return order
            is_reusable = supervisor.run(listener, Handler(supervisor)) and left > 0
            if is_reusable:
                prctl.show_as(["hpd spare"])
                with contextlib.suppress(OSError):  # before the daemon can send its next order
                    self._line.send(b".", socket.MSG_NOSIGNAL)
            # The daemon learns of the end from this. Exiting would close its connection only after
            # the kernel has taken apart the memory that is shared with the template.
            supervisor.close()
            if not is_reusable:
                break
            del supervisor
            gc.collect(0)  # the smaller a shim stays, the quicker it forks
        os._exit(0)

    def _next_order(self) -> tuple[wire.Order, socket.socket]:
        poll = select.poll()
        for fd in (self._line.fileno(), self._signals.fd):
            poll.register(fd, select.POLLIN)
        while not self._signals.is_asked_to_end():
            if self._line.fileno() in dict(poll.poll()):
                if received := receive_order(self._line):
                    body, fd = received
                    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fd)
                    return wire.Order(**codec.unpack(body)), listener
                break
        os._exit(0)

    def _start(self, order: wire.Order, listener: socket.socket) -> Supervisor | None:
        """Forks the ranks. In the process of a rank, it returns None."""
        journal, log = Journal(order.journal, order.metrics), LogWriter(order.log)
        journal.add(wire.Start(time.time(), self._pid, order.cold))
        journal.flush()
        group = Group(order.group) if order.group else None
        pipes = [group.output, group.others] if group else list(os.pipe())
        limits = self._other_limits(order.limits)
        is_one_of_several = order.overlay.get(b"HPD_REDIRECT_OUTPUT") == b"1"
        files = Sharing(order, journal) if is_one_of_several else None
        config = ConfigReceipt(order) if b"HPD_CONFIG" in order.overlay else None
        order.overlay[b"HPD_GPUS"] = order.overlay.get(b"CUDA_VISIBLE_DEVICES", b"")
        gc.freeze()
        ranks: list[int] = []
        while len(ranks) < order.ranks and (pid := os.fork()):
            ranks.append(pid)
        if len(ranks) == order.ranks:
            if group is None:
                os.close(pipes.pop())
            prctl.show_as([f"hpd shim {order.title}"])
            output = Output(log, journal)
            signals = self._signals
            return Supervisor(order, signals, journal, output, files, ranks, pipes, group, config)

        kept_frames.append(sys._getframe())
        prctl.die_with_parent()
        if os.getppid() != self._pid:
            os._exit(1)
        os.setpgid(0, 0)  # so that a script that signals its own group spares the shim
        if self._on_child is not signal.SIG_DFL:
            signal.signal(signal.SIGCHLD, self._on_child)
        self._signals.restore_mask()
        if group:
            pipes = [group.enter(order, len(ranks))]
        os.dup2(pipes[-1], 1)
        os.dup2(pipes[-1], 2)
        for fd in (listener.detach(), self._line.detach(), journal.fd, log.fd, *pipes):
            os.close(fd)
        if config:
            config.close()
        if files:
            files.wait_to_start()
        _take_on_submitters_settings(order, limits)
        return None

    def _other_limits(self, wanted: dict[int, int]) -> dict[int, int]:
        """The soft resource limits that differ from the shim's own."""
        for kind in wanted.keys() - self._limits.keys():
            self._limits[kind] = resource.getrlimit(kind)
        return {kind: soft for kind, soft in wanted.items() if soft != self._limits[kind][0]}


def receive_order(line: socket.socket) -> tuple[bytes, int] | None:
    """An order's body and the descriptor of its listening socket. None once the line has ended."""
    with contextlib.suppress(OSError):
        header, rights, _, _ = line.recvmsg(
            codec.HEADER.size, socket.CMSG_LEN(4), socket.MSG_WAITALL | socket.MSG_CMSG_CLOEXEC
        )
        if len(header) == codec.HEADER.size and rights:
            (size,) = codec.HEADER.unpack(header)
            body = line.recv(size, socket.MSG_WAITALL)
            if len(body) == size:
                return body, array.array("i", rights[0][2])[0]
    return None


def send_order(line: socket.socket, body: bytes, listener: int) -> None:
    data = codec.frame(body)
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [listener])
    sent = line.sendmsg([data], [rights], socket.MSG_NOSIGNAL)
    if sent < len(data):
        line.sendall(data[sent:], socket.MSG_NOSIGNAL)


def _take_on_submitters_settings(order: wire.Order, limits: dict[int, int]) -> None:
    # When RAM runs out, the kernel should take a trial, which is retried, before anything else.
    with contextlib.suppress(OSError):
        fd = posix.open("/proc/self/oom_score_adj", os.O_WRONLY)
        try:
            os.write(fd, b"500")
        finally:
            os.close(fd)
    os.umask(order.umask)
    for kind, soft in limits.items():
        hard = resource.getrlimit(kind)[1]
        try:
            resource.setrlimit(kind, (soft, hard))
        except ValueError:  # it is more than the daemon may give
            resource.setrlimit(kind, (hard, hard))
    try:
        os.chdir(order.cwd)
    except OSError as error:
        give_up(f"cannot enter {order.cwd}, where the study was submitted", error)


def give_up(what: str, error: Exception) -> NoReturn:
    cause = getattr(error, "strerror", None) or error
    print(f"hpd: {what}: {cause}", file=sys.stderr, flush=True)
    os._exit(127)
