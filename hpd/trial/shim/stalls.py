"""Decides when an attempt has stalled, and collects its Python stacks."""

from __future__ import annotations

import contextlib
import os
import re
import time

from hpd.trial.hooks import ALL_STACKS, OWN_STACK
from hpd.trial.shim import family
from hpd.trial.shim.group import Group

#: Of one core. Watchdog and heartbeat threads stay below it.
_BUSY = 0.05
_IN_COLLECTIVE = re.compile(r"torch/(distributed|nn/parallel)/|_engine_run_backward")


class _Meter:
    """When some processes last made progress on a CPU."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._read_at = self.busy_at = time.monotonic()

    def read(self, pids: list[int]) -> None:
        seconds, now = family.cpu_seconds(pids), time.monotonic()
        if abs(seconds - self._seconds) >= max(_BUSY * (now - self._read_at), 0.015):
            self.busy_at = now
        self._seconds, self._read_at = seconds, now


class Stalls:
    def __init__(self, patience: float, group: Group | None) -> None:
        self._patience, self._group = patience, group
        self._all = _Meter()
        self._ranks: dict[int, _Meter] = {}
        self._spoke_at = self._worked_at = time.monotonic()

    def spoke(self) -> None:
        self._spoke_at = time.monotonic()

    def worked(self) -> None:
        """On a card, as far as anyone can tell."""
        self._worked_at = time.monotonic()

    def check(self, pids: list[int]) -> str | None:
        """What is wrong, if the attempt has stalled."""
        self._all.read(pids)
        members = self._group.members() if self._group else {}
        members = {pid: path for pid, path in members.items() if pid in pids}
        for pid in members:
            self._ranks.setdefault(pid, _Meter()).read([pid, *family.descendants(pid)])
        limit = time.monotonic() - self._patience
        if self._spoke_at > limit:
            return None
        if max(self._all.busy_at, self._worked_at) <= limit:
            return f"no output, reports, CPU or GPU work for {self._patience:g} s"
        # Ranks that wait for a collective on a GPU spin, and so look busy.
        idle = [pid for pid in members if self._ranks[pid].busy_at <= limit]
        if not idle or len(idle) == len(members):
            return None
        stacks = _sample_stacks(members)
        stuck = [pid for pid in idle if not _IN_COLLECTIVE.search("".join(stacks[pid]))]
        if stuck and all(len(stacks[pid]) <= 2 for pid in members if pid not in idle):
            rank = members[stuck[0]].rpartition(".")[2]
            return (
                f"rank {rank} did nothing for {self._patience:g} s while the others waited for it"
            )
        self.spoke()  # the idle ones are waiting for real work, so look again later
        return None

    def dump(self) -> bytes:
        """Returns the ranks' stacks. Other Python processes print theirs."""
        members = self._group.members() if self._group else {}
        for path in members.values():
            _take(path)
        family.signal_all(ALL_STACKS, only_if_handled=True)
        time.sleep(0.3)
        parts = (f"rank {path.rpartition('.')[2]}:\n{_take(path)}" for path in members.values())
        return "".join(parts).encode()


def _sample_stacks(members: dict[int, str]) -> dict[int, set[str]]:
    """The different places where each rank is found, apart from line numbers."""
    found: dict[int, set[str]] = {pid: set() for pid in members}
    for _ in range(12):
        for pid in members:
            with contextlib.suppress(OSError):
                os.kill(pid, OWN_STACK)
        time.sleep(0.05)
        for pid, path in members.items():
            if stack := _take(path):
                found[pid].add(re.sub(r", line \d+", "", stack))
    return found


def _take(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "r+", errors="replace") as file:
        text = file.read()
        file.truncate(0)
        return text
    return ""
