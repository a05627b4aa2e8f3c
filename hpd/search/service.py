"""Answers the scheduler's calls for parameters. A worker runs only while some study needs it."""

import logging
import os
import sys
from collections.abc import Callable

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from hpd.core.admission import varies
from hpd.core.events import SamplerFailed, Suggested
from hpd.core.records import Completed, Failed, Pruned, Running, Trial, Waiting
from hpd.core.state import Study
from hpd.protocol import framing, streams
from hpd.protocol.space import grid_point
from hpd.search import pbt
from hpd.search.messages import Ask, Close, Failure, Learn, Open, Past, Suggestion

log = logging.getLogger(__name__)

#: Gives a page of a study's trials, from a number on.
History = Callable[[int, int], list[Trial]]


def needs_sampler(study: Study) -> bool:
    return study.spec.method not in ("grid", "pbt") and varies(study.spec)


def next_point(study: Study, number: int) -> Suggested:
    """For the other studies. Optuna's own grid would repeat points that are still running."""
    if study.spec.method == "pbt":
        return Suggested(study.id, pbt.founder(study.spec, number))
    return Suggested(study.id, grid_point(study.spec.parameters, number))


class Samplers:
    def __init__(self, history: History) -> None:
        # A GP can think for seconds, which the other methods should not wait for.
        self._gp, self._others = _Worker(history), _Worker(history)

    async def suggest(self, study: Study, number: int) -> Suggested | SamplerFailed:
        worker = self._gp if study.spec.method == "gp" else self._others
        match await worker.ask(study, number):
            case Suggestion(params, trial_memo, study_memo):
                return Suggested(study.id, params, trial_memo, study_memo)
            case Failure(error):
                return SamplerFailed(study.id, error)

    def tell(self, trial: Trial) -> None:
        for worker in (self._gp, self._others):
            worker.tell(trial)

    async def retire(self, study: int) -> None:
        for worker in (self._gp, self._others):
            await worker.close(study)

    async def aclose(self) -> None:
        for worker in (self._gp, self._others):
            await worker.stop()


class _Copy:
    """How far a worker's copy of a study lags behind."""

    def __init__(self) -> None:
        self.known = 0
        self.running: set[int] = set()
        self.news: list[Past] = []
        self.stale = False


class _Worker:
    def __init__(self, history: History) -> None:
        self._history = history
        self._lock = anyio.Lock()
        self._process: Process | None = None
        self._copies: dict[int, _Copy] = {}

    def tell(self, trial: Trial) -> None:
        copy, past = self._copies.get(trial.study), _past(trial)
        if copy is None or trial.number >= copy.known:
            return
        if trial.number not in copy.running:
            copy.stale = True  # a retry, and Optuna cannot reopen a trial
        elif past.over:
            copy.running.remove(trial.number)
            copy.news.append(past)

    async def ask(self, study: Study, number: int) -> Suggestion | Failure:
        async with self._lock:
            for _ in range(2):  # a worker that was killed is simply replaced
                try:
                    return await self._ask(study, number)
                except (*streams.GONE, anyio.ClosedResourceError, ValueError) as error:
                    log.warning("the sampler's process went away: %r", error)
                    await self.stop()
            return Failure("its process keeps dying. See hpd.log in the daemon's home")

    async def close(self, study: int) -> None:
        if study not in self._copies:
            return
        async with self._lock:
            self._copies.pop(study, None)
            try:
                await self._send(Close(study))
            except (*streams.GONE, anyio.ClosedResourceError):
                self._copies.clear()
            if not self._copies:
                await self.stop()

    async def stop(self) -> None:
        process, self._process = self._process, None
        self._copies.clear()
        if process is not None:
            with anyio.CancelScope(shield=True):
                if process.returncode is None:
                    process.kill()
                await process.aclose()

    async def _ask(self, study: Study, number: int) -> Suggestion | Failure:
        if self._process is None:
            # The cores and the cards are the trials'.
            env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            command = [sys.executable, "-P", "-m", "hpd.search.worker"]
            self._process = await anyio.open_process(command, stderr=None, env=env)
        copy = self._copies.get(study.id)
        # It knows one trial too many if the scheduler had no more use for the last suggestion.
        if copy is None or copy.stale or copy.known != number:
            copy = self._copies[study.id] = _Copy()
            await self._send(Open(study.id, study.spec, study.progress.memo))
            while copy.known < number:
                page = [_past(trial) for trial in self._history(study.id, copy.known)]
                copy.known += len(page)
                copy.running |= {past.number for past in page if not past.over}
                await self._send(Learn(study.id, page))
        news, copy.news = copy.news, []
        await self._send(Learn(study.id, news), Ask(study.id))
        assert self._process.stdout is not None
        answer: Suggestion | Failure = await streams.receive(
            BufferedByteReceiveStream(self._process.stdout), Suggestion | Failure
        )
        copy.known += 1
        copy.running.add(number)
        return answer

    async def _send(self, *messages: Open | Learn | Close | Ask) -> None:
        if self._process is not None and self._process.stdin is not None:
            await self._process.stdin.send(b"".join(map(framing.encode, messages)))


def _past(trial: Trial) -> Past:
    phase = trial.phase
    return Past(
        trial.number,
        trial.memo,
        over=not isinstance(phase, Waiting | Running),
        values=phase.values if isinstance(phase, Completed) else None,
        failed=isinstance(phase, Failed) and phase.own_fault,
        reached={name: (x.count, x.last) for name, x in trial.metrics.items()}
        if isinstance(phase, Pruned)
        else None,
    )
