"""The pane of trials: a table with a row for each trial of the selected study."""

from hpctl.terminal import metric_columns, phrases
from hpctl.top import trial_list
from hpctl.top.styled_text import Line, join, state_badge, styled
from hpctl.top.styles import BAD, BOLD, FAINT, GOOD, PLAIN, state_style, trial_style
from hpctl.top.table import Column, table
from hpctl.top.text_charts import duration, meter, size, sparkline
from hpctl.top.ui_state import UiState
from hpd.protocol.views import AttemptView, StudyView, TrialRow


def draw(ui: UiState, study: StudyView, rows: list[TrialRow], width: int) -> list[Line]:
    order, is_wide, has_nodes = ui.trials.order, width >= 130, ui.has_nodes
    names = [x.name for x in study.metrics] or [next((x.metric for x in rows if x.metric), "")]
    scores = [
        Column(name, [_score(study, x, i) for x in rows], i and 3, True, 13, order == "best")
        for i, name in enumerate(names)
    ]
    on_cards = any(x.gpus for row in rows for x in row.trial.attempts)
    memories = [_memory(study, row, 8 * is_wide) for row in rows]
    columns = [
        Column("#", [_number(study, row) for row in rows], right=True),
        Column("STATE", [state_badge(row.trial.state) for row in rows]),
        Column("GPU", [_place(row, has_nodes) for row in rows], drop_order=2, max_width=24),
        Column("STEP", [styled(row.trial.step) for row in rows], drop_order=2, right=True),
        *scores,
        Column("", [_curve(study, row, max(width // 10, 4)) for row in rows], drop_order=2),
        Column("MEMORY" if on_cards else "RAM", memories, 3, True, is_sorted=order == "memory"),
        Column("TIME", [_time(x) for x in rows], 5, True, is_sorted=order == "time"),
        Column("TRY", [_tries(row) for row in rows], drop_order=7, right=True),
        Column("PARENT", [styled(phrases.parent(row.trial)) for row in rows], drop_order=8),
    ]
    for name in metric_columns.other_series(study.metrics, (row.trial for row in rows))[:4]:
        values = [metric_columns.last_report(row.trial, name) for row in rows]
        cells = [[] if x is None else styled(phrases.value(x), FAINT) for x in values]
        columns.append(Column(name, cells, drop_order=7, right=True, max_width=24))
    given = [trial_list.parameters(row) for row in rows]
    for i, name in enumerate(ui.trials.varying[:40]):
        cells = [styled(_brief(x[name])) if name in x else [] for x in given]
        drop_order = 6 if i else 4
        max_width = 24 if is_wide else 9
        columns.append(Column(name, cells, drop_order, True, max_width, order == f"={name}"))
    notes = [_note(row, is_wide) for row in rows]
    for column in columns:
        column.drop_order = min(column.drop_order, 1) if column.is_sorted else column.drop_order
    for i, row in enumerate(rows):
        note_needs_the_room = not is_wide or row.trial.state == "waiting"
        if notes[i] and note_needs_the_room:
            for column in columns[2:]:
                column.cells[i] = []
    return table(columns, notes, width, width // 5 if is_wide else 0)


def name(row: TrialRow) -> str:
    return "script" if row.is_script else f"trial {row.trial.number}"


def place(attempt: AttemptView, has_nodes: bool) -> str | None:
    cards = ",".join(map(str, attempt.gpus))
    return ":".join(filter(None, [attempt.node if has_nodes else "", cards])) or None


def _brief(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _number(study: StudyView, row: TrialRow) -> Line:
    if row.is_script:
        return styled("script", FAINT)
    if study.best and study.best.number == row.trial.number:
        return styled(f"★ {row.trial.number}", GOOD + BOLD)
    is_running = row.trial.state == "running"
    return styled(row.trial.number, trial_style(study.id, row.key) + BOLD if is_running else PLAIN)


def _place(row: TrialRow, has_nodes: bool) -> Line:
    where = row.trial.attempts and place(row.trial.attempts[-1], has_nodes)
    return styled(where, PLAIN if row.trial.state == "running" else FAINT) if where else []


def _score(study: StudyView, row: TrialRow, i: int) -> Line:
    value = trial_list.score(row, study.metrics, i)
    if value is None:
        return []
    is_best = study.best and study.best.number == row.trial.number
    counts = row.trial.state in ("completed", "running")
    return styled(phrases.value(value), GOOD + BOLD if is_best else PLAIN if counts else FAINT)


def _curve(study: StudyView, row: TrialRow, width: int) -> Line:
    style = trial_style(study.id, row.key) if row.trial.state == "running" else FAINT
    is_objective = not study.metrics or row.metric == study.metrics[0].name
    # Another metric stands in until the objective has been reported, and says so.
    label = "" if is_objective else f"{(row.metric or '')[: width // 2]} "
    line = sparkline(row.curve, max(width - len(label), 2))
    return styled(label, FAINT) + styled(line, style) if line else []


def _memory(study: StudyView, row: TrialRow, bar: int) -> Line:
    used, leased = trial_list.memory(row)
    if not leased:
        return styled(size(used)) if used else []
    is_running = row.trial.state == "running"
    style = BAD if (used or 0) > leased else PLAIN if is_running else FAINT
    figures = styled("?" if used is None else size(used), style)
    figures += styled(f"/{size(leased):<4}", FAINT)
    colour = trial_style(study.id, row.key) if is_running else FAINT
    return join([figures, meter([((used or 0) / leased, colour)], bar) if bar else []], " ")


def _time(row: TrialRow) -> Line:
    seconds = trial_list.seconds(row)
    if seconds is None:
        return []
    is_running = row.trial.state == "running"
    return styled(duration(int(seconds) if is_running else seconds), FAINT)


def _tries(row: TrialRow) -> Line:
    return styled(len(row.trial.attempts)) if len(row.trial.attempts) > 1 else []


def _note(row: TrialRow, is_wide: bool) -> Line:
    reason, state = phrases.first_line(row.trial.reason, 400), row.trial.state
    is_shown = is_wide or state in ("waiting", "failed")
    return styled(reason, state_style(state)) if reason and is_shown else []
