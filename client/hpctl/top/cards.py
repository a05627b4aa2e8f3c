"""The pane of cards: a grid that gives each as much room as their number allows."""

from collections import Counter
from math import ceil

from rich.style import Style

from hpctl.top import charts
from hpctl.top.board import Board
from hpctl.top.styled_text import (
    BAD,
    BOLD,
    FAINT,
    GOOD,
    PLAIN,
    REVERSE,
    WARN,
    Line,
    fit,
    hue,
    ink,
    join,
    spread,
    width_of,
    wrap,
)
from hpd.protocol.live_view import CardUse, Slice
from hpd.protocol.views import CardView, PoolView

_GAP, _NARROWEST = 3, 16
_WARM, _HOT = 80, 88  # Celsius
LEGEND = join(
    ink(sign, style) + ink(f" {meaning}", FAINT)
    for sign, style, meaning in (
        ("█", hue(0, 0), "used"),
        ("░", hue(0, 0), "leased"),
        ("▒", FAINT, "others"),
    )
)


def kinds(pool: PoolView) -> Line:
    names = Counter(_name(card) for card in pool.cards)
    style = WARN if any(card.simulated for card in pool.cards) else PLAIN
    return join((ink(f"{count} \u00d7 {name}", style) for name, count in names.items()), ", ")


def draw(board: Board, width: int, height: int) -> tuple[list[Line], int]:
    """At most so many lines, and how many cards they have no room for."""
    pool = board.update.pool
    if not pool.cards:
        return wrap(pool.without_cards, width, BAD if pool.fault else FAINT)[:height], 0
    count, has_nodes = len(pool.cards), board.has_nodes
    labels = [f"{x.node[-14:]}:{x.index}" if has_nodes else str(x.index) for x in pool.cards]
    label_width = max(width_of(ink(label)) for label in labels)
    most = max((width + _GAP) // (_NARROWEST + label_width - 1 + _GAP), 1)
    roomy = [n for n in range(1, 5) if ceil(count / n) * 2 <= height and width // n >= 64]
    # Bars of more than a hundred cells say no more, and take rows from the trials.
    columns = next((n for n in roomy if width // n <= 130 or n >= count), roomy[-1] if roomy else 0)
    is_tall = bool(columns)
    columns = columns or min(ceil(count / height), most)
    each = (width + _GAP) // columns - _GAP
    drawn = [
        _card(board, card, use, fit(ink(label, BOLD), label_width, True), each, is_tall)
        for card, use, label in zip(pool.cards, board.update.uses, labels, strict=True)
    ]
    rows = [drawn[at : at + columns] for at in range(0, count, columns)]
    board.first_card = max(min(board.first_card, len(rows) - height), 0)
    rows = rows[board.first_card :][:height]
    lines = [join(parts, " " * _GAP) for row in rows for parts in zip(*row, strict=True)]
    return lines, count - sum(map(len, rows))


def _name(card: CardView) -> str:
    return card.name.removeprefix("NVIDIA ").removeprefix("GeForce ")


def _card(
    board: Board, card: CardView, use: CardUse, label: Line, width: int, is_tall: bool
) -> list[Line]:
    room = width - width_of(label) - 1
    name = ink(_name(card), WARN if card.simulated else PLAIN)
    fault = ink(f"✗ {card.fault}", BAD)
    held = card.foreign + sum(x.used for x in use.slices)
    amount = ink(f"{charts.size(held):>4}") + ink(f"/{charts.size(card.total):<4}", FAINT)
    if is_tall:
        guests = ink("▒ " + ", ".join(use.others), FAINT) if use.others else []
        free = ink(f"{charts.size(card.free)} free", FAINT) if card.healthy else []
        vitals = _vitals(board, card, min(room // 4, 30)) if card.healthy else []
        about = fit(join([name, free, guests]), room - width_of(vitals) - 1)
        bar = join([_bar(card, use, room - 10), amount], " ") if card.healthy else fault
        indent = ink(" " * (width - room))
        return [label + ink(" ") + spread(about, vitals, room), indent + fit(bar, room)]
    longest = min(max(len(_name(x)) for x in board.update.pool.cards), 18)
    before = fit(name, longest) if room >= 64 else []
    if not card.healthy:
        return [label + ink(" ") + fit(join([before, fault], " "), room)]
    vitals = _vitals(board, card, room // 8 if room >= 34 else 0, room >= 22)
    spare = room - width_of(vitals)
    after = join([amount if spare >= 30 else amount[:1] if spare >= 16 else [], vitals], " ")
    bar = _bar(card, use, room - sum(width_of(x) + 1 for x in (before, after) if x))
    return [label + ink(" ") + join([before, bar, after], " ")]


def _vitals(board: Board, card: CardView, history: int, with_heat: bool = True) -> Line:
    """Of one width for all cards, so that their bars line up."""
    cards, parts = board.update.pool.cards, []
    if any(x.utilization is not None for x in cards):
        if history:
            past = charts.gauge(board.loads[card.node, card.uuid], history)
            parts.append(ink("▁" * (history - len(past)), FAINT) + ink(past, GOOD))
        parts.append(ink(f"{'' if card.utilization is None else f'{card.utilization}%':>4}"))
    if with_heat and any(x.temperature is not None for x in cards):
        heat = card.temperature or 0
        style = BAD + BOLD if heat >= _HOT else WARN if heat >= _WARM else FAINT
        parts.append(fit(ink(f"{heat}°C" if heat else "", style), 4 + (heat > 99), right=True))
    return join(parts, " ")


def _bar(card: CardView, use: CardUse, width: int) -> Line:
    width = max(width, 1)
    scale = width / max(card.total, card.foreign + sum(x.leased for x in use.slices), 1)
    drawn = max(round(card.foreign * scale), card.foreign * 50 > card.total)
    line, reach = ink("▒" * drawn, FAINT), float(card.foreign)
    for part in use.slices:
        reach += part.leased
        cells = min(max(round(reach * scale) - drawn, 1), width - drawn)
        line += _slice(part, cells)
        drawn += cells
    return line + ink("·" * (width - drawn), FAINT)


def _slice(part: Slice, cells: int) -> Line:
    if cells <= 0:
        return []
    style: Style = FAINT if part.study is None else hue(part.study, part.trial or 0)
    used = min(max(round(cells * part.used / max(part.leased, 1)), bool(part.used)), cells)
    names = [f" {part.label} "] if used else []
    if part.trial is not None:
        short = f"#{max(part.trial, 0)}"
        names += [f" {short} ", short] if used else [f"░{short}"]
    # A narrower last block keeps neighbours apart where there is no colour.
    blocks = "█" * (used - 1) + "▊" if used == cells else "█" * used + "░" * (cells - used)
    room = min(used or cells, cells - 1)
    name = next((x for x in map(ink, names) if width_of(x) <= room), [])
    named = ink(name[0].text, style + REVERSE if used else style) if name else []
    return named + ink(blocks[width_of(named) :], style)
