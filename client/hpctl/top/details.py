"""What the row of the chosen trial or study has no room for: its facts in full, and charts."""

import math
from collections.abc import Mapping
from typing import Any

from hpctl.terminal import phrases
from hpctl.top import charts, listing, studies
from hpctl.top.board import Board
from hpctl.top.styled_text import (
    BAD,
    BOLD,
    FAINT,
    GOOD,
    WARN,
    Line,
    beside,
    fit,
    flow,
    hue,
    ink,
    tone,
    wrap,
)
from hpd.protocol.live_view import NEWEST, StudyRow, TrialRow
from hpd.protocol.terminal_text import plain_output
from hpd.protocol.views import StudyView

_LEAST_WIDTH, _LEAST_HEIGHT, _GAP = 46, 5, 3


def draw(
    board: Board, study: StudyRow, row: TrialRow | None, width: int, height: int
) -> list[Line]:
    has_curve = row is not None and len(row.curve) > 1
    first, results = _results(board)
    most = width // _LEAST_WIDTH - 1 if height >= _LEAST_HEIGHT else 0
    count = max(min(has_curve + bool(results), most), 0)
    each = width // (count + 1)
    room = each - _GAP if count else width
    lines = _trial_facts(row, room) if row else _study_facts(study, room)
    if row and row.trial.output_tail and (spare := height - len(lines)) > 0:
        tail = plain_output(row.trial.output_tail).expandtabs().splitlines()
        lines += [ink(line, FAINT) for line in tail[-spare:]]
    panels = [[fit(line, room) for line in lines[:height]]]
    if row and has_curve:
        panels.append(_curve(study.study, row, room, height))
    if results:
        title = ink("results", BOLD) + ink(f"  trials {first} to {first + len(results) - 1}", FAINT)
        panels.append([title, *charts.plot(results, room, height - 1, GOOD, is_line=False)])
    lines = panels[0]
    for at, panel in enumerate(panels[1 : count + 1], 1):
        lines = beside(lines, at * each, panel)
    return lines


def of_trial(study: StudyView, row: TrialRow, width: int, height: int) -> list[Line]:
    if width < 2 * _LEAST_WIDTH or height < _LEAST_HEIGHT or len(row.curve) < 2:
        return _trial_facts(row, width)[:height]
    half = width // 2
    facts = [fit(line, half - _GAP) for line in _trial_facts(row, half - _GAP)[:height]]
    return beside(facts, half, _curve(study, row, half, height))


def _pairs(items: Mapping[str, Any]) -> list[Line]:
    return [ink(f"{name}=", FAINT) + ink(phrases.value(value)) for name, value in items.items()]


def _trial_facts(row: TrialRow, width: int) -> list[Line]:
    trial = row.trial
    lines = wrap(trial.reason or "", width, tone(trial.state))
    lines += flow(_pairs(listing.parameters(row)), width) + flow(_pairs(trial.metrics), width)
    if trial.checkpoint:
        # Its end says more than its start.
        path = trial.checkpoint[-max(width - 12, 1) :]
        lines.append(ink("checkpoint ", FAINT) + ink("…" * (path != trial.checkpoint) + path))
    return lines


def _study_facts(row: StudyRow, width: int) -> list[Line]:
    study = row.study
    lines = wrap(studies.why(row) or "", width, BAD if study.state == "failed" else WARN)
    if study.best:
        lines += flow([ink(f"★ {phrases.best(study)}", GOOD), *_pairs(study.best.params)], width)
    lines += wrap("; ".join(filter(None, [phrases.counts(study), phrases.disk(study)])), width)
    for note in study.notes:
        lines += wrap(note, width, FAINT)
    return [*lines, ink(study.dir, FAINT)]


def _curve(study: StudyView, row: TrialRow, width: int, height: int) -> list[Line]:
    title = ink(row.metric or "", BOLD) + ink(f"  last {len(row.curve)} reports", FAINT)
    return [title, *charts.plot(row.curve, width, height - 1, hue(study.id, row.key))]


def _results(board: Board) -> tuple[int, list[float]]:
    """Of the newest trials, from the one whose number is given, with NaN where there is none."""
    rows = board.listing.rows
    last = max(rows, default=0)
    newest = (rows.get(key) for key in range(last - NEWEST + 1, last + 1))
    values = {x.key: x.trial.value for x in newest if x and x.trial.value is not None}
    if len(values) < 2:
        return 0, []
    return min(values), [values.get(key, math.nan) for key in range(min(values), max(values) + 1)]
