"""The pane of details, with what the selected trial's or study's row has no room for."""

import math
from collections.abc import Mapping
from typing import Any

from hpctl.terminal import phrases
from hpctl.top import studies_pane, trial_list
from hpctl.top.styled_text import Line, beside, fit, flow, styled, wrap
from hpctl.top.styles import BAD, BOLD, FAINT, GOOD, WARN, state_style, trial_style
from hpctl.top.text_charts import plot
from hpctl.top.ui_state import UiState
from hpd.protocol.terminal_text import plain_output
from hpd.protocol.views import NEWEST, StudyRow, StudyView, TrialRow

_MIN_WIDTH, _MIN_HEIGHT, _GAP = 46, 5, 3


def draw(ui: UiState, study: StudyRow, row: TrialRow | None, width: int, height: int) -> list[Line]:
    has_curve = row is not None and len(row.curve) > 1
    first, results = _results(ui)
    max_charts = width // _MIN_WIDTH - 1 if height >= _MIN_HEIGHT else 0
    charts = max(min(has_curve + bool(results), max_charts), 0)
    each = width // (charts + 1)
    room = each - _GAP if charts else width
    lines = _trial_facts(row, room) if row else _study_facts(study, room)
    if row and row.trial.output_tail and (spare := height - len(lines)) > 0:
        tail = plain_output(row.trial.output_tail).expandtabs().splitlines()
        lines += [styled(line, FAINT) for line in tail[-spare:]]
    panels = [[fit(line, room) for line in lines[:height]]]
    if row and has_curve:
        panels.append(_curve(study.study, row, room, height))
    if results:
        span = styled(f"  trials {first} to {first + len(results) - 1}", FAINT)
        title = styled("results", BOLD) + span
        panels.append([title, *plot(results, room, height - 1, GOOD, is_line=False)])
    lines = panels[0]
    for i, panel in enumerate(panels[1 : charts + 1], 1):
        lines = beside(lines, i * each, panel)
    return lines


def of_trial(study: StudyView, row: TrialRow, width: int, height: int) -> list[Line]:
    if width < 2 * _MIN_WIDTH or height < _MIN_HEIGHT or len(row.curve) < 2:
        return _trial_facts(row, width)[:height]
    half = width // 2
    facts = [fit(line, half - _GAP) for line in _trial_facts(row, half - _GAP)[:height]]
    return beside(facts, half, _curve(study, row, half, height))


def _pairs(items: Mapping[str, Any]) -> list[Line]:
    return [styled(f"{name}=", FAINT) + styled(phrases.value(x)) for name, x in items.items()]


def _trial_facts(row: TrialRow, width: int) -> list[Line]:
    trial = row.trial
    lines = wrap(trial.reason or "", width, state_style(trial.state))
    lines += flow(_pairs(trial_list.parameters(row)), width) + flow(_pairs(trial.metrics), width)
    if trial.checkpoint:
        # The end of the path says more than its start.
        path = trial.checkpoint[-max(width - 12, 1) :]
        lines.append(styled("checkpoint ", FAINT) + styled("…" * (path != trial.checkpoint) + path))
    return lines


def _study_facts(row: StudyRow, width: int) -> list[Line]:
    study = row.study
    lines = wrap(studies_pane.why(row) or "", width, BAD if study.state == "failed" else WARN)
    if study.best:
        lines += flow([styled(f"★ {phrases.best(study)}", GOOD), *_pairs(study.best.params)], width)
    lines += wrap("; ".join(filter(None, [phrases.counts(study), phrases.disk(study)])), width)
    for note in study.notes:
        lines += wrap(note, width, FAINT)
    return [*lines, styled(study.dir, FAINT)]


def _curve(study: StudyView, row: TrialRow, width: int, height: int) -> list[Line]:
    title = styled(row.metric or "", BOLD) + styled(f"  last {len(row.curve)} reports", FAINT)
    return [title, *plot(row.curve, width, height - 1, trial_style(study.id, row.key))]


def _results(ui: UiState) -> tuple[int, list[float]]:
    """The first one's number, and the results of the newest trials, with NaN for none."""
    rows = ui.trials.rows
    last = max(rows, default=0)
    newest = (rows.get(key) for key in range(last - NEWEST + 1, last + 1))
    values = {x.key: x.trial.value for x in newest if x and x.trial.value is not None}
    if len(values) < 2:
        return 0, []
    return min(values), [values.get(key, math.nan) for key in range(min(values), max(values) + 1)]
