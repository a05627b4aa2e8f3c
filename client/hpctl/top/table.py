"""Lays out columns in the room that there is, leaving out the least needed."""

from dataclasses import dataclass

from hpctl.top.styled_text import BOLD, FAINT, Line, fit, ink, width_of

_GAP = 2


@dataclass
class Column:
    title: str
    cells: list[Line]
    rank: int = 0  # the highest is the first to be left out
    right: bool = False
    most: int = 28
    is_sorted: bool = False

    def __post_init__(self) -> None:
        self.heading = ink(self.title, BOLD if self.is_sorted else FAINT)
        self.width = min(max(map(width_of, [self.heading, *self.cells])), self.most)


def table(columns: list[Column], notes: list[Line], width: int, room_for_notes: int) -> list[Line]:
    """The heading and the rows. A note follows its row's last cell, even over empty columns."""
    kept, room = set(), width - (room_for_notes if any(notes) else 0) + _GAP
    for at, column in sorted(enumerate(columns), key=lambda x: x[1].rank):
        if any(column.cells) and (column.width + _GAP <= room or not column.rank):
            kept.add(at)
            room -= column.width + _GAP
    columns = [columns[at] for at in sorted(kept)]

    def row(cells: list[Line], note: Line) -> Line:
        while note and cells and not cells[-1]:
            cells.pop()
        line = Line()
        for column, cell in zip(columns, cells, strict=False):
            line += fit(cell, column.width, column.right) + ink(" " * _GAP)
        return fit(line + note if note else line[:-1], width)

    body = [row([column.cells[at] for column in columns], x) for at, x in enumerate(notes)]
    return [row([column.heading for column in columns], []), *body]


def window(first: int, cursor: int, height: int, count: int) -> int:
    """The first row to show, moved as little as keeps the cursor in sight."""
    return max(min(max(min(first, cursor), cursor - height + 1), count - height), 0)
