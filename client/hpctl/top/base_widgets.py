"""What all screens are made of: a widget that shows styled lines, key bindings and hints."""

from collections.abc import Callable

from textual.binding import Binding, BindingType
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from hpctl.top.styled_text import Line, fit, join, styled, width_of
from hpctl.top.styles import FAINT, HEADING


class Canvas(Widget):
    """Only the lines that have changed are sent to the terminal."""

    ALLOW_SELECT = False
    DEFAULT_CSS = "Canvas { height: 1fr; }"

    def __init__(self, draw: Callable[[int, int], list[Line]]) -> None:
        super().__init__()
        self._draw = draw
        self._lines: list[Line] = []

    def on_resize(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        width, height = self.size
        if width < 4 or not height:
            return
        old, self._lines = self._lines, self._draw(width, height)
        for y in range(height):
            if old[y : y + 1] != self._lines[y : y + 1]:
                self.refresh(Region(0, y, width, 1))

    def render_line(self, y: int) -> Strip:
        line = self._lines[y] if y < len(self._lines) else []
        return Strip(fit(line, self.size.width), self.size.width).simplify()


def bindings(*actions: tuple[str, str]) -> list[BindingType]:
    """With priority, an action ends before the next key is routed. Otherwise a filter that is
    typed quickly after its `/` would be taken for commands."""
    return [Binding(keys, action, priority=True) for keys, action in actions]


def key_hints(keys: list[tuple[str, str]], width: int) -> Line:
    """Drops those that don't fit, from the right, but always keeps the last two."""
    parts = [styled(name, HEADING) + styled(f" {meaning}", FAINT) for name, meaning in keys]
    while len(parts) > 2 and width_of(join(parts)) >= width:
        del parts[-3]
    return styled(" ") + join(parts)
