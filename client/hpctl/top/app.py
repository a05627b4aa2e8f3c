"""The Textual application."""

from typing import ClassVar

from textual.app import App
from textual.binding import BindingType
from textual.screen import Screen

from hpctl.top.board import Board
from hpctl.top.canvas import key
from hpctl.top.screen import Main
from hpd.protocol.errors import HpdError
from hpd.protocol.live_view import Update


class Top(App[HpdError]):
    """It returns the error that ended it, if one did."""

    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        key("ctrl+c", "quit"),
        key("ctrl+z", "suspend_process"),
    ]

    def __init__(self, first: Update, is_roaming: bool) -> None:
        super().__init__(ansi_color=True)
        self._board = Board(first, has_colour=not self.no_color)
        self._board.pane, self._board.is_roaming = "trials", is_roaming

    def get_default_screen(self) -> Screen[None]:
        return Main(self._board)
