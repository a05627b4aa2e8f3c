"""Shares the screen out among the panes."""

from dataclasses import dataclass, field

from hpctl.top import cards, charts, details, studies, trials
from hpctl.top.board import Board
from hpctl.top.styled_text import (
    ACCENT,
    BAD,
    BOLD,
    FAINT,
    HEADING,
    PLAIN,
    WARN,
    Line,
    block,
    fit,
    highlight,
    ink,
    join,
    rule,
    width_of,
    wrap,
)
from hpctl.top.table import window
from hpd.protocol.units import counted

_EMPTY = "No studies yet. Submit one with: hpctl submit study.yaml"


@dataclass
class Page:
    lines: list[Line] = field(default_factory=list)
    rows: dict[int, tuple[str, int]] = field(default_factory=dict)  # by line: its pane and index


def draw(board: Board, width: int, height: int) -> Page:
    page, update = Page(), board.update
    is_tall = height >= 36
    gap: list[Line] = [[]] * is_tall
    page.lines += draw_cards(board, width, max(height // 4 if update.studies else height - 4, 1))
    page.lines += gap
    if not update.studies:
        page.lines += [rule(ink("Studies", HEADING), [], width), ink(f" {_EMPTY}", FAINT)]
    else:
        spare = height - len(page.lines) - len(board.listing.shown) - 8 - 12 * is_tall
        _add_studies(page, board, width, max(height // 6, 1, min(spare, height // 3)))
        page.lines += gap
        room = height - len(page.lines)
        below = 0 if room < 9 else min(room // 4, 10) + 2 if is_tall else 3
        _add_trials(page, board, width, room - below)
        page.lines = block(page.lines, height - below) + _details(board, width, below)
    page.lines = block(page.lines, height)
    return page


def snapshot(board: Board, width: int) -> list[Line]:
    page, update = Page(), board.update
    page.lines += draw_cards(board, width, max(len(update.pool.cards), 3))
    if not update.studies:
        return [*page.lines, ink(_EMPTY)]
    _add_studies(page, board, width, len(update.studies))
    _add_trials(page, board, width, len(board.listing.shown) + 3)
    return page.lines


def draw_cards(board: Board, width: int, height: int, remedy: str = "press g") -> list[Line]:
    pool = board.update.pool
    lines, hidden = cards.draw(board, width - 2, height)
    sick = sum(not card.healthy for card in pool.cards)
    machine = ink(f"{counted(pool.cpus, 'core')}, {charts.size(pool.memory)} RAM", FAINT)
    title = join(
        [
            ink("hpd", HEADING),
            ink(f"{sick} unusable", BAD + BOLD) if sick else [],
            cards.kinds(pool),
            machine if (width >= 110 or not pool.cards) and not board.has_nodes else [],
        ]
    )
    note = ink(f"{hidden} more: {remedy}", WARN) if hidden else cards.LEGEND if pool.cards else []
    faults = [pool.disk_fault, pool.cluster_fault]
    faults += [f"node {x.name}: {x.fault}" for x in pool.nodes if x.fault and board.has_nodes]
    trouble = "; ".join(filter(None, faults))
    alarm = wrap(f"✗ {trouble}", width - 2, BAD + BOLD)[:2] if trouble else []
    return [rule(title, note, width), *(ink(" ") + line for line in (*lines, *alarm))]


def _add_studies(page: Page, board: Board, width: int, height: int) -> None:
    every, at = board.update.studies, board.study_at
    first = board.first_study = window(board.first_study, at, height, len(every))
    note = ink(f"{at + 1} of {len(every)}", FAINT) if len(every) > height else []
    page.lines.append(rule(ink("Studies", HEADING), note, width))
    lines = studies.draw(board, every[first : first + height], width - 2)
    _add_table(page, board, "studies", lines, first, at, width)


def _add_trials(page: Page, board: Board, width: int, height: int) -> None:
    if board.study is None:
        return
    study, listing, at = board.study.study, board.listing, board.trial_at
    # The next trial is made only once there is room for it, so it has no row of its own.
    has_next = board.study.waits_for and listing.shown and "waiting" not in study.counts
    board.room = height = max(height - 2 - bool(has_next), 1)
    first = board.first_trial = window(board.first_trial, at, height, len(listing.shown))
    total = sum(study.counts.values())
    order = listing.order.removeprefix("=") + ", reversed" * listing.is_reversed
    to_come = board.update.to_come
    if listing.filter:
        count = f"{len(listing.shown):,} of {total:,} match"
    elif board.pinned is not None:
        count = f"{at + 1:,} of {max(total, len(listing.shown)):,}"
    else:
        count = f"{total:,} in all" if total > height else ""
    note = [
        ink(f"loading {to_come:,} more", WARN) if to_come > 500 else [],
        ink(count, FAINT) if count else [],
        ink(f"by {order}", PLAIN) if order != "newest" else [],
    ]
    title = [
        ink("Trials", HEADING),
        fit(ink(study.name), min(width_of(ink(study.name)), width // 3)),
        ink(f"/{listing.filter}", WARN) if listing.filter else [],
    ]
    page.lines.append(rule(join(title), join(note), width))
    if has_next:
        page.lines.append(fit(ink(" ○ next: ", WARN) + ink(board.study.waits_for, FAINT), width))
    if rows := [listing.rows[key] for key in listing.shown[first : first + height]]:
        lines = trials.draw(board, study, rows, width - 2)
        _add_table(page, board, "trials", lines, first, at, width)
    elif listing.filter:
        page.lines.append(ink(" No trial matches. Esc clears the filter.", FAINT))
    elif not total:
        why = wrap(studies.why(board.study) or "No trials yet.", width - 2, WARN)
        page.lines += [ink(" ") + line for line in why]


def _add_table(
    page: Page, board: Board, pane: str, lines: list[Line], first: int, cursor: int, width: int
) -> None:
    page.lines.append(ink(" ") + lines[0])
    for at, line in enumerate(lines[1:], first):
        page.rows[len(page.lines)] = pane, at
        is_chosen = at == cursor and board.pane is not None
        line = ink("▸" if is_chosen else " ", ACCENT) + line
        is_lit = is_chosen and board.pane == pane
        page.lines.append(highlight(fit(line, width), board.has_colour) if is_lit else line)


def _details(board: Board, width: int, height: int) -> list[Line]:
    if not height or board.study is None:
        return []
    study, trial = board.study.study, board.trial if board.pane == "trials" else None
    title = trials.name(trial).capitalize() if trial else f"Study {study.id}"
    lines = details.draw(board, board.study, trial, width - 2, height - 1 - (height > 6))
    return [rule(ink(title, BOLD), [], width), *(ink(" ") + line for line in lines)]
