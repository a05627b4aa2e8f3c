"""Reads a study, its trials and their curves from the daemon, for an export or a report."""

import time
from collections.abc import Iterator
from itertools import groupby

from msgspec import Struct

from hpctl import queries
from hpd.protocol import messages
from hpd.protocol.connection import answers, ask
from hpd.protocol.spec import StudySpec
from hpd.protocol.views import Curve, StudyView, TrialView

Point = tuple[int, float]  # a step and a value


class StudyData(Struct):
    study: StudyView
    spec: StudySpec
    trials: list[TrialView]
    read_at: float

    def values(self, trial: TrialView) -> list[float] | None:
        """Its result for each objective. A script's earlier search may have had other ones."""
        fits = trial.values is not None and len(trial.values) == len(self.study.metrics)
        return trial.values if fits else None


def read(study: str) -> StudyData:
    view = queries.study(study)
    spec = ask(messages.GetSpec(str(view.id)), messages.Spec).spec
    return StudyData(view, spec, queries.trials(view.id), time.time())


def curves(
    study: int, metric: str, trials: list[int] | None = None
) -> Iterator[tuple[int, Iterator[Point]]]:
    """Yields the number and the points of each trial that has reported the metric, in order.

    A study may have millions of reports, so they are fetched only as they are consumed. A trial's
    points must be read before the next trial is asked for.
    """
    pages = answers(messages.ListCurves(str(study), [metric], trials), messages.Curves)
    pieces = (piece for page in pages for piece in page.curves)
    for number, own_pieces in groupby(pieces, lambda piece: piece.trial):
        yield number, _points(own_pieces)


def _points(pieces: Iterator[Curve]) -> Iterator[Point]:
    """A report without a step comes one step after the report before it.

    If it is the very last, and follows one with a step, it is left out: it is the trial's result,
    such as an objective function returns.
    """
    last_step, last_had_step = 0, False
    possible_result: Point | None = None
    for piece in pieces:
        for step, value in zip(piece.steps, piece.values, strict=True):
            if possible_result:
                yield possible_result
                possible_result = None
            last_step = last_step + 1 if step is None else step
            if step is None and last_had_step:
                possible_result = last_step, value
            else:
                yield last_step, value
            last_had_step = step is not None
