"""Supervises an attempt's processes: reads their output, enforces its limits, and leaves none."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import signal
import socket
import time
from collections.abc import Callable

from hpd.trial import checkpoints, fsync, wire
from hpd.trial.constants import base_name
from hpd.trial.shim import process_tree
from hpd.trial.shim.background_jobs import Background, Reporters, is_shell_script
from hpd.trial.shim.config_receipt import ConfigReceipt
from hpd.trial.shim.connections import Connections, Peer
from hpd.trial.shim.early_exit import EarlyExit
from hpd.trial.shim.event_loop import EventLoop
from hpd.trial.shim.exit_record import Outcome, StopCause
from hpd.trial.shim.journal import Journal
from hpd.trial.shim.output import Output
from hpd.trial.shim.rank_group import Group
from hpd.trial.shim.shared_files import Sharing
from hpd.trial.shim.signals import Signals
from hpd.trial.shim.stalls import Stalls, StoppedClock
from hpd.trial.shim.unused_parameters import UnusedParameters
from hpd.trial.structs import Message

GRACE = 5.0  # from SIGTERM to SIGKILL
LINGER = 0.5  # for helpers such as `tee`, or the other ranks, to finish by themselves
_TICK = 0.05  # the daemon is woken at most this often


class Supervisor:
    def __init__(
        self,
        order: wire.Order,
        signals: Signals,
        journal: Journal,
        output: Output,
        files: Sharing | None,
        ranks: list[int],
        pipes: list[int],
        group: Group | None,
        config: ConfigReceipt | None,
    ) -> None:
        """Metrics are read from the first of the `pipes`. A single job has no `files`."""
        self._order, self._signals, self._ranks, self._group = order, signals, ranks, group
        self.journal, self.output, self.files = journal, output, files
        self._pipes = {pipe: pipe == pipes[0] for pipe in pipes}
        self.loop = loop = EventLoop()
        self._config = config
        if config:
            config.follow(loop)
        self.outcome = Outcome(order, loop.clock.now)
        metric = base_name(order.metrics[-1]) if order.metrics else None
        self.early_exit = EarlyExit(journal, loop, metric, self.stop)
        self.parameters = UnusedParameters(journal.objectives)
        journal.report_watchers += [
            self.early_exit.pause_point.on_report,
            self.parameters.on_report,
        ]
        # A shell script starts cold, and a short warm trial should not pay for looking.
        self.reporters = Reporters() if order.cold and is_shell_script(order) else None
        #: The daemon has asked for the attempt to be stopped.
        self.is_unwanted = False
        self._stopped_clock = StoppedClock(loop.clock, journal)
        self._stalls = Stalls(order.stall_timeout or math.inf, group, loop.clock.now)
        self._background: Background | None = None  # while it is waited for
        self._ram = self._largest_child = 0
        self._signal = signal.SIGTERM  # the next one to send
        self.set_searching(False)

    def run(self, listener: socket.socket, on_message: Callable[[Peer, Message], None]) -> bool:
        """Returns once every descendant is gone and the exit is on record. Says whether all went
        so plainly that this process can serve again."""
        loop = self.loop
        self.connections = Connections(listener, loop, self.journal, on_message, self._on_messages)
        loop.watch(self._signals.fd, self._on_signals)
        for pipe in self._pipes:
            os.set_blocking(pipe, False)
            loop.watch(pipe, functools.partial(self._read_output, pipe))
        loop.call_later(0.2, self._look)
        self._publish_soon()
        self.connections.read_all()  # the daemon connected before it sent the order
        while self._reap():
            loop.run_once()
        self._finish()
        was_stopped = self.outcome.stopped_for or self.is_unwanted
        return bool(self.connections.daemons) and not (was_stopped or self._group)

    def close(self) -> None:
        self.connections.close()
        for fd in (self.journal.fd, *self._pipes):
            os.close(fd)
        self.output.close()

    def stop(self, cause: StopCause = "request") -> None:
        if not self._is_ending:
            self.outcome.stopped_for = cause
            if self.files:
                self.files.before_stopping()
            self._signal_all()

    def publish(self) -> None:
        """Writes the journal, and tells the daemon that there is more to read."""
        self._look_for_reporters()
        if not self.journal.flush():
            self.loop.call_later(0.5, self._publish_soon)
        self.connections.wake_daemons()

    def drain_output(self) -> None:
        for pipe in list(self._pipes):
            for _ in range(1024):  # bounded, as another process may print without end
                if not self._read_output(pipe):
                    break

    def on_activity(self) -> None:
        """The attempt has printed or reported something."""
        self._stalls.on_activity()
        if self._background:
            self._background.on_activity()

    def on_gpu_work(self) -> None:
        self._stalls.on_gpu_work()
        if self._background:
            self._background.on_work()

    def check_parameters(self) -> None:
        if text := self.parameters.overdue():
            self.journal.add_in_order(wire.Fault("setup", text[:2000]))
            self.stop()

    def set_searching(self, is_searching: bool) -> None:
        """A script that waits for the trials of its own search neither times out nor stalls."""
        if is_searching:  # it may have loaded its data since the last look
            self._ram = max(self._ram, process_tree.ram(process_tree.descendants()))
            self.journal.add(wire.Usage(ram=self._ram))
        self._is_searching = self.output.is_of_other_trials = is_searching
        self.loop.cancel(self._time_out)
        if not is_searching and self._order.timeout is not None:
            self._deadline = self.loop.clock.now() + self._order.timeout
            self.loop.call_later(self._order.timeout, self._time_out)

    @property
    def _is_ending(self) -> bool:
        outcome = self.outcome
        if outcome.stopped_for or self._background:
            return outcome.stopped_for is not None
        has_left = self.early_exit.is_leaving and self._ranks[0] in outcome.statuses
        return has_left or outcome.has_failed or outcome.statuses.keys() >= set(self._ranks)

    @property
    def _is_cut_short(self) -> bool:
        outcome = self.outcome
        return bool(outcome.stopped_for) or outcome.has_failed or self.early_exit.is_leaving

    def _reap(self) -> bool:
        """Says whether any descendant is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            self._largest_child = max(self._largest_child, usage.ru_maxrss * 1024)
            status = os.waitstatus_to_exitcode(status)
            if self._background:
                self._catch_up()
                has_raised, has_result = pid in self.outcome.exceptions, self.journal.has_objective
                if self._background.on_exit(pid, status, has_raised, has_result):
                    self.outcome.statuses[pid] = status
            elif pid in self._ranks:
                self.outcome.statuses.setdefault(pid, status)
                if self._is_ending and self._has_left_work():
                    self._background = Background(self._order, self.loop.clock.now)
                elif self._is_ending:
                    self.loop.call_later(LINGER, self._signal_all)

    def _has_left_work(self) -> bool:
        """Whether a shell script that has ended well has its training in the background."""
        if not self.reporters or self._is_cut_short or not (pids := process_tree.descendants()):
            return False
        self._catch_up()
        return not self.journal.has_objective or self.reporters.is_among(pids)

    def _finish(self) -> None:
        self._catch_up()
        self.output.finish()
        self.parameters.on_exit(has_finished=not self._is_cut_short)
        self.check_parameters()
        unread = self._config and self._config.finish()
        if unread and (self.journal.has_objective or not self._is_cut_short):
            self.journal.add_in_order(wire.Fault("setup", unread))
        fields = self.files.finish(not self._is_cut_short) if self.files else {}
        if not self._ram:  # it was too short to be looked at
            inherited = process_tree.resident() if self._order.shares_ram else 0
            self.journal.add(wire.Usage(ram=max(self._largest_child - inherited, 2**20)))
        self.journal.flush(everything=True)
        self._wait_for_own_signal()
        try:
            # A trial that counts as finished must not lose its files to a power cut.
            self.output.log.sync()
            if _has_files(folder := self._order.folder):
                fields["files"] = checkpoints.size_of_files(folder)
                fsync.sync_tree(folder)
        except OSError as error:
            self.outcome.on_failed_sync(error)
        record = self.outcome.exit_record(self.output.tail, unheard=self.output.unheard(), **fields)
        self.journal.add(record)
        # On a full disk the result waits here, unless the attempt is not wanted any more.
        self.loop.forget(self._signals.fd)
        while not self.journal.flush() and not self.is_unwanted:
            self.loop.read(timeout=1)
        if not self.connections.daemons:  # else the daemon is about to commit the end
            with contextlib.suppress(OSError):
                os.fsync(self.journal.fd)
                fsync.sync_way(os.path.dirname(self._order.journal))

    def _wait_for_own_signal(self) -> None:
        """A shutdown signals every process, and may have reached the trial's first. A trial may
        answer it with any status, but by then the daemon has gone."""
        outcome, now = self.outcome, self.loop.clock.now
        signals = {abs(status) % 128 for status in outcome.statuses.values()}
        if self.connections.daemons and signal.SIGTERM not in signals:
            return
        deadline = now() + LINGER
        while not outcome.stopped_for and now() < deadline:
            time.sleep(_TICK)
            if self._signals.is_asked_to_end():
                outcome.stopped_for = "signal"

    def _look(self) -> None:
        """Takes the measurements that are made at intervals."""
        if self._is_ending:
            return
        self.journal.reserve_room()
        self._look_for_reporters()
        if self.files:
            self.loop.clock.set_back(self.files.look())
            if self.files.void:
                self.stop()
        pids = process_tree.descendants()
        self.outcome.look()
        measure = process_tree.added_ram if self._order.shares_ram else process_tree.ram
        # While a script searches, its trials are among its descendants.
        if not self._is_searching and (ram := measure(pids)) > self._ram * 1.05:
            self._ram = ram
            self.journal.add(wire.Usage(ram=ram))
            self._publish_soon()
        if self._order.has_cards and not self.connections.daemons:
            self._stalls.on_gpu_work()  # only the daemon can see its cards
        if self._is_searching:
            self._stalls.on_activity()
        ranks = {*self._ranks, *(self._group.members() if self._group else ())}
        if self._stopped_clock.look(pids, ranks):
            self._publish_soon()
        elif self._background:
            self._look_at_background(self._background, pids)
        elif stall := self._stalls.check(pids):
            self._stop_stalled(stall)
        limit = min(self._order.stall_timeout or 60, self._order.timeout or 60)
        self.loop.call_later(min(max(limit / 8, 0.25), 1), self._look)

    def _look_for_reporters(self) -> None:
        if self.reporters and not self.outcome.statuses:
            self.reporters.look(self.journal.objective_reports, self._pipes)

    def _look_at_background(self, background: Background, pids: list[int]) -> None:
        if self._is_searching:
            background.on_work()
        if pids and not background.is_at_work(pids):
            names = ", ".join(sorted(set(map(process_tree.name, pids))))
            text = f"\n[hpd: ending what the script left in the background, as idle: {names}]\n"
            self.output.take(text.encode(), has_metrics=False)
            self._background = None
            self._signal_all()

    def _stop_stalled(self, stall: str) -> None:
        self.outcome.stall, heading = stall, f"\n[hpd: stalled: {stall}]\n".encode()
        self.output.take(heading, has_metrics=False)
        of_ranks = self._stalls.dump_stacks()
        self.drain_output()
        self.output.take(of_ranks, has_metrics=False)
        with contextlib.suppress(OSError), open(self._order.stacks, "wb") as file:
            file.write(self.output.tail.rpartition(heading)[2])
        self.stop("stall")

    def _time_out(self) -> None:
        self.loop.cancel(self._look)
        self._look()  # its processes may have been stopped since the last look
        if (left := self._deadline - self.loop.clock.now()) > 0:
            self.loop.call_later(left, self._time_out)
        else:
            self.stop("timeout")

    def _signal_all(self) -> None:
        process_tree.signal_all(self._signal)
        process_tree.signal_all(signal.SIGCONT)  # or a stopped one would never hear of it
        # SIGKILL is repeated, since a process may fork between being listed and being killed.
        self.loop.call_later(GRACE if self._signal == signal.SIGTERM else _TICK, self._signal_all)
        self._signal = signal.SIGKILL

    def _publish_soon(self) -> None:
        self.loop.call_later(_TICK, self.publish)

    def _on_signals(self) -> None:
        if self._signals.is_asked_to_end():
            self.stop("signal")

    def _on_messages(self) -> None:
        if not self.connections.daemons:
            self.early_exit.go_on()
        self._publish_soon()

    def _catch_up(self) -> None:
        self.connections.read_all()
        self.drain_output()

    def _read_output(self, pipe: int) -> bool:
        """Says whether there may be more to read."""
        try:
            data = os.read(pipe, 2**16)
        except BlockingIOError:
            return False
        if not data:
            self.loop.forget(pipe)
            del self._pipes[pipe]
            os.close(pipe)
            return False
        self.output.take(data, has_metrics=self._pipes[pipe])
        self.on_activity()
        self._publish_soon()
        self.early_exit.pause_if_due(None)  # it may have printed the report that was awaited
        self.check_parameters()
        return True


def _has_files(folder: str) -> bool:
    """A script may have removed its own folder, or locked it."""
    try:
        return bool(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
