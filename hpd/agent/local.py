"""The agent for this machine: it runs attempts, and watches the cards, the RAM and the disk."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable

import anyio
import psutil
from anyio.abc import TaskGroup
from msgspec.structs import replace

from hpd.agent import host_resources
from hpd.agent.attempt_spec import Job
from hpd.agent.gpus.readers import GpuReader
from hpd.agent.interface import Agent, AgentAction, AgentEvent, Listener, Prepare
from hpd.agent.launcher import Launcher
from hpd.agent.preflight import Preflight
from hpd.agent.runtime_copy import Runtimes
from hpd.agent.shim_connection import Shim, end_strays
from hpd.model import actions
from hpd.model.events import Seen
from hpd.protocol.daemon_options import Options
from hpd.protocol.hardware import AttemptId, CardProcess, Cards, Machine
from hpd.protocol.home import Home
from hpd.protocol.wire_structs import News
from hpd.store.disk_space import Disk

log = logging.getLogger(__name__)

#: Seconds between readings. After an attempt starts or ends they begin at the shortest and double,
#: since the driver takes and frees memory a moment later.
_SHORTEST_INTERVAL, _INTERVAL, _INTERVAL_WHILE_FAULTY = 0.05, 0.5, 5.0


class LocalAgent(Agent):
    def __init__(
        self,
        name: str,
        home: Home,
        runtimes: Runtimes,
        gpus: GpuReader,
        disk: Disk,
        options: Options,
        tasks: TaskGroup,
        listener: Listener,
    ) -> None:
        self._name, self._home, self._runtimes, self._tasks = name, home, runtimes, tasks
        self._gpus, self._disk, self._listener = gpus, disk, listener
        self._share_busy = bool(options.share_busy_gpus)
        self._cpus = host_resources.cores() if options.cpus is None else options.cpus
        self._memory = host_resources.memory()
        self._disk_fault: str | None = None
        self._preflight = Preflight(home, name, tasks, self._read_again)
        self._launcher = Launcher(home, runtimes, self._preflight, tasks, self)
        self._shims: dict[AttemptId, Shim] = {}
        #: By study, what `adopt` has begun and must finish before the study's folder is used.
        self._adopting: list[tuple[int, anyio.Event]] = []
        self._interval = _INTERVAL
        self._until_reading = anyio.CancelScope(deadline=anyio.current_time() + _INTERVAL)
        self._next_reading = anyio.Event()

    def start(self, job: Job, prepare: Prepare) -> None:
        async def prepare_after_adoption() -> None:
            await self.wait_for_adoption(job.attempt.study)
            await prepare()

        self._shims[job.attempt] = self._launcher.start(job, prepare_after_adoption)
        if job.devices:
            self._hurry(_SHORTEST_INTERVAL)  # at once, there would be nothing to see yet

    def adopt(self, attempts: Iterable[AttemptId]) -> None:
        for attempt in attempts:
            shim = self._shims[attempt] = Shim(attempt, self._home, self)
            shim.connect()
            self._tasks.start_soon(_catch_up_and_follow, shim)
        self._adopting += end_strays(self._home, self._shims, self._tasks)
        self._remove_old_runtimes()

    async def wait_for_adoption(self, study: int) -> None:
        for done in [done for id, done in self._adopting if id == study and not done.is_set()]:
            await done.wait()

    def has_attempts(self, study: int) -> bool:
        return any(attempt.study == study for attempt in self._shims)

    def perform(self, action: AgentAction) -> None:
        match action:
            case actions.Stop(attempt) if attempt in self._shims:
                self._shims[attempt].stop()
            case actions.AskToPause(attempt, is_asked=is_asked) if attempt in self._shims:
                self._shims[attempt].ask_to_pause(is_asked)
            case actions.Send(attempt, message=message) if attempt in self._shims:
                self._shims[attempt].send(message)
                if isinstance(message, News) and message.made == message.first:
                    self._hurry()  # the script has just freed what memory it can
            case actions.Release(attempt, lease):
                if lease.cards:
                    self._hurry()  # they are not leased again until they are seen to be clear
                if shim := self._shims.pop(attempt, None):
                    shim.remove_files()
            case actions.Retire(study):
                self._launcher.forget(study)
                self._remove_old_runtimes()

    def _remove_old_runtimes(self) -> None:
        if not self._shims and all(done.is_set() for _, done in self._adopting):
            self._runtimes.remove_old()

    def post(self, event: AgentEvent) -> None:
        self._listener.post(event)

    def on_output(self, attempt: AttemptId) -> None:
        self._listener.on_output(attempt)

    async def before_failure(self) -> None:
        if self._gpus.changes or self._disk.shortage():
            await self._read_again()

    async def join(self, adopt: Callable[[], None]) -> None:
        """Starts to report on the machine. `adopt` must call this agent's method of that name. It
        runs just before the first report, in which attempts would otherwise pass for other people.
        """
        reading = await self._read()
        adopt()
        self.post(self._describe(*reading))
        self._tasks.start_soon(self._watch)

    async def _watch(self) -> None:
        while True:
            with self._until_reading:
                await anyio.sleep_forever()
            self._until_reading = anyio.CancelScope()
            interval, self._interval = self._interval, min(2 * self._interval, _INTERVAL)
            done, self._next_reading = self._next_reading, anyio.Event()
            seen = self._describe(*await self._read())
            self.post(seen)
            done.set()
            self._read_within(_INTERVAL_WHILE_FAULTY if seen.machine.gpus.fault else interval)

    def _read_within(self, seconds: float) -> None:
        wait = self._until_reading
        wait.deadline = min(wait.deadline, anyio.current_time() + seconds)

    def _hurry(self, delay: float = 0) -> None:
        self._interval = _SHORTEST_INTERVAL
        self._read_within(delay)

    async def _read_again(self) -> None:
        self._hurry()
        with anyio.move_on_after(1):
            await self._next_reading.wait()

    async def _read(self) -> tuple[Cards, float]:
        asked_at = time.time()
        return await self._gpus.read(), asked_at

    def _describe(self, gpus: Cards, asked_at: float) -> Seen:
        if any(card.processes for card in gpus.cards):
            shims = {shim.pid: attempt for attempt, shim in self._shims.items() if shim.pid}
            cards = (
                replace(card, processes=tuple(_with_owner(x, shims) for x in card.processes))
                for card in gpus.cards
            )
            gpus = replace(gpus, cards=tuple(cards))
        machine = Machine(
            node=self._name,
            cpus=self._cpus,
            memory=self._memory,
            gpus=gpus,
            available=psutil.virtual_memory().available,
            share_busy=self._share_busy,
            disk_fault=self._check_disk(),
            unfit=dict(self._preflight.holds),
            changed=self._preflight.changed(),
        )
        return Seen(machine, asked_at)

    def _check_disk(self) -> str | None:
        before, self._disk_fault = self._disk_fault, self._disk.shortage()
        if self._disk_fault != before:
            log.warning("%s", self._disk_fault or "the disk has room again")
        if not self._disk_fault:
            self._disk.take_ballast()
        return self._disk_fault


async def _catch_up_and_follow(shim: Shim) -> None:
    await shim.read_journal()
    await shim.follow(adopted=True)


def _with_owner(process: CardProcess, shims: dict[int, AttemptId]) -> CardProcess:
    """Adds the attempt that the process descends from, or else its user and program."""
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
