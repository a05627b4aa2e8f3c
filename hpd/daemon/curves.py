"""Serves a study's reports, in pages that are small enough not to hold up anything else."""

from collections.abc import Iterator
from itertools import islice

from hpd.core.records import JOB, Trial
from hpd.core.state import Study
from hpd.daemon.engine import Engine
from hpd.protocol.views import Curve

_PAGE = 10_000  # points


def pages(engine: Engine, study: Study, names: list[str] | None) -> Iterator[list[Curve]]:
    page, size = [], 0
    number = 0 if study.progress.driver else JOB
    while trials := engine.db.trials_from(study.id, number):
        number = trials[-1].number + 1
        for trial in trials:
            for curve in _pieces(engine, trial, names):
                page.append(curve)
                size += len(curve.values) + 10
                if size >= _PAGE:
                    yield page
                    page, size = [], 0
    yield page


def _pieces(engine: Engine, trial: Trial, names: list[str] | None) -> Iterator[Curve]:
    for name in trial.metrics if names is None else names:
        points = iter(engine.db.reports(trial.study, trial.number, name))
        while piece := list(islice(points, _PAGE)):
            steps, values = zip(*piece, strict=True)
            yield Curve(trial.shown_number, name, list(steps), list(values))
