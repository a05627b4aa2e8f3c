"""Follows a study to its end, showing progress on stderr."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import click

from hpctl.api import jupyter
from hpctl.terminal import phrases
from hpctl.terminal.output import print_json, remark, say
from hpd.protocol.connection import ask, ride_through
from hpd.protocol.errors import HpdError
from hpd.protocol.messages import Best, GetBest, GetStudy, Studies
from hpd.protocol.terminal_text import one_line
from hpd.protocol.views import StudyView

_BAR = 20
_CELL_COLUMNS = 100
_POLL = 0.1


class WaitTimeout(HpdError, TimeoutError):
    """The time to wait ran out. The study goes on."""


@contextlib.contextmanager
def detachable(study: StudyView, as_json: bool) -> Iterator[None]:
    """Ctrl-C leaves the study running."""
    try:
        yield
    except KeyboardInterrupt:
        remark(
            f"Detached; {phrases.title(study)} goes on.\n"
            f"  Come back: hpctl wait {study.id}\n"
            f"  Stop it:   hpctl cancel {study.id}"
        )
        if as_json:
            print_json(study)
        sys.exit(128 + signal.SIGINT)


def changes(
    id: int, on_gap: Callable[[str], None], timeout: float | None = None
) -> Iterator[StudyView]:
    """The study as it is, then at each change until it is over, through restarts of the daemon."""
    # A followed request blocks until there is news, so with a timeout the study is polled.
    request = GetStudy(str(id), follow=timeout is None)
    began: float | None = None

    def in_time() -> GetStudy:
        nonlocal began
        if began is None:
            began = time.monotonic()
        elif timeout is not None and time.monotonic() - began >= timeout:
            raise WaitTimeout(
                f"Study {id} was not seen to end within {timeout:g} s. "
                "It goes on: wait again, or cancel it."
            )
        return request

    last = None
    while True:
        for answer in ride_through(in_time, Studies, on_gap):
            if answer.studies[0] != last:
                yield (last := answer.studies[0])
        if last and last.is_over:
            return
        time.sleep(_POLL)


def follow(
    study: StudyView,
    notes_shown: int = 0,
    timeout: float | None = None,
    on_news: Callable[[StudyView], None] = lambda study: None,
) -> StudyView:
    line = _StatusLine()

    def on_gap(text: str) -> None:
        line.clear()
        remark(text)

    try:
        for news in changes(study.id, on_gap, timeout):
            on_news(study := news)
            for note in study.notes[notes_shown:]:
                line.clear()
                remark(f"note: {note}")
            notes_shown = len(study.notes)
            if not study.is_over:
                line.show(study)
    finally:
        line.clear()
    return study


def until_paused(study: StudyView, timeout: float | None = None) -> StudyView:
    """After a request to pause. Also returns if the study ends, or is resumed, first."""
    try:
        return next(
            news
            for news in changes(study.id, remark, timeout)
            if news.state != "running" or not (news.reason or "").startswith("pausing")
        )
    except WaitTimeout:
        raise WaitTimeout(
            f"Study {study.id} had not paused after {timeout:g} s. "
            "Its trials will still end at their next checkpoint."
        ) from None


def announce_pauses(study: StudyView) -> None:
    """For a caller that shows a job's output, which would just fall silent."""

    def watch() -> None:
        told = None
        with contextlib.suppress(HpdError):  # the caller meets the same, and reports it
            for news in changes(study.id, lambda text: None):
                told = _tell_if_paused(news, told)

    threading.Thread(target=watch, daemon=True).start()


def _tell_if_paused(study: StudyView, told: str | None) -> str | None:
    """Once for each pause and reason."""
    text = phrases.paused(study) if study.state == "paused" else None
    if text and text != told:
        remark(f"{text}\n  Waiting goes on; Ctrl-C detaches.")
    return text


def tie_in(study: StudyView) -> str | None:
    # Its `on_end` may already have removed it, or stopped the daemon.
    with contextlib.suppress(HpdError):
        return phrases.tie(ask(GetBest(str(study.id)), Best).best) if study.best else None
    return None


def conclude(study: StudyView, as_json: bool, output_shown: bool = False) -> NoReturn:
    if as_json:
        print_json(study)
    elif not output_shown:
        say(f"{phrases.title(study)} {study.state}: {phrases.counts(study) or 'no trials'}")
        if study.best:
            say(f"best: {phrases.best(study)}  {phrases.pairs(study.best.params)}".rstrip())
    if tie := tie_in(study):
        (remark if as_json or output_shown else say)(f"tie: {tie}")
    if output_shown and study.state != "completed":
        cause = phrases.first_line(study.reason, 500)
        remark(f"{phrases.title(study)} {study.state}" + (f": {cause}" if cause else ""))
    elif study.reason:
        remark(study.reason)
    sys.exit(0 if study.state == "completed" else 1)


class _StatusLine:
    """Redrawn in place on a terminal or in a cell. Elsewhere, a line for each trial that ends."""

    def __init__(self) -> None:
        self._in_cell = jupyter.is_running()
        self._live = self._in_cell or (sys.stderr.isatty() and os.environ.get("TERM") != "dumb")
        self._shown: object = None
        self._pause_told: str | None = None

    def show(self, study: StudyView) -> None:
        if study.state == "paused":  # in full, as the line is cut to the terminal's width
            self.clear()
        self._pause_told = _tell_if_paused(study, self._pause_told)
        parts = [*filter(None, [phrases.rounds(study)]), f"{phrases.progress(study)} trials"]
        # A line that stays would catch the count of running trials just as it dips.
        states = ("running", "failed") if self._live else ("failed",)
        parts += [f"{study.counts[x]} {x}" for x in states if x in study.counts]
        parts += [f"best {phrases.best(study)}"] * bool(study.best)
        reason = "paused" if study.state == "paused" else study.reason
        text = ", ".join(parts) + (f"; {one_line(reason)}" if reason else "")
        if self._live:
            columns = _CELL_COLUMNS if self._in_cell else os.get_terminal_size(2).columns or 80
            if study.planned and study.round is None and len(text) + _BAR + 4 <= columns:
                text = f"[{'#' * (_BAR * phrases.ended(study) // study.planned):-<{_BAR}}] {text}"
            self._draw(text[: columns - 1])
        elif self._shown != (news := (phrases.ended(study), study.round, reason)):
            self._shown = news
            remark(text)

    def clear(self) -> None:
        if self._live:
            self._draw("")

    def _draw(self, text: str) -> None:
        # A cell's output knows carriage returns, but no sequence that erases.
        drawn = f"\r{text:<{_CELL_COLUMNS}}\r" if self._in_cell else f"\r\x1b[K{text}"
        click.echo(drawn, err=True, nl=False)
