"""Feeds events to the scheduler, commits what it decides, and only then acts on it."""

import asyncio
import functools
import logging
import os
import sqlite3
import time
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from hpd import failpoints
from hpd.agent.clocks import WallClock
from hpd.agent.interface import Agent, AgentAction
from hpd.agent.job import FrozenCode, Job
from hpd.daemon.disk_shares import DiskShares
from hpd.daemon.on_end import OnEnd
from hpd.daemon.removal import Removals
from hpd.daemon.shared_files import SharedLedgers
from hpd.model import actions
from hpd.model.events import (
    ClockSet,
    Decided,
    Discarded,
    Event,
    FilesPlaced,
    Journaled,
    Lost,
    Noted,
)
from hpd.model.reasons import Closed
from hpd.model.records import JOB, Running
from hpd.protocol.attempts import Checkpoint, Exit, Note
from hpd.protocol.errors import Refusal
from hpd.protocol.machine import LOCAL, AttemptId, Card
from hpd.samplers import pbt
from hpd.samplers.service import Samplers, needs_sampler, next_point
from hpd.scheduler.placement import torch_cap
from hpd.scheduler.state import State, Study
from hpd.scheduler.step import step
from hpd.store.database import Database, Record
from hpd.store.disk_space import Disk
from hpd.store.folders import Folders
from hpd.store.relocation import HomeWatch
from hpd.store.schema import is_damage
from hpd.trial.files import winner_files

log = logging.getLogger(__name__)

_TO_REACH_NODES = 0.5  # seconds


class Engine:
    def __init__(self, db: Database, watch: HomeWatch, disk: Disk, tasks: TaskGroup) -> None:
        self.db, self.home, self.folders, self.disk = db, watch.home, Folders(watch.home), disk
        #: Why writing has failed. From then on the engine only shows what the store holds.
        self.fault: str | None = None
        self.state = State(studies={study.id: study for study in db.live_studies()})
        self.agents: dict[str, Agent] = {}
        self.samplers = Samplers(db.trials_from)
        self._tasks = tasks
        self._pending: list[actions.Action | Record] = []
        self._has_pending = anyio.Event()
        self._changed = anyio.Event()
        self._watch, self._has_left = watch, False
        self._wall = WallClock()
        self.removals = Removals(self, tasks)
        self.on_end, self.disk_shares = OnEnd(self), DiskShares(self)
        self._ledgers = SharedLedgers(self.folders)
        for study in self.state.studies.values():
            if study.progress.has_files_to_place:
                program = study.progress.driver and study.progress.driver.program
                self._ledgers.join(study.id, (program or db.submitter(study.id)[0]).cwd)
        #: Attempts that were given the path that the home had before.
        self._displaced = {x.attempt_id for _, x, _ in self.state.leases() if x and watch.had_moved}
        for id in db.owed_notices():
            tasks.start_soon(self.on_end.run, id)

    def attach(self, name: str, agent: Agent) -> None:
        """Adopts whatever the store says is running there."""
        self.settle()
        self.agents[name] = agent
        for study in self.state.studies.values():
            study.told = None  # its driver may have missed the last news
        running = [t for _, t, _ in self.state.leases(name) if t]
        agent.adopt(trial.attempt_id for trial in running)
        for trial in running:
            if trial.phase != Running() or trial.attempt_id in self._displaced:
                agent.perform(actions.Stop(trial.attempt_id, name))
            is_pausing = trial.attempts[-1].pausing is not None
            agent.perform(actions.AskToPause(trial.attempt_id, name, is_pausing))

    def post(self, event: Event) -> None:
        """Events that arrive together share one commit."""
        if isinstance(event, Journaled):
            event = self._in_this_home(event)
        if not self.fault:
            if jump := self._wall.step():
                self._pending += step(self.state, ClockSet(jump), time.time())
                self._has_pending.set()
            self._pending += step(self.state, event, time.time())
            self._has_pending.set()

    def _in_this_home(self, event: Journaled) -> Event:
        attempt, entry = event.attempt, event.entry
        if isinstance(entry, Checkpoint):
            return replace(event, entry=self.db.relocation.checkpoint(attempt.study, entry))
        if isinstance(entry, Exit) and entry.status and attempt in self._displaced:
            return Lost(attempt, "hpd's home was moved while it ran", blameless=True)
        return event

    def on_output(self, attempt: AttemptId) -> None:
        self.announce()

    def record(self, *records: Record) -> None:
        """For what the scheduler has no part in."""
        if not self.fault:
            self._pending += records
            self._has_pending.set()
            self.settle()

    def carry_out(self, request: Event, *records: Record) -> None:
        """On return it is on disk, with the records. Raises Refusal."""
        self.settle()
        self.post(request)
        if not self.fault:
            self._pending += records
            self.settle()
        if self.fault:
            raise Refusal(f"Nothing was done, as {self.fault}.")

    def settle(self) -> None:
        """On return, the store agrees with the state. Whoever answers a client calls this first."""
        if not self._has_left and not self._watch.is_in_place():
            self._abandon()
        while self._pending:
            for action in self._pending:  # grows as it is walked
                if isinstance(action, actions.Suggest) and not needs_sampler(action.study):
                    self.post(next_point(action.study, action.number))
                elif isinstance(action, actions.Decide):
                    spec, round = action.study.spec, action.study.progress.round
                    clones = pbt.decide(spec, round, action.standings, action.vacant)
                    self.post(Decided(action.study.id, clones))
            batch, self._pending = self._pending, []
            failpoints.reach("decided", *batch)
            try:
                self.db.commit(action for action in batch if isinstance(action, Record))
            except Exception as error:
                self._fall_back(error)
                return
            failpoints.reach("recorded", *batch)
            for action in batch:
                if not isinstance(action, Record):
                    self._perform(action)
            failpoints.reach("performed", *batch)

    async def run(self) -> None:
        """Returns once a write has failed, and writing works again."""
        self._tasks.start_soon(self.disk_shares.run)
        self.removals.resume()
        while not self.fault:
            await self._has_pending.wait()
            self.settle()
            self._has_pending = anyio.Event()
            self.announce()
        await anyio.sleep(1)
        while not self.db.takes_writes():
            await anyio.sleep(1)
        self.db.reserve_room()
        log.info("the database can be written again")

    def _abandon(self) -> None:
        """Another daemon may take the home where it is now, and run these trials again. Nothing
        is closed, as whatever has the old path is no longer ours."""
        self._has_left, self._pending = True, []
        self.fault = f"{self.home.path} has been moved or deleted, so its daemon and trials end"
        log.error("%s", self.fault)
        for _, trial, lease in self.state.leases():
            if trial and lease.node in self.agents:
                self.agents[lease.node].perform(actions.Stop(trial.attempt_id, lease.node))
        if self.agents.keys() <= {LOCAL}:
            os._exit(0)
        asyncio.get_running_loop().call_later(_TO_REACH_NODES, os._exit, 0)

    def _fall_back(self, error: Exception) -> None:
        """The state is ahead of the disk, so it is dropped. Trials run on, and keep journals."""
        try:
            if not isinstance(error, sqlite3.OperationalError) or is_damage(error):
                raise error
            self.state.studies = {study.id: study for study in self.db.live_studies()}
        except Exception as cause:
            is_explained = isinstance(cause, Refusal)
            log.critical(
                "cannot use the database, so hpd ends: %s", cause, exc_info=not is_explained
            )
            os._exit(1)
        is_locked = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
        remedy = "Close whatever else has it open" if is_locked else "Make room on its disk"
        self.fault = (
            f"the database cannot be written ({error}), so no trial starts and results wait. "
            f"{remedy}, and work goes on by itself"
        )
        log.error("%s", self.fault)
        for study in self.state.studies.values():
            study.blocked = Closed(self.fault)
        self.disk.drop_ballast()
        self._has_pending.set()

    def announce(self) -> None:
        """Wakes those who follow a study or a log."""
        self._changed.set()
        self._changed = anyio.Event()

    def next_change(self) -> anyio.Event:
        """Take it before looking, so that no change slips by in between."""
        return self._changed

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.next_change().wait()

    def _perform(self, effect: actions.Effect) -> None:
        match effect:
            case actions.Suggest(study, number) if needs_sampler(study):
                self._tasks.start_soon(self._suggest, study, number)
            case actions.Tell(trial):
                self.samplers.tell(trial)
            case actions.Launch():
                if (job := self._job(effect)).one_of_several:
                    self._ledgers.join(job.attempt.study, job.submitter.cwd)
                self.agents[effect.lease.node].start(job, self._code(effect.study))
            case actions.Release():
                self.agents[effect.lease.node].perform(effect)
            case _ if isinstance(effect, AgentAction):
                self.agents[effect.node].perform(effect)
            case actions.Discard(study, doomed):
                live = self.state.studies.get(study)  # a later entry may have saved there again
                paths = [x for x in doomed if not (live and x in live.progress.kept)]
                for each in self.agents.values():
                    each.discard(study, paths)
                self._tasks.start_soon(self._discard, effect, self.folders.set_aside(study, paths))
            case actions.PlaceFiles():
                self._tasks.start_soon(self._place_files, effect)
            case actions.Notify(study):
                self._tasks.start_soon(self.on_end.run, study)
            case actions.Retire(study):
                log.info("study %d is over", study)
                self._ledgers.leave(study)
                for each in self.agents.values():
                    each.forget(study)
                self._tasks.start_soon(self.samplers.retire, study)
                self._tasks.start_soon(self.unlink_runs, study)

    async def unlink_runs(self, study: int) -> None:
        if os.path.exists(folder := self.folders.search(study)):
            from hpd.trial.intercept import run_links

            await anyio.to_thread.run_sync(run_links.remove, folder, abandon_on_cancel=True)

    async def _discard(self, order: actions.Discard, bin: str) -> None:
        await anyio.to_thread.run_sync(self.folders.empty_bin, bin)
        self.post(Discarded(order.study, order.paths))

    async def _place_files(self, order: actions.PlaceFiles) -> None:
        folder = self.folders.study(order.study)
        try:
            await anyio.to_thread.run_sync(winner_files.end_study, folder, order.winner)
        except OSError as error:
            text = f"The winner's files are in its folder, but not all at their paths: {error}"
            self.post(Noted(order.study, Note("placing", text)))
        self.post(FilesPlaced(order.study))

    async def _suggest(self, study: Study, number: int) -> None:
        self.post(await self.samplers.suggest(study, number))

    def _code(self, study: Study) -> FrozenCode | None:
        code = study.progress.code
        place = self.folders.code(study.id, code.digest) if code else None
        return FrozenCode(place, lambda: self.db.code(study.id)) if place else None

    def job_of(self, attempt: AttemptId) -> Job | None:
        """Of one that is running."""
        if (found := self.state.running_trial(attempt)) is None:
            return None
        study, trial = found
        lease = trial.attempts[-1].lease
        return self._job(actions.Launch(attempt, study, trial.params, lease, None, trial.number))

    def _job(self, launch: actions.Launch) -> Job:
        attempt, study, lease = launch.attempt, launch.study, launch.lease
        submitter, _ = self.db.submitter(study.id)
        driver, is_job = study.progress.driver, attempt.trial == JOB
        if driver and driver.program and not is_job:
            submitter = replace(submitter, cwd=driver.program.cwd, env=driver.program.env)
        cards = {card.uuid: card for card in self.state.machines[lease.node].gpus.cards}
        leased = [(x, cards.get(x.uuid) or Card(x.uuid, x.index, "", x.uuid)) for x in lease.cards]
        spec = driver.spec if driver and is_job else study.spec
        moved = functools.partial(self.db.relocation.text, study.progress.borrowed)
        return Job(
            attempt=attempt,
            spec=replace(spec, command=moved(spec.command)),
            submitter=submitter,
            opened=study.progress.opened,
            inputs=study.progress.inputs,
            params=moved(launch.params),
            devices=[card.device for _, card in leased],
            caps=[torch_cap(share, card) for share, card in leased],
            simulated=any(card.simulated for _, card in leased),
            cpus=spec.resources.cpus,  # a timed trial is leased more than it asks for
            one_of_several=study.is_one_of_several(attempt.trial),
            search=self.folders.search(study.id) if is_job or driver else None,
            resume=launch.resume,
            is_fresh=launch.is_fresh,
            founder=launch.founder,
            trial_dir=self.folders.trial(study.id, attempt.trial),
            params_file=self.folders.params_file(study.id, attempt.trial),
            log=self.folders.log(attempt),
        )
