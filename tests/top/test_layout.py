"""The panes hold together at any size, with any pool, and with any text."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from hpctl.top import layout, styled_text
from hpctl.top.log_screen import Transcript
from hpctl.top.ui_state import UiState
from hpd.protocol.daemon_options import Options
from hpd.protocol.spec import Objective
from hpd.protocol.views import (
    CardUse,
    CardView,
    PoolView,
    Slice,
    StudyRow,
    StudyView,
    TrialRow,
    TrialView,
    Update,
)

GIB = 2**30


def ui_state(cards=8, nodes=1, text="spam", values=(3.0, 1.0, 2.0), state="completed"):
    views = [
        CardView(
            *(f"node{at % nodes}", at // nodes, f"GPU-{at}", text, True, None, False),
            *(24 * GIB, 8 * GIB, GIB, 15 * GIB, 50, [], 60),
        )
        for at in range(cards)
    ]
    uses = [CardUse([Slice(text, 1, at, 8 * GIB, 4 * GIB)], [text]) for at in range(cards)]
    rows = []
    for number, value in enumerate(values):
        trial = TrialView(
            number=number,
            state=state,
            params={text: value, "group": {"mixed": text if number % 2 else number}},
            value=value,
            values=[value],
            reason=None if state == "completed" else text,
            output_tail=text,
            step=number,
            metrics={text: value},
            dir="/d",
            checkpoint=text,
            attempts=[],
        )
        rows.append(TrialRow(number, trial, False, text, list(values), None))
    counts, metrics = {state: len(rows)}, [Objective(text, "maximize")]
    study = StudyView(
        1, text, "running", text, "/d", None, text, metrics, 9, counts, [text], 0, None
    )
    pool = PoolView(1, "0", "/h", Options(), 8, 64 * GIB, views, None, None)
    found = UiState(Update(pool, uses, [StudyRow(study, False, 60.0, text)], 1, rows))
    found.pane = "trials"
    return found


def screen(ui, width, height):
    return "\n".join(map(styled_text.text, layout.draw(ui, width, height).lines))


@settings(max_examples=120)
@given(
    width=st.integers(4, 260),
    height=st.integers(1, 80),
    cards=st.sampled_from([0, 1, 3, 8, 64]),
    text=st.text(st.characters(), max_size=60) | st.just("漢字\x1b[2J\n" * 50),
    values=st.lists(st.floats(), max_size=6),
    state=st.sampled_from(["waiting", "running", "completed", "failed"]),
    pane=st.sampled_from(["studies", "trials"]),
    sorts=st.integers(0, 6),
)
def test_any_state_fills_any_screen_with_printable_text(
    width, height, cards, text, values, state, pane, sorts
):
    shown = ui_state(cards, 1 + cards // 8, text, values, state)
    shown.pane = pane
    for _ in range(sorts):
        shown.trials.arrange(shown.trials.next_order(), sorts % 2 == 0, "")
    lines = layout.draw(shown, width, height).lines
    assert len(lines) == height
    assert all(styled_text.text(line).isprintable() for line in lines)


@pytest.mark.parametrize(("cards", "width", "height"), [(8, 80, 23), (8, 200, 59), (64, 200, 59)])
def test_every_card_has_a_place_and_nothing_overflows(cards, width, height):
    text = screen(ui_state(cards), width, height)
    assert text.count("50%") == text.count("60°C") == cards
    assert max(map(len, text.splitlines())) == width


def test_cards_without_a_place_are_counted():
    text = screen(ui_state(64), 80, 23)
    assert f"{64 - text.count('50%')} more: press g" in text


def test_nodes_are_named_only_where_there_are_several():
    assert "node0" not in screen(ui_state(), 120, 40)
    assert "node1:3" in screen(ui_state(nodes=2), 120, 40)


def test_the_best_come_first_and_nan_comes_last_either_way():
    listing = ui_state(values=[1.0, math.nan, 3.0, 2.0]).trials
    listing.arrange("best", False, "")
    assert listing.shown == [2, 3, 0, 1]
    listing.arrange("best", True, "")
    assert listing.shown == [0, 3, 2, 1]
    listing.arrange("newest", False, "spam>1 group.mixed=SP")
    assert listing.shown == [3]


def test_output_may_be_cut_anywhere():
    transcript = Transcript()
    for byte in "é\r\n1%\r2%\r\x1b[31mdone\x1b[0m\n".encode():
        transcript.add(bytes([byte]))
    assert [styled_text.text(line) for line in transcript.tail(0, 80, 10)] == ["é", "done"]


def test_a_trial_that_ended_during_a_gap_is_not_left_running():
    shown = ui_state(state="running")
    shown.move_trial(2)
    shown.apply(replace(shown.update, trials=shown.update.trials[1:], is_first=True))
    assert shown.trials.shown == [2, 1]
    assert shown.focus.everything  # to learn what became of the chosen one
