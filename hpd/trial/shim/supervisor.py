"""The shim's loop: logs output, records reports, enforces the timeout, and leaves no process."""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from hpd.trial import codec, sockets
from hpd.trial.logfile import LogWriter
from hpd.trial.shim import family
from hpd.trial.shim.journal import Journal
from hpd.trial.shim.printed import PrintedMetrics

GRACE = 5.0  # from SIGTERM to SIGKILL
LINGER = 0.5  # for helpers such as `tee` to finish by themselves once the command has
_TICK = 0.05  # the daemon is woken at most this often
_TAIL = 16384  # bytes of output that go into the exit record
_CHUNK = 2**20
_NO_HOOK = (
    "A Trainer ran without hpd's hook, so its metrics are the rounded ones that it prints, and "
    "trials share its output_dir unless you pass ${trial_dir}. If the command sets PYTHONPATH, "
    "make it keep the old value: PYTHONPATH=$PYTHONPATH:yours"
)


class Supervisor:
    def __init__(
        self,
        order: dict[str, Any],
        listener: socket.socket,
        journal: Journal,
        log: LogWriter,
        command: int,
        output: int,
    ) -> None:
        self._listener, self._journal, self._log = listener, journal, log
        self._command, self._output = command, output
        self._printed = PrintedMetrics(order["metrics"])
        self._tail = b""
        self._saw_trainer = False
        self._exceptions: dict[int, tuple[str, float]] = {}  # by pid, with the time
        self._peers: dict[socket.socket, codec.Unframer] = {}
        self._daemons: set[socket.socket] = set()
        self._status: int | None = None
        self._stopped_for: str | None = None
        self._signal = signal.SIGTERM
        self._timers: dict[Callable[[], None], float] = {}
        if order["timeout"] is not None:
            self._set_timer(self._time_out, order["timeout"])

        self._selector = selectors.DefaultSelector()
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        listener.setblocking(False)
        os.set_blocking(output, False)
        self._selector.register(self._signals, selectors.EVENT_READ, self._on_signals)
        self._selector.register(listener, selectors.EVENT_READ, self._accept)
        self._selector.register(output, selectors.EVENT_READ, self._read_output)

    def run(self) -> None:
        """Returns once every descendant is gone and the exit is on record."""
        self._publish_soon()
        while self._reap():
            due = min(self._timers.values(), default=math.inf)
            for key, _ in self._selector.select(min(max(due - time.monotonic(), 0), 3600)):
                key.data()
            for action, at in list(self._timers.items()):
                if at <= time.monotonic():
                    del self._timers[action]
                    action()
        self._drain()
        self._journal.flush()
        self._journal.add(
            "exit",
            at=time.time(),
            status=self._status,
            stopped_for=self._stopped_for,
            tail=self._tail,
            exception=self._exception(),
        )
        while not self._journal.flush():
            time.sleep(1)  # the disk is full, and the result must not be lost
        # The daemon learns of the end from these. Exiting would close them only after the
        # kernel has taken apart the memory shared with the template.
        for sock in [self._listener, *self._peers]:
            sock.close()

    def _exception(self) -> str | None:
        """The command's own, or that of a process whose end brought on the command's."""
        if self._command in self._exceptions:
            return self._exceptions[self._command][0]
        recent = [text for text, at in self._exceptions.values() if time.monotonic() - at < 5]
        return recent[-1] if recent else None

    def _reap(self) -> bool:
        """Says whether any descendant is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._command and self._status is None:
                self._status = os.waitstatus_to_exitcode(status)
                self._set_timer(self._end_family, LINGER)

    def _drain(self) -> None:
        self._accept()
        for peer in list(self._peers):
            while self._read_peer(peer):
                pass
        while self._output in self._selector.get_map() and self._read_output():
            pass
        self._find_metrics(b"\n")
        if self._saw_trainer and not self._journal.has_direct_reports:
            self._journal.add("note", topic="hook", text=_NO_HOOK)

    def _stop(self, cause: str) -> None:
        if self._status is None and self._stopped_for is None:
            self._stopped_for = cause
            self._end_family()

    def _time_out(self) -> None:
        self._stop("timeout")

    def _end_family(self) -> None:
        family.signal_all(self._signal)
        # SIGKILL is repeated, since a process may fork between being listed and being killed.
        self._set_timer(self._end_family, GRACE if self._signal == signal.SIGTERM else _TICK)
        self._signal = signal.SIGKILL

    def _set_timer(self, action: Callable[[], None], delay: float) -> None:
        self._timers.setdefault(action, time.monotonic() + delay)

    def _publish_soon(self) -> None:
        self._set_timer(self._publish, _TICK)

    def _publish(self) -> None:
        if not self._journal.flush():
            self._set_timer(self._publish, 1)
        for daemon in self._daemons:
            with contextlib.suppress(OSError):  # a full socket has wake-ups enough in it
                daemon.send(b"!", socket.MSG_NOSIGNAL)

    def _on_signals(self) -> None:
        if set(os.read(self._signals, 4096)) - {signal.SIGCHLD}:
            self._stop("signal")

    def _read_output(self) -> bool:
        try:
            data = os.read(self._output, _CHUNK)
        except BlockingIOError:
            return False
        if not data:
            self._selector.unregister(self._output)
            return False
        self._log.write(data)
        self._tail = (self._tail + data)[-_TAIL:]
        self._find_metrics(data)
        self._publish_soon()
        return True

    def _find_metrics(self, data: bytes) -> None:
        for values in self._printed.feed(data):
            step = values.pop("step", math.nan)
            if "train_steps_per_second" in values:
                self._saw_trainer = True
            whole = step.is_integer() and 0 <= step < 2**63
            self._journal.report(int(step) if whole else None, values, printed=True)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                peer, _ = self._listener.accept()
                if sockets.peer(peer)[1] != os.geteuid():
                    peer.close()
                    continue
                peer.setblocking(False)
                self._peers[peer] = codec.Unframer()
                self._selector.register(
                    peer, selectors.EVENT_READ, lambda p=peer: self._read_peer(p)
                )

    def _read_peer(self, peer: socket.socket) -> bool:
        """Says whether there may be more to read."""
        try:
            data = peer.recv(_CHUNK)
            for body in self._peers[peer].feed(data):
                self._obey(peer, codec.unpack(body))
        except BlockingIOError:
            return False
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            data = b""  # a garbled peer loses its line, and nothing else
        if not data:
            self._selector.unregister(peer)
            self._daemons.discard(peer)
            del self._peers[peer]
            peer.close()
        self._publish_soon()
        return bool(data)

    def _obey(self, peer: socket.socket, message: dict[str, Any]) -> None:
        kind = message["type"]
        if kind == "attach":
            self._daemons.add(peer)
        elif kind == "stop":
            self._stop("request")
        elif kind == "report":
            step = None if message["step"] is None else min(int(message["step"]), 2**63 - 1)
            values = {str(name): float(value) for name, value in message["values"].items()}
            self._journal.report(step, values, printed=False)
        elif kind == "exception":
            self._exceptions[sockets.peer(peer)[0]] = str(message["text"]), time.monotonic()
        elif kind == "checkpoint":
            self._journal.add(kind, path=str(message["path"]))
        elif kind == "note":
            self._journal.add(kind, topic=str(message["topic"]), text=str(message["text"])[:2000])
