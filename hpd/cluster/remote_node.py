"""A node of a cluster, as the daemon meets it. It outlasts the stations that come and go there."""

import contextlib
import logging
import math
import time
from collections.abc import Iterable
from typing import Protocol

import anyio
from anyio.abc import ByteStream, TaskGroup
from msgspec import Raw, msgpack
from msgspec.structs import replace

import hpd
from hpd.agent.interface import Node
from hpd.agent.job import Job, prepare_folders, set_progress_aside
from hpd.agent.launcher import Frozen
from hpd.agent.runtime_copy import Runtimes
from hpd.agent.snapshot import create
from hpd.cluster import messages, missing_inputs
from hpd.cluster.folder_sync import Files
from hpd.cluster.known_nodes import Roster
from hpd.cluster.link import Link
from hpd.cluster.messages import Dial, Message, Question, Said, Terms
from hpd.cluster.result_sync import Gatherer
from hpd.model import events
from hpd.model.records import JOB
from hpd.protocol.attempts import News
from hpd.protocol.machine import LOCAL, AttemptId, Cards, Hardware, Machine
from hpd.scheduler.state import State
from hpd.store.database import Database
from hpd.store.disk_space import Disk
from hpd.store.folders import Folders

log = logging.getLogger(__name__)

#: Seconds that a node has to join a new daemon, at the least, since Ray is slow to connect.
_TO_JOIN = 60.0


class Hub(Protocol):
    """The daemon's engine."""

    db: Database
    folders: Folders
    disk: Disk
    state: State

    def post(self, event: events.Event) -> None: ...

    def announce(self) -> None: ...

    def attach(self, name: str, node: Node) -> None: ...

    def job_of(self, attempt: AttemptId) -> Job | None: ...


class Pool(Protocol):
    hub: Hub
    files: Files
    runtimes: Runtimes
    place: str
    timeout: float
    roster: Roster

    def expected(self) -> dict[str, Hardware]: ...

    def driver_of(self, study: int) -> "RemoteNode | None": ...

    def route(self, origin: "RemoteNode", message: Dial | Said) -> None: ...

    def hang_up(self, node: "RemoteNode") -> None: ...


class RemoteNode:
    def __init__(self, name: str, pool: Pool, tasks: TaskGroup) -> None:
        self.name, self._pool, self._hub, self._tasks = name, pool, pool.hub, tasks
        self.link: Link | None = None
        self.place: str | None = None
        self.has_joined = False
        self._gatherer: Gatherer | None = None
        self._session = anyio.CancelScope()
        self._one_at_a_time = anyio.Lock()
        self._newcomer: tuple[Link, Terms] | None = None
        self._attempts: set[AttemptId] = set()
        self._undelivered: list[messages.Discard] = []
        #: By study: when it was opened, and what was foreseen then.
        self._needs: dict[int, tuple[float, list[bytes], list[bytes]]] = {}
        self._beginning: dict[AttemptId, list[Message]] = {}
        self._machine = self._emptied("has not joined yet")
        self._hub.state.see(self._machine)
        #: It has been heard from, and is not now.
        self.is_silent = False
        self.allow_for_ray()
        self._deadline = anyio.CancelScope(deadline=self._respite)
        tasks.start_soon(self._give_up_in_time)

    async def converse(self, stream: ByteStream, terms: Terms) -> None:
        """Lasts as long as that station, or until the next one comes."""
        self._session.cancel()
        self.is_silent = False
        with anyio.CancelScope() as self._session:
            async with stream, self._one_at_a_time, anyio.create_task_group() as tasks:
                link = Link(self._take, self._answer, terms.patience)
                self._gatherer = Gatherer(self, self._pool, link, tasks)
                self._newcomer = link, terms  # it is no `link` yet, as the greeting must go first
                try:
                    self._hub.attach(self.name, self)
                    await link.run(stream, stream)
                    self.is_silent = True
                    if self.has_joined:
                        log.warning("node %s does not answer", self.name)
                finally:
                    tasks.cancel_scope.cancel()
                    self._on_break(link)

    def allow_for_ray(self) -> None:
        """While Ray itself is out of reach, there is nowhere else for its trials to go."""
        self._respite = anyio.current_time() + _TO_JOIN + self._pool.timeout

    def excuse(self, why: str) -> None:
        if not self.has_joined and why != self._machine.away:
            log.warning("node %s %s", self.name, why)
            self._show(replace(self._machine, away=why), time.time())

    def start(self, job: Job, code: Frozen | None) -> None:
        self._attempts.add(job.attempt)
        with contextlib.suppress(OSError):
            set_progress_aside(job)  # or a node with its own disk would fetch it
        if self.link:  # else the next station will find that it never began
            self._beginning[job.attempt] = []
            self._tasks.start_soon(self._begin, self.link, job, code)

    def adopt(self, attempts: Iterable[AttemptId]) -> None:
        self._attempts, self._beginning = set(attempts), {}
        if self._newcomer:
            (self.link, terms), self._newcomer = self._newcomer, None
            studies = list(self._hub.state.studies)
            terms = replace(terms, attempts=list(self._attempts), studies=studies, now=time.time())
            self.link.send(messages.Hello(hpd.__version__, Raw(msgpack.encode(terms))))
            for message in self._undelivered:
                self.link.send(message)
            self._undelivered = []

    def stop(self, attempt: AttemptId) -> None:
        self._tell(attempt, messages.Halt(attempt))

    def ask_to_pause(self, attempt: AttemptId, is_asked: bool) -> None:
        self._tell(attempt, messages.Pause(attempt, is_asked))

    def judge(self, attempt: AttemptId, is_pruned: bool) -> None:
        self._tell(attempt, messages.Judge(attempt, is_pruned))

    def vouch(self, attempt: AttemptId) -> None:
        self._tell(attempt, messages.Vouch(attempt))

    def inform(self, attempt: AttemptId, news: News) -> None:
        self._tell(attempt, messages.Inform(attempt, news))

    def release(self, attempt: AttemptId, held_cards: bool) -> None:
        self._attempts.discard(attempt)
        if self.link:
            self.link.tick()  # so that the next look is known to be later than this
        self._tell(attempt, messages.Release(attempt, held_cards))

    def discard(self, study: int, paths: list[str]) -> None:
        if self.link:
            self.link.send(messages.Discard(study, paths))
        elif any(attempt.study == study for attempt in self._attempts):
            self._undelivered.append(messages.Discard(study, paths))

    def forget(self, study: int) -> None:
        self._needs.pop(study, None)
        if self.link:
            self.link.send(messages.Forget(study))

    def _tell(self, attempt: AttemptId, message: Message) -> None:
        """What a node misses while it is away, `attach` says again."""
        if attempt in self._beginning:
            self._beginning[attempt].append(message)
        elif self.link:
            self.link.send(message)

    async def _begin(self, link: Link, job: Job, code: Frozen | None) -> None:
        try:
            order = await self._order(job, code)
        except (OSError, ValueError) as error:
            await anyio.sleep(1)  # a lack of descriptors or disk may pass
            self._hub.post(events.Lost(job.attempt, f"it could not be started: {error}", False))
            self._beginning.pop(job.attempt, None)
            return
        for message in (order, *self._beginning.pop(job.attempt, ())):
            link.send(message)

    async def _order(self, job: Job, code: Frozen | None) -> messages.Begin:
        study = job.attempt.study
        prepare_folders(job)
        is_job = job.attempt.trial == JOB
        opened, needs, bare = self._needs.get(study, (None, [], []))
        if self.name != LOCAL and (opened != job.opened or is_job):
            if code:
                create.provide(code.place, code.fetch)
            needs, bare = await anyio.to_thread.run_sync(
                missing_inputs.foreseen, job, code and code.place
            )
            self._needs[study] = math.nan if is_job else job.opened, needs, bare
        if self.name != LOCAL and job.resume:
            needs = needs + await anyio.to_thread.run_sync(
                missing_inputs.linked, job.resume, job.trial_dir
            )
        folders = [job.trial_dir] if job.attempt.number else []
        if job.search and is_job and job.attempt.number:
            folders.append(job.search)
        if job.resume and job.resume.startswith(f"{self._hub.folders.study(study)}/"):
            folders += [] if job.resume.startswith(f"{job.trial_dir}/") else [job.resume]
        driver = None if is_job else self._pool.driver_of(study)
        driver_place = driver.place or "" if driver and driver is not self else None
        return messages.Begin(job, code and code.place, needs, bare, folders, driver_place)

    def _take(self, message: Message) -> None:
        assert self._gatherer is not None
        match message:
            case messages.Welcome(place):
                self.place = place
            case messages.Saw(machine, asked_at):
                if not self.has_joined:
                    log.info("node %s has joined", self.name)
                    self._pool.roster.on_joining(machine)
                self.has_joined, self._respite, self._deadline.deadline = True, 0.0, math.inf
                # What trials write there ends up on this disk.
                fault = machine.disk_fault or self._hub.disk.shortage()
                self._show(replace(machine, disk_fault=fault), asked_at)
            case messages.Entered() | messages.Gone() | messages.Printed():
                self._gatherer.take(message)
            case messages.Remarked(study, note):
                self._hub.post(events.Noted(study, note))
            case messages.Changed(attempt, changes):
                self._hub.post(events.InputsChanged(attempt, changes))
            case messages.Logged(level, text):
                log.log(level, "on node %s: %s", self.name, text)
            case Dial() | Said():
                self._pool.route(self, message)

    async def _answer(self, question: Question) -> object:
        match question:
            case messages.ListFiles() | messages.ReadFiles():
                return await self._pool.files.answer(question)
            case messages.GetCode(study) if study in self._hub.state.studies:
                return self._hub.db.code(study)
            case messages.GetRuntime(name):
                return self._pool.runtimes.files(name)
        raise ValueError(f"the daemon cannot answer {type(question).__name__}")

    def _show(self, machine: Machine, asked_at: float) -> None:
        self._machine = machine
        self._hub.post(events.Seen(machine, asked_at))

    def _emptied(self, why: str) -> Machine:
        expected = self._pool.expected().get(self.name)
        return Machine(self.name, 0, 0, Cards(), 0, away=why, expected=expected)

    def _on_break(self, link: Link) -> None:
        self.link = self._gatherer = None
        self._pool.hang_up(self)
        if self.has_joined:
            self.has_joined, self._deadline.deadline = False, link.heard_at + self._pool.timeout
            self._show(replace(self._machine, away="does not answer"), time.time())

    async def _give_up_in_time(self) -> None:
        while True:
            with self._deadline:
                await anyio.sleep_forever()
            self._deadline = anyio.CancelScope()
            if self.has_joined:
                continue
            if anyio.current_time() < self._respite:
                self._deadline.deadline = self._respite
                continue
            why = self._machine.away or ""
            why = "has left" if why == "does not answer" else why
            log.warning("node %s %s, so its trials run again elsewhere", self.name, why)
            self._session.cancel()  # a station that is just joining was told to adopt them
            self._tasks.start_soon(self._stop_expecting, self._pool.roster.on_leaving(self.name))
            self._show(self._emptied(why), time.time())
            for attempt in sorted(self._attempts):
                self._hub.post(events.Lost(attempt, f"its node {why}", blameless=True))

    async def _stop_expecting(self, after: float) -> None:
        await anyio.sleep(after + 1)
        if self._machine.expected:
            self._show(self._emptied(self._machine.away or ""), time.time())
