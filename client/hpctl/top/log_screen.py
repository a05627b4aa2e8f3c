"""One trial on the whole screen: its attempts, and the live output of one of them."""

import codecs
import time
from functools import partial

from rich.cells import chop_cells
from textual.app import ComposeResult
from textual.screen import ModalScreen

from hpctl.top import daemon_feed, details_pane, trials_pane
from hpctl.top.base_widgets import Canvas, bindings, key_hints
from hpctl.top.styled_text import Line, fit_height, join, rule, state_badge, styled, text
from hpctl.top.styles import ACCENT, BAD, FAINT, GOOD, HEADING, WARN
from hpctl.top.table import Column, first_visible_row, table
from hpctl.top.text_charts import duration, size
from hpctl.top.ui_state import UiState
from hpd.protocol.messages import GetLog
from hpd.protocol.terminal_text import plain_output
from hpd.protocol.views import AttemptView, StudyView, TrialRow

_MAX_LINES, _MAX_LINE_LENGTH = 10_000, 4000
_MAX_ATTEMPTS = 4  # on the screen at once


class Transcript:
    """The end of a program's output. A carriage return starts its line again, as in a terminal."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lines = [""]

    def add(self, data: bytes) -> int:
        """Returns how many lines it has grown by."""
        new = (self._lines.pop() + self._decoder.decode(data)).split("\n")
        for line in new[-_MAX_LINES:]:
            latest = line.rstrip("\r").rpartition("\r")[2]
            self._lines.append(latest[:_MAX_LINE_LENGTH] + "\r" * line.endswith("\r"))
        del self._lines[:-_MAX_LINES]
        return len(new) - 1

    def __len__(self) -> int:
        return len(self._lines) - (not self._lines[-1])

    def tail(self, back: int, width: int, height: int) -> list[Line]:
        """The rows on the screen when it is scrolled `back` so many lines from the end."""
        end = max(len(self) - back, 0)
        lines = (plain_output(x.rstrip("\r")) for x in self._lines[max(end - height, 0) : end])
        safe = (text(styled(line.expandtabs())) for line in lines)
        rows = [styled(part) for line in safe for part in chop_cells(line, width) or [""]]
        return rows[-height:]


class LogScreen(ModalScreen[None]):
    BINDINGS = bindings(
        ("escape,q,enter", "dismiss"),
        ("up,k", "back(1)"),
        ("down,j", "back(-1)"),
        ("pageup", "page(1)"),
        ("pagedown,space", "page(-1)"),
        ("home", f"back({_MAX_LINES})"),
        ("end", f"back(-{_MAX_LINES})"),
        ("left", "attempt(-1)"),
        ("right", "attempt(1)"),
    )

    def __init__(self, ui: UiState, study: StudyView, row: TrialRow) -> None:
        super().__init__()
        self._ui, self._study, self._row = ui, study, row
        self._chosen: int | None = None  # None goes with the latest attempt
        self._attempt: int | None = None
        self._feed: daemon_feed.Feed | None = None
        self._transcript = Transcript()
        self._placeholder = "It has not started."
        self._scroll, self._height = 0, 1  # The scroll counts lines back from the end.
        self._canvas = Canvas(self._draw)

    def compose(self) -> ComposeResult:
        yield self._canvas

    def on_unmount(self) -> None:
        if self._feed:
            self._feed.closed.set()

    def _receive(self, feed: daemon_feed.Feed, item: daemon_feed.FeedItem) -> None:
        if feed is self._feed:
            if isinstance(item, bytes):
                grown = self._transcript.add(item)
                self._scroll += grown if self._scroll else 0
                self._placeholder = "No output so far."
            else:
                self._placeholder = str(item)
            self.action_back(0)

    def on_mouse_scroll_up(self) -> None:
        self.action_back(3)

    def on_mouse_scroll_down(self) -> None:
        self.action_back(-3)

    def action_back(self, by: int) -> None:
        most = len(self._transcript) - 1
        self._scroll = max(min(self._scroll + by, most), 0)
        self._canvas.redraw()

    def action_page(self, by: int) -> None:
        self.action_back(by * max(self._height - 1, 1))

    def action_attempt(self, by: int) -> None:
        wanted = max((self._attempt or 0) + by, 0)
        self._chosen = wanted if wanted < len(self._row.trial.attempts) - 1 else None
        self._canvas.redraw()

    def _listen(self) -> None:
        row = self._row
        attempt = len(row.trial.attempts) - 1 if self._chosen is None else self._chosen
        if attempt >= 0 and attempt != self._attempt:
            self.on_unmount()
            self._attempt, self._transcript, self._scroll = attempt, Transcript(), 0
            self._placeholder = ""
            request = GetLog(str(self._study.id), None if row.key < 0 else row.key, attempt)
            source = partial(daemon_feed.output, request)
            self._feed = daemon_feed.Feed(source, partial(self.call_later, self._receive))

    def _draw(self, width: int, height: int) -> list[Line]:
        if self._ui.study_id == self._study.id:
            self._row = self._ui.trials.rows.get(self._row.key, self._row)
        self._listen()
        row, study = self._row, self._study
        title = [
            styled(trials_pane.name(row).capitalize(), HEADING),
            styled(study.name),
            state_badge(row.trial.state),
        ]
        about = details_pane.of_trial(study, row, width - 2, max(height // 6, 2))
        lines = [rule(join(title), [], width), *(styled(" ") + line for line in about)]
        if row.trial.attempts:
            lines += [rule(styled("Attempts", HEADING), [], width), *self._attempts(width)]
        self._height = room = max(height - len(lines) - 2, 1)
        # Once the first line is in sight, there is no further back to go.
        while self._scroll and len(self._transcript.tail(self._scroll, width - 2, room)) < room:
            self._scroll -= 1
        state = styled(f"{self._scroll:,} more below; End follows", WARN) if self._scroll else []
        which = [] if self._attempt is None else styled(f"attempt {self._attempt}")
        lines.append(rule(join([styled("Output", HEADING), which]), state, width))
        shown = self._transcript.tail(self._scroll, width - 2, room)
        lines += [styled(" ") + line for line in shown or [styled(self._placeholder, FAINT)]]
        keys = [("↑↓", "scroll"), ("←→", "attempt"), ("End", "follow"), ("Esc", "back")]
        return [*fit_height(lines, height - 1), key_hints(keys, width)]

    def _attempts(self, width: int) -> list[Line]:
        every, current = self._row.trial.attempts, self._attempt or 0
        first = first_visible_row(len(every), current, _MAX_ATTEMPTS, len(every))
        shown = every[first : first + _MAX_ATTEMPTS]
        has_nodes = self._ui.has_nodes
        columns = [
            Column("#", [styled(x.number) for x in shown], right=True),
            Column("OUTCOME", [_outcome(x) for x in shown]),
            Column("GPU", [styled(trials_pane.place(x, has_nodes)) for x in shown], 1),
            Column("PEAK/LEASE", [_share(x.gpu_peak, x.gpu_memory) for x in shown], 2),
            Column("RAM", [_share(x.memory_peak, x.memory) for x in shown], 3),
            Column("TIME", [_time(x) for x in shown], 1, right=True),
            Column("EXIT", [styled(x.exit_status) for x in shown], 2, right=True),
            Column("START", [styled(x.start) for x in shown], 4),
        ]
        notes = [styled(x.cold_reason, FAINT) if x.cold_reason else [] for x in shown]
        heading, *rows = table(columns, notes, width - 2, 0)
        marks = (styled("▸" if x.number == current else " ", ACCENT) for x in shown)
        return [styled(" ") + heading, *(a + b for a, b in zip(marks, rows, strict=True))]


def _outcome(attempt: AttemptView) -> Line:
    styles = {None: ACCENT, "completed": GOOD, "paused": WARN, "pruned": FAINT, "cancelled": FAINT}
    return styled(attempt.outcome or "running", styles.get(attempt.outcome, BAD))


def _share(peak: int | None, lease: int | None) -> Line:
    used = "?" if peak is None else size(peak)
    return styled(f"{used}/{size(lease)}") if lease else []


def _time(attempt: AttemptView) -> Line:
    end = attempt.ended or time.time()
    return styled(duration(end - attempt.started)) if attempt.started else []
