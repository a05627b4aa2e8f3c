"""The daemon's whole view of a machine: events come out, and start, stop and adopt go in."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from typing import Protocol

import anyio
import psutil
from anyio.abc import TaskGroup
from msgspec.structs import replace

from hpd.core.events import Event, Seen
from hpd.daemon.options import Options
from hpd.gpus import host
from hpd.gpus.sources import Source
from hpd.launch.job import Job
from hpd.launch.launcher import Frozen, Launcher
from hpd.launch.runtime import Runtimes
from hpd.protocol.attempts import News
from hpd.protocol.home import Home
from hpd.protocol.machine import AttemptId, CardProcess, Cards, Machine
from hpd.store.disk import Disk

log = logging.getLogger(__name__)

LOCAL = "local"
#: Seconds between readings: as a rule, just after an attempt starts or ends, and while NVML fails.
_USUAL, _EAGER, _FAULTY = 0.5, 0.05, 5.0


class Node(Protocol):
    def start(self, job: Job, code: Frozen | None) -> None: ...

    def adopt(self, attempts: Iterable[AttemptId]) -> None: ...

    def stop(self, attempt: AttemptId) -> None: ...

    def ask_to_pause(self, attempt: AttemptId, is_asked: bool) -> None: ...

    def judge(self, attempt: AttemptId, is_pruned: bool) -> None: ...

    def vouch(self, attempt: AttemptId) -> None: ...

    def inform(self, attempt: AttemptId, news: News) -> None: ...

    def release(self, attempt: AttemptId, held_cards: bool) -> None: ...


class LocalNode:
    def __init__(
        self,
        home: Home,
        runtimes: Runtimes,
        source: Source,
        disk: Disk,
        options: Options,
        tasks: TaskGroup,
        emit: Callable[[Event], None],
        on_output: Callable[[], None],
    ) -> None:
        self.emit, self.on_output = emit, on_output
        self._launcher = Launcher(home, runtimes, tasks, self)
        self._source, self._share_busy = source, bool(options.share_busy_gpus)
        self._disk = disk
        self._shortage: str | None = None
        self._cpus, self._memory = options.cpus or host.cores(), host.memory()
        self._hurry = anyio.Event()
        self._next_look = anyio.Event()

    def start(self, job: Job, code: Frozen | None) -> None:
        self._launcher.start(job, code)
        if job.devices:
            self._hurry.set()

    def adopt(self, attempts: Iterable[AttemptId]) -> None:
        self._launcher.adopt(attempts)

    def stop(self, attempt: AttemptId) -> None:
        self._launcher.stop(attempt)

    def ask_to_pause(self, attempt: AttemptId, is_asked: bool) -> None:
        self._launcher.ask_to_pause(attempt, is_asked)

    def judge(self, attempt: AttemptId, is_pruned: bool) -> None:
        self._launcher.judge(attempt, is_pruned)

    def vouch(self, attempt: AttemptId) -> None:
        self._launcher.vouch(attempt)

    def inform(self, attempt: AttemptId, news: News) -> None:
        self._launcher.inform(attempt, news)
        if news.made == news.first:  # the driver has just given back what it can
            self._hurry.set()

    def release(self, attempt: AttemptId, held_cards: bool) -> None:
        self._launcher.release(attempt)
        if held_cards:
            self._hurry.set()

    async def before_failure(self) -> None:
        if self._source.changes or self._disk.shortage():
            self._hurry.set()
            with anyio.move_on_after(1):
                await self._next_look.wait()

    async def read(self) -> tuple[Cards, float]:
        asked_at = time.time()
        return await self._source.read(), asked_at

    def describe(self, found: Cards, asked_at: float) -> Seen:
        """Attempts must have been adopted by now, or they would pass for other people."""
        shims = self._launcher.shim_pids()
        cards = tuple(
            replace(card, processes=tuple(_attribute(process, shims) for process in card.processes))
            for card in found.cards
        )
        gpus, available = replace(found, cards=cards), psutil.virtual_memory().available
        machine = Machine(LOCAL, self._cpus, self._memory, gpus, available, self._share_busy)
        return Seen(replace(machine, disk_fault=self._look_at_disk()), asked_at)

    def _look_at_disk(self) -> str | None:
        before, self._shortage = self._shortage, self._disk.shortage()
        if self._shortage != before:
            log.warning("%s", self._shortage or "the disk has room again")
        if not self._shortage:
            self._disk.take_ballast()
        return self._shortage

    async def watch(self) -> None:
        pause = _USUAL
        while True:
            with anyio.move_on_after(pause):
                await self._hurry.wait()
                self._hurry = anyio.Event()
                pause = _EAGER / 2  # the driver frees memory a moment after a process ends
            done, self._next_look = self._next_look, anyio.Event()
            seen = self.describe(*await self.read())
            self.emit(seen)
            done.set()
            pause = _FAULTY if seen.machine.gpus.fault else min(pause * 2, _USUAL)


def _attribute(process: CardProcess, shims: dict[int, AttemptId]) -> CardProcess:
    with contextlib.suppress(psutil.Error):
        own = psutil.Process(process.pid)
        if own.status() == psutil.STATUS_ZOMBIE:
            return process
        pid = process.pid
        while pid > 1 and pid not in shims:
            pid = psutil.Process(pid).ppid()
        if pid in shims:
            return replace(process, alive=True, attempt=shims[pid])
        program = own.name().encode(errors="replace").decode()
        return replace(process, alive=True, user=own.username(), program=program)
    return process
