"""Answers the scheduler's calls for parameters. A worker runs only while some study needs it."""

import contextlib
import logging
import os
import shlex
import sys
from collections.abc import Callable
from importlib import invalidate_caches
from importlib.util import find_spec

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream
from msgspec import Struct

from hpd.model.actions import StartSampler, Suggest
from hpd.model.events import SamplerFailed, Suggested
from hpd.model.phase import Completed, Failed, Live, Pruned
from hpd.model.trial import Trial
from hpd.protocol import async_framing, framing
from hpd.protocol.errors import Refusal
from hpd.protocol.spec import Method, StudySpec
from hpd.samplers.messages import Ask, Close, Learn, Open, Past

log = logging.getLogger(__name__)

#: Gives a page of a study's trials, from a number on.
History = Callable[[int, int], list[Trial]]
Answer = Suggested | SamplerFailed

#: From so many trials on, a study's suggestions take long enough to hold up those of others.
_LONG = 500
#: So many such studies, and those of `gp`, get a process each. More of them take turns in these.
_MOST_SLOW_WORKERS = 4
_PACKAGES = {"gp": ["scipy", "torch"], "qmc": ["scipy"], "cmaes": ["cmaes"]}
_KEEPS_DYING = "its process keeps dying. See hpd.log in the daemon's home"


def check_installed(method: Method) -> None:
    invalidate_caches()  # it may have been installed since the last refusal
    missing = [name for name in _PACKAGES.get(method, []) if find_spec(name) is None]
    if missing:
        raise Refusal(
            f"method: {method} needs {' and '.join(missing)} in the daemon's environment. "
            f"Install with: {shlex.join([sys.executable, '-m', 'pip', 'install', *missing])}"
        )


class Samplers:
    def __init__(self, history: History) -> None:
        self._shared = _Worker(history)
        self._slow = [_Worker(history) for _ in range(_MOST_SLOW_WORKERS)]
        self._workers: dict[int, _Worker] = {}  # by study

    async def start(self, request: StartSampler) -> None:
        worker = await self._worker_for(request.study, request.spec, 0)
        await worker.warm_up()

    async def suggest(self, request: Suggest) -> Answer:
        worker = await self._worker_for(request.study, request.spec, request.number)
        return await worker.ask(request)

    def tell(self, trial: Trial) -> None:
        if worker := self._workers.get(trial.study):
            worker.tell(trial)

    async def retire(self, study: int) -> None:
        if worker := self._workers.pop(study, None):
            await worker.close(study)

    async def aclose(self) -> None:
        for worker in (self._shared, *self._slow):
            await worker.stop()

    async def _worker_for(self, study: int, spec: StudySpec, number: int) -> "_Worker":
        has_company = bool(self._shared.studies - {study})
        is_slow = spec.method == "gp" or (number >= _LONG and has_company)
        if is_slow and self._workers.get(study) is self._shared:
            await self.retire(study)
        if study not in self._workers:
            worker = min(self._slow, key=lambda x: len(x.studies)) if is_slow else self._shared
            self._workers[study] = worker
            worker.studies.add(study)
        return self._workers[study]


class _Copy(Struct):
    """How far a worker's copy of a study lags behind."""

    known: int = 0
    running: set[int] = set()
    news: list[Trial] = []
    stale: bool = False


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
        elif not isinstance(trial.phase, Live):
            copy.running.remove(trial.number)
            copy.news.append(trial)

    async def warm_up(self) -> None:
        if self._process is None and not self._lock.locked():
            async with self._lock:
                with contextlib.suppress(OSError):  # `ask` tries again
                    await self._start()

    async def ask(self, request: Suggest) -> Answer:
        deaths = 0
        while deaths < 2:  # a worker that was killed is simply replaced
            async with self._lock:  # for one page of history at a time, so others get their turns
                try:
                    if await self._catch_up(request):
                        return await self._ask(request)
                except (*async_framing.GONE, anyio.ClosedResourceError, ValueError) as error:
                    log.warning("the sampler's process went away: %r", error)
                    deaths += 1
                    await self.stop()
        return SamplerFailed(request.study, _KEEPS_DYING)

    async def close(self, study: int) -> None:
        self.studies.discard(study)
        async with self._lock:
            self._copies.pop(study, None)
            with contextlib.suppress(*async_framing.GONE, anyio.ClosedResourceError):
                await self._send(Close(study))  # if it has died, the next `ask` replaces it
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

    async def _catch_up(self, request: Suggest) -> bool:
        """Sends a page of what the worker lacks, and says whether that was all."""
        await self._start()
        study, spec, number = request.study, request.spec, request.number
        copy = self._copies.get(study)
        # It knows one trial too many if the scheduler had no more use for the last suggestion.
        if copy is None or copy.stale or copy.known > number:
            copy = self._copies[study] = _Copy()
            await self._send(Open(study, spec, request.memo))
        if copy.known < number:
            page = [past_of(spec, trial) for trial in self._history(study, copy.known)]
            copy.known += len(page)
            copy.running |= {past.number for past in page if not past.over}
            await self._send(Learn(study, page))
        return copy.known == number

    async def _ask(self, request: Suggest) -> Answer:
        study, spec = request.study, request.spec
        copy = self._copies[study]
        news, copy.news = [past_of(spec, trial) for trial in copy.news], []
        await self._send(Learn(study, news), Ask(study))
        assert self._process is not None
        assert self._process.stdout is not None
        output = BufferedByteReceiveStream(self._process.stdout)
        answer: Answer = await async_framing.receive(output, Answer)
        copy.running.add(copy.known)
        copy.known += 1
        return answer

    async def _send(self, *messages: Open | Learn | Close | Ask) -> None:
        if self._process is not None and self._process.stdin is not None:
            await self._process.stdin.send(b"".join(map(framing.encode, messages)))


def past_of(spec: StudySpec, trial: Trial) -> Past:
    phase, reached = trial.phase, None
    if isinstance(phase, Pruned) and (series := trial.metrics.get(spec.objectives[0].name)):
        reached = phase.progress or series.count, series.last
    return Past(
        trial.number,
        trial.memo,
        over=not isinstance(phase, Live),
        values=phase.values if isinstance(phase, Completed) else None,
        failed=isinstance(phase, Failed) and phase.own_fault,
        reached=reached,
    )
