"""The timeline, which shows which trial ran on which card, and when."""

import time
from collections.abc import Sequence

from msgspec import Struct

from hpctl.charts.colours import GREY, RED, STATE_COLOURS
from hpctl.charts.figures import Chart, Json, Section, axis, label, named_axis
from hpctl.export.study_data import StudyData
from hpd.protocol.hardware import LOCAL, SIMULATED
from hpd.protocol.units import format_duration, format_size
from hpd.protocol.views import AttemptView, CardView

_BARS_PER_CHART = 1000
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
_COLOURS = STATE_COLOURS | {"oom": "#e0457b", "host_oom": "#b5306a", "interrupted": "#c9a227"}
_OUTCOMES = {"oom": "out of GPU memory", "host_oom": "out of RAM"}


class _Device(Struct, frozen=True, order=True):
    node: str
    index: int  # -1 for an attempt that has no card
    uuid: str


class _Bar(Struct):
    trial: int
    attempt: AttemptView
    start: float
    end: float

    @property
    def devices(self) -> list[_Device]:
        cards = zip(self.attempt.gpus, self.attempt.gpu_uuids, strict=True)
        node = self.attempt.node
        return [_Device(node, *card) for card in cards] or [_Device(node, -1, "")]


def is_simulated(data: StudyData) -> bool:
    """Goes by the attempts, as the daemon may since have been restarted with other cards."""
    attempts = (attempt for trial in data.trials for attempt in trial.attempts)
    return any(SIMULATED in uuid for attempt in attempts for uuid in attempt.gpu_uuids)


def draw(data: StudyData, cards: Sequence[CardView]) -> Section:
    section = Section("timeline", "Timeline", "No trial has started.")
    bars = [
        _Bar(trial.number, x, x.started, max(x.ended or data.read_at, x.started))
        for trial in data.trials
        for x in trial.attempts
        if x.started is not None
    ]
    if not bars:
        return section
    bars.sort(key=lambda bar: bar.start)
    devices = {device for bar in bars for device in bar.devices}
    has_nodes = {device.node for device in devices} != {LOCAL}
    names = {device: _name(device, cards, has_nodes) for device in devices}
    for first in range(0, len(bars), _BARS_PER_CHART):
        page = bars[first : first + _BARS_PER_CHART]
        name = f"attempts {first + 1:,} to {first + len(page):,} of {len(bars):,}"
        section.charts.append(_chart(name, page, names, bars[0].start))
    section.caption = "A bar for each attempt, with its trial's number."
    if any(device.uuid for device in devices):
        section.caption += " Bars that are stacked shared a card."
    if any(len(bar.devices) > 1 for bar in bars):
        section.caption += " A trial on several cards has a bar on each."
    if len(section.charts) > 1:
        section.caption += f" The menu steps through them, {_BARS_PER_CHART:,} at a time."
    return section


def _name(device: _Device, cards: Sequence[CardView], has_nodes: bool) -> str:
    name = "CPU" if device.index < 0 else f"GPU {device.index}"
    known = [x for x in cards if (x.node, x.uuid) == (device.node, device.uuid)]
    model = "simulated" if SIMULATED in device.uuid else label(known[0].name, 28) if known else None
    return f"{label(device.node, 24)} · " * has_nodes + name + (f"<br>{model}" if model else "")


def _lanes(bars: list[_Bar]) -> dict[_Device, list[list[_Bar]]]:
    """Puts each bar into the first lane of its card that is free when it starts."""
    found: dict[_Device, list[list[_Bar]]] = {}
    for bar in bars:
        for device in bar.devices:
            lanes = found.setdefault(device, [])
            if lane := next((x for x in lanes if x[-1].end <= bar.start), None):
                lane.append(bar)
            else:
                lanes.append([bar])
    return dict(sorted(found.items()))


def _chart(name: str, bars: list[_Bar], names: dict[_Device, str], origin: float) -> Chart:
    start, end = bars[0].start - origin, max(bar.end for bar in bars) - origin
    unit, seconds = next(x for x in _UNITS if end >= x[1] * 5 or x[1] == 1)
    by_outcome: dict[str, list[tuple[_Bar, float]]] = {}
    ticks, rules, top = {}, [], 0.0
    for device, lanes in _lanes(bars).items():
        height = max(len(lanes), 1.4)  # The card's name takes two lines.
        for i, lane in enumerate(lanes):
            row = top + (height - len(lanes)) / 2 + i + 0.5
            for bar in lane:
                by_outcome.setdefault(bar.attempt.outcome or "running", []).append((bar, row))
        ticks[top + height / 2] = names[device]
        top += height + 0.5
        rules.append(top - 0.25)
    span = end - start
    traces = [_trace(outcome, rows, origin, seconds, span) for outcome, rows in by_outcome.items()]
    since = time.strftime("%b %d %H:%M:%S", time.localtime(origin))
    line = {"color": GREY, "width": 0.6}
    rule = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "line": line}
    x_range = [start / seconds, (end + 0.01) / seconds]
    layout = {
        "xaxis": axis(f"{unit} since {since}") | {"range": x_range},
        "yaxis": named_axis(ticks, range=[top - 0.25, -0.25], fixedrange=True),
        "shapes": [rule | {"y0": y, "y1": y} for y in rules[:-1]],
        "barmode": "overlay",
        "uniformtext": {"mode": "hide", "minsize": 10},
    }
    lane_height = 24 if top < 40 else 16
    return Chart(name, traces, layout, round(110 + lane_height * top))


def _trace(
    outcome: str, rows: list[tuple[_Bar, float]], origin: float, unit: int, span: float
) -> Json:
    colour = _COLOURS.get(outcome, RED)
    return {
        "type": "bar",
        "orientation": "h",
        "name": _OUTCOMES.get(outcome, label(outcome)),
        "base": [round((x.start - origin) / unit, 6) for x, _ in rows],
        "x": [round((x.end - x.start) / unit, 6) for x, _ in rows],
        "y": [row for _, row in rows],
        "width": 0.86,
        # Plotly is slow to find out that a number does not fit.
        "text": [str(x.trial) if x.end - x.start > span / 150 else "" for x, _ in rows],
        "textposition": "inside",
        "insidetextanchor": "middle",
        "textangle": 0,
        "textfont": {"color": "white", "size": 11},
        "customdata": [x.trial for x, _ in rows],
        "meta": {"details": [_details(x) for x, _ in rows]},
        # The outline keeps a brief attempt in sight.
        "marker": {"color": colour, "line": {"color": colour, "width": 0.5}},
    }


def _details(bar: _Bar) -> str:
    attempt = bar.attempt
    outcome = attempt.outcome or "running"
    parts = [f"{_OUTCOMES.get(outcome, outcome)}, {format_duration(bar.end - bar.start)}"]
    if attempt.gpu_memory:
        parts.append(f"lease {format_size(attempt.gpu_memory)}")
    if attempt.gpu_peak:
        parts.append(f"peak {format_size(attempt.gpu_peak)}")
    return f"attempt {attempt.number}: {', '.join(parts)}"
