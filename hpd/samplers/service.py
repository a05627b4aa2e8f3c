"""Answers the scheduler's calls for parameters. A worker runs only while some study needs it."""

import contextlib
import logging
import math
import os
import sys
from collections.abc import Callable

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from hpd.model.events import SamplerFailed, Suggested
from hpd.model.records import Completed, Failed, Pruned, Running, Trial, Waiting
from hpd.policies.rungs import stopped_at
from hpd.protocol import framing, streams
from hpd.protocol.space import grid_point
from hpd.samplers import draws, pbt
from hpd.samplers.messages import Ask, Close, Failure, Learn, Open, Past, Suggestion
from hpd.scheduler.admission import varies
from hpd.scheduler.state import Study

log = logging.getLogger(__name__)

#: Gives a page of a study's trials, from a number on.
History = Callable[[int, int], list[Trial]]

#: From so many trials on, a study's suggestions take long enough to hold up those of others.
_LONG = 500
#: So many such studies, and those of `gp`, get a process each. More of them take turns in these.
_MOST_SLOW_WORKERS = 4


def needs_sampler(study: Study) -> bool:
    return study.spec.method not in ("grid", "pbt", "random") and varies(study.spec)


def next_point(study: Study, number: int) -> Suggested:
    """For the other studies. Optuna's own grid would repeat points that are still running."""
    if study.spec.method == "pbt":
        return Suggested(study.id, pbt.founder(study.spec, number))
    if study.spec.method == "random":
        return Suggested(study.id, draws.at_random(study.spec, number))
    return Suggested(study.id, grid_point(study.spec.parameters, number))


class Samplers:
    def __init__(self, history: History) -> None:
        self._shared = _Worker(history)
        self._slow = [_Worker(history) for _ in range(_MOST_SLOW_WORKERS)]
        self._workers: dict[int, _Worker] = {}  # by study

    async def suggest(self, study: Study, number: int) -> Suggested | SamplerFailed:
        worker = await self._worker_for(study, number)
        answer: Suggestion | Failure
        if study.spec.method == "bayes" and number < draws.TPE_STARTUP:
            answer = draws.for_startup(study.spec, number)
            if (study.progress.budget or math.inf) > draws.TPE_STARTUP:
                await worker.warm_up()  # it imports Optuna while these trials run
        else:
            answer = await worker.ask(study, number)
        if isinstance(answer, Failure):
            return SamplerFailed(study.id, answer.error)
        return Suggested(study.id, answer.params, answer.trial_memo, answer.study_memo)

    def tell(self, trial: Trial) -> None:
        if worker := self._workers.get(trial.study):
            worker.tell(trial)

    async def retire(self, study: int) -> None:
        if worker := self._workers.pop(study, None):
            await worker.close(study)

    async def aclose(self) -> None:
        for worker in (self._shared, *self._slow):
            await worker.stop()

    async def _worker_for(self, study: Study, number: int) -> "_Worker":
        has_company = bool(self._shared.studies - {study.id})
        is_slow = study.spec.method == "gp" or (number >= _LONG and has_company)
        if is_slow and self._workers.get(study.id) is self._shared:
            await self.retire(study.id)
        if study.id not in self._workers:
            worker = min(self._slow, key=lambda x: len(x.studies)) if is_slow else self._shared
            self._workers[study.id] = worker
            worker.studies.add(study.id)
        return self._workers[study.id]


class _Copy:
    """How far a worker's copy of a study lags behind."""

    def __init__(self) -> None:
        self.known = 0
        self.running: set[int] = set()
        self.news: list[Trial] = []
        self.stale = False


class _Worker:
    def __init__(self, history: History) -> None:
        self._history = history
        self._lock = anyio.Lock()
        self._process: Process | None = None
        self._copies: dict[int, _Copy] = {}
        self.studies: set[int] = set()  # those that it serves, for which it stays

    def tell(self, trial: Trial) -> None:
        copy = self._copies.get(trial.study)
        if copy is None or trial.number >= copy.known:
            return
        if trial.number not in copy.running:
            copy.stale = True  # a retry, and Optuna cannot reopen a trial
        elif _is_over(trial):
            copy.running.remove(trial.number)
            copy.news.append(trial)

    async def warm_up(self) -> None:
        if self._process is None and not self._lock.locked():
            async with self._lock:
                with contextlib.suppress(OSError):  # `ask` tries again
                    await self._start()

    async def ask(self, study: Study, number: int) -> Suggestion | Failure:
        deaths = 0
        while deaths < 2:  # a worker that was killed is simply replaced
            async with self._lock:  # for one page of history at a time, so others get their turns
                try:
                    if await self._catch_up(study, number):
                        return await self._ask(study)
                except (*streams.GONE, anyio.ClosedResourceError, ValueError) as error:
                    log.warning("the sampler's process went away: %r", error)
                    deaths += 1
                    await self.stop()
        return Failure("its process keeps dying. See hpd.log in the daemon's home")

    async def close(self, study: int) -> None:
        self.studies.discard(study)
        async with self._lock:
            self._copies.pop(study, None)
            try:
                await self._send(Close(study))
            except (*streams.GONE, anyio.ClosedResourceError):
                await self.stop()
            if not self.studies:
                await self.stop()

    async def stop(self) -> None:
        process, self._process = self._process, None
        self._copies.clear()
        if process is not None:
            with anyio.CancelScope(shield=True):
                if process.returncode is None:
                    process.kill()
                await process.aclose()

    async def _start(self) -> None:
        if self._process is None:
            # The cores and the cards are the trials'.
            env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            command = [sys.executable, "-P", "-m", "hpd.samplers.worker"]
            self._process = await anyio.open_process(command, stderr=None, env=env)

    async def _catch_up(self, study: Study, number: int) -> bool:
        """Sends a page of what the worker lacks, and says whether that was all."""
        await self._start()
        copy = self._copies.get(study.id)
        # It knows one trial too many if the scheduler had no more use for the last suggestion.
        if copy is None or copy.stale or copy.known > number:
            copy = self._copies[study.id] = _Copy()
            await self._send(Open(study.id, study.spec, study.progress.memo))
        if copy.known < number:
            page = [past_of(study, trial) for trial in self._history(study.id, copy.known)]
            copy.known += len(page)
            copy.running |= {past.number for past in page if not past.over}
            await self._send(Learn(study.id, page))
        return copy.known == number

    async def _ask(self, study: Study) -> Suggestion | Failure:
        copy = self._copies[study.id]
        news, copy.news = [past_of(study, trial) for trial in copy.news], []
        await self._send(Learn(study.id, news), Ask(study.id))
        assert self._process is not None
        assert self._process.stdout is not None
        answer: Suggestion | Failure = await streams.receive(
            BufferedByteReceiveStream(self._process.stdout), Suggestion | Failure
        )
        copy.running.add(copy.known)
        copy.known += 1
        return answer

    async def _send(self, *messages: Open | Learn | Close | Ask) -> None:
        if self._process is not None and self._process.stdin is not None:
            await self._process.stdin.send(b"".join(map(framing.encode, messages)))


def past_of(study: Study, trial: Trial) -> Past:
    phase, reached = trial.phase, None
    if isinstance(phase, Pruned) and (series := trial.metrics.get(study.spec.objectives[0].name)):
        reached = stopped_at(study, trial.number) or series.count, series.last
    return Past(
        trial.number,
        trial.memo,
        over=_is_over(trial),
        values=phase.values if isinstance(phase, Completed) else None,
        failed=isinstance(phase, Failed) and phase.own_fault,
        reached=reached,
    )


def _is_over(trial: Trial) -> bool:
    return not isinstance(trial.phase, Waiting | Running)
