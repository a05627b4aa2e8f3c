"""Finds the study or trial that a request names."""

from difflib import get_close_matches

from hpd.core.records import JOB, Trial
from hpd.core.state import Study
from hpd.daemon.engine import Engine
from hpd.protocol.errors import Refusal


def find_study(engine: Engine, reference: str) -> Study:
    engine.settle()
    is_id = reference.isdecimal() and len(reference) < 19
    study = (engine.db.study(int(reference)) if is_id else None) or engine.db.study_named(reference)
    if study is None:
        close = get_close_matches(reference[:200], engine.db.names(), 1)
        hint = f"Did you mean {close[0]!r}?" if close else "`hpctl ls` lists them."
        raise Refusal(f"There is no study {reference!r}. {hint}")
    return engine.state.studies.get(study.id, study)


def refresh(engine: Engine, study: Study) -> Study:
    """The same study, after time has passed."""
    engine.settle()
    found = engine.state.studies.get(study.id) or engine.db.study(study.id)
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
