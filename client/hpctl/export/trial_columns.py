"""Lays a study's trials out in columns, for a CSV file or a DataFrame."""

from collections.abc import Container, Sequence
from typing import Any

from hpd.protocol.params import leaves
from hpd.protocol.spec import Objective
from hpd.protocol.views import TrialView

#: The cells, and their pandas dtype if pandas would guess it wrong.
Column = tuple[list[Any], str | None]


def columns(objectives: Sequence[Objective], trials: Sequence[TrialView]) -> dict[str, Column]:
    found: dict[str, Column] = {"state": ([trial.state for trial in trials], None)}
    if any(trial.member is not None for trial in trials):
        found["member"] = [x.member for x in trials], "Int64"
        found["parent"] = [x.parent and x.parent.trial for x in trials], "Int64"
        found["parent_step"] = [x.parent and x.parent.step for x in trials], "Int64"
    last: dict[str, Column] = {
        "step": ([trial.step for trial in trials], "Int64"),
        "seconds": ([seconds(trial) for trial in trials], "float64"),
        "reason": ([trial.reason for trial in trials], None),
        "checkpoint": ([trial.checkpoint for trial in trials], None),
        "dir": ([trial.dir for trial in trials], None),
    }

    def add(prefix: str, name: str, cells: list[Any], dtype: str | None) -> None:
        found[unused_name(name, prefix, {"trial", *found, *last})] = cells, dtype

    for i, objective in enumerate(objectives):
        values = [x.values[i] if x.values and i < len(x.values) else None for x in trials]
        add("values", objective.name, values, "float64")
    for name, cells in of_params([trial.params for trial in trials]):
        add("params", name, cells, _dtype(cells))
    # Metrics always have a prefix, as a Trainer reports `learning_rate`, the commonest parameter.
    for name in dict.fromkeys(name for trial in trials for name in trial.metrics):
        add("metrics", f"metrics.{name}", [x.metrics.get(name) for x in trials], "float64")
    return found | last


def of_params(params: Sequence[dict[str, Any]]) -> list[tuple[str, list[Any]]]:
    rows = [dict(leaves(x)) for x in params]
    paths = dict.fromkeys(path for row in rows for path in row)
    return [(".".join(path), [row.get(path) for row in rows]) for path in paths]


def unused_name(name: str, prefix: str, used: Container[str]) -> str:
    while name in used:
        name = f"{prefix}.{name}"
    return name


def seconds(trial: TrialView, now: float | None = None) -> float | None:
    """The time that its attempts took. A running one counts only if `now` is given."""
    spans = [end - x.started for x in trial.attempts if x.started and (end := x.ended or now)]
    return sum(spans) if spans else None


def _dtype(cells: list[Any]) -> str | None:
    """Left to itself, pandas turns whole numbers into floats where one is missing."""
    given = [cell for cell in cells if cell is not None]
    has_gaps = 0 < len(given) < len(cells)
    return "Int64" if has_gaps and all(type(x) is int and x < 2**63 for x in given) else None
