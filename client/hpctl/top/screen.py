"""The main screen: it keeps the board fed, and turns keys into requests."""

import threading
from functools import partial
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.message import Message
from textual.screen import Screen
from textual.timer import Timer
from textual.widgets import Input

from hpctl.terminal import phrases
from hpctl.top import feed, layout, trials
from hpctl.top.board import Board
from hpctl.top.canvas import Canvas, Heard, hints, key
from hpctl.top.dialogs import AllCards, Confirm, Help
from hpctl.top.logview import LogView
from hpctl.top.styled_text import BAD, BOLD, GOOD, WARN, Line, ink, wrap
from hpd.protocol import messages
from hpd.protocol.connection import ask
from hpd.protocol.errors import HpdError
from hpd.protocol.live_view import Focus, Update

_FAR = 10**9
_NOTICE_STAYS = 6.0  # seconds


class _Answered(Message):
    def __init__(self, words: str, has_failed: bool) -> None:
        super().__init__()
        self.words, self.has_failed = words, has_failed


class Main(Screen[None]):
    AUTO_FOCUS = ""
    DEFAULT_CSS = """
    Main Input, Main Input:focus {
        dock: bottom; height: 1; border: none; padding: 0 1;
        background: ansi_default; color: ansi_default; background-tint: transparent;
        &>.input--cursor { background: ansi_default; color: ansi_default; text-style: reverse; }
        &>.input--placeholder { color: ansi_default; text-style: dim; }
    }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        key("up,k", "move(-1)"),
        key("down,j", "move(1)"),
        key("pageup", "page(-1)"),
        key("pagedown,space", "page(1)"),
        key("home", f"move(-{_FAR})"),
        key("end,G", f"move({_FAR})"),
        key("left", "study(-1)"),
        key("right", "study(1)"),
        key("tab,shift+tab", "switch"),
        key("enter", "enter"),
        key("l", "open"),
        key("s", "sort"),
        key("S", "reverse"),
        key("slash", "filter"),
        key("escape", "clear"),
        key("p", "pause"),
        key("r", "retry"),
        key("plus,equals_sign", "prioritize(1)"),
        key("minus", "prioritize(-1)"),
        key("c", "cancel"),
        key("g", "cards"),
        key("question_mark,h,f1", "help"),
        key("q", "quit"),
    ]

    def __init__(self, board: Board) -> None:
        super().__init__()
        self._board, self._page = board, layout.Page()
        self._feed: feed.Feed | None = None
        self._focus: Focus | None = None
        self._away: str | None = None
        self._notice: tuple[str, bool] | None = None
        self._notice_timer: Timer | None = None
        self._sent: threading.Thread | None = None
        self._priorities: dict[int, int] = {}  # asked for, and not yet seen in an update
        self._seeks_end = False
        hint = "Filter, as in: failed adam lr<1e-3 #12"
        self._box = Input(placeholder=hint, max_length=200, select_on_focus=False)
        self._box.cursor_blink = self._box.display = False

    def compose(self) -> ComposeResult:
        yield Canvas(self._draw)
        yield self._box

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not self._box.display or action in ("enter", "clear")

    def on_mount(self) -> None:
        self._changed()

    def on_screen_resume(self) -> None:
        self._changed()

    def on_heard(self, message: Heard) -> None:
        news, board = message.news, self._board
        if message.feed is not self._feed:
            return
        if isinstance(news, HpdError):
            self.app.exit(news)
        elif isinstance(news, Update):
            if self._away:  # a key that was pressed meanwhile may have said so too
                self._away = self._notice = None
            board.take(news)
            if self._seeks_end:  # the last trial may only just have come
                board.move_trial(_FAR)
                self._seeks_end = bool(news.to_come)
            seen = {(row.study.id, row.study.priority) for row in news.studies}
            self._priorities = dict(self._priorities.items() - seen)
        else:
            self._away = str(news)
        self._changed()

    def on__answered(self, message: _Answered) -> None:
        if message.has_failed:
            self._priorities.clear()
        elif not self._board.focus.everything:
            self._focus = None  # to see the effect at once, not at the next beat
        self._say(message.words, message.has_failed)

    def on_input_changed(self, event: Input.Changed) -> None:
        listing = self._board.listing
        self._arrange(listing.order, listing.is_reversed, event.value)

    def on_click(self, event: events.Click) -> None:
        board = self._board
        match self._page.rows.get(event.screen_y):
            case "studies", at:
                board.pane = "studies"
                board.move_study(at - board.study_at)
            case "trials", at:
                board.pane = "trials"
                board.move_trial(at - board.trial_at)
                if event.chain == 2:
                    self.action_open()
        self._changed()

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def action_move(self, by: int) -> None:
        board = self._board
        (board.move_trial if board.pane == "trials" else board.move_study)(by)
        self._seeks_end = by == _FAR and board.pane == "trials" and board.focus != self._focus
        self._changed()

    def action_page(self, by: int) -> None:
        self.action_move(by * self._board.room)

    def action_study(self, by: int) -> None:
        self._board.move_study(by)
        self._changed()

    def action_switch(self) -> None:
        self._board.pane = "studies" if self._board.pane == "trials" else "trials"
        self._changed()

    def action_enter(self) -> None:
        if self._box.display:
            self._show_box(False)
        else:
            self.action_open()

    def action_open(self) -> None:
        board = self._board
        if board.pane == "studies":
            self.action_switch()
        elif board.study and board.trial:
            board.move_trial(0)
            self.app.push_screen(LogView(board, board.study.study, board.trial))

    def action_sort(self) -> None:
        self._arrange(self._board.listing.next_order(), False, self._board.listing.filter)

    def action_reverse(self) -> None:
        listing = self._board.listing
        self._arrange(listing.order, not listing.is_reversed, listing.filter)

    def action_filter(self) -> None:
        self._board.pane = "trials"
        self._box.value = self._board.listing.filter
        self._box.cursor_position = len(self._box.value)
        self._show_box(True)

    def action_clear(self) -> None:
        listing = self._board.listing
        if listing.filter or self._box.display:
            self._arrange(listing.order, listing.is_reversed, "")
        else:
            self._arrange("newest", False, "")
        self._notice, self._box.value = None, ""
        self._show_box(False)

    def action_pause(self) -> None:
        if row := self._board.study:
            id, title = str(row.study.id), phrases.title(row.study)
            if row.is_paused:
                self._send(messages.Resume(id), f"Resumed {title}.")
            else:
                words = f"Pausing {title}. Running trials end at their next checkpoint."
                self._send(messages.Pause(id), words)

    def action_retry(self) -> None:
        if target := self._target():
            study, trial, what = target
            self._send(messages.Retry(study, trial), f"Retrying {what}.")

    def action_prioritize(self, by: int) -> None:
        if row := self._board.study:
            id = row.study.id
            priority = self._priorities[id] = self._priorities.get(id, row.study.priority) + by
            words = f"The priority of {phrases.title(row.study)} is {priority}."
            self._send(messages.Prioritize(str(id), priority), words)

    def action_cancel(self) -> None:
        if not (target := self._target()):
            return
        study, trial, what = target

        def go_ahead(is_sure: bool | None) -> None:
            if is_sure:
                self._say(f"Cancelling {what}…", False)
                self._send(messages.Cancel(study, trial), f"Cancelled {what}.", in_turn=False)

        consequence = "Its processes end. Results are kept, and r takes it up again."
        self.app.push_screen(Confirm(f"Cancel {what}?", consequence), go_ahead)

    def action_cards(self) -> None:
        self.app.push_screen(AllCards(self._board))

    def action_help(self) -> None:
        self.app.push_screen(Help())

    def action_quit(self) -> None:
        self.app.exit()

    def _target(self) -> tuple[str, int | None, str] | None:
        """The study and trial under the cursor, which then stays on that trial as rows move."""
        board = self._board
        if board.study is None:
            return None
        study, row = board.study.study, board.trial
        if board.pane == "trials" and not row and board.listing.filter:
            return None  # a filter that matches nothing must not stand for the whole study
        if board.pane == "trials" and row and row.key >= 0:
            board.move_trial(0)
            return str(study.id), row.key, f"{trials.name(row)} of {phrases.title(study)}"
        return str(study.id), None, phrases.title(study)

    def _arrange(self, order: str, is_reversed: bool, filter: str) -> None:
        board = self._board
        board.listing.arrange(order, is_reversed, filter)
        board.pinned, board.is_deep = None, False
        self._changed()

    def _show_box(self, is_shown: bool) -> None:
        self._box.display = is_shown
        self.set_focus(self._box if is_shown else None)
        self._changed()

    def _send(self, request: messages.Change, words: str, in_turn: bool = True) -> None:
        before = self._sent

        def send() -> None:
            if before:
                before.join()
            try:
                ask(request, messages.Studies)
                self.post_message(_Answered(words, has_failed=False))
            except HpdError as error:
                self.post_message(_Answered(str(error), has_failed=True))

        thread = threading.Thread(target=send, daemon=True)
        thread.start()
        self._sent = thread if in_turn else before

    def _say(self, words: str, has_failed: bool) -> None:
        def forget() -> None:
            self._notice = None
            self._changed()

        if self._notice_timer:
            self._notice_timer.stop()
        self._notice = words, has_failed
        self._notice_timer = self.set_timer(_NOTICE_STAYS, forget)
        self._changed()

    def _changed(self) -> None:
        if (focus := self._board.focus) != self._focus:
            if self._feed:
                self._feed.closed.set()
            source, self._focus = partial(feed.updates, focus), focus
            self._feed = feed.Feed(source, lambda *news: self.post_message(Heard(*news)))
        for screen in self.app.screen_stack:
            for canvas in screen.query(Canvas):
                canvas.redraw()

    def _draw(self, width: int, height: int) -> list[Line]:
        self._page = layout.draw(self._board, width, max(self.size.height - 1, 1))
        if self._box.display:
            return self._page.lines
        if self._away:
            foot = wrap(self._away, width - 2, WARN + BOLD)
        elif self._notice:
            foot = wrap(self._notice[0], width - 2, BAD if self._notice[1] else GOOD)[:3]
        else:
            return [*self._page.lines, hints(self._keys(), width)]
        return [*self._page.lines[: height - len(foot)], *(ink(" ") + line for line in foot)]

    def _keys(self) -> list[tuple[str, str]]:
        board = self._board
        pause = ("p", "resume" if board.study and board.study.is_paused else "pause")
        acts = [pause, ("c", "cancel"), ("r", "retry"), ("+-", "priority"), ("g", "cards")]
        if board.pane == "trials":
            moves = [("Enter", "log"), ("←→", "study"), ("s", "sort"), ("/", "filter")]
            acts.append(("Tab", "studies"))
        else:
            moves = [("Enter", "trials")]
        return [*(moves + acts if board.study else []), ("?", "help"), ("q", "quit")]
