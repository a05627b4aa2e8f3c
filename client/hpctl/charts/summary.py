"""What a report says in words and figures: the facts at its head, and the table of trials."""

import json
import shlex
import time
from collections import Counter
from typing import Any

from msgspec.structs import replace

from hpctl.charts import timeline
from hpctl.charts.figures import Json
from hpctl.charts.ranking import Ranking
from hpctl.export import trial_columns
from hpctl.export.distributions import is_number
from hpctl.terminal import metric_columns, phrases
from hpd.protocol.params import leaves
from hpd.protocol.terminal_text import one_line
from hpd.protocol.units import counted, format_duration

Fields = list[tuple[str, str | None]]
_MAX_METRICS = 12
_MAX_REASONS = 5
_MAX_TEXT_LENGTH = 300  # characters of a value


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def warnings(ranking: Ranking) -> list[str]:
    """What the reader must know before believing the rest."""
    study, found = ranking.data.study, []
    if timeline.is_simulated(ranking.data):
        found.append("These trials were given simulated cards, not real GPUs.")
    if not study.is_over:
        read_at = local_time(ranking.data.read_at)
        found.append(f"The study is not over. This is how it stood at {read_at}.")
    if not ranking.trials:
        found.append("It has no trials, so there is nothing to draw.")
    elif study.is_over and study.best and [study.best.number] != ranking.ranked[:1]:
        found.append(
            "Its script ran several searches. The best trial is of the last, but the charts "
            "show all, by the last one's objectives."
        )
    return found


def about_study(ranking: Ranking) -> Fields:
    data = ranking.data
    counts = Counter[str](trial.state for trial in data.trials)
    study = replace(data.study, counts=counts)  # These match the charts, even while it runs.
    commit = study.git_commit and study.git_commit[:12] + ", with changes" * bool(study.git_dirty)
    return [
        ("trials", phrases.counts(study) or "none"),
        ("reason", study.reason),
        ("goal", ", ".join(f"{x.goal} {one_line(x.name)}" for x in study.metrics)),
        ("method", study.method if ranking.dimensions else None),
        ("rounds", None if study.round is None else str(study.round)),
        ("submitted", local_time(study.submitted)),
        ("took", format_duration(study.ended - study.submitted) if study.ended else None),
        ("command", " ".join(x if "${" in x else shlex.quote(x) for x in data.spec.command)),
        ("commit", commit),
        ("folder", study.dir),
        *(("note", note) for note in study.notes),
    ]


def about_best(ranking: Ranking) -> tuple[str, Fields] | None:
    """A title and fields. A study of one trial that has no result shows its last reports."""
    if best := ranking.best:
        title = f"Best: trial {best.number}, {phrases.score(ranking.data.study, best)}"
        fields: Fields = [(".".join(path), _text(x)) for path, x in leaves(best.params)]
        more = ranking.best_details
        title += " (a tie)" * bool(more and more.tied)
        return title, [
            ("tie", phrases.tie(more) if more else None),
            *fields,
            ("checkpoint", best.checkpoint),
            ("model", phrases.model(more) if more else None),
            ("folder", best.dir),
        ]
    if len(ranking.trials) == 1 and (metrics := ranking.data.trials[0].metrics):
        return "Last reports", [(name, phrases.value(x)) for name, x in metrics.items()]
    return None


def failures(ranking: Ranking) -> Fields:
    groups: dict[str | None, list[int]] = {}
    for trial in ranking.trials.values():
        if trial.state == "failed":
            reason = phrases.first_line(trial.reason, _MAX_TEXT_LENGTH)
            groups.setdefault(reason, []).append(trial.number)
    ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
    fields: Fields = [
        (f"trial {first}" + f" and {len(more):,} more" * bool(more), reason)
        for reason, (first, *more) in ordered[:_MAX_REASONS]
    ]
    if others := sum(len(numbers) for _, numbers in ordered[_MAX_REASONS:]):
        fields.append((counted(others, "other"), "see the table of trials"))
    return fields


def table(ranking: Ranking) -> Json:
    """The table of trials, from which the page also fills its tooltips."""
    trials = ranking.data.trials
    columns: list[tuple[str, list[Any]]] = [
        ("trial", [x.number for x in trials]),
        ("state", [x.state for x in trials]),
    ]
    for i, objective in enumerate(ranking.objectives):
        values = {n: x[i] for n, x in ranking.values.items()}
        columns.append((objective.name, [values.get(x.number) for x in trials]))
    reported = list(dict.fromkeys(name for x in trials for name in x.metrics))
    for name in [x.name for x in ranking.objectives] or reported[:_MAX_METRICS]:
        last = [None if x.values else metric_columns.last_report(x, name) for x in trials]
        columns.append((f"last {name}", last))
    for name in metric_columns.other_series(ranking.objectives, trials)[:_MAX_METRICS]:
        columns.append((name, [metric_columns.last_report(x, name) for x in trials]))
    for dimension in ranking.varying:
        shown = {n: "None" if x is None else x for n, x in dimension.values.items()}
        columns.append((dimension.name, [shown.get(x.number) for x in trials]))
    columns += [
        ("member", [x.member for x in trials]),
        ("parent", [phrases.parent(x) for x in trials]),
        ("last step", [x.step for x in trials]),
        ("seconds", [(took := trial_columns.seconds(x)) and round(took, 2) for x in trials]),
        ("reason", [phrases.first_line(x.reason, _MAX_TEXT_LENGTH) for x in trials]),
    ]
    columns = [x for x in columns if any(cell is not None for cell in x[1])]
    order = ranking.ranked + [n for n in ranking.trials if n not in ranking.values]
    rows = {x.number: [_cell(cells[i]) for _, cells in columns] for i, x in enumerate(trials)}
    return {"header": [one_line(name) for name, _ in columns], "rows": [rows[n] for n in order]}


def _cell(value: object) -> object:
    return value if value is None or is_number(value) else _text(value)[:_MAX_TEXT_LENGTH]


def _text(value: object) -> str:
    is_nested = isinstance(value, list | dict)
    return one_line(json.dumps(value, ensure_ascii=False) if is_nested else str(value)) or '""'
