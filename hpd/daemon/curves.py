"""Serves a study's reports, in pages that are small enough not to hold up anything else."""

from collections.abc import Iterator
from itertools import chain

from hpd.daemon.engine import Engine
from hpd.daemon.lookup import trial_pages
from hpd.model.study import Study
from hpd.model.trial import JOB, Trial
from hpd.protocol.views import Curve

_PAGE = 10_000  # points


def pages(
    engine: Engine, study: Study, names: list[str] | None, numbers: list[int] | None
) -> Iterator[list[Curve]]:
    page, size = [], 0
    for trial in _trials(engine, study, numbers):
        for name in trial.metrics if names is None else names:
            points = engine.db.reports(study.id, trial.number, name)
            for at in range(0, len(points), _PAGE):
                steps, values = zip(*points[at : at + _PAGE], strict=True)
                page.append(Curve(trial.shown_number, name, list(steps), list(values)))
                size += len(values) + 10
                if size >= _PAGE:
                    yield page
                    page, size = [], 0
    yield page


def _trials(engine: Engine, study: Study, numbers: list[int] | None) -> Iterator[Trial]:
    if numbers is None:
        return chain.from_iterable(trial_pages(engine, study))
    wanted = {x for x in numbers if 0 <= x < study.record.created}
    if 0 in wanted and not study.controller:
        wanted.add(JOB)  # which is shown as trial 0
    return filter(None, (engine.db.trial(study.id, x) for x in sorted(wanted)))
