"""The Textual application and its main screen, which shows updates and acts on keys."""

import threading
from functools import partial

from textual import events
from textual.app import App, ComposeResult
from textual.screen import Screen
from textual.widgets import Input

from hpctl import queries
from hpctl.terminal import phrases
from hpctl.top import daemon_feed, layout, trials_pane
from hpctl.top.base_widgets import Canvas, bindings, key_hints
from hpctl.top.dialogs import AllCards, Confirm, Help
from hpctl.top.log_screen import LogScreen
from hpctl.top.styled_text import Line, styled, wrap
from hpctl.top.styles import BAD, BOLD, GOOD, WARN
from hpctl.top.ui_state import UiState
from hpd.protocol import messages
from hpd.protocol.errors import HpdError
from hpd.protocol.views import Focus, Update

_TO_THE_END = 10**9
_NOTICE_SECONDS = 6.0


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


class MainScreen(Screen[None]):
    AUTO_FOCUS = ""
    DEFAULT_CSS = """
    MainScreen Input, MainScreen Input:focus {
        dock: bottom; height: 1; border: none; padding: 0 1;
        background: ansi_default; color: ansi_default; background-tint: transparent;
        &>.input--cursor { background: ansi_default; color: ansi_default; text-style: reverse; }
        &>.input--placeholder { color: ansi_default; text-style: dim; }
    }
    """
    BINDINGS = bindings(
        ("up,k", "move(-1)"),
        ("down,j", "move(1)"),
        ("pageup", "page(-1)"),
        ("pagedown,space", "page(1)"),
        ("home", f"move(-{_TO_THE_END})"),
        ("end,G", f"move({_TO_THE_END})"),
        ("left", "study(-1)"),
        ("right", "study(1)"),
        ("tab,shift+tab", "switch"),
        ("enter", "enter"),
        ("l", "open"),
        ("s", "sort"),
        ("S", "reverse"),
        ("slash", "filter"),
        ("escape", "clear"),
        ("p", "pause"),
        ("r", "retry"),
        ("plus,equals_sign", "prioritize(1)"),
        ("minus", "prioritize(-1)"),
        ("c", "cancel"),
        ("g", "cards"),
        ("question_mark,h,f1", "help"),
        ("q", "quit"),
    )

    def __init__(self, ui: UiState) -> None:
        super().__init__()
        self._ui, self._page = ui, layout.Page()
        self._feed: daemon_feed.Feed | None = None
        self._focus: Focus | None = None
        self._outage: str | None = None
        self._notice: tuple[str, bool] | None = None
        self._sent: threading.Thread | None = None
        self._priorities: dict[int, int] = {}  # asked for, and not yet seen in an update
        self._seeks_end = False
        hint = "Filter, as in: failed adam lr<1e-3 #12"
        self._filter_box = Input(placeholder=hint, max_length=200, select_on_focus=False)
        self._filter_box.cursor_blink = self._filter_box.display = False

    def compose(self) -> ComposeResult:
        yield Canvas(self._draw)
        yield self._filter_box

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not self._filter_box.display or action in ("enter", "clear")

    def on_mount(self) -> None:
        self._changed()

    def on_screen_resume(self) -> None:
        self._changed()

    def _receive(self, feed: daemon_feed.Feed, item: daemon_feed.FeedItem) -> None:
        ui = self._ui
        if feed is not self._feed:
            return
        if isinstance(item, HpdError):
            self.app.exit(item)
        elif isinstance(item, Update):
            if self._outage:  # A key that was pressed during it may have left a notice.
                self._outage = self._notice = None
            ui.apply(item)
            if self._seeks_end:  # The last trial may only just have arrived.
                ui.move_trial(_TO_THE_END)
                self._seeks_end = bool(item.to_come)
            seen = {(row.study.id, row.study.priority) for row in item.studies}
            self._priorities = dict(self._priorities.items() - seen)
        else:
            self._outage = str(item)
        self._changed()

    def _answered(self, text: str, has_failed: bool) -> None:
        if has_failed:
            self._priorities.clear()
        elif not self._ui.focus.everything:
            self._focus = None  # Asking afresh shows the effect before the next update would.
        self._show_notice(text, has_failed)

    def on_input_changed(self, event: Input.Changed) -> None:
        trials = self._ui.trials
        self._arrange(trials.order, trials.is_reversed, event.value)

    def on_click(self, event: events.Click) -> None:
        ui = self._ui
        match self._page.rows.get(event.screen_y):
            case "studies", i:
                ui.pane = "studies"
                ui.move_study(i - ui.study_index)
            case "trials", i:
                ui.pane = "trials"
                ui.move_trial(i - ui.trial_index)
                if event.chain == 2:
                    self.action_open()
        self._changed()

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def action_move(self, by: int) -> None:
        ui = self._ui
        (ui.move_trial if ui.pane == "trials" else ui.move_study)(by)
        self._seeks_end = by == _TO_THE_END and ui.pane == "trials" and ui.focus != self._focus
        self._changed()

    def action_page(self, by: int) -> None:
        self.action_move(by * self._ui.trial_rows)

    def action_study(self, by: int) -> None:
        self._ui.move_study(by)
        self._changed()

    def action_switch(self) -> None:
        self._ui.pane = "studies" if self._ui.pane == "trials" else "trials"
        self._changed()

    def action_enter(self) -> None:
        if self._filter_box.display:
            self._show_filter_box(False)
        else:
            self.action_open()

    def action_open(self) -> None:
        ui = self._ui
        if ui.pane == "studies":
            self.action_switch()
        elif ui.study and ui.trial:
            ui.move_trial(0)
            self.app.push_screen(LogScreen(ui, ui.study.study, ui.trial))

    def action_sort(self) -> None:
        self._arrange(self._ui.trials.next_order(), False, self._ui.trials.filter)

    def action_reverse(self) -> None:
        trials = self._ui.trials
        self._arrange(trials.order, not trials.is_reversed, trials.filter)

    def action_filter(self) -> None:
        self._ui.pane = "trials"
        self._filter_box.value = self._ui.trials.filter
        self._filter_box.cursor_position = len(self._filter_box.value)
        self._show_filter_box(True)

    def action_clear(self) -> None:
        trials = self._ui.trials
        if trials.filter or self._filter_box.display:
            self._arrange(trials.order, trials.is_reversed, "")
        else:
            self._arrange("newest", False, "")
        self._notice, self._filter_box.value = None, ""
        self._show_filter_box(False)

    def action_pause(self) -> None:
        if row := self._ui.study:
            id, title = str(row.study.id), phrases.title(row.study)
            if row.is_paused:
                self._send(messages.Resume(id), f"Resumed {title}.")
            else:
                text = f"Pausing {title}. Running trials end at their next checkpoint."
                self._send(messages.Pause(id), text)

    def action_retry(self) -> None:
        if target := self._target():
            study, trial, what = target
            self._send(messages.Retry(study, trial), f"Retrying {what}.")

    def action_prioritize(self, by: int) -> None:
        if row := self._ui.study:
            id = row.study.id
            priority = self._priorities[id] = self._priorities.get(id, row.study.priority) + by
            text = f"The priority of {phrases.title(row.study)} is {priority}."
            self._send(messages.Prioritize(str(id), priority), text)

    def action_cancel(self) -> None:
        if not (target := self._target()):
            return
        study, trial, what = target

        def go_ahead(is_sure: bool | None) -> None:
            if is_sure:
                self._show_notice(f"Cancelling {what}…", False)
                self._send(messages.Cancel(study, trial), f"Cancelled {what}.", in_turn=False)

        consequence = "Its processes end. Results are kept, and r takes it up again."
        self.app.push_screen(Confirm(f"Cancel {what}?", consequence), go_ahead)

    def action_cards(self) -> None:
        self.app.push_screen(AllCards(self._ui))

    def action_help(self) -> None:
        self.app.push_screen(Help())

    def action_quit(self) -> None:
        self.app.exit()

    def _target(self) -> tuple[str, int | None, str] | None:
        """The study and trial under the cursor, which then stays on that trial as rows move."""
        ui = self._ui
        if ui.study is None:
            return None
        study, row = ui.study.study, ui.trial
        if ui.pane == "trials" and not row and ui.trials.filter:
            return None  # A filter that matches nothing must not stand for the whole study.
        if ui.pane == "trials" and row and row.key >= 0:
            ui.move_trial(0)
            return str(study.id), row.key, f"{trials_pane.name(row)} of {phrases.title(study)}"
        return str(study.id), None, phrases.title(study)

    def _arrange(self, order: str, is_reversed: bool, filter: str) -> None:
        ui = self._ui
        ui.trials.arrange(order, is_reversed, filter)
        ui.selected, ui.is_past_newest = None, False
        self._changed()

    def _show_filter_box(self, is_shown: bool) -> None:
        self._filter_box.display = is_shown
        self.set_focus(self._filter_box if is_shown else None)
        self._changed()

    def _send(self, request: messages.Change, text: str, in_turn: bool = True) -> None:
        """Sends from a thread, after the request before it. Only one `in_turn` is waited for."""
        before = self._sent

        def send() -> None:
            if before:
                before.join()
            try:
                queries.change(request)
                self.call_later(self._answered, text, has_failed=False)
            except HpdError as error:
                self.call_later(self._answered, str(error), has_failed=True)

        thread = threading.Thread(target=send, daemon=True)
        thread.start()
        self._sent = thread if in_turn else before

    def _show_notice(self, text: str, has_failed: bool) -> None:
        def forget() -> None:
            if self._notice is notice:
                self._notice = None
                self._changed()

        self._notice = notice = text, has_failed
        self.set_timer(_NOTICE_SECONDS, forget)
        self._changed()

    def _changed(self) -> None:
        """Asks the daemon for other updates if the view needs them, and redraws."""
        if (focus := self._ui.focus) != self._focus:
            if self._feed:
                self._feed.closed.set()
            source, self._focus = partial(daemon_feed.updates, focus), focus
            self._feed = daemon_feed.Feed(source, partial(self.call_later, self._receive))
        for screen in self.app.screen_stack:
            for canvas in screen.query(Canvas):
                canvas.redraw()

    def _draw(self, width: int, height: int) -> list[Line]:
        self._page = layout.draw(self._ui, width, max(self.size.height - 1, 1))
        if self._filter_box.display:
            return self._page.lines
        if self._outage:
            footer = wrap(self._outage, width - 2, WARN + BOLD)
        elif self._notice:
            footer = wrap(self._notice[0], width - 2, BAD if self._notice[1] else GOOD)[:3]
        else:
            return [*self._page.lines, key_hints(self._keys(), width)]
        return [*self._page.lines[: height - len(footer)], *(styled(" ") + line for line in footer)]

    def _keys(self) -> list[tuple[str, str]]:
        ui = self._ui
        pause = ("p", "resume" if ui.study and ui.study.is_paused else "pause")
        actions = [pause, ("c", "cancel"), ("r", "retry"), ("+-", "priority"), ("g", "cards")]
        if ui.pane == "trials":
            moves = [("Enter", "log"), ("←→", "study"), ("s", "sort"), ("/", "filter")]
            actions.append(("Tab", "studies"))
        else:
            moves = [("Enter", "trials")]
        return [*(moves + actions if ui.study else []), ("?", "help"), ("q", "quit")]
