"""The pane of studies: a table with a row for each."""

import time

from hpctl.terminal import phrases
from hpctl.top.styled_text import Line, join, state_badge, styled
from hpctl.top.styles import ACCENT, BAD, BOLD, FAINT, GOOD, PLAIN, WARN, state_style
from hpctl.top.table import Column, table
from hpctl.top.text_charts import duration, meter, size
from hpctl.top.ui_state import UiState
from hpd.protocol.views import StudyRow, StudyView


def draw(ui: UiState, rows: list[StudyRow], width: int) -> list[Line]:
    views, is_wide = [row.study for row in rows], width >= 130
    columns = [
        Column("ID", [styled(x.id, FAINT) for x in views], right=True),
        Column("STUDY", [styled(x.name, BOLD) for x in views], max_width=max(width // 6, 8)),
        Column("STATE", [_state(row) for row in rows]),
        Column("TRIALS", [styled(phrases.progress(x)) for x in views], right=True),
        Column("", [_progress(x, width // 9) for x in views], drop_order=3),
        Column("RUN", [styled(x.counts.get("running"), ACCENT) for x in views], 7, right=True),
        Column("FAIL", [styled(x.counts.get("failed"), BAD) for x in views], 6, right=True),
        Column("BEST", [_best(x, is_wide) for x in views], drop_order=1, max_width=44),
        Column("LEFT", [_left(ui, row) for row in rows], drop_order=2, right=True),
        Column("DISK", [_disk(x, is_wide) for x in views], drop_order=5, right=True),
        Column("PRI", [styled(f"{x.priority:+}") if x.priority else [] for x in views], 4, True),
        Column("METHOD", [_method(x) for x in views], drop_order=9),
        Column("AGE", [_age(x) for x in views], drop_order=8, right=True),
    ]
    notes = [_note(row, is_wide) for row in rows]
    for i in range(len(rows)):
        if notes[i] and not is_wide:  # The note needs the room more than the figures do.
            for column in columns[4:]:
                column.cells[i] = []
    return table(columns, notes, width, width // 4 if is_wide else 0)


def why(row: StudyRow) -> str | None:
    return row.study.reason or (row.waits_for and f"next trial: {row.waits_for}")


def _state(row: StudyRow) -> Line:
    is_pausing = row.is_paused and row.study.state == "running"
    return state_badge("pausing" if is_pausing else row.study.state)


def _note(row: StudyRow, is_wide: bool) -> Line:
    reason, state = phrases.first_line(why(row), 400), row.study.state
    is_shown = is_wide or state in ("waiting", "failed")
    running_style = WARN if row.study.reason else FAINT
    style = running_style if state == "running" else state_style(state)
    return styled(reason, style) if reason and is_shown else []


def _progress(study: StudyView, width: int) -> Line:
    whole = study.planned or sum(study.counts.values())
    if not whole:
        return []
    styles = {"completed": GOOD, "pruned": FAINT, "cancelled": FAINT, "failed": BAD}
    return meter([(study.counts.get(x, 0) / whole, y) for x, y in styles.items()], width)


def _best(study: StudyView, is_wide: bool) -> Line:
    if not study.best or study.best.value is None:
        return []
    figure = styled(phrases.value(study.best.value), PLAIN)
    if not is_wide:
        return figure
    metric = styled(study.metrics[0].name, FAINT)
    return join([figure, metric, styled(f"#{study.best.number}", FAINT)], " ")


def _left(ui: UiState, row: StudyRow) -> Line:
    left = ui.seconds_left(row)
    return styled(f"~{duration(max(round(left), 1))}") if left else []


def _disk(study: StudyView, is_wide: bool) -> Line:
    used, budget = study.checkpoints_size, study.checkpoints_budget
    if not used:
        return []
    of_budget = styled(f"/{size(budget)}", FAINT) if budget and is_wide else []
    is_nearly_full = budget and used > 0.9 * budget
    return styled(size(used), WARN if is_nearly_full else PLAIN) + of_budget


def _method(study: StudyView) -> Line:
    text = ", ".join(filter(None, [study.method, phrases.rounds(study)]))
    return styled(text, FAINT) if study.metrics else []


def _age(study: StudyView) -> Line:
    return styled(duration(round(time.time() - study.submitted)), FAINT)
