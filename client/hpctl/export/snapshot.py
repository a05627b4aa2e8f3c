"""Reads a study from the daemon, for an export or a report."""

import time

from msgspec import Struct

from hpd.protocol import messages
from hpd.protocol.connection import answers, ask, collect
from hpd.protocol.spec import StudySpec
from hpd.protocol.views import StudyView, TrialView

Points = list[tuple[int, float]]


class Snapshot(Struct):
    study: StudyView
    spec: StudySpec
    trials: list[TrialView]
    at: float

    def values(self, trial: TrialView) -> list[float] | None:
        """One for each objective. A script's earlier search may have had other objectives."""
        fits = trial.values is not None and len(trial.values) == len(self.study.metrics)
        return trial.values if fits else None


def take(study: str) -> Snapshot:
    (view,) = ask(messages.GetStudy(study), messages.Studies).studies
    spec = ask(messages.GetSpec(str(view.id)), messages.Spec).spec
    pages = collect(messages.ListTrials(str(view.id)), messages.Trials)
    return Snapshot(view, spec, [trial for page in pages for trial in page.trials], time.time())


def curves(
    study: int, names: list[str], trials: list[int] | None = None
) -> dict[str, dict[int, Points]]:
    """By metric, then by trial."""
    found: dict[str, dict[int, list[tuple[int | None, float]]]] = {name: {} for name in names}
    for page in answers(messages.ListCurves(str(study), names, trials), messages.Curves):
        for curve in page.curves:
            reports = found[curve.name].setdefault(curve.trial, [])
            reports += zip(curve.steps, curve.values, strict=True)
    return {name: {n: _points(x.pop(n)) for n in list(x)} for name, x in found.items()}


def _points(reports: list[tuple[int | None, float]]) -> Points:
    """A report that names no step comes one after the last."""
    if len(reports) > 1 and reports[-1][0] is None and reports[-2][0] is not None:
        reports = reports[:-1]  # that is the result, such as an objective returns
    points: Points = []
    for step, value in reports:
        following = points[-1][0] + 1 if points else 1
        points.append((following if step is None else step, value))
    return points
