"""Shares the screen out among the panes."""

from dataclasses import dataclass, field

from hpctl.top import cards_pane, details_pane, studies_pane, trials_pane
from hpctl.top.styled_text import Line, fit, fit_height, join, rule, styled, text, width_of, wrap
from hpctl.top.styles import ACCENT, BAD, BOLD, FAINT, HEADING, PLAIN, REVERSE, SELECTED, WARN
from hpctl.top.table import first_visible_row
from hpctl.top.text_charts import size
from hpctl.top.ui_state import UiState
from hpd.protocol.units import counted

_EMPTY = "No studies yet. Submit one with: hpctl submit study.yaml"


@dataclass
class Page:
    lines: list[Line] = field(default_factory=list)
    rows: dict[int, tuple[str, int]] = field(default_factory=dict)  # by line: its pane and index


def draw(ui: UiState, width: int, height: int) -> Page:
    page, update = Page(), ui.update
    is_tall = height >= 36
    gap: list[Line] = [[]] * is_tall
    page.lines += draw_cards(ui, width, max(height // 4 if update.studies else height - 4, 1))
    page.lines += gap
    if not update.studies:
        page.lines += [rule(styled("Studies", HEADING), [], width), styled(f" {_EMPTY}", FAINT)]
    else:
        # The studies get a sixth of the screen, and up to a third if the trials can spare it.
        spare = height - len(page.lines) - len(ui.trials.shown) - 8 - 12 * is_tall
        _add_studies(page, ui, width, max(height // 6, 1, min(spare, height // 3)))
        page.lines += gap
        room = height - len(page.lines)
        details_height = 0 if room < 9 else min(room // 4, 10) + 2 if is_tall else 3
        _add_trials(page, ui, width, room - details_height)
        page.lines = fit_height(page.lines, height - details_height)
        page.lines += _details(ui, width, details_height)
    page.lines = fit_height(page.lines, height)
    return page


def snapshot(ui: UiState, width: int) -> list[Line]:
    page, update = Page(), ui.update
    page.lines += draw_cards(ui, width, max(len(update.pool.cards), 3))
    if not update.studies:
        return [*page.lines, styled(_EMPTY)]
    _add_studies(page, ui, width, len(update.studies))
    _add_trials(page, ui, width, len(ui.trials.shown) + 3)
    return page.lines


def draw_cards(ui: UiState, width: int, height: int, remedy: str = "press g") -> list[Line]:
    pool = ui.update.pool
    lines, hidden = cards_pane.draw(ui, width - 2, height)
    unusable = sum(not card.healthy for card in pool.cards)
    machine = styled(f"{counted(pool.cpus, 'core')}, {size(pool.memory)} RAM", FAINT)
    has_room_for_machine = width >= 110 or not pool.cards
    title = join(
        [
            styled("hpd", HEADING),
            styled(f"{unusable} unusable", BAD + BOLD) if unusable else [],
            cards_pane.kinds(pool),
            machine if has_room_for_machine and not ui.has_nodes else [],
        ]
    )
    legend = cards_pane.LEGEND if pool.cards else []
    note = styled(f"{hidden} more: {remedy}", WARN) if hidden else legend
    faults = [pool.disk_fault, pool.cluster_fault]
    faults += [f"node {x.name}: {x.fault}" for x in pool.nodes if x.fault and ui.has_nodes]
    fault_text = "; ".join(filter(None, faults))
    fault_lines = wrap(f"✗ {fault_text}", width - 2, BAD + BOLD)[:2] if fault_text else []
    return [rule(title, note, width), *(styled(" ") + line for line in (*lines, *fault_lines))]


def _add_studies(page: Page, ui: UiState, width: int, height: int) -> None:
    every, cursor = ui.update.studies, ui.study_index
    first = ui.first_study = first_visible_row(ui.first_study, cursor, height, len(every))
    note = styled(f"{cursor + 1} of {len(every)}", FAINT) if len(every) > height else []
    page.lines.append(rule(styled("Studies", HEADING), note, width))
    lines = studies_pane.draw(ui, every[first : first + height], width - 2)
    _add_table(page, ui, "studies", lines, first, cursor, width)


def _add_trials(page: Page, ui: UiState, width: int, height: int) -> None:
    if ui.study is None:
        return
    study, trials, cursor = ui.study.study, ui.trials, ui.trial_index
    # The next trial is made only once there is room for it, so it has no row of its own.
    has_next = ui.study.waits_for and trials.shown and "waiting" not in study.counts
    ui.trial_rows = height = max(height - 2 - bool(has_next), 1)
    first = ui.first_trial = first_visible_row(ui.first_trial, cursor, height, len(trials.shown))
    total = sum(study.counts.values())
    order = trials.order.removeprefix("=") + ", reversed" * trials.is_reversed
    to_come = ui.update.to_come
    if trials.filter:
        count = f"{len(trials.shown):,} of {total:,} match"
    elif ui.selected is not None:
        count = f"{cursor + 1:,} of {max(total, len(trials.shown)):,}"
    else:
        count = f"{total:,} in all" if total > height else ""
    note = [
        styled(f"loading {to_come:,} more", WARN) if to_come > 500 else [],
        styled(count, FAINT) if count else [],
        styled(f"by {order}", PLAIN) if order != "newest" else [],
    ]
    title = [
        styled("Trials", HEADING),
        fit(styled(study.name), min(width_of(styled(study.name)), width // 3)),
        styled(f"/{trials.filter}", WARN) if trials.filter else [],
    ]
    page.lines.append(rule(join(title), join(note), width))
    if has_next:
        page.lines.append(fit(styled(" ○ next: ", WARN) + styled(ui.study.waits_for, FAINT), width))
    if rows := [trials.rows[key] for key in trials.shown[first : first + height]]:
        lines = trials_pane.draw(ui, study, rows, width - 2)
        _add_table(page, ui, "trials", lines, first, cursor, width)
    elif trials.filter:
        page.lines.append(styled(" No trial matches. Esc clears the filter.", FAINT))
    elif not total:
        why = wrap(studies_pane.why(ui.study) or "No trials yet.", width - 2, WARN)
        page.lines += [styled(" ") + line for line in why]


def _add_table(
    page: Page, ui: UiState, pane: str, lines: list[Line], first: int, cursor: int, width: int
) -> None:
    page.lines.append(styled(" ") + lines[0])
    for i, line in enumerate(lines[1:], first):
        page.rows[len(page.lines)] = pane, i
        is_selected = i == cursor and ui.pane is not None
        line = styled("▸" if is_selected else " ", ACCENT) + line
        if is_selected and ui.pane == pane:
            line = styled(text(fit(line, width)), SELECTED if ui.has_colour else REVERSE)
        page.lines.append(line)


def _details(ui: UiState, width: int, height: int) -> list[Line]:
    if not height or ui.study is None:
        return []
    study, trial = ui.study.study, ui.trial if ui.pane == "trials" else None
    title = trials_pane.name(trial).capitalize() if trial else f"Study {study.id}"
    lines = details_pane.draw(ui, ui.study, trial, width - 2, height - 1 - (height > 6))
    return [rule(styled(title, BOLD), [], width), *(styled(" ") + line for line in lines)]
