"""This machine as a node: its launcher, and a watch on its cards, RAM and disk."""

import contextlib
import logging
import time
from collections.abc import Iterable
from typing import Protocol

import anyio
import psutil
from anyio.abc import TaskGroup
from msgspec.structs import replace

from hpd.agent import host_resources
from hpd.agent.gpus.readers import Source
from hpd.agent.job import Job
from hpd.agent.launcher import Frozen, Launcher
from hpd.agent.runtime_copy import Runtimes
from hpd.model.events import Event, Seen
from hpd.protocol.attempts import News
from hpd.protocol.daemon_options import Options
from hpd.protocol.home import Home
from hpd.protocol.machine import AttemptId, CardProcess, Cards, Machine
from hpd.store.disk_space import Disk

log = logging.getLogger(__name__)

#: Seconds between readings: as a rule, just after an attempt starts or ends, and while NVML fails.
_USUAL, _EAGER, _FAULTY = 0.5, 0.05, 5.0


class Client(Protocol):
    """The engine, or a station that stands in for it."""

    def emit(self, event: Event) -> None: ...

    def on_output(self, attempt: AttemptId) -> None: ...

    async def provide(self, job: Job) -> None: ...


class LocalNode:
    def __init__(
        self,
        name: str,
        home: Home,
        runtimes: Runtimes,
        source: Source,
        disk: Disk,
        options: Options,
        tasks: TaskGroup,
        client: Client,
    ) -> None:
        self.emit, self.on_output, self.provide = client.emit, client.on_output, client.provide
        self._launcher = Launcher(home, runtimes, tasks, self, name, self._look_again)
        self.strays_gone = self._launcher.strays_gone
        self._source, self._share_busy = source, bool(options.share_busy_gpus)
        self._name, self._disk = name, disk
        self._shortage: str | None = None
        self._cpus = host_resources.cores() if options.cpus is None else options.cpus
        self._memory = host_resources.memory()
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

    def discard(self, study: int, paths: list[str]) -> None:
        """It keeps no copies."""

    def forget(self, study: int) -> None:
        self._launcher.readiness.forget(study)

    async def before_failure(self) -> None:
        if self._source.changes or self._disk.shortage():
            await self._look_again()

    async def _look_again(self) -> None:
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
        machine = Machine(self._name, self._cpus, self._memory, gpus, available, self._share_busy)
        holds = dict(self._launcher.readiness.holds)
        machine = replace(machine, changed=self._launcher.readiness.changed())
        return Seen(replace(machine, disk_fault=self._look_at_disk(), unfit=holds), asked_at)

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
