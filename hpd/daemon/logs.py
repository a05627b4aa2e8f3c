"""Serves a trial's output, and follows it as it grows."""

from collections.abc import AsyncIterator

from hpd.core.records import Running, Waiting
from hpd.daemon.engine import Engine
from hpd.daemon.lookup import find_study, find_trial, refresh
from hpd.protocol.errors import Refusal
from hpd.protocol.machine import AttemptId
from hpd.protocol.messages import GetLog, LogPlace, Output
from hpd.protocol.units import format_size
from hpd.trial.logfile import read_log

_CHUNK = 2**18


async def serve_log(engine: Engine, request: GetLog) -> AsyncIterator[Output]:
    study = find_study(engine, request.study)
    number = request.resume.trial if request.resume else request.trial
    if number is None:
        if request.follow:
            await engine.until(lambda: bool(study.progress.made or study.progress.end))
            study = refresh(engine, study)
        if not study.progress.made:
            return
        number = max(study.running, default=None)
        if number is None:  # the newest may not have started
            unstarted = study.progress.made > 1 and study.progress.made - 1 in study.waiting
            number = study.progress.made - 1 - unstarted
    trial = find_trial(engine, study, number)
    attempts = len(trial.attempts)
    if request.attempt is not None and not 0 <= request.attempt < attempts:
        raise Refusal(f"Trial {number} has had {attempts} attempts, numbered from 0.")
    attempt = max(attempts - 1, 0) if request.attempt is None else request.attempt
    offset = 0
    if request.resume:
        attempt, offset = request.resume.attempt, max(request.resume.offset, 0)

    def output(data: bytes) -> Output:
        return Output(data, LogPlace(trial.number, attempt, offset))

    yield output(b"")
    while True:
        changed = engine.next_change()
        # Looked up before the log is read, so that its last words are not missed.
        trial = find_trial(engine, refresh(engine, study), number)
        path = engine.folders.log(AttemptId(study.id, number, attempt))
        while (found := read_log(path, offset, _CHUNK))[1]:
            start, data = found
            gap = f"\n[hpd: {format_size(start - offset)} of output left out]\n" * (start > offset)
            offset = start + len(data)
            yield output(gap.encode() + data)
        has_successor = attempt < len(trial.attempts) - 1
        if not request.follow or (has_successor and request.attempt is not None):
            return
        if has_successor:
            attempt, offset = attempt + 1, 0
            yield output(f"\n[hpd: attempt {attempt}]\n".encode())
        elif isinstance(trial.phase, Waiting | Running):
            await changed.wait()
        else:
            return
