"""Notices that an attempt's training has diverged, so that its broken model can't win."""

import math
import re

from hpd.model.attempt import Divergence
from hpd.model.metric_series import Series
from hpd.model.trial import Trial
from hpd.protocol.spec import Objective, StudySpec
from hpd.protocol.wire_structs import Report
from hpd.scheduler import metric_series

_LOSS = re.compile(r"loss$|^loss[/.]|loss_(step|epoch)$", re.IGNORECASE)
#: Such a value is carried over from earlier, and says nothing of the model as it is now.
_EARLIER = re.compile(r"(?<![a-z])(best|min|max|lowest|highest|prev|last)(?![a-z])", re.IGNORECASE)
_VALIDATION = re.compile(r"(?<![a-z])(e?val|dev)", re.IGNORECASE)
_TEST = re.compile(r"(?<![a-z])test", re.IGNORECASE)


def watch(spec: StudySpec, trial: Trial, report: Report) -> None:
    """Before the report is recorded."""
    attempt = trial.attempt
    losses = {
        name: value
        for name, value in report.values.items()
        if _LOSS.search(name) and not _EARLIER.search(f"{name} {report.origin.label}")
        if not (_TEST.search(f"{name} {report.origin.label}") and _is_validated(spec, trial))
    }
    if any(math.isfinite(value) and value != 0 for value in losses.values()):
        attempt.diverged = None
    elif attempt.diverged is None:
        for name, value in losses.items():
            known = metric_series.find(spec, trial, name, report.origin)
            is_always_nan = known is not None and math.isnan(known.low)  # an unused term, say
            if not math.isfinite(value) and not is_always_nan:
                earlier = [end for x in trial.metrics.values() for end in (x.low, x.high)]
                sign = f"{name} became {'NaN' if math.isnan(value) else 'infinite'}"
                attempt.diverged = Divergence(sign, earlier)
    elif not losses and _repeats_an_earlier_score(spec, report, attempt.diverged):
        attempt.diverged = None  # the script has gone back to the model that it had kept


def taints(objective: Objective, values: Series) -> bool:
    """Whether this value would be the broken model's, rather than that of an earlier one."""
    is_earlier = _EARLIER.search(f"{objective.name} {values.origin.label}")
    is_picked = metric_series.pick_of(objective, values) not in ("last", "mean")
    return not (is_earlier or is_picked) or math.isnan(metric_series.value_of(objective, values))


def _is_validated(spec: StudySpec, trial: Trial) -> bool:
    """Then a test set's loss says nothing of its value. That set may have no labels, say."""
    known = [(x.name, trial.metrics[x.name]) for x in spec.objectives if x.name in trial.metrics]
    return any(_VALIDATION.search(f"{name} {x.origin.label}") for name, x in known)


def _repeats_an_earlier_score(spec: StudySpec, report: Report, diverged: Divergence) -> bool:
    values = [report.values[x.name] for x in spec.objectives if x.name in report.values]
    return any(math.isclose(x, y, rel_tol=1e-3) for x in values for y in diverged.earlier)
