"""Answers clients' requests. Those that change a study are passed on to `changes`."""

import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable

import anyio
from msgspec.structs import replace

import hpd
from hpd import failpoints
from hpd.agent.runtime_copy import Runtimes
from hpd.daemon import best, live_view, views
from hpd.daemon.dispatcher import Dispatcher
from hpd.daemon.lookup import find_study, find_trials, other_project_note, refresh, trial_pages
from hpd.daemon.study_change_handlers import Changes
from hpd.daemon.trial_logs import serve_log
from hpd.model import events
from hpd.model.study import Study
from hpd.protocol import messages
from hpd.protocol.daemon_options import Options
from hpd.protocol.messages import Answer, Studies
from hpd.protocol.views import NodeView, PoolView

_FOLLOW_PAUSE = 0.05  # so that a follower costs the same however fast trials come


class Handlers:
    def __init__(self, engine: Dispatcher, options: Options, runtimes: Runtimes) -> None:
        self._engine, self._options, self._runtimes = engine, options, runtimes
        self.db, self.changes = engine.db, Changes(engine, runtimes)
        self.cluster_fault: Callable[[], str | None] = lambda: None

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
                    yield views.studies(engine, *(engine.state.studies.get(x.id, x) for x in page))
                    engine.settle()
            case messages.GetStudy():
                async for studies in self._follow(request):
                    yield studies
            case messages.ListTrials():
                study = find_study(engine, request)
                for trials in trial_pages(engine, study):
                    yield messages.Trials([views.trial_view(engine, study, x) for x in trials])
            case messages.GetSpec():
                yield messages.Spec(find_study(engine, request).spec)
            case messages.ListCurves():
                chosen = find_trials(engine, find_study(engine, request), request.trials)
                for curves in views.curve_pages(engine, chosen, request.names):
                    yield curves
            case messages.GetBest():
                with contextlib.suppress(OSError):  # the disk may be full
                    await self.changes.install_runtime()
                runtime = f"{engine.home.runtimes}/{self._runtimes.current}"
                yield messages.Best(await best.view(engine, find_study(engine, request), runtime))
            case messages.GetWhy():
                yield messages.Why(views.why_view(engine, find_study(engine, request)))
            case messages.GetLog():
                async for output in serve_log(engine, request):
                    yield output
            case _:
                answer = await self.changes.answer(request, key)
                failpoints.reach("acknowledging", request)
                yield answer

    def pool(self) -> PoolView:
        machines = self._engine.state.machines.values()
        present = [machine for machine in machines if not machine.away]
        faults = [machine.gpus.fault for machine in present]
        absences = [machine.gpus.absent for machine in present] or ["no node has joined"]
        shortages = [machine.disk_fault for machine in present] or [None]
        cards = views.card_views(self._engine)
        awaited = [] if cards else [x for x in machines if x.expected and x.expected.cards]
        faults += [f"Node {x.node} has GPUs, but {x.away}. Start Ray there" for x in awaited]
        has_no_gpus = all(absences) and not awaited
        return PoolView(
            pid=os.getpid(),
            version=hpd.__version__,
            home=self._engine.home.path,
            options=self._options,
            cpus=sum(machine.cpus for machine in present),
            memory=sum(machine.memory for machine in present),
            cards=cards,
            absent=absences[0] if has_no_gpus else None,
            fault=next(filter(None, faults), None),
            disk_fault=self._engine.fault or (shortages[0] if all(shortages) else None),
            nodes=[
                NodeView(x.node, x.cpus, x.memory, x.away or x.disk_fault or x.gpus.fault)
                for x in machines
            ],
            cluster_fault=self.cluster_fault(),
        )

    async def _follow(self, request: messages.GetStudy) -> AsyncIterator[Studies]:
        engine, notes = self._engine, other_project_note(self._engine, request)
        study, shown = find_study(engine, request), None
        while True:
            changed = engine.next_change()
            answer = replace(views.studies(engine, refresh(engine, study)), notes=notes)
            if answer != shown:
                yield (shown := answer)
            if not request.follow or answer.studies[0].is_over:
                return
            await anyio.sleep(_FOLLOW_PAUSE)
            await changed.wait()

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


def _still_to_end(study: Study) -> int:
    """The script of a paused study would wait for ever."""
    return len(study.running) - bool(study.record.paused and study.idle_controller)
