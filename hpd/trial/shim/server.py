"""Takes orders from the daemon, and forks a shim and its command's process for each."""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
import time
import traceback
from typing import Any, NoReturn

from hpd.trial import codec, process
from hpd.trial.logfile import LogWriter
from hpd.trial.shim.group import Group
from hpd.trial.shim.journal import Journal
from hpd.trial.shim.output import Output
from hpd.trial.shim.supervisor import Supervisor


def serve(control: socket.socket) -> dict[str, Any] | None:
    """Returns an order in the process that is to run it, and None here once the daemon has left."""
    gc.freeze()  # or a child's first collection would copy every page that it shares with us
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the shims
    while received := _receive(control):
        order, listener = received
        try:
            is_shim = os.fork() == 0
        except OSError:
            is_shim = False  # the daemon sees the socket close, and tries again
        if is_shim:
            try:
                control.close()
                signal.signal(signal.SIGCHLD, on_child)
                _become_shim(order, listener)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            return order
        listener.close()
    return None


def serve_cold(control_fd: int) -> NoReturn:
    """The server for commands that start afresh. It runs in the daemon's interpreter."""
    control = socket.socket(fileno=control_fd)
    process.show_as(["hpd launcher"], os.environb)
    control.sendall(codec.frame(codec.pack({"type": "ready"})))
    order = serve(control)
    if order is None:
        os._exit(0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(order["argv"][0], order["argv"], {**order["env"], **order["overlay"]})
    except (OSError, ValueError) as error:
        _give_up(f"cannot run {order['program']}", error)


def _receive(control: socket.socket) -> tuple[dict[str, Any], socket.socket] | None:
    try:
        header, fds, _, _ = socket.recv_fds(control, codec.HEADER.size, 1, socket.MSG_WAITALL)
        if len(header) < codec.HEADER.size or not fds:
            return None
        listener = socket.socket(fileno=fds[0])
        listener.set_inheritable(False)
        (size,) = codec.HEADER.unpack(header)
        return codec.unpack(control.recv(size, socket.MSG_WAITALL)), listener
    except (OSError, ValueError):
        return None


def _become_shim(order: dict[str, Any], listener: socket.socket) -> None:
    """Returns only in the process of a rank, with its variables added to the order."""
    os.setsid()
    process.adopt_orphans()
    journal = Journal(order["journal"], order["metrics"])
    log = LogWriter(order["log"])
    journal.add("start", at=time.time(), pid=os.getpid(), cold=order["cold"])
    journal.flush()
    group = Group(order["group"]) if order["group"] else None
    pipes = [group.output, group.others] if group else list(os.pipe())
    # Held back until each side has its own handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    shim = os.getpid()
    ranks: list[int] = []
    while len(ranks) < order["ranks"] and (pid := os.fork()):
        ranks.append(pid)
    if len(ranks) == order["ranks"]:
        if group is None:
            os.close(pipes.pop())
        os.chdir("/")
        output = Output(log, journal, order["metrics"])
        supervisor = Supervisor(order, listener, journal, output, ranks, pipes, group)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        process.show_as([f"hpd shim {order['title']}"], os.environb)
        supervisor.run()
        os._exit(0)

    process.die_with_parent()
    if os.getppid() != shim:
        os._exit(1)
    os.setpgid(0, 0)  # so that a script that signals its own group spares the shim
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if group:
        rank = len(ranks) if order["ranks"] > 1 else None
        pipes = [group.enter(rank)]
        order["overlay"].update(group.variables(rank))
        if order["port_at"] is not None:
            order["argv"][order["port_at"]] = group.port
    os.dup2(pipes[-1], 1)
    os.dup2(pipes[-1], 2)
    listener.close()
    for fd in (journal.fd, log.fd, *pipes):
        os.close(fd)
    _take_on_submitters_settings(order)


def _take_on_submitters_settings(order: dict[str, Any]) -> None:
    # When RAM runs out, the kernel should take a trial, which is retried, before anything else.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("500")
    os.umask(order["umask"])
    for kind, soft in order["limits"].items():
        hard = resource.getrlimit(kind)[1]
        try:
            resource.setrlimit(kind, (soft, hard))
        except ValueError:  # more than the daemon may give
            resource.setrlimit(kind, (hard, hard))
    try:
        os.chdir(order["cwd"])
    except OSError as error:
        _give_up(f"cannot enter {order['cwd']}, where the study was submitted", error)


def _give_up(what: str, error: Exception) -> NoReturn:
    cause = getattr(error, "strerror", None) or error
    print(f"hpd: {what}: {cause}", file=sys.stderr, flush=True)
    os._exit(127)
