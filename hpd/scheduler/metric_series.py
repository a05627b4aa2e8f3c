"""Files a trial's reports in series, and says which series and which value are the objective's.

The series with the best claim to a metric is kept under the metric's own name, so that ranking,
pruning, checkpoints and charts need know nothing of origins. The others are `NAME [LABEL]`.
"""

import math

from msgspec.structs import replace

from hpd.model.actions import DropReports, RenameReports
from hpd.model.metric_series import Series
from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.protocol.spec import Objective, StudySpec
from hpd.protocol.wire_structs import Origin, Pick, Report, Summary
from hpd.scheduler import transitions
from hpd.trial.constants import CLAIMS, LOGGED, QUALIFIED, base_name

_UNLABELLED = {CLAIMS["reported"]: "training 1", CLAIMS["logged"]: "run 1"}


def full_name(name: str, origin: Origin) -> str:
    return f"{name} [{origin.label or _UNLABELLED.get(origin.claim, 'printed')}]"


def cost(objective: Objective, value: float) -> float:
    """Lower is better, and NaN is worst."""
    return math.inf if math.isnan(value) else objective.sign * value


def record(study: Study, trial: Trial, report: Report) -> Report:
    """Gives the report back with its series' names."""
    attempt, values = trial.attempt, {}
    if report.step is not None and not is_aside(study.spec, trial, report):
        trial.step = report.step
    for name, value in report.values.items():
        key, holder = _key(study.spec, trial, name, report.origin), trial.metrics.get(name)
        if key == name and holder and holder.origin != report.origin:
            displaced = full_name(name, holder.origin)
            trial.metrics[displaced] = trial.metrics.pop(name)
            renaming = RenameReports(trial.attempt_id, name, displaced, attempt.resumed)
            transitions.emit(study, renaming)
        new = Series(value, math.nan, math.nan, origin=report.origin)
        series = trial.metrics.setdefault(key, new)
        series.last, series.count, series.total = value, series.count + 1, series.total + value
        series.step, values[key] = report.step, value
        if isinstance(series.pick, float):
            series.pick = "last"
        if attempt.diverged is None and not math.isnan(value):
            # With the value first, it takes the place of a NaN.
            series.low, series.high = min(value, series.low), max(value, series.high)
    return replace(report, values=values)


def find(spec: StudySpec, trial: Trial, name: str, origin: Origin) -> Series | None:
    series = trial.metrics.get(_key(spec, trial, name, origin))
    return series if series and series.origin == origin else None


def summarize(spec: StudySpec, trial: Trial, summary: Summary) -> None:
    for name, pick in summary.picks.items():
        series = find(spec, trial, name, summary.origin)
        if series and (not summary.if_better or _is_better(spec, name, series, pick)):
            series.pick, series.is_saved = pick, summary.is_saved


def _is_better(spec: StudySpec, name: str, series: Series, pick: Pick) -> bool:
    now = series.last if series.pick == "last" else series.pick
    if not isinstance(now, float) or not isinstance(pick, float) or pick == now:
        return False
    signs = {x.sign for x in spec.objectives if base_name(x.name) == name}
    return math.isnan(now) or signs == {1 if pick < now else -1}


def retract(study: Study, trial: Trial, name: str, origin: Origin | None) -> None:
    """What the attempt has given under this name no longer counts. What it inherited does."""
    attempt, metrics = trial.attempt, trial.metrics
    inherited = trial.resume.metrics if trial.resume and attempt.resumed else {}
    for key, series in of_metric(metrics, name).items():
        if origin in (None, series.origin):
            del metrics[key]
            transitions.emit(study, DropReports(trial.attempt_id, key))
    for key, series in of_metric(inherited, name).items():
        if origin in (None, series.origin):
            metrics[key if key not in metrics else full_name(name, series.origin)] = replace(series)
    named = {objective.name for objective in study.spec.objectives}
    left = [key for key in of_metric(metrics, name) if key not in named]
    if left and origin and name not in metrics:
        heir = max(left, key=lambda key: metrics[key].origin.claim)
        metrics[name] = metrics.pop(heir)
        transitions.emit(study, RenameReports(trial.attempt_id, heir, name, attempt.resumed))


def is_aside(spec: StudySpec, trial: Trial, report: Report) -> bool:
    """Whether it is one of a logger's other figures, whose steps may count anything."""
    if report.origin.claim not in LOGGED:
        return False
    names = [objective.name for objective in spec.objectives]
    has_own_steps = trial.checkpoint or any(name in trial.metrics for name in names)
    return bool(has_own_steps) and report.values.keys().isdisjoint(names)


def of_metric(metrics: dict[str, Series], name: str) -> dict[str, Series]:
    return {key: x for key, x in metrics.items() if key in (name, full_name(name, x.origin))}


def best_claimed(metrics: dict[str, Series], name: str) -> list[Series]:
    """The series that share the best claim. With more than one, the metric is ambiguous."""
    claim = metrics[name].origin.claim
    return [x for x in of_metric(metrics, name).values() if x.origin.claim == claim]


def tier(origin: Origin) -> int:
    """Series of different trials can be compared if this is the same for them."""
    if origin.claim == CLAIMS["summary"]:
        return origin.claim
    return min((origin.claim + QUALIFIED) // 10 * 10, CLAIMS["logged"])


def pick_of(objective: Objective, series: Series) -> Pick:
    if objective.summary == "best":
        return "min" if objective.goal == "minimize" else "max"
    return series.pick


def value_of(objective: Objective, series: Series) -> float:
    pick = pick_of(objective, series)
    if isinstance(pick, float):
        return pick
    mean = series.total / max(series.count, 1)
    return {"last": series.last, "min": series.low, "max": series.high, "mean": mean}[pick]


def _key(spec: StudySpec, trial: Trial, name: str, origin: Origin) -> str:
    full, holder = full_name(name, origin), trial.metrics.get(name)
    if any(objective.name == full for objective in spec.objectives):
        return full
    if holder is None or holder.origin == origin or holder.origin.claim < origin.claim:
        return name
    return full
