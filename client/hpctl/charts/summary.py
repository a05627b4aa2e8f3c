"""What a report says in words and figures: the facts at its head, and the table of trials."""

import json
import shlex
import time
from collections import Counter
from typing import Any

from msgspec.structs import replace

from hpctl.api import frames
from hpctl.charts import timeline
from hpctl.charts.drawing import Json
from hpctl.charts.ranking import Standings
from hpctl.export.space import is_number
from hpctl.terminal import metric_columns, phrases
from hpd.protocol.params import leaves
from hpd.protocol.terminal_text import one_line
from hpd.protocol.units import counted, format_duration

Fields = list[tuple[str, str | None]]
_MOST_METRICS = 12
_MOST_REASONS = 5
_LONGEST = 300  # characters of a value


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))


def warnings(standings: Standings) -> list[str]:
    """What the reader must know before believing the rest."""
    study, found = standings.taken.study, []
    if timeline.is_simulated(standings.taken):
        found.append("These trials were given simulated cards, not real GPUs.")
    if not study.is_over:
        found.append(
            f"The study is not over. This is how it stood at {moment(standings.taken.at)}."
        )
    if not standings.trials:
        found.append("It has no trials, so there is nothing to draw.")
    elif study.is_over and study.best and [study.best.number] != standings.ranked[:1]:
        found.append(
            "Its script ran several searches. The best trial is of the last, but the charts "
            "show all, by the last one's objectives."
        )
    return found


def about_study(standings: Standings) -> Fields:
    taken = standings.taken
    counts = Counter[str](trial.state for trial in taken.trials)
    study = replace(taken.study, counts=counts)  # as of the same moment as the charts
    commit = study.git_commit and study.git_commit[:12] + ", with changes" * bool(study.git_dirty)
    return [
        ("trials", phrases.counts(study) or "none"),
        ("reason", study.reason),
        ("goal", ", ".join(f"{x.goal} {one_line(x.name)}" for x in study.metrics)),
        ("method", study.method if standings.dimensions else None),
        ("rounds", None if study.round is None else str(study.round)),
        ("submitted", moment(study.submitted)),
        ("took", format_duration(study.ended - study.submitted) if study.ended else None),
        ("command", " ".join(x if "${" in x else shlex.quote(x) for x in taken.spec.command)),
        ("commit", commit),
        ("folder", study.dir),
        *(("note", note) for note in study.notes),
    ]


def about_best(standings: Standings) -> tuple[str, Fields] | None:
    """A study of one trial that has no result shows that trial's last reports."""
    if best := standings.best:
        title = f"Best: trial {best.number}, {phrases.score(standings.taken.study, best)}"
        fields: Fields = [(".".join(path), _text(x)) for path, x in leaves(best.params)]
        more = standings.best_in_full
        title += " (a tie)" * bool(more and more.tied)
        return title, [
            ("tie", phrases.tie(more) if more else None),
            *fields,
            ("checkpoint", best.checkpoint),
            ("model", phrases.model(more) if more else None),
            ("folder", best.dir),
        ]
    if len(standings.trials) == 1 and (metrics := standings.taken.trials[0].metrics):
        return "Last reports", [(name, phrases.value(x)) for name, x in metrics.items()]
    return None


def failures(standings: Standings) -> Fields:
    groups: dict[str | None, list[int]] = {}
    for trial in standings.trials.values():
        if trial.state == "failed":
            groups.setdefault(phrases.first_line(trial.reason, _LONGEST), []).append(trial.number)
    ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
    fields: Fields = [
        (f"trial {first}" + f" and {len(more):,} more" * bool(more), reason)
        for reason, (first, *more) in ordered[:_MOST_REASONS]
    ]
    if others := sum(len(numbers) for _, numbers in ordered[_MOST_REASONS:]):
        fields.append((counted(others, "other"), "see the table of trials"))
    return fields


def table(standings: Standings) -> Json:
    """The page also takes what it shows under the pointer from this."""
    trials = standings.taken.trials
    columns: list[tuple[str, list[Any]]] = [
        ("trial", [x.number for x in trials]),
        ("state", [x.state for x in trials]),
    ]
    for at, objective in enumerate(standings.objectives):
        values = {n: x[at] for n, x in standings.values.items()}
        columns.append((objective.name, [values.get(x.number) for x in trials]))
    reported = list(dict.fromkeys(name for x in trials for name in x.metrics))
    for name in [x.name for x in standings.objectives] or reported[:_MOST_METRICS]:
        last = [None if x.values else metric_columns.so_far(x, name) for x in trials]
        columns.append((f"last {name}", last))
    for name in metric_columns.other_series(standings.objectives, trials)[:_MOST_METRICS]:
        columns.append((name, [metric_columns.so_far(x, name) for x in trials]))
    for dimension in standings.varying:
        shown = {n: "None" if x is None else x for n, x in dimension.values.items()}
        columns.append((dimension.name, [shown.get(x.number) for x in trials]))
    columns += [
        ("member", [x.member for x in trials]),
        ("parent", [phrases.parent(x) for x in trials]),
        ("last step", [x.step for x in trials]),
        ("seconds", [(took := frames.seconds(x)) and round(took, 2) for x in trials]),
        ("reason", [phrases.first_line(x.reason, _LONGEST) for x in trials]),
    ]
    columns = [x for x in columns if any(cell is not None for cell in x[1])]
    order = standings.ranked + [n for n in standings.trials if n not in standings.values]
    rows = {x.number: [_cell(cells[at]) for _, cells in columns] for at, x in enumerate(trials)}
    return {"header": [one_line(name) for name, _ in columns], "rows": [rows[n] for n in order]}


def _cell(value: object) -> object:
    return value if value is None or is_number(value) else _text(value)[:_LONGEST]


def _text(value: object) -> str:
    is_nested = isinstance(value, list | dict)
    return one_line(json.dumps(value, ensure_ascii=False) if is_nested else str(value)) or '""'
