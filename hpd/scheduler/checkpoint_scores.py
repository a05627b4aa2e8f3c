"""Follows which checkpoint a trial resumes from, and what the model in each has scored."""

import math
from posixpath import basename, dirname

from msgspec.structs import replace

from hpd.model.checkpoint import LatestCheckpoint, ResumePoint, StoredCheckpoint
from hpd.model.metric_series import Series
from hpd.model.phase import Completed
from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.protocol.wire_structs import Checkpoint, Origin, Report, Summary
from hpd.scheduler import transitions
from hpd.scheduler.metric_series import pick_of
from hpd.trial.constants import LIGHTNING_FILE, LIGHTNING_FOLDER, base_name


def take_checkpoint(study: Study, trial: Trial, entry: Checkpoint) -> None:
    trial.checkpoint = entry.path
    if entry.step is None:
        return  # it only names an earlier one as the trial's
    if entry.is_ours:
        trial.step = max(trial.step or 0, entry.step)
    if entry.resumable:
        set_resume_point(trial, entry.path, entry.step)
    trial.needed_checkpoint = entry.needed
    _set_latest(study, trial, entry.path, entry.step, entry.origin)
    if entry.scores is not None and study.spec.objectives:
        assert trial.latest is not None
        scores, name = _objective_series(study, trial), base_name(study.spec.objectives[0].name)
        is_its_own = scores is None or _may_score(trial.latest, scores)
        trial.latest.value = entry.scores.get(name, math.nan) if is_its_own else math.nan


def set_resume_point(trial: Trial, path: str, step: int) -> None:
    metrics = {name: replace(x) for name, x in trial.metrics.items()}
    trial.resume = ResumePoint(path, step, metrics, trial.attempt.lease.node, trial.attempt.number)


def take_report(study: Study, trial: Trial, report: Report) -> None:
    """A script may save first, and then report on what it has saved."""
    resume, latest = trial.resume, trial.latest
    if resume and report.step == resume.step and trial.checkpoint == resume.path:
        set_resume_point(trial, resume.path, resume.step)
    if latest is None or not latest.is_current:
        return
    if report.step not in (None, latest.step):
        latest.is_current = False
        return
    scores = _objective_series(study, trial)
    if scores is None or study.spec.objectives[0].name not in report.values:
        return
    is_awaited = report.step is not None or math.isnan(latest.value)
    if is_awaited and _may_score(latest, scores):
        latest.value, latest.reports = scores.last, scores.count
        if stored := study.outputs.checkpoints_of(trial.number).get(latest.path):
            stored.value = latest.value
            transitions.save_outputs(study, trial.number)


def take_summary(study: Study, trial: Trial, summary: Summary) -> None:
    if summary.weights == "changed" and trial.latest:
        trial.latest.is_current = False
    elif summary.weights == "restored" and trial.checkpoint:
        # The model is that of an earlier checkpoint again, so what is reported next is its score.
        scores = _objective_series(study, trial)
        value = scores.pick if scores and isinstance(scores.pick, float) else math.nan
        trial.latest = LatestCheckpoint(trial.checkpoint, trial.step, summary.origin, value)


def take_resume(study: Study, trial: Trial, resume: ResumePoint) -> None:
    if trial.latest and trial.latest.path == resume.path:
        trial.latest.is_current = True
    else:
        _set_latest(study, trial, resume.path, resume.step, Origin())


def choose_final(study: Study, trial: Trial) -> None:
    """A completed trial's checkpoint is the last one whose model scored the trial's value."""
    if not (isinstance(trial.phase, Completed) and trial.phase.values and trial.checkpoint):
        return
    own = study.outputs.checkpoints_of(trial.number)
    values = {path: x.value for path, x in own.items()}
    if trial.latest:
        values.pop(trial.latest.path, None)
        values[trial.latest.path] = trial.latest.value
    scored = [path for path, value in values.items() if value == trial.phase.values[0]]
    scored.sort(key=is_for_resuming, reverse=True)  # the script's own file is the one to keep
    trial.is_checkpoint_scored = bool(scored)
    trial.checkpoint = scored[-1] if scored else best_of(study, trial, own) or trial.checkpoint


def scored_checkpoint(trial: Trial) -> str | None:
    """The checkpoint to show: beside a value, only one whose model scored it."""
    is_scored = trial.is_checkpoint_scored or not isinstance(trial.phase, Completed)
    if is_scored and trial.checkpoint and is_for_resuming(trial.checkpoint):
        return f"{trial.checkpoint}/{LIGHTNING_FILE}"
    return trial.checkpoint if is_scored else None


def is_for_resuming(path: str) -> bool:
    """Whether hpd has saved it for a Lightning fit, whose script has files of its own."""
    return basename(dirname(path)) == LIGHTNING_FOLDER


def best_of(study: Study, trial: Trial, checkpoints: dict[str, StoredCheckpoint]) -> str | None:
    """None unless the trial's value is its best report."""
    scores = _objective_series(study, trial)
    if scores is None or pick_of(study.spec.objectives[0], scores) not in ("min", "max"):
        return None
    sign = study.spec.objectives[0].sign
    costs = {path: sign * x.value for path, x in checkpoints.items() if not math.isnan(x.value)}
    return min(costs, key=costs.__getitem__, default=None)


def _set_latest(study: Study, trial: Trial, path: str, step: int, origin: Origin) -> None:
    """Gives a new checkpoint the objective's last value, if that was of the same model."""
    scores = _objective_series(study, trial)
    latest = LatestCheckpoint(path, step, origin)
    latest.reports = trial.latest.reports if trial.latest else 0
    if scores and _may_score(latest, scores):
        # Without steps, only the order tells: a report counts for one checkpoint.
        is_unclaimed = scores.count != latest.reports
        if is_unclaimed if scores.step is None else scores.step >= step:
            latest.value, latest.reports = scores.last, scores.count
    trial.latest = latest


def _may_score(checkpoint: LatestCheckpoint, scores: Series) -> bool:
    """Of several trainings, each scores only its own checkpoints."""
    if scores.origin.claim < checkpoint.origin.claim:
        return not checkpoint.origin.label
    return scores.origin == checkpoint.origin


def _objective_series(study: Study, trial: Trial) -> Series | None:
    return trial.metrics.get(study.spec.objectives[0].name) if study.spec.objectives else None
