"""The shim's loop: takes output and reports, watches for timeouts and stalls, leaves no process."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from hpd.trial import checkpoints, codec, fsync, sockets
from hpd.trial.clock import TICK, RunningClock, uptime
from hpd.trial.shim import process_tree
from hpd.trial.shim.background_jobs import Background, is_shell_script
from hpd.trial.shim.journal import Journal
from hpd.trial.shim.output import Output
from hpd.trial.shim.prune_wait import answer
from hpd.trial.shim.rank_group import Group
from hpd.trial.shim.reporters import Reporters
from hpd.trial.shim.shared_files import Sharing
from hpd.trial.shim.signals import Signals
from hpd.trial.shim.stalls import Stalls
from hpd.trial.shim.steering import Steering
from hpd.trial.shim.stopped_clock import Stops

GRACE = 5.0  # from SIGTERM to SIGKILL
LINGER = 0.5  # for helpers such as `tee`, or the other ranks, to finish by themselves
#: What a message of the wrong shape raises.
GARBLED = (ValueError, TypeError, KeyError, AttributeError, OverflowError)
_TICK = 0.05  # the daemon is woken at most this often
_CHUNK = 2**16


class Supervisor:
    def __init__(
        self,
        order: dict[str, Any],
        listener: socket.socket,
        signals: Signals,
        journal: Journal,
        output: Output,
        files: Sharing,
        ranks: list[int],
        pipes: list[int],
        group: Group | None,
    ) -> None:
        """Metrics are read from the first of the `pipes`."""
        self._order, self._listener, self._journal, self._output = order, listener, journal, output
        self._ranks, self._pipes = ranks, {pipe: pipe == pipes[0] for pipe in pipes}
        self._clock, self._began = RunningClock(), uptime()
        self._stops = Stops(self._clock, journal)
        self._stalls = Stalls(order["stall_timeout"] or math.inf, group, self._clock.now)
        self._files = files
        self._background: Background | None = None  # while it is waited for
        # A shell script starts cold, and a short warm trial should not pay for looking.
        self._reporters = Reporters() if order["cold"] and is_shell_script(order) else None
        self._peers: dict[socket.socket, codec.Unframer] = {}
        self._daemons: set[socket.socket] = set()
        self._statuses: dict[int, int] = {}  # in the order of ending
        self._exceptions: dict[int, tuple[str, float]] = {}  # by pid, with the time
        self._external: set[int] = set()  # those whose exception came from outside
        self._stopped_for: str | None = None
        self._stall: str | None = None
        self._grouped = False
        self._ram = self._largest_child = 0
        self._steering = Steering(journal, output.reports, self)
        self._was_told_to_stop = False
        self._oom_kills = [process_tree.oom_kills()] * 3  # at the last few looks
        self._signal = signal.SIGTERM
        self._timers: dict[Callable[[], None], float] = {}
        self.set_waiting(False)
        self.set_timer(self._look, 0.2)

        self._signals, self._group = signals, group
        self._poll = select.poll()
        self._actions: dict[int, Callable[[], object]] = {}
        listener.setblocking(False)
        self._watch(signals.fd, self._on_signals)
        self._watch(listener.fileno(), self._accept)
        for pipe in pipes:
            os.set_blocking(pipe, False)
            self._watch(pipe, functools.partial(self._read_output, pipe))

    def run(self) -> bool:
        """Returns once every descendant is gone and the exit is on record. Says whether all went
        so plainly that this process can serve again."""
        self._publish_soon()
        while self._reap():
            due = min(self._timers.values(), default=math.inf)
            self._attend(min(max(due - self._clock.now(), 0), TICK))
            for action, at in list(self._timers.items()):
                if self._timers.get(action) == at <= self._clock.now():
                    del self._timers[action]
                    action()
        self._catch_up()
        self._output.finish()
        is_cut_short = self._stopped_for or self._steering.is_leaving
        self._journal.receipts.on_exit(not (is_cut_short or any(self._statuses.values())))
        self._check_receipts()
        shared = self._files.finish(not (is_cut_short or any(self._statuses.values())))
        self._journal.flush(everything=True)
        self._wait_for_own_signal()
        try:
            self._sync_results()
        except OSError as error:
            self._statuses[0] = os.EX_IOERR
            self._exceptions[0] = f"its files could not be synced: {error}", self._clock.now()
        self._record_exit(shared)
        # On a full disk the result waits here, unless the attempt is no longer wanted.
        self._forget(self._signals.fd)
        while not self._journal.flush() and not self._was_told_to_stop:
            self._attend(1)
        if not self._daemons:  # else the end is about to be committed
            with contextlib.suppress(OSError):
                os.fsync(self._journal.fd)
                fsync.sync_way(os.path.dirname(self._order["journal"]))
        return bool(self._daemons) and not (
            self._stopped_for or self._was_told_to_stop or self._group
        )

    def close(self) -> None:
        for sock in [self._listener, *self._peers]:
            sock.close()
        for fd in (self._journal.fd, *self._pipes):
            os.close(fd)
        self._output.close()

    def _attend(self, seconds: float) -> None:
        for fd, _ in self._poll.poll(seconds * 1000):
            if fd in self._actions:
                self._actions[fd]()

    def _wait_for_own_signal(self) -> None:
        """A shutdown signals every process, and may have reached the trial's first. A trial may
        answer it with any status, but by then the daemon has gone."""
        statuses = {abs(status) % 128 for status in self._statuses.values()}
        if self._stopped_for or (self._daemons and signal.SIGTERM not in statuses):
            return
        deadline = self._clock.now() + LINGER
        while not self._stopped_for and self._clock.now() < deadline:
            time.sleep(_TICK)
            if self._signals.ask_to_end():
                self._stopped_for = "signal"

    def _sync_results(self) -> None:
        """A trial that counts as finished must not lose its files to a power cut."""
        if self._output.tail:
            fsync.sync(self._order["log"])
        for folder in (self._order["log"] + ".tail", self._order.get("folder")):
            if (
                folder
                and os.access(folder, os.R_OK)
                and os.path.isdir(folder)
                and os.listdir(folder)
            ):
                fsync.sync_tree(folder)

    def _record_exit(self, shared: dict[str, Any]) -> None:
        failed = [pid for pid, status in self._statuses.items() if status]
        if not self._ram:  # it was too short to be looked at
            self._journal.add("usage", ram=self._largest_child)
        # The failed process's own comes first. A launcher may take a while to follow its ranks.
        since = self._clock.now() - (60 if self._order["group"] else 5)
        own = [self._exceptions[pid][0] for pid in failed[:1] if pid in self._exceptions]
        recent = [text for text, at in self._exceptions.values() if at > since]
        self._journal.add(
            "exit",
            at=time.time(),
            seconds=uptime() - self._began,
            status=self._statuses[failed[0]] if failed else 0,
            stopped_for=self._stopped_for,
            tail=self._output.tail,
            exceptions=(own + recent)[:16],
            stall=self._stall,
            oom_killed=bool(failed) and process_tree.oom_kills() > self._oom_kills[0],
            is_external=not self._external.isdisjoint(failed if own else self._exceptions)
            and bool(own + recent),
            is_duplicated=len(self._ranks) > 1 and not self._grouped and not failed,
            unheard=self._output.unheard(),
            files=checkpoints.size_of_files(self._order["folder"]),
            **shared,
        )

    @property
    def _is_ending(self) -> bool:
        if self._background:
            return self._stopped_for is not None
        is_done = self._statuses.keys() >= set(self._ranks) or any(self._statuses.values())
        has_left = self._steering.is_leaving and self._ranks[0] in self._statuses
        return is_done or has_left or self._stopped_for is not None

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
                has_raised, has_result = pid in self._exceptions, self._journal.has_objective
                if self._background.on_exit(pid, status, has_raised, has_result):
                    self._statuses[pid] = status
            elif pid in self._ranks:
                self._statuses.setdefault(pid, status)
                if self._is_ending and self._has_left_work():
                    self._background = Background(self._order, self._clock.now)
                elif self._is_ending:
                    self.set_timer(self._end_family, LINGER)

    def _has_left_work(self) -> bool:
        is_cut_short = self._stopped_for or self._steering.is_leaving
        if is_cut_short or any(self._statuses.values()) or not self._reporters:
            return False
        if not (pids := process_tree.descendants()):
            return False
        self._catch_up()
        return not self._journal.has_objective or self._reporters.is_among(pids)

    def _look_for_reporters(self) -> None:
        if self._reporters and not self._statuses:
            self._reporters.look(self._journal.objective_reports, self._pipes)

    def _catch_up(self) -> None:
        self._accept()
        for peer in list(self._peers):
            for _ in range(1024):  # bounded, as another process may report without end
                if not self._read_peer(peer):
                    break
        self.drain_output()

    def _look(self) -> None:
        if self._is_ending:
            return
        self._journal.reserve_room()
        self._clock.set_back(self._files.look())
        self._look_for_reporters()
        if self._files.void:
            self.stop("request")
        pids = process_tree.descendants()
        self._oom_kills = [*self._oom_kills[1:], process_tree.oom_kills()]
        ram = process_tree.ram(pids)
        if ram > self._ram * 1.05:
            self._ram = ram
            self._journal.add("usage", ram=ram)
            self._publish_soon()
        if self._order["has_cards"] and not self._daemons:
            self._stalls.worked()  # only the daemon can see its cards
        if self._is_waiting:
            self._stalls.spoke()
        if self._stops.look(pids, {*self._ranks, *(self._group.members() if self._group else ())}):
            self._publish_soon()
        elif self._background:
            self._follow_background(self._background, pids)
        elif stall := self._stalls.check(pids):
            self._stall = stall
            self._save_stacks()
            self.stop("stall")
        limit = min(self._order["stall_timeout"] or 60, self._order["timeout"] or 60)
        self.set_timer(self._look, min(max(limit / 8, 0.25), 1))

    def _follow_background(self, background: Background, pids: list[int]) -> None:
        if self._is_waiting:
            background.worked()
        if pids and not background.is_at_work(pids):
            names = ", ".join(sorted(set(map(process_tree.name, pids))))
            text = f"\n[hpd: ending what the script left in the background, as idle: {names}]\n"
            self._output.take(text.encode(), has_metrics=False)
            self._background = None
            self._end_family()

    def _spoke(self) -> None:
        self._stalls.spoke()
        if self._background:
            self._background.spoke()

    def _save_stacks(self) -> None:
        heading = f"\n[hpd: stalled: {self._stall}]\n".encode()
        self._output.take(heading, has_metrics=False)
        of_ranks = self._stalls.dump()
        self.drain_output()
        self._output.take(of_ranks, has_metrics=False)
        with contextlib.suppress(OSError), open(self._order["stacks"], "wb") as file:
            file.write(self._output.tail.rpartition(heading)[2])

    def stop(self, cause: str) -> None:
        if not self._is_ending:
            self._stopped_for = cause
            self._files.before_stopping()
            self._end_family()

    def _time_out(self) -> None:
        self._timers.pop(self._look, None)
        self._look()  # it may have been stopped since the last one
        if (left := self._deadline - self._clock.now()) > 0:
            self.set_timer(self._time_out, left)
        else:
            self.stop("timeout")

    def _end_family(self) -> None:
        process_tree.signal_all(self._signal)
        process_tree.signal_all(signal.SIGCONT)  # or a stopped one would never hear of it
        # SIGKILL is repeated, since a process may fork between being listed and being killed.
        self.set_timer(self._end_family, GRACE if self._signal == signal.SIGTERM else _TICK)
        self._signal = signal.SIGKILL

    def set_timer(self, action: Callable[[], None], delay: float) -> None:
        self._timers.setdefault(action, self._clock.now() + delay)

    def _watch(self, fd: int, action: Callable[[], object]) -> None:
        self._poll.register(fd, select.POLLIN)
        self._actions[fd] = action

    def _forget(self, fd: int) -> None:
        self._poll.unregister(fd)
        del self._actions[fd]

    def _publish_soon(self) -> None:
        self.set_timer(self.publish, _TICK)

    def publish(self) -> None:
        self._look_for_reporters()
        if not self._journal.flush():
            self.set_timer(self._publish_soon, 0.5)
        for daemon in self._daemons:
            with contextlib.suppress(OSError):  # a full socket has wake-ups enough in it
                daemon.send(b"!", socket.MSG_NOSIGNAL)

    def _on_signals(self) -> None:
        if self._signals.ask_to_end():
            self.stop("signal")

    def drain_output(self) -> None:
        for pipe in list(self._pipes):
            for _ in range(1024):  # bounded, as another process may print without end
                if not self._read_output(pipe):
                    break

    def _read_output(self, pipe: int) -> bool:
        if pipe not in self._pipes:
            return False
        try:
            data = os.read(pipe, _CHUNK)
        except BlockingIOError:
            return False
        if not data:
            self._forget(pipe)
            del self._pipes[pipe]
            os.close(pipe)
            return False
        self._output.take(data, has_metrics=self._pipes[pipe])
        self._spoke()
        self._publish_soon()
        self._steering.on_output()
        self._check_receipts()
        return True

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                peer, _ = self._listener.accept()
                if sockets.peer(peer)[1] != os.geteuid():
                    peer.close()
                    continue
                peer.setblocking(False)
                self._peers[peer] = codec.Unframer()
                self._watch(peer.fileno(), functools.partial(self._read_peer, peer))

    def _read_peer(self, peer: socket.socket) -> bool:
        """Says whether there may be more to read."""
        try:
            data = peer.recv(_CHUNK)
            messages = [codec.unpack(body) for body in self._peers[peer].feed(data)]
        except BlockingIOError:
            return False
        except (OSError, ValueError):
            data, messages = b"", []  # a garbled peer loses its line, and nothing else
        for message in messages:
            try:
                self._obey(peer, message)
            except (OSError, *GARBLED) as error:
                # The fault may be ours and the message a result, so it is not dropped in silence.
                text = f"hpd could not take in a message from a trial ({error!r:.200})."
                self._journal.take({"type": "note", "topic": "garbled", "text": text})
                data = data if peer in self._daemons else b""  # it may be waiting for an answer
        if not data:
            self._forget(peer.fileno())
            self._daemons.discard(peer)
            if not self._daemons:
                self._steering.let_go()
            del self._peers[peer]
            peer.close()
        self._publish_soon()
        return bool(data)

    def _obey(self, peer: socket.socket, message: dict[str, Any]) -> None:
        kind = message["type"]
        if kind == "attach":
            self._daemons.add(peer)
        elif kind == "stop":
            self._was_told_to_stop = True
            self.stop("request")
        elif kind == "busy":
            self._stalls.worked()
            if self._background:
                self._background.worked()
        elif kind == "disclose":
            peer.settimeout(10)
            peer.sendall(self._journal.withheld, socket.MSG_NOSIGNAL)
            peer.shutdown(socket.SHUT_RDWR)
        elif kind == "has trained":
            self.drain_output()
            answer(peer, self._journal.has_trained)
        elif kind == "waited":  # for another trial to finish writing a file
            self._clock.set_back(float(message["seconds"]))
        elif kind in ("program", "look"):
            if kind == "program":
                argv, missing = ([*map(str, message[x])] for x in ("argv", "missing"))
                self._files.on_program(argv, str(message["cwd"]), missing)
            self._files.look()
            self.stop("request") if self._files.void else answer(peer, False)
        elif kind == "grouped":
            self._grouped = True
        elif kind == "unheard":
            self._output.of_other_ranks.add(str(message["name"])[:200])
        elif kind == "exception":
            pid = sockets.peer(peer)[0]
            self._exceptions[pid] = str(message["text"])[:2000], self._clock.now()
            self._external |= {pid} if message.get("is_external") else set()
        else:
            if peer not in self._daemons:
                self._spoke()
            reports = self._journal.objective_reports
            self._steering.obey(peer, message)
            if self._reporters and self._journal.objective_reports > reports:
                self._reporters.heard(sockets.peer(peer)[0], self._journal.objective_reports)
            self._check_receipts()

    def _check_receipts(self) -> None:
        if text := self._journal.receipts.overdue():
            self._journal.take({"type": "fault", "cause": "setup", "text": text})
            self.stop("request")

    @property
    def has_daemon(self) -> bool:
        return bool(self._daemons)

    def set_waiting(self, is_waiting: bool) -> None:
        """A driver neither times out nor stalls while its trials run."""
        self._is_waiting = self._output.is_hearsay = is_waiting
        self._timers.pop(self._time_out, None)
        if not is_waiting and self._order["timeout"] is not None:
            self._deadline: float = self._clock.now() + self._order["timeout"]
            self.set_timer(self._time_out, self._order["timeout"])
