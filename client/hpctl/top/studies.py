"""The pane of studies."""

import time

from rich.style import Style

from hpctl.terminal import phrases
from hpctl.top import charts
from hpctl.top.board import Board
from hpctl.top.styled_text import (
    ACCENT,
    BAD,
    BOLD,
    FAINT,
    GOOD,
    PLAIN,
    WARN,
    Line,
    badge,
    ink,
    join,
    tone,
)
from hpctl.top.table import Column, table
from hpd.protocol.live_view import StudyRow
from hpd.protocol.views import StudyView


def draw(board: Board, rows: list[StudyRow], width: int) -> list[Line]:
    views, is_wide = [row.study for row in rows], width >= 130
    columns = [
        Column("ID", [ink(x.id, FAINT) for x in views], right=True),
        Column("STUDY", [ink(x.name, BOLD) for x in views], most=max(width // 6, 8)),
        Column("STATE", [_state(row) for row in rows]),
        Column("TRIALS", [ink(phrases.progress(x)) for x in views], right=True),
        Column("", [_progress(x, width // 9) for x in views], rank=3),
        Column("RUN", [_count(x, "running", ACCENT) for x in views], rank=7, right=True),
        Column("FAIL", [_count(x, "failed", BAD) for x in views], rank=6, right=True),
        Column("BEST", [_best(x, is_wide) for x in views], rank=1, most=44),
        Column("LEFT", [_left(board, row) for row in rows], rank=2, right=True),
        Column("DISK", [_disk(x, is_wide) for x in views], rank=5, right=True),
        Column("PRI", [ink(f"{x.priority:+}") if x.priority else [] for x in views], 4, True),
        Column("METHOD", [_method(x) for x in views], rank=9),
        Column("AGE", [_age(x) for x in views], rank=8, right=True),
    ]
    notes = [_note(row, is_wide) for row in rows]
    for at in range(len(rows)):
        if notes[at] and not is_wide:  # its reason needs the room more
            for column in columns[4:]:
                column.cells[at] = []
    return table(columns, notes, width, width // 4 if is_wide else 0)


def why(row: StudyRow) -> str | None:
    return row.study.reason or (row.waits_for and f"next trial: {row.waits_for}")


def _state(row: StudyRow) -> Line:
    return badge("pausing" if row.is_paused and row.study.state == "running" else row.study.state)


def _note(row: StudyRow, is_wide: bool) -> Line:
    reason, state = phrases.first_line(why(row), 400), row.study.state
    if not reason or not (is_wide or state in ("waiting", "failed")):
        return []
    return ink(reason, tone(state) if state != "running" else WARN if row.study.reason else FAINT)


def _progress(study: StudyView, width: int) -> Line:
    whole = study.planned or sum(study.counts.values())
    if not whole:
        return []
    styles = {"completed": GOOD, "pruned": FAINT, "cancelled": FAINT, "failed": BAD}
    return charts.meter([(study.counts.get(x, 0) / whole, y) for x, y in styles.items()], width)


def _count(study: StudyView, state: str, style: Style) -> Line:
    return ink(study.counts[state], style) if state in study.counts else []


def _best(study: StudyView, is_wide: bool) -> Line:
    if not study.best or study.best.value is None:
        return []
    figure = ink(phrases.value(study.best.value), PLAIN)
    if not is_wide:
        return figure
    metric = ink(study.metrics[0].name, FAINT)
    return join([figure, metric, ink(f"#{study.best.number}", FAINT)], " ")


def _left(board: Board, row: StudyRow) -> Line:
    left = board.seconds_left(row)
    return ink(f"~{charts.duration(max(round(left), 1))}") if left else []


def _disk(study: StudyView, is_wide: bool) -> Line:
    used, budget = study.checkpoints_size, study.checkpoints_budget
    if not used:
        return []
    of_budget = ink(f"/{charts.size(budget)}", FAINT) if budget and is_wide else []
    return ink(charts.size(used), WARN if budget and used > 0.9 * budget else PLAIN) + of_budget


def _method(study: StudyView) -> Line:
    words = ", ".join(filter(None, [study.method, phrases.rounds(study)]))
    return ink(words, FAINT) if study.metrics else []


def _age(study: StudyView) -> Line:
    return ink(charts.duration(round(time.time() - study.submitted)), FAINT)
