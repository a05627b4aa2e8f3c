"""Follows what a shell script has started with `&` and left running, which may be its training."""

from __future__ import annotations

import contextlib
import os
import re
import select
import shutil
import signal
from collections import deque
from collections.abc import Callable, Iterable

from hpd.trial import wire
from hpd.trial.shim import process_tree
from hpd.trial.shim.stalls import Meter

#: Seconds without work after which they are taken for helpers, such as a server. They are given
#: longer while the result depends on them.
_QUIET, _QUIET_BEFORE_RESULT = 10.0, 120.0
#: What ends this soon after the script was ended by it, and what began this soon before is its job.
_AT_ONCE = 1.0
#: The share of one core that counts as work. A loop around `nvidia-smi` stays below it.
_BUSY = 0.15
_SHELL = re.compile(r"(ba|da|a|z|k|mk|c|tc|fi)?sh")
_PYTHON = re.compile(r"(python|pypy)[\d.]*")
_ASKED_TO_END = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def is_shell_script(order: wire.Order) -> bool:
    """It is also found behind a wrapper such as `env`, `nice` or `conda run`."""
    path = os.fsdecode(order.env.get(b"PATH", b"")) or None
    for word in order.argv:
        name = os.path.basename(word)
        if _PYTHON.fullmatch(name) or _SHELL.fullmatch(name):
            return not _PYTHON.fullmatch(name)
        program = shutil.which(os.path.join(order.cwd, word) if "/" in word else word, path=path)
        with contextlib.suppress(OSError), open(program or "", "rb") as file:
            line = os.fsdecode(file.readline(200))
            names = map(os.path.basename, line[2:].split()) if line.startswith("#!") else ()
            if any(map(_SHELL.fullmatch, names)):
                return True
    return False


class Reporters:
    """Tells whether the process that reports the objective is among those that a script has left.

    A pipe does not say who wrote a line, but /proc says who has written anything since the last
    look. A parent is credited with what its ended children wrote.
    """

    def __init__(self) -> None:
        self._written: dict[int, int | None] = {}
        self._reports = 0
        #: Each of these holds a process that has reported.
        self._suspects: deque[set[int]] = deque(maxlen=100)

    def look(self, reports: int, pipes: Iterable[int]) -> None:
        """`reports` counts the objective's values so far."""
        written = {pid: process_tree.bytes_written(pid) for pid in process_tree.descendants()}
        unread = select.poll()
        for pipe in pipes:
            unread.register(pipe, select.POLLIN)
        if unread.poll(0):  # its writer would be missed at the next look
            return
        if reports > self._reports:
            writers = {x for x, count in written.items() if count != self._written.get(x, 0)}
            self._suspects.append(writers)
        self._written, self._reports = written, reports

    def on_report(self, pid: int, reports: int) -> None:
        """A report through hpd's own channel says exactly who made it."""
        self._suspects.append({pid})
        self._reports = reports

    def is_among(self, pids: list[int]) -> bool:
        return any(x and x.issubset(pids) for x in self._suspects)


class Background:
    def __init__(self, order: wire.Order, now: Callable[[], float]) -> None:
        """It is made as the script exits."""
        self._now, self._began = now, now()
        self._has_objective = bool(order.metrics)
        self._awaits_result = self._has_objective
        self._most_patience = order.stall_timeout or _QUIET_BEFORE_RESULT
        self._children = set(process_tree.children())
        # A monitor such as `nvidia-smi -l` prints for ever, beside work that is now done.
        is_its_job = any(process_tree.age(pid) < _AT_ONCE for pid in self._children)
        self._is_output_work = self._has_objective or is_its_job
        self._start_meter()

    @property
    def patience(self) -> float:
        quiet = _QUIET_BEFORE_RESULT if self._awaits_result else _QUIET
        return float(min(quiet, self._most_patience))

    def on_activity(self) -> None:
        if self._is_output_work:
            self.on_work()

    def on_work(self) -> None:
        self._worked_at = self._now()

    def is_at_work(self, pids: list[int]) -> bool:
        if self._now() - self._began < _AT_ONCE:
            self._children.update(process_tree.children())  # a subshell may have left them only now
        is_busy = self._cpu.rate(_cpu_seconds(pids)) > _BUSY
        # With no parent to go on afterwards, a `sleep` will never do anything.
        are_all_sleep = set(map(process_tree.name, pids)) == {"sleep"}
        can_work = not (are_all_sleep and self._children.issuperset(pids))
        return can_work and (is_busy or self._now() - self._worked_at < self.patience)

    def on_exit(self, pid: int, status: int, has_raised: bool, has_result: bool) -> bool:
        """Says whether this fails the attempt, as it would have in the foreground."""
        if pid not in self._children:
            return False
        self._is_output_work = False  # what still prints may be a monitor of this one
        if has_result and self._awaits_result:
            self._awaits_result = False
            self._start_meter()
        was_signalled = abs(status) % 128 in _ASKED_TO_END and not 0 < status < 128
        is_at_once = self._now() - self._began < _AT_ONCE
        was_ended = is_at_once or (was_signalled and not self._has_objective)
        return bool(status) and (has_raised or not was_ended)

    def _start_meter(self) -> None:
        self._cpu = Meter(self.patience, self._now)
        self._cpu.skip_to(_cpu_seconds(process_tree.descendants()))
        self.on_work()


def _cpu_seconds(pids: list[int]) -> float:
    """It counts those that have ended, so that it does not fall as they do."""
    times = os.times()
    return process_tree.cpu_seconds(pids) + times.children_user + times.children_system
