"""The daemon's whole view of a machine: events come out, and start, stop and adopt go in."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Protocol

import anyio
import psutil
from msgspec.structs import replace

from hpd.core.events import Event, Seen
from hpd.gpus import host
from hpd.gpus.sources import Source
from hpd.launch.job import Job
from hpd.launch.launcher import Launcher
from hpd.protocol.machine import AttemptId, CardProcess, Machine

LOCAL = "local"
#: Seconds between readings: as a rule, just after an attempt has ended, and while NVML fails.
_USUAL, _EAGER, _FAULTY = 1.0, 0.05, 5.0


class Node(Protocol):
    def start(self, job: Job) -> None: ...

    def adopt(self, attempts: Iterable[AttemptId]) -> None: ...

    def stop(self, attempt: AttemptId) -> None: ...

    def release(self, attempt: AttemptId, held_cards: bool) -> None: ...


class LocalNode:
    def __init__(
        self, launcher: Launcher, source: Source, cpus: int | None, emit: Callable[[Event], None]
    ) -> None:
        self._launcher, self._source, self._emit = launcher, source, emit
        self._cpus, self._memory = cpus or host.cores(), host.memory()
        self._released = anyio.Event()

    def start(self, job: Job) -> None:
        self._launcher.start(job)

    def adopt(self, attempts: Iterable[AttemptId]) -> None:
        self._launcher.adopt(attempts)

    def stop(self, attempt: AttemptId) -> None:
        self._launcher.stop(attempt)

    def release(self, attempt: AttemptId, held_cards: bool) -> None:
        self._launcher.release(attempt)
        if held_cards:
            self._released.set()

    async def look(self) -> Seen:
        asked_at = time.time()
        found = await self._source.read()
        shims = self._launcher.shim_pids()
        cards = tuple(
            replace(card, processes=tuple(_attribute(process, shims) for process in card.processes))
            for card in found.cards
        )
        return Seen(Machine(LOCAL, self._cpus, self._memory, replace(found, cards=cards)), asked_at)

    async def watch(self) -> None:
        pause = _USUAL
        while True:
            with anyio.move_on_after(pause if self._source.changes else None):
                await self._released.wait()
                self._released = anyio.Event()
                pause = _EAGER / 2  # the driver frees memory a moment after a process ends
            seen = await self.look()
            self._emit(seen)
            pause = _FAULTY if seen.machine.gpus.fault else min(pause * 2, _USUAL)


def _attribute(process: CardProcess, shims: dict[int, AttemptId]) -> CardProcess:
    with contextlib.suppress(psutil.Error):
        found: psutil.Process | None = psutil.Process(process.pid)
        if found and found.status() != psutil.STATUS_ZOMBIE:
            while found and found.pid not in shims:
                found = found.parent()
            return replace(process, alive=True, attempt=shims[found.pid] if found else None)
    return process
