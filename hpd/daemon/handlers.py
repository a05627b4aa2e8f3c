"""Carries out clients' requests. An answer is given only once its change is on disk."""

import contextlib
import logging
import os
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable

import anyio
from msgspec import msgpack
from msgspec.structs import replace

import hpd
from hpd import failpoints
from hpd.agent.runtime_copy import Runtimes
from hpd.agent.snapshot import create
from hpd.daemon import curves, live_view, study_references, views
from hpd.daemon.dispatcher import Dispatcher
from hpd.daemon.lookup import find_study, find_trial, other_project_note, refresh
from hpd.daemon.trial_logs import serve_log
from hpd.model import events
from hpd.model.phase import Running
from hpd.model.study import Study
from hpd.model.study_record import DiskUsage
from hpd.model.trial import JOB
from hpd.profiling import timed_metrics
from hpd.protocol import messages
from hpd.protocol.daemon_options import Options
from hpd.protocol.errors import Refusal
from hpd.protocol.home import Home
from hpd.protocol.messages import Answer, Studies
from hpd.protocol.snapshot import Code
from hpd.protocol.spec import StudySpec, Submitter
from hpd.protocol.views import NodeView, PoolView
from hpd.samplers import methods
from hpd.scheduler import admission
from hpd.sources.registry import new_study
from hpd.store.writes import NewCode, NewStudy, Receipt, Record

log = logging.getLogger(__name__)

_FOLLOW_PAUSE = 0.05  # so that a follower costs the same however fast trials come
_RETRIABLE = ("failed", "cancelled")


class Handlers:
    def __init__(
        self, engine: Dispatcher, home: Home, options: Options, runtimes: Runtimes
    ) -> None:
        self._engine, self._home, self._options, self._runtimes = engine, home, options, runtimes
        self.db = engine.db
        self._installing = anyio.Lock()
        self.cluster_fault: Callable[[], str | None] = lambda: None

    async def prepare(self) -> None:
        """Does ahead what the first submission would have to wait for."""
        runtimes = self._runtimes
        if self._engine.state.studies or self._engine.disk.shortage():
            return  # a launch may install the runtime at any moment
        async with self._installing:
            with contextlib.suppress(OSError):
                await anyio.to_thread.run_sync(runtimes.path, runtimes.current)

    async def answers(self, request: messages.Request, key: bytes) -> AsyncGenerator[Answer, None]:
        engine = self._engine
        engine.settle()
        match request:
            case messages.GetPool():
                yield messages.Pool(self.pool())
            case messages.Drain():
                async with contextlib.aclosing(self._drain(request.ends_them)) as progress:
                    async for news in progress:
                        yield news
            case messages.Watch():
                async for update in live_view.updates(engine, request.focus, self.pool):
                    yield messages.Watched(update)
            case messages.ListStudies():
                last = 0
                while page := engine.db.studies_after(last):
                    last = page[-1].id
                    yield self._show(*(engine.state.studies.get(x.id, x) for x in page))
                    engine.settle()
            case messages.GetStudy():
                notes = other_project_note(engine, request)
                async for answer in self._follow(request):
                    yield replace(answer, notes=notes)
            case messages.ListTrials():
                study = find_study(engine, request)
                number = 0 if study.controller else JOB
                while trials := engine.db.trials_from(study.id, number):
                    number = trials[-1].number + 1
                    yield messages.Trials([views.trial_view(engine, study, x) for x in trials])
            case messages.GetSpec():
                yield messages.Spec(find_study(engine, request).spec)
            case messages.ListCurves():
                study = find_study(engine, request)
                for found in curves.pages(engine, study, request.names, request.trials):
                    yield messages.Curves(found)
            case messages.GetBest():
                yield await self._best(find_study(engine, request))
            case messages.GetWhy():
                yield messages.Why(views.why_view(engine, find_study(engine, request)))
            case messages.GetLog():
                async for output in serve_log(engine, request):
                    yield output
            case _:
                answer = await self._change(request, key)
                failpoints.reach("acknowledging", request)
                yield answer

    async def _change(self, request: messages.Change, key: bytes) -> Studies:
        engine = self._engine
        if receipt := engine.db.receipt(key):
            if receipt.answer:
                return msgpack.decode(receipt.answer, type=Studies)
            study = find_study(engine, messages.GetStudy(str(receipt.study)))
        elif isinstance(request, messages.Submit):
            return await self._submit(request, key)
        else:
            study = find_study(engine, request)
            code = await self._mended_code(study) if isinstance(request, messages.Retry) else None
            reopens = isinstance(request, messages.Retry | messages.Extend)
            named = await self._referenced_by(study) if reopens else set()
            if isinstance(request, messages.Remove):
                await self._wait_for_on_end(study, request.caller)
            study = refresh(engine, study)
            engine.disk_shares.check_present(named)
            if study.id in engine.removals.pending:
                raise Refusal(f"Study {study.id} is being removed.")
            if isinstance(request, messages.Remove):
                return await self._remove(study, key)
            if reopens and study.record.end:
                engine.db.load_details(study)
            event = self._event(request, study)
            records: list[Record] = [Receipt(key, study.id)]
            if code and isinstance(event, events.RetryAsked):
                event = replace(event, code=code.origin, is_mended=code.is_mended)
                records.append(NewCode(study.id, code.archive))
            engine.carry_out(event, *records)
            if reopens:
                engine.disk_shares.update()
        if isinstance(request, messages.Cancel):
            await engine.until(lambda: not _is_being_cancelled(study, request.trial))
        notes = (
            other_project_note(engine, request) if isinstance(request, messages.AboutStudy) else []
        )
        return replace(self._show(study), notes=notes)

    async def _referenced_by(self, study: Study) -> set[str]:
        engine, borrowed = self._engine, study.record.borrowed
        if borrowed is None:
            return set()
        spec = replace(study.spec, command=engine.db.relocation.text(borrowed, study.spec.command))
        return await self._named(spec, engine.db.submitter(study.id))

    async def _named(self, spec: StudySpec, submitter: Submitter) -> set[str]:
        return await anyio.to_thread.run_sync(
            study_references.named, self._home.studies, spec, submitter.cwd, abandon_on_cancel=True
        )

    async def _wait_for_on_end(self, study: Study, caller: str | None) -> None:
        """It may be copying the study's files. It may also be what removes the study."""
        engine = self._engine
        while caller != engine.folders.study(study.id) and not engine.fault:
            if not (refresh(engine, study).record.end and engine.on_end.is_running(study)):
                return
            await anyio.sleep(0.1)

    async def _mended_code(self, study: Study) -> Code | None:
        """Only for a study that is over, as the queued trials of any other keep their code."""
        if study.record.code is None or not study.record.end:
            return None
        spec = study.controller.spec if study.controller else study.spec
        submitter = self._engine.db.submitter(study.id)
        old, folder = self._engine.db.code(study.id), self._engine.folders.study(study.id)
        return await anyio.to_thread.run_sync(
            create.refreeze, spec, submitter, old, folder, abandon_on_cancel=True
        )

    def _event(
        self,
        request: messages.Cancel
        | messages.Retry
        | messages.Extend
        | messages.Pause
        | messages.Resume
        | messages.Prioritize,
        study: Study,
    ) -> events.Event:
        if isinstance(request, messages.Pause):
            return events.PauseAsked(study)
        if isinstance(request, messages.Resume):
            return events.ResumeAsked(study, request.max_size)
        if isinstance(request, messages.Prioritize):
            return events.PriorityAsked(study, request.priority)
        if isinstance(request, messages.Extend):
            return events.ExtendAsked(study, request.trials)
        number = request.trial
        trial = None if number is None else find_trial(self._engine, study, number)
        if isinstance(request, messages.Retry):
            again = [trial] if trial else self._engine.db.trials_in(study.id, _RETRIABLE)
            return events.RetryAsked(study, again, whole=trial is None)
        if trial and trial.number not in study.live and trial.state != "cancelled":
            raise Refusal(f"Trial {number} has already {trial.state}. There is nothing to stop.")
        return events.CancelAsked(study, trial.number if trial else None)

    def pool(self) -> PoolView:
        machines = self._engine.state.machines.values()
        present = [machine for machine in machines if not machine.away]
        faults = [machine.gpus.fault for machine in present]
        absences = [machine.gpus.absent for machine in present] or ["no node has joined"]
        shortages = [machine.disk_fault for machine in present] or [None]
        cards = views.card_views(self._engine)
        awaited = [x for x in machines if x.expected and x.expected.cards and not cards]
        faults += [f"Node {x.node} has GPUs, but {x.away}. Start Ray there" for x in awaited]
        return PoolView(
            pid=os.getpid(),
            version=hpd.__version__,
            home=self._home.path,
            options=self._options.given(),
            cpus=sum(machine.cpus for machine in present),
            memory=sum(machine.memory for machine in present),
            cards=cards,
            absent=absences[0] if all(absences) and not awaited else None,
            fault=next(filter(None, faults), None),
            disk_fault=self._engine.fault or (shortages[0] if all(shortages) else None),
            nodes=[
                NodeView(x.node, x.cpus, x.memory, x.away or x.disk_fault or x.gpus.fault)
                for x in machines
            ],
            cluster_fault=self.cluster_fault(),
        )

    def _show(self, *studies: Study) -> Studies:
        self._engine.settle()
        return Studies([views.study_view(self._engine, study) for study in studies])

    async def _submit(self, request: messages.Submit, key: bytes) -> Studies:
        engine = self._engine
        spec = admission.accept(engine.state, request.spec, secrets.randbits(32))
        study = new_study(0, spec, may_search=request.intercept)  # its id comes with its folder
        methods.check(spec)
        code = await _freeze(spec, request.submitter)
        notes = code.notes if code else []
        arguments = self._home.studies, spec, request.submitter, code.archive if code else b""
        borrowed = await anyio.to_thread.run_sync(
            study_references.find, *arguments, abandon_on_cancel=True
        )
        named = await self._named(spec, request.submitter) if borrowed else set()
        if request.dry_run:
            engine.disk_shares.check_present(named)
            timed = timed_metrics.note(spec)
            return Studies([], notes + ([timed.text] if timed else []))
        try:
            async with self._installing:
                self._runtimes.path(self._runtimes.current)
            engine.settle()
            engine.disk_shares.check_present(named)
            id = engine.folders.create(engine.db.next_id())
        except OSError as error:
            raise Refusal(
                f"Nothing was done, as {self._home.path} cannot be written: {error.strerror}. "
                "See that its disk has room."
            ) from error
        study.id = id
        records: list[Record] = [NewStudy(id, spec, request.submitter)]
        record, named_budget = study.record, spec.checkpoints.max_size
        record.notes = {f"file {number}": text for number, text in enumerate(request.notes + notes)}
        record.disk = DiskUsage(named_budget or engine.disk.default_budget(), not named_budget)
        record.borrowed = borrowed
        if code:
            records.append(NewCode(id, code.archive))
            record.code = code.origin
        engine.carry_out(events.Submitted(study), *records, Receipt(key, id))
        engine.disk_shares.admit(study)
        log.info("study %d was submitted: %r", id, spec.name)
        return self._show(study)

    async def _follow(self, request: messages.GetStudy) -> AsyncIterator[Studies]:
        study, shown = find_study(self._engine, request), None
        while True:
            changed = self._engine.next_change()
            answer = self._show(refresh(self._engine, study))
            if answer != shown:
                yield (shown := answer)
            if not request.follow or answer.studies[0].is_over:
                return
            await anyio.sleep(_FOLLOW_PAUSE)
            await changed.wait()

    async def _best(self, study: Study) -> messages.Best:
        name = study.spec.name
        if not study.spec.objectives:
            raise Refusal(
                f"{name} has no metric, so no trial is best. See: hpctl trials {study.id}"
            )
        if not study.record.front:
            raise Refusal(f"No trial of {name} has completed. See: hpctl status {study.id}")
        async with self._installing:
            runtime = f"{self._home.runtimes}/{self._runtimes.current}"
            with contextlib.suppress(OSError):  # the disk may be full
                self._runtimes.path(self._runtimes.current)
        return messages.Best(await views.best_view(self._engine, study, runtime))

    async def _drain(self, ends_them: bool) -> AsyncGenerator[messages.Draining, None]:
        engine, told = self._engine, None
        engine.post(events.DrainAsked(begins=True))
        try:
            while True:
                changed = engine.next_change()
                engine.settle()
                running = sum(map(_still_to_end, engine.state.studies.values()))
                if ends_them:
                    engine.stop_attempts()
                    running = len(engine.state.running())
                if running != told:
                    yield messages.Draining(told := running)
                await changed.wait()
        finally:
            engine.post(events.DrainAsked(begins=False))

    async def _remove(self, study: Study, key: bytes) -> Studies:
        if not study.record.end:
            raise Refusal(
                f"{study.spec.name} is not over. Cancel it first: hpctl cancel {study.id}"
            )
        self._engine.disk_shares.check_unreferenced(study)
        answer = self._show(study)
        await self._engine.removals.remove(Receipt(key, study.id, msgpack.encode(answer)))
        return answer


async def _freeze(spec: StudySpec, submitter: Submitter) -> Code | None:
    return await anyio.to_thread.run_sync(create.freeze, spec, submitter, abandon_on_cancel=True)


def _still_to_end(study: Study) -> int:
    """The script of a paused study would wait for ever."""
    return len(study.running) - bool(study.record.paused and study.idle_controller)


def _is_being_cancelled(study: Study, number: int | None) -> bool:
    if number is None:
        return bool(study.record.halt and not study.record.end)
    number = number if study.controller or JOB not in study.running else JOB
    return number in study.running and study.running[number].phase == Running("cancel")
