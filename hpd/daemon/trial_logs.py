"""Serves a trial's output, and follows it as it grows."""

from collections.abc import AsyncIterator

from hpd.daemon.engine import Engine
from hpd.daemon.lookup import find_study, find_trial, refresh
from hpd.model.records import JOB, Paused, Running, Waiting
from hpd.protocol.errors import Refusal
from hpd.protocol.machine import AttemptId
from hpd.protocol.messages import GetLog, LogPlace, Output
from hpd.protocol.units import format_size
from hpd.scheduler.state import Study
from hpd.trial.logfile import read_log

_CHUNK = 2**18


async def serve_log(engine: Engine, request: GetLog) -> AsyncIterator[Output]:
    study = find_study(engine, request)
    number = request.resume.trial if request.resume else request.trial
    if number is None and study.progress.intercepts:
        number = JOB
    if number == JOB:
        await engine.until(lambda: not request.follow or _has_begun(study))
        if not _has_begun(study) or engine.db.trial(study.id, JOB) is None:
            return
    elif number is None:
        if request.follow:
            await engine.until(lambda: _has_begun(study))
            study = refresh(engine, study)
        if not study.progress.made:
            return
        number = max(study.running, default=None)
        if number is None:  # the newest may not have started
            unstarted = study.progress.made > 1 and study.progress.made - 1 in study.waiting
            number = study.progress.made - 1 - unstarted
    trial = engine.db.trial(study.id, JOB) if number == JOB else find_trial(engine, study, number)
    assert trial is not None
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
        # Looked up before the log is read, so that its last words are not missed.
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
        elif isinstance(trial.phase, Waiting | Running | Paused):
            await changed.wait()
        else:
            return


def _has_begun(study: Study) -> bool:
    return bool(study.progress.made or study.progress.driver or study.progress.end)
