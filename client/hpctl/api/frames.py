"""Lays a study's trials out in columns, for a DataFrame or CSV."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hpd.protocol.params import leaves
from hpd.protocol.spec import Objective
from hpd.protocol.views import TrialView

if TYPE_CHECKING:
    import pandas


def of_trials(objectives: Sequence[Objective], trials: Sequence[TrialView]) -> "pandas.DataFrame":
    try:
        import pandas
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"A DataFrame needs pandas ({error}). Install it: {sys.executable} -m pip install "
            "pandas. Or use trials(), which needs nothing.",
            name="pandas",
        ) from None
    index = pandas.Index([trial.number for trial in trials], name="trial", dtype="int64")
    series = {
        name: pandas.Series(cells, index=index, dtype=dtype)
        for name, (cells, dtype) in columns(objectives, trials).items()
    }
    return pandas.DataFrame(series, index=index)


def columns(
    objectives: Sequence[Objective], trials: Sequence[TrialView]
) -> dict[str, tuple[list[Any], str | None]]:
    """Each column's cells and dtype, in order."""
    last: dict[str, tuple[list[Any], str | None]] = {
        "step": ([trial.step for trial in trials], "Int64"),
        "seconds": ([seconds(trial) for trial in trials], "float64"),
        "reason": ([trial.reason for trial in trials], None),
        "checkpoint": ([trial.checkpoint for trial in trials], None),
        "dir": ([trial.dir for trial in trials], None),
    }
    found: dict[str, tuple[list[Any], str | None]] = {
        "state": ([trial.state for trial in trials], None)
    }
    if any(trial.member is not None for trial in trials):
        found["member"] = [x.member for x in trials], "Int64"
        found["parent"] = [x.parent and x.parent.trial for x in trials], "Int64"
        found["parent_step"] = [x.parent and x.parent.step for x in trials], "Int64"

    def add(prefix: str, name: str, cells: list[Any], dtype: str | None) -> None:
        while name in found or name in last or name == "trial":
            name = f"{prefix}.{name}"
        found[name] = cells, dtype

    for at, objective in enumerate(objectives):
        values = [x.values[at] if x.values and at < len(x.values) else None for x in trials]
        add("values", objective.name, values, "float64")
    params = [dict(leaves(trial.params)) for trial in trials]
    for path in dict.fromkeys(path for row in params for path in row):
        cells = [row.get(path) for row in params]
        add("params", ".".join(path), cells, _dtype(cells))
    # Always prefixed, as a Trainer reports `learning_rate`, which is also the commonest parameter.
    for name in dict.fromkeys(name for trial in trials for name in trial.metrics):
        add("metrics", f"metrics.{name}", [x.metrics.get(name) for x in trials], "float64")
    return found | last


def _dtype(cells: list[Any]) -> str | None:
    """Left to itself, pandas turns whole numbers into floats where one is missing."""
    given = [cell for cell in cells if cell is not None]
    has_gaps = 0 < len(given) < len(cells)
    return "Int64" if has_gaps and all(type(x) is int and x < 2**63 for x in given) else None


def seconds(trial: TrialView) -> float | None:
    spans = [x.ended - x.started for x in trial.attempts if x.started and x.ended]
    return sum(spans) if spans else None
