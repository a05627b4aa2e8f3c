"""Carries out the requests that change a study. Each is answered once its change is on disk."""

import contextlib
import logging
import secrets
from functools import partial

import anyio
from msgspec import msgpack
from msgspec.structs import replace

from hpd.agent.runtime_copy import Runtimes
from hpd.agent.snapshot import create
from hpd.daemon import study_dependencies, views
from hpd.daemon.dispatcher import Dispatcher
from hpd.daemon.lookup import find_study, find_trial, other_project_note, refresh
from hpd.model import events
from hpd.model.phase import Running
from hpd.model.study import Study
from hpd.model.study_record import DiskUsage
from hpd.model.trial import JOB
from hpd.profiling import timed_metrics
from hpd.protocol import messages
from hpd.protocol.errors import Refusal
from hpd.protocol.messages import Studies
from hpd.protocol.snapshot import Code
from hpd.samplers.service import check_installed
from hpd.scheduler import submit_checks
from hpd.sources.registry import new_study
from hpd.store.writes import NewCode, NewStudy, Receipt, Record

log = logging.getLogger(__name__)

_in_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)


class Changes:
    def __init__(self, engine: Dispatcher, runtimes: Runtimes) -> None:
        self._engine, self._runtimes = engine, runtimes
        self._installing = anyio.Lock()

    async def prepare(self) -> None:
        """Does ahead what the first submission would have to wait for."""
        runtimes = self._runtimes
        if self._engine.state.studies or self._engine.disk.shortage():
            return  # a launch may install the runtime at any moment
        async with self._installing:
            with contextlib.suppress(OSError):
                await anyio.to_thread.run_sync(runtimes.path)

    async def install_runtime(self) -> None:
        async with self._installing:
            self._runtimes.path()

    async def answer(self, request: messages.Change, key: bytes) -> Studies:
        engine = self._engine
        if receipt := engine.db.receipt(key):  # it has been carried out, and sent again
            if receipt.answer:
                return msgpack.decode(receipt.answer, type=Studies)
            study = find_study(engine, messages.GetStudy(str(receipt.study)))
        elif isinstance(request, messages.Submit):
            return await self._submit(request, key)
        elif isinstance(request, messages.Remove):
            return await self._remove(request, key)
        else:
            study = await self._steer(request, key)
        if isinstance(request, messages.Cancel):
            await engine.until(lambda: not _is_being_cancelled(study, request.trial))
        notes = [] if isinstance(request, messages.Submit) else other_project_note(engine, request)
        return replace(views.studies(engine, study), notes=notes)

    async def _submit(self, request: messages.Submit, key: bytes) -> Studies:
        engine, submitter, root = self._engine, request.submitter, self._engine.home.studies
        spec = submit_checks.accept(engine.state, request.spec, secrets.randbits(32))
        study = new_study(0, spec, may_search=request.intercept)  # its id comes with its folder
        check_installed(spec.method)
        code = await _in_thread(create.freeze, spec, submitter)
        notes, archive = (code.notes, code.archive) if code else ([], b"")
        borrowed = await _in_thread(study_dependencies.find, root, spec, submitter, archive)
        named = set[str]()
        if borrowed:
            named = await _in_thread(study_dependencies.named, root, spec, submitter.cwd)
        if request.dry_run:
            engine.disk_shares.check_present(named)
            timed = timed_metrics.note(spec)
            return Studies([], notes + ([timed.text] if timed else []))
        try:
            await self.install_runtime()
            engine.settle()
            engine.disk_shares.check_present(named)
            id = study.id = engine.folders.create(engine.db.next_id())
        except OSError as error:
            raise Refusal(
                f"Nothing was done, as {engine.home.path} cannot be written: {error.strerror}. "
                "See that its disk has room."
            ) from error
        records: list[Record] = [NewStudy(id, spec, submitter)]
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
        return views.studies(engine, study)

    async def _remove(self, request: messages.Remove, key: bytes) -> Studies:
        engine = self._engine
        study = find_study(engine, request)
        # Its `on_end` may be copying its files, and so is waited for, unless that is what asks.
        is_from_on_end = request.caller == engine.folders.study(study.id)
        while not (is_from_on_end or engine.fault) and engine.on_end.is_running(study):
            await anyio.sleep(0.1)
            study = refresh(engine, study)
        engine.removals.check_not_pending(study.id)
        if not study.record.end:
            raise Refusal(
                f"{study.spec.name} is not over. Cancel it first: hpctl cancel {study.id}"
            )
        engine.disk_shares.check_unreferenced(study)
        answer = views.studies(engine, study)
        await engine.removals.remove(Receipt(key, study.id, msgpack.encode(answer)))
        return answer

    async def _steer(self, request: messages.AboutStudy, key: bytes) -> Study:
        engine = self._engine
        study = find_study(engine, request)
        code = await self._mended_code(study) if isinstance(request, messages.Retry) else None
        reopens = isinstance(request, messages.Retry | messages.Extend)
        named = await self._referenced_by(refresh(engine, study)) if reopens else set()
        study = refresh(engine, study)
        engine.disk_shares.check_present(named)
        engine.removals.check_not_pending(study.id)
        if reopens and study.record.end:
            engine.db.load_details(study)
            study.outputs.lent = engine.disk_shares.lent_by(study)
        event = self._event(request, study)
        records: list[Record] = [Receipt(key, study.id)]
        if code and isinstance(event, events.RetryAsked):
            event = replace(event, code=code.origin, is_mended=code.is_mended)
            records.append(NewCode(study.id, code.archive))
        engine.carry_out(event, *records)
        if reopens:
            engine.disk_shares.update()
        return study

    async def _referenced_by(self, study: Study) -> set[str]:
        engine, borrowed = self._engine, study.record.borrowed
        if borrowed is None:
            return set()
        spec = replace(study.spec, command=engine.db.relocation.text(borrowed, study.spec.command))
        cwd = engine.db.submitter(study.id).cwd
        return await _in_thread(study_dependencies.named, engine.home.studies, spec, cwd)

    async def _mended_code(self, study: Study) -> Code | None:
        """Only for a study that is over, as the queued trials of any other keep their code."""
        if study.record.code is None or not study.record.end:
            return None
        spec = study.controller.spec if study.controller else study.spec
        submitter = self._engine.db.submitter(study.id)
        old, folder = self._engine.db.code(study.id), self._engine.folders.study(study.id)
        return await _in_thread(create.refreeze, spec, submitter, old, folder)

    def _event(self, request: messages.AboutStudy, study: Study) -> events.Event:
        match request:
            case messages.Pause():
                return events.PauseAsked(study)
            case messages.Resume():
                return events.ResumeAsked(study, request.max_size)
            case messages.Prioritize():
                return events.PriorityAsked(study, request.priority)
            case messages.Extend():
                return events.ExtendAsked(study, request.trials)
            case messages.Retry(trial=None):
                again = self._engine.db.trials_in(study.id, ("failed", "cancelled"))
                return events.RetryAsked(study, again, whole=True)
            case messages.Retry(trial=int(number)):
                trial = find_trial(self._engine, study, number)
                return events.RetryAsked(study, [trial], whole=False)
            case messages.Cancel(trial=int(number)):
                trial = find_trial(self._engine, study, number)
                if trial.number in study.live or trial.state == "cancelled":
                    return events.CancelAsked(study, trial.number)
                if trial.state == "running":
                    raise Refusal(
                        f"Trial {number} runs in its script. To stop both: hpctl cancel {study.id}"
                    )
                raise Refusal(
                    f"Trial {number} has already {trial.state}. There is nothing to stop."
                )
        return events.CancelAsked(study, None)


def _is_being_cancelled(study: Study, number: int | None) -> bool:
    if number is None:
        return bool(study.record.halt and not study.record.end)
    is_plain_job = JOB in study.running and not study.controller
    trial = study.running.get(JOB if is_plain_job else number)
    return trial is not None and trial.phase == Running("cancel")
