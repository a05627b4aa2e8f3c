"""Which trial sat on which card, and when."""

import time
from collections.abc import Sequence

from msgspec import Struct

from hpctl.charts.drawing import GREY, RED, STATE_COLOURS, Chart, Json, Section, axis, label
from hpctl.export.snapshot import Snapshot
from hpd.protocol.machine import LOCAL, SIMULATED
from hpd.protocol.units import format_duration, format_size
from hpd.protocol.views import AttemptView, CardView

_PAGE = 1000  # attempts in one chart
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
_COLOURS = STATE_COLOURS | {"oom": "#e0457b", "host_oom": "#b5306a", "interrupted": "#c9a227"}
_OUTCOMES = {"oom": "out of GPU memory", "host_oom": "out of RAM"}


class _Place(Struct, frozen=True, order=True):
    node: str
    index: int  # -1 for an attempt that has no card
    uuid: str


class _Stay(Struct):
    trial: int
    attempt: AttemptView
    start: float
    end: float

    @property
    def places(self) -> list[_Place]:
        cards = zip(self.attempt.gpus, self.attempt.gpu_uuids, strict=True)
        node = self.attempt.node
        return [_Place(node, *card) for card in cards] or [_Place(node, -1, "")]


def is_simulated(taken: Snapshot) -> bool:
    """By the attempts, since the daemon may have been started with other cards since."""
    attempts = (attempt for trial in taken.trials for attempt in trial.attempts)
    return any(SIMULATED in uuid for attempt in attempts for uuid in attempt.gpu_uuids)


def section(taken: Snapshot, cards: Sequence[CardView]) -> Section:
    found = Section("timeline", "Timeline", "No trial has started.")
    stays = [
        _Stay(trial.number, x, x.started, max(taken.at if x.ended is None else x.ended, x.started))
        for trial in taken.trials
        for x in trial.attempts
        if x.started is not None
    ]
    if not stays:
        return found
    stays.sort(key=lambda stay: stay.start)
    places = {place for stay in stays for place in stay.places}
    has_nodes = {place.node for place in places} != {LOCAL}
    names = {place: _name(place, cards, has_nodes) for place in places}
    for first in range(0, len(stays), _PAGE):
        page = stays[first : first + _PAGE]
        name = f"attempts {first + 1:,} to {first + len(page):,} of {len(stays):,}"
        found.charts.append(_chart(name, page, names, stays[0].start))
    found.caption = "A bar for each attempt, with its trial's number."
    if any(place.uuid for place in places):
        found.caption += " Bars that are stacked shared a card."
    if any(len(stay.places) > 1 for stay in stays):
        found.caption += " A trial on several cards has a bar on each."
    if len(found.charts) > 1:
        found.caption += f" The menu steps through them, {_PAGE:,} at a time."
    return found


def _name(place: _Place, cards: Sequence[CardView], has_nodes: bool) -> str:
    name = "CPU" if place.index < 0 else f"GPU {place.index}"
    known = [x for x in cards if (x.node, x.uuid) == (place.node, place.uuid)]
    model = "simulated" if SIMULATED in place.uuid else label(known[0].name, 28) if known else None
    return f"{label(place.node, 24)} · " * has_nodes + name + (f"<br>{model}" if model else "")


def _lanes(stays: list[_Stay]) -> dict[_Place, list[list[_Stay]]]:
    """Each goes into the first lane of its card that is free by then."""
    found: dict[_Place, list[list[_Stay]]] = {}
    for stay in stays:
        for place in stay.places:
            lanes = found.setdefault(place, [])
            if lane := next((x for x in lanes if x[-1].end <= stay.start), None):
                lane.append(stay)
            else:
                lanes.append([stay])
    return dict(sorted(found.items()))


def _chart(name: str, stays: list[_Stay], names: dict[_Place, str], origin: float) -> Chart:
    start, end = stays[0].start - origin, max(stay.end for stay in stays) - origin
    unit, seconds = next(x for x in _UNITS if end >= x[1] * 5 or x[1] == 1)
    bars: dict[str, list[tuple[_Stay, float]]] = {}
    middles, rules, top = {}, [], 0.0
    for place, lanes in _lanes(stays).items():
        height = max(len(lanes), 1.4)  # room for two lines of its name
        for at, lane in enumerate(lanes):
            row = top + (height - len(lanes)) / 2 + at + 0.5
            for stay in lane:
                bars.setdefault(stay.attempt.outcome or "running", []).append((stay, row))
        middles[place] = top + height / 2
        top += height + 0.5
        rules.append(top - 0.25)
    data = [_bars(outcome, rows, origin, seconds, end - start) for outcome, rows in bars.items()]
    since = time.strftime("%b %d %H:%M:%S", time.localtime(origin))
    rule = {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "line": {"color": GREY, "width": 0.6},
    }
    layout = {
        "xaxis": axis(f"{unit} since {since}")
        | {"range": [start / seconds, (end + 0.01) / seconds]},
        "yaxis": {
            "tickvals": list(middles.values()),
            "ticktext": [names[place] for place in middles],
            "range": [top - 0.25, -0.25],
            "showgrid": False,
            "fixedrange": True,
        },
        "shapes": [rule | {"y0": y, "y1": y} for y in rules[:-1]],
        "barmode": "overlay",
        "uniformtext": {"mode": "hide", "minsize": 10},
    }
    lane_height = 24 if top < 40 else 16
    return Chart(name, data, layout, round(110 + lane_height * top))


def _bars(
    outcome: str, rows: list[tuple[_Stay, float]], origin: float, unit: int, span: float
) -> Json:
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
        "marker": {
            "color": (colour := _COLOURS.get(outcome, RED)),
            "line": {"color": colour, "width": 0.5},
        },
    }


def _details(stay: _Stay) -> str:
    attempt = stay.attempt
    outcome = attempt.outcome or "running"
    parts = [f"{_OUTCOMES.get(outcome, outcome)}, {format_duration(stay.end - stay.start)}"]
    if attempt.gpu_memory:
        parts.append(f"lease {format_size(attempt.gpu_memory)}")
    if attempt.gpu_peak:
        parts.append(f"peak {format_size(attempt.gpu_peak)}")
    return f"attempt {attempt.number}: {', '.join(parts)}"
