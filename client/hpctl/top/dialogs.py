"""The dialogs over the main screen: a confirmation, the help, and all the cards."""

from textual.app import ComposeResult
from textual.screen import ModalScreen

from hpctl.top import layout
from hpctl.top.base_widgets import Canvas, bindings, key_hints
from hpctl.top.cards_pane import LEGEND
from hpctl.top.styled_text import Line, fit, fit_height, styled, wrap
from hpctl.top.styles import BOLD, FAINT, HEADING
from hpctl.top.ui_state import UiState

_KEYS = (
    ("↑ ↓  j k", "move; also PgUp, PgDn, Home, End and the mouse"),
    ("← →", "the study before or after"),
    ("Tab", "switch between studies and trials"),
    ("Enter", "the trial's live log and its attempts"),
    ("s  S", "sort by the next column; reverse"),
    ("/", "filter, as in: failed adam lr<1e-3 #12. Esc clears it"),
    ("p", "pause or resume the study"),
    ("r", "retry the trial, or all of the study's that failed"),
    ("+  -", "raise or lower the study's priority"),
    ("c", "cancel the trial or the study, after asking"),
    ("g", "the cards, on the whole screen"),
    ("q", "quit; the studies go on"),
)
_BOX = """
{0} {{ align: center middle; }}
{0} Canvas {{ width: 72; max-width: 100%; max-height: 100%; padding: 0 1;
    border: round ansi_default; background: ansi_default; }}
"""


class Confirm(ModalScreen[bool]):
    DEFAULT_CSS = _BOX.format("Confirm") + "Confirm Canvas { height: 7; }"
    BINDINGS = bindings(("y,Y", "dismiss(True)"), ("n,N,escape,q,enter", "dismiss(False)"))

    def __init__(self, question: str, consequence: str) -> None:
        super().__init__()
        self._question, self._consequence = question, consequence

    def compose(self) -> ComposeResult:
        yield Canvas(self._draw)

    def _draw(self, width: int, height: int) -> list[Line]:
        lines = [*wrap(self._question, width, BOLD)[:2], [], *wrap(self._consequence, width)]
        keys = key_hints([("y", "cancel it"), ("n", "leave it")], width)
        return [*fit_height(lines, height - 1), keys[1:]]


class Help(ModalScreen[None]):
    DEFAULT_CSS = _BOX.format("Help") + f"Help Canvas {{ height: {len(_KEYS) + 7}; }}"
    BINDINGS = bindings(("escape,q,enter,question_mark,h", "dismiss"))

    def compose(self) -> ComposeResult:
        yield Canvas(self._draw)

    def _draw(self, width: int, height: int) -> list[Line]:
        keys = [fit(styled(name, HEADING), 11) + styled(meaning) for name, meaning in _KEYS]
        bars = fit(styled("Memory", BOLD), 11) + LEGEND + styled("  · free", FAINT)
        star = fit(styled("★", BOLD), 11) + styled("the study's best trial")
        title = styled("Keys", BOLD) + styled("       Esc closes this", FAINT)
        return [title, [], *keys, [], bars, star]


class AllCards(ModalScreen[None]):
    BINDINGS = bindings(("escape,q,g", "dismiss"), ("up,k", "move(-1)"), ("down,j", "move(1)"))

    def __init__(self, ui: UiState) -> None:
        super().__init__()
        self._ui, self._canvas = ui, Canvas(self._draw)

    def compose(self) -> ComposeResult:
        yield self._canvas

    def action_move(self, by: int) -> None:
        self._ui.first_card += by
        self._canvas.redraw()

    def on_unmount(self) -> None:
        self._ui.first_card = 0

    def _draw(self, width: int, height: int) -> list[Line]:
        lines = layout.draw_cards(self._ui, width, max(height - 2, 1), "scroll")
        keys = key_hints([("↑↓", "scroll"), ("Esc", "back")], width)
        return [*fit_height(lines, height - 1), keys]
