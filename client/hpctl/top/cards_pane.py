"""The pane of cards: a grid that gives each as much room as their number allows."""

from collections import Counter
from math import ceil

from rich.style import Style

from hpctl.top.styled_text import Line, fit, join, justify, styled, width_of, wrap
from hpctl.top.styles import BAD, BOLD, FAINT, GOOD, PLAIN, REVERSE, WARN, trial_style
from hpctl.top.text_charts import gauge, size
from hpctl.top.ui_state import UiState
from hpd.protocol.views import CardUse, CardView, PoolView, Slice

_GAP, _MIN_WIDTH = 3, 16
_WARM, _HOT = 80, 88  # Celsius
LEGEND = join(
    styled(sign, style) + styled(f" {meaning}", FAINT)
    for sign, style, meaning in (
        ("█", trial_style(0, 0), "used"),
        ("░", trial_style(0, 0), "leased"),
        ("▒", FAINT, "others"),
    )
)


def kinds(pool: PoolView) -> Line:
    names = Counter(_name(card) for card in pool.cards)
    style = WARN if any(card.simulated for card in pool.cards) else PLAIN
    return join((styled(f"{count} \u00d7 {name}", style) for name, count in names.items()), ", ")


def draw(ui: UiState, width: int, height: int) -> tuple[list[Line], int]:
    """Returns up to `height` lines, and how many cards they have no room for."""
    pool = ui.update.pool
    if not pool.cards:
        return wrap(pool.without_cards, width, BAD if pool.fault else FAINT)[:height], 0
    count, has_nodes = len(pool.cards), ui.has_nodes
    labels = [f"{x.node[-14:]}:{x.index}" if has_nodes else str(x.index) for x in pool.cards]
    label_width = max(width_of(styled(label)) for label in labels)
    columns, is_tall = _grid(count, label_width, width, height)
    each = (width + _GAP) // columns - _GAP
    drawn = [
        _card(ui, card, use, fit(styled(label, BOLD), label_width, True), each, is_tall)
        for card, use, label in zip(pool.cards, ui.update.uses, labels, strict=True)
    ]
    rows = [drawn[i : i + columns] for i in range(0, count, columns)]
    ui.first_card = max(min(ui.first_card, len(rows) - height), 0)
    rows = rows[ui.first_card :][:height]
    lines = [join(parts, " " * _GAP) for row in rows for parts in zip(*row, strict=True)]
    return lines, count - sum(map(len, rows))


def _grid(count: int, label_width: int, width: int, height: int) -> tuple[int, bool]:
    """How many columns of cards to draw, and whether each card gets two lines."""
    roomy = [n for n in range(1, 5) if ceil(count / n) * 2 <= height and width // n >= 64]
    if roomy:
        # Bars of more than a hundred cells say no more, and take rows from the trials.
        return next((n for n in roomy if width // n <= 130 or n >= count), roomy[-1]), True
    most_that_fit = max((width + _GAP) // (_MIN_WIDTH + label_width - 1 + _GAP), 1)
    return min(ceil(count / height), most_that_fit), False


def _name(card: CardView) -> str:
    return card.name.removeprefix("NVIDIA ").removeprefix("GeForce ")


def _card(
    ui: UiState, card: CardView, use: CardUse, label: Line, width: int, is_tall: bool
) -> list[Line]:
    room = width - width_of(label) - 1
    name = styled(_name(card), WARN if card.simulated else PLAIN)
    fault = styled(f"✗ {card.fault}", BAD)
    held = card.foreign + sum(x.used for x in use.slices)
    amount = styled(f"{size(held):>4}") + styled(f"/{size(card.total):<4}", FAINT)
    if is_tall:
        others = styled("▒ " + ", ".join(use.others), FAINT) if use.others else []
        free = styled(f"{size(card.free)} free", FAINT) if card.healthy else []
        readings = _load_and_temperature(ui, card, min(room // 4, 30)) if card.healthy else []
        about = fit(join([name, free, others]), room - width_of(readings) - 1)
        bar = join([_bar(card, use, room - 10), amount], " ") if card.healthy else fault
        indent = styled(" " * (width - room))
        return [label + styled(" ") + justify(about, readings, room), indent + fit(bar, room)]
    longest = min(max(len(_name(x)) for x in ui.update.pool.cards), 18)
    before = fit(name, longest) if room >= 64 else []
    if not card.healthy:
        return [label + styled(" ") + fit(join([before, fault], " "), room)]
    readings = _load_and_temperature(ui, card, room // 8 if room >= 34 else 0, room >= 22)
    spare = room - width_of(readings)
    after = join([amount if spare >= 30 else amount[:1] if spare >= 16 else [], readings], " ")
    bar = _bar(card, use, room - sum(width_of(x) + 1 for x in (before, after) if x))
    return [label + styled(" ") + join([before, bar, after], " ")]


def _load_and_temperature(
    ui: UiState, card: CardView, history: int, with_temperature: bool = True
) -> Line:
    """It has one width for all cards, so that their bars line up."""
    cards, parts = ui.update.pool.cards, []
    if any(x.utilization is not None for x in cards):
        if history:
            past = gauge(ui.utilization[card.node, card.uuid], history)
            parts.append(styled("▁" * (history - len(past)), FAINT) + styled(past, GOOD))
        parts.append(styled(f"{'' if card.utilization is None else f'{card.utilization}%':>4}"))
    if with_temperature and any(x.temperature is not None for x in cards):
        celsius = card.temperature or 0
        style = BAD + BOLD if celsius >= _HOT else WARN if celsius >= _WARM else FAINT
        degrees = styled(f"{celsius}°C" if celsius else "", style)
        parts.append(fit(degrees, 4 + (celsius > 99), right=True))
    return join(parts, " ")


def _bar(card: CardView, use: CardUse, width: int) -> Line:
    width = max(width, 1)
    scale = width / max(card.total, card.foreign + sum(x.leased for x in use.slices), 1)
    is_foreign_notable = card.foreign > card.total / 50  # Then it gets at least one cell.
    drawn = max(round(card.foreign * scale), is_foreign_notable)
    line, reach = styled("▒" * drawn, FAINT), float(card.foreign)
    for part in use.slices:
        reach += part.leased
        cells = min(max(round(reach * scale) - drawn, 1), width - drawn)
        line += _slice(part, cells)
        drawn += cells
    return line + styled("·" * (width - drawn), FAINT)


def _slice(part: Slice, cells: int) -> Line:
    if cells <= 0:
        return []
    style: Style = FAINT if part.study is None else trial_style(part.study, part.trial or 0)
    used = min(max(round(cells * part.used / max(part.leased, 1)), bool(part.used)), cells)
    names = [f" {part.label} "] if used else []
    if part.trial is not None:
        short = f"#{max(part.trial, 0)}"
        names += [f" {short} ", short] if used else [f"░{short}"]
    # A narrower last block keeps neighbours apart where there is no colour.
    blocks = "█" * (used - 1) + "▊" if used == cells else "█" * used + "░" * (cells - used)
    room = min(used or cells, cells - 1)
    name = next((x for x in map(styled, names) if width_of(x) <= room), [])
    named = styled(name[0].text, style + REVERSE if used else style) if name else []
    return named + styled(blocks[width_of(named) :], style)
