"""Carries out clients' requests. An answer is given only once its change is on disk."""

import logging
import os
import secrets
from collections.abc import AsyncIterator

import anyio

import hpd
from hpd.core import admission, events
from hpd.core.records import Running, Waiting
from hpd.core.state import Study
from hpd.daemon import views
from hpd.daemon.engine import Engine
from hpd.daemon.logs import serve_log
from hpd.daemon.lookup import find_study, find_trial, refresh
from hpd.daemon.node import LOCAL
from hpd.daemon.options import Options
from hpd.protocol import messages
from hpd.protocol.errors import Refusal
from hpd.protocol.home import Home
from hpd.protocol.messages import Answer, Studies
from hpd.protocol.views import PoolView
from hpd.search import methods

log = logging.getLogger(__name__)

_FOLLOW_PAUSE = 0.05  # so that a follower costs the same however fast trials come


class Handlers:
    def __init__(self, engine: Engine, home: Home, options: Options, runtime: str) -> None:
        self._engine, self._home, self._options, self._runtime = engine, home, options, runtime
        self._removing: set[int] = set()

    async def answers(self, request: messages.Request) -> AsyncIterator[Answer]:
        engine = self._engine
        engine.settle()
        match request:
            case messages.GetPool():
                yield messages.Pool(self.pool())
            case messages.Submit():
                yield self._submit(request)
            case messages.ListStudies():
                last = 0
                while page := engine.db.studies_after(last):
                    last = page[-1].id
                    yield self._show(*(engine.state.studies.get(x.id, x) for x in page))
                    engine.settle()
            case messages.GetStudy():
                async for answer in self._follow(request):
                    yield answer
            case messages.ListTrials():
                study, number = find_study(engine, request.study), 0
                while trials := engine.db.trials_from(study.id, number):
                    number += len(trials)
                    yield messages.Trials([views.trial_view(engine, study, x) for x in trials])
            case messages.GetBest():
                yield self._best(find_study(engine, request.study))
            case messages.GetWhy():
                yield messages.Why(views.why_view(engine, find_study(engine, request.study)))
            case messages.GetLog():
                async for output in serve_log(engine, request):
                    yield output
            case messages.Cancel():
                yield await self._cancel(request)
            case messages.Retry():
                yield self._retry(request)
            case messages.Extend():
                study = self._to_change(request.study)
                engine.post(events.ExtendAsked(study, request.trials))
                yield self._show(study)
            case messages.Remove():
                yield await self._remove(self._to_change(request.study))

    def pool(self) -> PoolView:
        machine = self._engine.state.machines[LOCAL]
        return PoolView(
            pid=os.getpid(),
            version=hpd.__version__,
            home=self._home.path,
            options=self._options.words(),
            cpus=machine.cpus,
            memory=machine.memory,
            cards=views.card_views(self._engine),
            absent=machine.gpus.absent,
            fault=machine.gpus.fault,
        )

    def _show(self, *studies: Study) -> Studies:
        self._engine.settle()
        return Studies([views.study_view(self._engine, study) for study in studies])

    def _to_change(self, reference: str) -> Study:
        study = find_study(self._engine, reference)
        if study.id in self._removing:
            raise Refusal(f"Study {study.id} is being removed.")
        return study

    def _submit(self, request: messages.Submit) -> Studies:
        engine = self._engine
        spec = admission.accept(engine.state, request.spec, secrets.randbits(32))
        methods.check(spec)
        if request.dry_run:
            return Studies([])
        id = engine.db.next_id()
        while True:
            try:
                engine.folders.create(id)
                break
            except FileExistsError:  # left by a crash or by an earlier database, and not ours
                id += 1
            except OSError as error:
                raise Refusal(f"Cannot make the study's folder: {error}") from error
        engine.db.add_study(id, spec, request.submitter, self._runtime)
        engine.post(events.Submitted(id, spec, request.notes))
        log.info("study %d was submitted: %r", id, spec.name)
        return self._show(engine.state.studies[id])

    async def _follow(self, request: messages.GetStudy) -> AsyncIterator[Studies]:
        study, shown = find_study(self._engine, request.study), None
        while True:
            changed = self._engine.next_change()
            answer = self._show(refresh(self._engine, study))
            if answer != shown:
                yield (shown := answer)
            if not request.follow or answer.studies[0].is_over:
                return
            await anyio.sleep(_FOLLOW_PAUSE)
            await changed.wait()

    def _best(self, study: Study) -> messages.Best:
        name = study.spec.name
        if not study.spec.objectives:
            raise Refusal(
                f"{name} has no metric, so no trial is best. See: hpctl trials {study.id}"
            )
        if not study.progress.front:
            raise Refusal(f"No trial of {name} has completed. See: hpctl status {study.id}")
        return messages.Best(views.best_view(self._engine, study))

    async def _cancel(self, request: messages.Cancel) -> Studies:
        engine, number = self._engine, request.trial
        study = find_study(engine, request.study)
        if number is not None:
            trial = find_trial(engine, study, number)
            if not isinstance(trial.phase, Waiting | Running) and trial.state != "cancelled":
                raise Refusal(
                    f"Trial {number} has already {trial.state}. There is nothing to stop."
                )
        engine.post(events.CancelAsked(study.id, number))
        if number is None:
            await engine.until(lambda: bool(study.progress.end or not study.progress.halt))
        else:
            await engine.until(lambda: not _stopping(study, number))
        return self._show(study)

    def _retry(self, request: messages.Retry) -> Studies:
        engine = self._engine
        study = self._to_change(request.study)
        if request.trial is None:
            trials = engine.db.trials_in(study.id, ("failed", "cancelled"))
        else:
            trials = [find_trial(engine, study, request.trial)]
        engine.post(events.RetryAsked(study, trials, whole=request.trial is None))
        return self._show(study)

    async def _remove(self, study: Study) -> Studies:
        if not study.progress.end:
            raise Refusal(
                f"{study.spec.name} is not over. Cancel it first: hpctl cancel {study.id}"
            )
        answer = self._show(study)
        self._removing.add(study.id)
        try:
            # Files first: if that fails half way, the study is still there to be removed again.
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self._engine.folders.remove, study.id)
                self._engine.settle()
                self._engine.db.remove_study(study.id)
        except OSError as error:
            raise Refusal(f"Cannot delete the study's folder: {error}") from error
        finally:
            self._removing.remove(study.id)
        return answer


def _stopping(study: Study, number: int) -> bool:
    return number in study.running and study.running[number].phase == Running("cancel")
