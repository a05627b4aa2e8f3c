"""Joins the engine to the agents, the samplers and the disk, which perform its effects."""

import asyncio
import functools
import logging
import os

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import asdict, replace

from hpd.agent.attempt_spec import Job
from hpd.agent.interface import Agent
from hpd.agent.snapshot import create
from hpd.daemon.disk_quotas import DiskShares
from hpd.daemon.engine import Engine
from hpd.daemon.on_end import OnEnd
from hpd.daemon.removal import Removals
from hpd.daemon.shared_file_ledger import SharedLedgers
from hpd.model import actions, events
from hpd.protocol.hardware import LOCAL, AttemptId, Card
from hpd.protocol.wire_structs import Checkpoint, Exit, Note
from hpd.samplers.service import Samplers
from hpd.scheduler.allocation import launch_of
from hpd.scheduler.placement import torch_cap
from hpd.store.database import Database
from hpd.store.disk_space import Disk
from hpd.store.relocation import HomeWatch
from hpd.trial.files import winner_files

log = logging.getLogger(__name__)

_TO_REACH_NODES = 0.5  # seconds


class Dispatcher(Engine):
    def __init__(
        self, db: Database, watch: HomeWatch, disk: Disk, drains: int, tasks: TaskGroup
    ) -> None:
        super().__init__(db, watch, disk, drains)
        self._tasks = tasks
        self.agents: dict[str, Agent] = {}
        self.samplers = Samplers(db.trials_from)
        self.removals = Removals(self, tasks)
        self.disk_shares = DiskShares(self, self.removals)
        self.on_end = OnEnd(self, self.disk_shares)
        self._ledgers = SharedLedgers(self.folders)
        for study in self.state.studies.values():
            if study.record.has_files_to_place:
                self._ledgers.join(study.id, db.submitter(study.id).cwd)
        #: Attempts that were given the path that the home had before.
        self._displaced = {x.attempt_id for _, x in self.state.running() if watch.had_moved}
        for id in db.owed_notices():
            tasks.start_soon(self.on_end.run, id)

    async def run(self) -> None:
        self._tasks.start_soon(self.disk_shares.run)
        self.removals.resume()
        await super().run()

    def attach(self, name: str, agent: Agent) -> None:
        """Adopts whatever the store says is running there."""
        self.settle()
        self.agents[name] = agent
        attempts = [trial.attempt_id for _, trial in self.state.running(name)]
        agent.adopt(attempts)
        for attempt in self._displaced.intersection(attempts):
            agent.perform(actions.Stop(attempt, name))
        self.post(events.NodeAttached(name))
        self.settle()

    def post(self, event: events.Event) -> None:
        """A journal's paths may be those of a home that has since been moved."""
        if isinstance(event, events.Journaled):
            attempt, entry = event.attempt, event.entry
            if isinstance(entry, Checkpoint):
                event = replace(event, entry=self.db.relocation.checkpoint(attempt.study, entry))
            elif isinstance(entry, Exit) and entry.status and attempt in self._displaced:
                event = events.Lost(attempt, "hpd's home was moved while it ran", blameless=True)
        super().post(event)

    def on_output(self, attempt: AttemptId) -> None:
        self.announce()

    def stop_attempts(self) -> None:
        """The scheduler is not told, so it takes them for interrupted."""
        for node, agent in self.agents.items():
            for _, trial in self.state.running(node):
                agent.perform(actions.Stop(trial.attempt_id, node))

    def end_all(self) -> None:
        self.stop_attempts()
        if self.agents.keys() <= {LOCAL}:
            os._exit(0)
        asyncio.get_running_loop().call_later(_TO_REACH_NODES, os._exit, 0)

    def perform(self, effect: actions.Effect) -> None:
        match effect:
            case actions.Launch():
                self._launch(effect)
            case actions.Stop() | actions.AskToPause() | actions.Send() | actions.Release():
                self.agents[effect.node].perform(effect)
            case actions.Suggest():
                self._tasks.start_soon(self._suggest, effect)
            case actions.StartSampler():
                self._tasks.start_soon(self.samplers.start, effect)
            case actions.TellSampler(trial):
                self.samplers.tell(trial)
            case actions.Discard(study, paths):
                live = self.state.studies.get(study)  # a later entry may have saved there again
                paths = [x for x in paths if not (live and x in live.outputs.owners)]
                for each in self.agents.values():
                    each.perform(actions.Discard(study, paths))
                self._tasks.start_soon(self._discard, effect, self.folders.set_aside(study, paths))
            case actions.PlaceFiles():
                self._tasks.start_soon(self._place_files, effect)
            case actions.RunOnEnd(study):
                self._tasks.start_soon(self.on_end.run, study)
            case actions.Retire(study):
                log.info("study %d is over", study)
                self._ledgers.leave(study)
                for each in self.agents.values():
                    each.perform(effect)
                self._tasks.start_soon(self.samplers.retire, study)

    async def _discard(self, order: actions.Discard, bin: str) -> None:
        await anyio.to_thread.run_sync(self.folders.empty_bin, bin)
        self.post(events.Discarded(order.study, order.paths))

    async def _place_files(self, order: actions.PlaceFiles) -> None:
        folder = self.folders.study(order.study)
        try:
            await anyio.to_thread.run_sync(winner_files.end_study, folder, order.winner)
        except OSError as error:
            text = f"The winner's files are in its folder, but not all at their paths: {error}"
            self.post(events.Noted(order.study, Note("placing", text)))
        self.post(events.FilesPlaced(order.study))

    async def _suggest(self, request: actions.Suggest) -> None:
        self.post(await self.samplers.suggest(request))

    def _launch(self, launch: actions.Launch) -> None:
        study, job = launch.attempt.study, self._job(launch)

        async def unpack_code() -> None:
            if job.code_folder and not os.path.exists(job.code_folder):
                create.unpack(self.db.code(study), job.code_folder)

        if launch.is_one_of_several:
            self._ledgers.join(study, job.submitter.cwd)
        self.agents[launch.lease.node].start(job, unpack_code)

    def job_of(self, attempt: AttemptId) -> Job | None:
        """Of one that is running."""
        found = self.state.running_trial(attempt)
        return self._job(replace(launch_of(*found), resume=None, is_fresh=False)) if found else None

    def _job(self, launch: actions.Launch) -> Job:
        attempt, lease, spec = launch.attempt, launch.lease, launch.spec
        submitter = self.db.submitter(attempt.study)
        cards = {card.uuid: card for card in self.state.machines[lease.node].gpus.cards}
        leased = [(x, cards.get(x.uuid) or Card(x.uuid, x.index, "", x.uuid)) for x in lease.cards]
        moved = functools.partial(self.db.relocation.text, launch.borrowed)
        spec = replace(spec, command=moved(spec.command))
        return Job(
            **asdict(replace(launch, spec=spec, params=moved(launch.params))),
            submitter=submitter,
            devices=tuple(card.device for _, card in leased),
            caps=tuple(torch_cap(share, card) for share, card in leased),
            simulated=any(card.simulated for _, card in leased),
            code_folder=self.folders.code(attempt.study, launch.code) if launch.code else None,
            search=self.folders.search(attempt.study) if launch.may_search else None,
            trial_dir=self.folders.trial(attempt.study, attempt.trial),
            params_file=self.folders.params_file(attempt.study, attempt.trial),
            log=self.folders.log(attempt),
        )
