"""Serves a trial's output, and follows it as it grows."""

from collections.abc import AsyncIterator

from hpd.daemon.engine import Engine
from hpd.daemon.lookup import find_study, find_trial, refresh
from hpd.model.phase import Live
from hpd.model.study import Study
from hpd.model.trial import JOB, Trial
from hpd.protocol.errors import Refusal
from hpd.protocol.hardware import AttemptId
from hpd.protocol.messages import GetLog, LogPlace, Output
from hpd.protocol.units import format_size
from hpd.sources.job import Job
from hpd.sources.script import Script
from hpd.trial.logfile import read_log

_CHUNK = 2**18


async def serve_log(engine: Engine, request: GetLog) -> AsyncIterator[Output]:
    study = find_study(engine, request)
    if (trial := await _choose_trial(engine, study, request)) is None:
        return
    stored_as = trial.number
    attempts = len(trial.attempts)
    if request.attempt is not None and not 0 <= request.attempt < attempts:
        raise Refusal(f"It has had {attempts} attempts, numbered from 0.")
    attempt = max(attempts - 1, 0) if request.attempt is None else request.attempt
    offset = 0
    if request.resume:
        attempt, offset = request.resume.attempt, max(request.resume.offset, 0)

    def output(data: bytes) -> Output:
        return Output(data, LogPlace(stored_as, attempt, offset))

    yield output(b"")
    while True:
        changed = engine.next_change()
        # Looked up before the log is read, so that the end of its output is not missed.
        trial = engine.db.trial(refresh(engine, study).id, stored_as) or trial
        path = engine.folders.log(AttemptId(study.id, stored_as, attempt))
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
        elif isinstance(trial.phase, Live):
            await changed.wait()
        else:
            return


async def _choose_trial(engine: Engine, study: Study, request: GetLog) -> Trial | None:
    """By default it is the study's script, or else the newest trial that has started."""
    number = request.resume.trial if request.resume else request.trial
    if number is not None and number != JOB:
        trial = find_trial(engine, study, number)
        return engine.db.trial(study.id, JOB) if trial.is_in_place else trial
    if request.follow:
        await engine.until(lambda: _has_begun(study))
        study = refresh(engine, study)
    if number == JOB or isinstance(study.source, Job | Script):
        return engine.db.trial(study.id, JOB) if _has_begun(study) else None
    if not study.record.created:
        return None
    newest = study.record.created - 1
    is_unstarted = newest > 0 and newest in study.waiting
    return find_trial(engine, study, max(study.running, default=newest - is_unstarted))


def _has_begun(study: Study) -> bool:
    return bool(study.record.created or study.controller or study.record.end)
