"""Finds the study or trial that a request names."""

from hpd.core.records import JOB, Trial
from hpd.core.state import Study
from hpd.daemon.engine import Engine
from hpd.protocol.errors import Refusal


def find_study(engine: Engine, reference: str) -> Study:
    engine.settle()
    is_id = reference.isdecimal() and len(reference) < 19
    study = _by_id(engine, int(reference)) if is_id else None
    if study is None and (id := engine.db.id_named(reference)) is not None:
        study = _by_id(engine, id)
    if study is None:
        from difflib import get_close_matches  # which would slow the daemon's start

        close = get_close_matches(reference[:200], engine.db.names(), 1)
        hint = f"Did you mean {close[0]!r}?" if close else "`hpctl ls` lists them."
        raise Refusal(f"There is no study {reference!r}. {hint}")
    return study


def _by_id(engine: Engine, id: int) -> Study | None:
    return engine.state.studies.get(id) or engine.db.study(id)


def refresh(engine: Engine, study: Study) -> Study:
    """The same study, after time has passed."""
    engine.settle()
    found = _by_id(engine, study.id)
    if found is None:
        raise Refusal(f"Study {study.id} has been removed.")
    return found


def find_trial(engine: Engine, study: Study, number: int) -> Trial:
    made = study.progress.made
    is_job = study.progress.intercepts and not study.progress.driver and number == 0
    trial = engine.db.trial(study.id, JOB if is_job else number) if 0 <= number < made else None
    if trial is None:
        have = f"Its trials go from 0 to {made - 1}." if made else "None has been made yet."
        raise Refusal(f"{study.spec.name} has no trial {number}. {have}")
    return trial
