"""The Textual application that runs the live view in a terminal."""

from textual.app import App
from textual.screen import Screen

from hpctl.top.base_widgets import bindings
from hpctl.top.main_screen import MainScreen
from hpctl.top.ui_state import UiState
from hpd.protocol.errors import HpdError
from hpd.protocol.views import Update


class Top(App[HpdError]):
    """It returns the error that ended it, if one did."""

    ENABLE_COMMAND_PALETTE = False
    BINDINGS = bindings(("ctrl+c", "quit"), ("ctrl+z", "suspend_process"))

    def __init__(self, first: Update, follows_work: bool) -> None:
        super().__init__(ansi_color=True)
        self._ui = UiState(first, has_colour=not self.no_color)
        self._ui.pane, self._ui.follows_work = "trials", follows_work

    def get_default_screen(self) -> Screen[None]:
        return MainScreen(self._ui)
