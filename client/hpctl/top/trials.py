"""The pane of trials, and the details of the chosen one."""

from hpctl.terminal import metric_columns as figures
from hpctl.terminal import phrases
from hpctl.top import charts, listing
from hpctl.top.board import Board
from hpctl.top.styled_text import (
    BAD,
    BOLD,
    FAINT,
    GOOD,
    PLAIN,
    Line,
    badge,
    hue,
    ink,
    join,
    tone,
)
from hpctl.top.table import Column, table
from hpd.protocol.live_view import TrialRow
from hpd.protocol.views import AttemptView, StudyView


def draw(board: Board, study: StudyView, rows: list[TrialRow], width: int) -> list[Line]:
    order, is_wide, has_nodes = board.listing.order, width >= 130, board.has_nodes
    names = [x.name for x in study.metrics] or [next((x.metric for x in rows if x.metric), "")]
    scores = [
        Column(name, [_score(study, x, at) for x in rows], at and 3, True, 13, order == "best")
        for at, name in enumerate(names)
    ]
    on_cards = any(x.gpus for row in rows for x in row.trial.attempts)
    memories = [_memory(study, row, 8 * is_wide) for row in rows]
    columns = [
        Column("#", [_number(study, row) for row in rows], right=True),
        Column("STATE", [badge(row.trial.state) for row in rows]),
        Column("GPU", [_place(row, has_nodes) for row in rows], rank=2, most=24),
        Column("STEP", [_optional(row.trial.step) for row in rows], rank=2, right=True),
        *scores,
        Column("", [_curve(study, row, max(width // 10, 4)) for row in rows], rank=2),
        Column("MEMORY" if on_cards else "RAM", memories, 3, True, is_sorted=order == "memory"),
        Column("TIME", [_time(x) for x in rows], 5, True, is_sorted=order == "time"),
        Column("TRY", [_tries(row) for row in rows], rank=7, right=True),
        Column("PARENT", [_optional(phrases.parent(row.trial)) for row in rows], rank=8),
    ]
    for name in figures.other_series(study.metrics, (row.trial for row in rows))[:4]:
        values = [figures.so_far(row.trial, name) for row in rows]
        cells = [[] if x is None else ink(phrases.value(x), FAINT) for x in values]
        columns.append(Column(name, cells, rank=7, right=True, most=24))
    given = [listing.parameters(row) for row in rows]
    for at, name in enumerate(board.listing.varying[:40]):
        cells = [ink(_brief(x[name])) if name in x else [] for x in given]
        rank = 6 if at else 4
        most = 24 if is_wide else 9
        columns.append(Column(name, cells, rank, True, most, order == f"={name}"))
    notes = [_note(row, is_wide) for row in rows]
    for column in columns:
        column.rank = min(column.rank, 1) if column.is_sorted else column.rank
    for at, row in enumerate(rows):
        if notes[at] and (not is_wide or row.trial.state == "waiting"):  # it needs the room more
            for column in columns[2:]:
                column.cells[at] = []
    return table(columns, notes, width, width // 5 if is_wide else 0)


def name(row: TrialRow) -> str:
    return "script" if row.is_script else f"trial {row.trial.number}"


def place(attempt: AttemptView, has_nodes: bool) -> str:
    cards = ",".join(map(str, attempt.gpus))
    return ":".join(filter(None, [attempt.node if has_nodes else "", cards]))


def _brief(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _optional(value: object) -> Line:
    return [] if value is None else ink(value)


def _number(study: StudyView, row: TrialRow) -> Line:
    if row.is_script:
        return ink("script", FAINT)
    if study.best and study.best.number == row.trial.number:
        return ink(f"★ {row.trial.number}", GOOD + BOLD)
    is_running = row.trial.state == "running"
    return ink(row.trial.number, hue(study.id, row.key) + BOLD if is_running else PLAIN)


def _place(row: TrialRow, has_nodes: bool) -> Line:
    where = row.trial.attempts and place(row.trial.attempts[-1], has_nodes)
    return ink(where, PLAIN if row.trial.state == "running" else FAINT) if where else []


def _score(study: StudyView, row: TrialRow, at: int) -> Line:
    value = listing.score(row, study.metrics, at)
    if value is None:
        return []
    is_best = study.best and study.best.number == row.trial.number
    counts = row.trial.state in ("completed", "running")
    return ink(phrases.value(value), GOOD + BOLD if is_best else PLAIN if counts else FAINT)


def _curve(study: StudyView, row: TrialRow, width: int) -> Line:
    style = hue(study.id, row.key) if row.trial.state == "running" else FAINT
    is_objective = not study.metrics or row.metric == study.metrics[0].name
    # Another metric stands in until the objective has been reported, and says so.
    label = "" if is_objective else f"{(row.metric or '')[: width // 2]} "
    line = charts.sparkline(row.curve, max(width - len(label), 2))
    return ink(label, FAINT) + ink(line, style) if line else []


def _memory(study: StudyView, row: TrialRow, bar: int) -> Line:
    used, leased = listing.memory(row)
    if not leased:
        return ink(charts.size(used)) if used else []
    is_running = row.trial.state == "running"
    style = BAD if (used or 0) > leased else PLAIN if is_running else FAINT
    figures = ink("?" if used is None else charts.size(used), style)
    figures += ink(f"/{charts.size(leased):<4}", FAINT)
    colour = hue(study.id, row.key) if is_running else FAINT
    return join([figures, charts.meter([((used or 0) / leased, colour)], bar) if bar else []], " ")


def _time(row: TrialRow) -> Line:
    seconds = listing.seconds(row)
    if seconds is None:
        return []
    is_running = row.trial.state == "running"
    return ink(charts.duration(int(seconds) if is_running else seconds), FAINT)


def _tries(row: TrialRow) -> Line:
    return ink(len(row.trial.attempts)) if len(row.trial.attempts) > 1 else []


def _note(row: TrialRow, is_wide: bool) -> Line:
    reason, state = phrases.first_line(row.trial.reason, 400), row.trial.state
    if reason and (is_wide or state in ("waiting", "failed")):
        return ink(reason, tone(state))
    return []
