"""Lays out a table in the width that there is, dropping the least needed columns."""

from dataclasses import dataclass

from hpctl.top.styled_text import Line, fit, styled, width_of
from hpctl.top.styles import BOLD, FAINT

_GAP = 2


@dataclass
class Column:
    title: str
    cells: list[Line]
    drop_order: int = 0  # the highest is dropped first, and 0 never
    right: bool = False
    max_width: int = 28
    is_sorted: bool = False

    def __post_init__(self) -> None:
        self.heading = styled(self.title, BOLD if self.is_sorted else FAINT)
        self.width = min(max(map(width_of, [self.heading, *self.cells])), self.max_width)


def table(columns: list[Column], notes: list[Line], width: int, room_for_notes: int) -> list[Line]:
    """The heading and the rows. A note follows its row's last cell, even over empty columns."""
    kept, room = set(), width - (room_for_notes if any(notes) else 0) + _GAP
    for i, column in sorted(enumerate(columns), key=lambda x: x[1].drop_order):
        stays = column.width + _GAP <= room or not column.drop_order
        if stays and any(column.cells):
            kept.add(i)
            room -= column.width + _GAP
    columns = [columns[i] for i in sorted(kept)]

    def row(cells: list[Line], note: Line) -> Line:
        while note and cells and not cells[-1]:
            cells.pop()
        line = Line()
        for column, cell in zip(columns, cells, strict=False):
            line += fit(cell, column.width, column.right) + styled(" " * _GAP)
        return fit(line + note if note else line[:-1], width)

    body = [row([column.cells[i] for column in columns], x) for i, x in enumerate(notes)]
    return [row([column.heading for column in columns], []), *body]


def first_visible_row(first: int, cursor: int, height: int, count: int) -> int:
    """The first row to show, moved as little as keeps the cursor in sight."""
    return max(min(max(min(first, cursor), cursor - height + 1), count - height), 0)
