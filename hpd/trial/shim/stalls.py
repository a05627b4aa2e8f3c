"""Decides when an attempt has stalled, or is merely stopped, and collects its Python stacks."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import time
from collections import deque
from collections.abc import Callable, Collection

from hpd.trial import wire
from hpd.trial.constants import ALL_STACKS, OWN_STACK
from hpd.trial.shim import process_tree
from hpd.trial.shim.journal import Journal
from hpd.trial.shim.rank_group import Group
from hpd.trial.timeout_clock import RunningClock

#: The share of one core, over the whole wait, that counts as work. Watchdog threads stay below it.
_BUSY = 0.05
#: Seconds after which a stop is too long to be a profiler's, and may have been forgotten.
_WORTH_A_NOTE = 60.0
_FRAME = re.compile(r'File "(.*)", line (\d+) in (\S+)')
_COLLECTIVE = re.compile(r"torch/(distributed/(?!elastic)|nn/parallel/)|_engine_run_backward")
#: Source lines on which a rank waits for its card, and so for a collective that runs there.
_SYNC = re.compile(r"\.(item|cpu|tolist|synchronize|is_completed|wait|query)\(|isnan\(|^\s*pass\b")


class Meter:
    """Measures how a count that only rises has moved over the last `span` seconds."""

    def __init__(self, span: float, now: Callable[[], float]) -> None:
        self._span, self._now = span, now
        self._last = self._total = 0.0
        self._history = deque([(self._now(), 0.0)])

    def skip_to(self, count: float) -> None:
        self._last = count

    def rate(self, count: float) -> float:
        """The rate is per second, and infinite until a whole span has passed."""
        now, history = self._now(), self._history
        self._total += abs(count - self._last)  # it falls when a process goes
        self._last = count
        if now - history[-1][0] >= self._span / 100:
            history.append((now, self._total))
        while len(history) > 1 and history[1][0] <= now - self._span:
            history.popleft()
        then, total = history[0]
        return (self._total - total) / (now - then) if now - then >= self._span else float("inf")


class _Rank:
    def __init__(self, pid: int, stacks: str, span: float, now: Callable[[], float]) -> None:
        self.pid, self.stacks, self.number = pid, stacks, stacks.rpartition(".")[2]
        self._cpu, self._childrens_cpu, self.sleeps = (Meter(span, now) for _ in range(3))
        self.is_idle = self.has_busy_children = self.polls = False
        self.samples: dict[str, re.Match[str]] = {}  # of its stack, each with its innermost frame

    def look(self) -> None:
        childrens_cpu = process_tree.cpu_seconds(process_tree.descendants(self.pid))
        self.has_busy_children = self._childrens_cpu.rate(childrens_cpu) > _BUSY
        is_busy = self._cpu.rate(process_tree.cpu_seconds([self.pid])) > _BUSY
        self.is_idle = not (is_busy or self.has_busy_children)
        self.polls = self.sleeps.rate(process_tree.sleeps(self.pid)) > 0

    def is_in_a_collective(self) -> bool:
        """Wrappers such as DistributedDataParallel are further down any stack, and don't count."""
        return any(_COLLECTIVE.search(frame[0]) for frame in self.samples.values())

    def is_waiting(self, if_still: bool) -> bool:
        if if_still and len({re.sub(r", line \d+", "", stack) for stack in self.samples}) <= 2:
            return True
        return bool(self.samples) and all(
            _COLLECTIVE.search(x[0]) or _SYNC.search(linecache.getline(x[1], int(x[2])))
            for x in self.samples.values()
        )


class Stalls:
    def __init__(self, patience: float, group: Group | None, now: Callable[[], float]) -> None:
        self._patience, self._group, self._now = patience, group, now
        # Longer by the share that may be busy, so that no stall is called before its time.
        self._span = patience * (1 + _BUSY)
        self._cpu = Meter(self._span, now)
        self._ranks: dict[int, _Rank] = {}
        self._active_at = self._worked_at = self._now()

    def on_activity(self) -> None:
        self._active_at = self._now()

    def on_gpu_work(self) -> None:
        self._worked_at = self._now()

    def check(self, pids: list[int]) -> str | None:
        """What is wrong, if the attempt has stalled."""
        is_idle = self._cpu.rate(process_tree.cpu_seconds(pids)) <= _BUSY
        members = self._group.members() if self._group else {}
        self._ranks = {
            pid: self._ranks.get(pid) or _Rank(pid, stacks, self._span, self._now)
            for pid, stacks in members.items()
            if pid in pids
        }
        for rank in self._ranks.values():
            rank.look()
        limit = self._now() - self._patience
        if self._active_at > limit:
            return None
        if is_idle and self._worked_at <= limit:
            return f"no output, reports, CPU or GPU work for {self._patience:g} s"
        stuck = self._rank_that_holds_up_the_rest()
        if stuck is None:
            return None
        return f"rank {stuck.number} did nothing for {self._patience:g} s while the rest waited"

    def dump_stacks(self) -> bytes:
        """Returns the ranks' stacks. Other Python processes print theirs."""
        for rank in self._ranks.values():
            _take(rank.stacks)
        process_tree.signal_all(ALL_STACKS, only_if_handled=True)
        time.sleep(0.3)
        stacks = [f"rank {x.number}:\n{_take(x.stacks)}" for x in self._ranks.values()]
        return "".join(stacks).encode()

    def _rank_that_holds_up_the_rest(self) -> _Rank | None:
        """Ranks that wait for a collective on a GPU spin, and so look busy."""
        idle = [rank for rank in self._ranks.values() if rank.is_idle]
        busy = [rank for rank in self._ranks.values() if not rank.is_idle]
        if not idle or not busy or any(rank.has_busy_children for rank in busy):
            return None
        _sample_stacks(list(self._ranks.values()))
        stuck = [rank for rank in idle if not rank.is_in_a_collective()]
        # A rank that polls may be waiting for a file that a busy one is making. Only if the idle
        # one is blocked outright is it enough that the others stand still.
        is_blocked = any(not rank.polls for rank in stuck)
        if stuck and all(rank.is_waiting(is_blocked) for rank in busy):
            return stuck[0]
        self.on_activity()  # there is real work going on, so look again later
        return None


class StoppedClock:
    """Holds an attempt's clock while its processes are stopped, so that no limit passes."""

    def __init__(self, clock: RunningClock, journal: Journal) -> None:
        self._clock, self._journal = clock, journal
        self._looked_at, self._cpu = clock.now(), 0.0
        self._seconds = 0.0

    def look(self, pids: list[int], ranks: Collection[int]) -> bool:
        """Says whether it is stopped: a rank is, for which the others may spin, or another process
        while the rest do nothing."""
        passed = self._clock.now() - self._looked_at
        stopped = process_tree.stopped(pids)
        cpu = process_tree.cpu_seconds([pid for pid in pids if stopped and pid not in stopped])
        is_idle, self._cpu = cpu - self._cpu < passed / 4, cpu
        is_stopped = bool(stopped) and (is_idle or any(pid in ranks for pid in stopped))
        if is_stopped:
            self._clock.set_back(passed)
            self._seconds += passed
        else:
            self._looked_at += passed
            self._seconds = 0.0
        if self._seconds > _WORTH_A_NOTE:
            text = (
                f"A trial's process {stopped[0]} has been stopped by a signal or a debugger. Its "
                f"timeouts wait, and it keeps its lease. To let it go on: kill -CONT {stopped[0]}"
            )
            self._journal.add_once(wire.Note("stopped", text))
        return is_stopped


def _sample_stacks(ranks: list[_Rank]) -> None:
    for rank in ranks:
        rank.samples.clear()
    for _ in range(12):
        for rank in ranks:
            with contextlib.suppress(OSError):
                os.kill(rank.pid, OWN_STACK)
        time.sleep(0.05)
        for rank in ranks:
            if frame := _FRAME.search(stack := _take(rank.stacks)):
                rank.samples[stack] = frame
    for rank in ranks:  # the signals have woken it, which is no sign that it polls
        rank.sleeps.skip_to(process_tree.sleeps(rank.pid))


def _take(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "r+", errors="replace") as file:
        text = file.read()
        file.truncate(0)
        return text
    return ""
