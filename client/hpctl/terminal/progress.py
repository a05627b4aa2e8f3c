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
from msgspec import msgpack

from hpctl import queries
from hpctl.terminal import phrases
from hpctl.terminal.output import in_jupyter_kernel, print_json, print_notes, remark, say
from hpd.protocol.connection import stream_across_restarts
from hpd.protocol.errors import HpdError
from hpd.protocol.messages import GetStudy, Studies
from hpd.protocol.terminal_text import one_line
from hpd.protocol.views import StudyView

_BAR_WIDTH = 20
_CELL_COLUMNS = 100
_POLL_SECONDS = 0.1


class WaitTimeout(HpdError, TimeoutError):
    """The time to wait ran out. The study goes on."""


@contextlib.contextmanager
def detachable(study: StudyView, as_json: bool) -> Iterator[None]:
    """On Ctrl-C, says that the study goes on, and exits."""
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
    id: int, on_outage: Callable[[str], None], timeout: float | None = None
) -> Iterator[StudyView]:
    """The study as it is, then at each change until it is over, through restarts of the daemon."""
    # A followed request blocks until something changes, so with a timeout the study is polled.
    request = GetStudy(str(id), follow=timeout is None)
    began: float | None = None

    def next_request() -> GetStudy:
        nonlocal began
        if began is None:
            began = time.monotonic()
        elif timeout is not None and time.monotonic() - began >= timeout:
            raise WaitTimeout(
                f"Study {id} was not seen to end within {timeout:g} s. "
                "It goes on: wait again, or cancel it."
            )
        return request

    last = b""
    while True:
        for answer in stream_across_restarts(next_request, Studies, on_outage):
            (study,) = answer.studies
            if (encoded := msgpack.encode(study)) != last:  # A NaN metric would never equal itself.
                last = encoded
                yield study
        if study.is_over:
            return
        time.sleep(_POLL_SECONDS)


def follow(id: int, notes_shown: list[str], timeout: float | None = None) -> StudyView:
    """Shows progress until the study is over. New notes are printed and added to `notes_shown`."""
    line = _StatusLine()

    def on_outage(text: str) -> None:
        line.clear()
        remark(text)

    try:
        for study in changes(id, on_outage, timeout):
            if new_notes := study.notes[len(notes_shown) :]:
                line.clear()
                print_notes(new_notes)
            notes_shown[:] = study.notes
            if not study.is_over:
                line.show(study)
    finally:
        line.clear()
    return study


def until_paused(study: StudyView, timeout: float | None = None) -> StudyView:
    """Waits for a pause that was asked for, unless the study ends or is resumed first."""
    try:
        return next(
            view
            for view in changes(study.id, remark, timeout)
            if view.state != "running" or not (view.reason or "").startswith("pausing")
        )
    except WaitTimeout:
        raise WaitTimeout(
            f"Study {study.id} had not paused after {timeout:g} s. "
            "Its trials will still end at their next checkpoint."
        ) from None


def announce_pauses(study: StudyView) -> None:
    """Says from a thread when the study pauses, as a job's output would just fall silent."""

    def watch() -> None:
        told = None
        with contextlib.suppress(HpdError):  # The caller gets the same error, and reports it.
            for view in changes(study.id, lambda text: None):
                told = _tell_if_paused(view, told)

    threading.Thread(target=watch, daemon=True).start()


def _tell_if_paused(study: StudyView, told: str | None) -> str | None:
    """Announces a pause unless it is the one `told` before, and returns the next `told`."""
    text = phrases.paused(study) if study.state == "paused" else None
    if text and text != told:
        remark(f"{text}\n  Waiting goes on; Ctrl-C detaches.")
    return text


def tie_in(study: StudyView) -> str | None:
    # Its `on_end` may already have removed it, or stopped the daemon.
    with contextlib.suppress(HpdError):
        return phrases.tie(queries.best(study.id)) if study.best else None
    return None


def conclude(study: StudyView, as_json: bool, output_shown: bool = False) -> NoReturn:
    """Prints how the study ended, and exits with the status that says so."""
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
        self._in_cell = in_jupyter_kernel()
        self._redraws = self._in_cell or (sys.stderr.isatty() and os.environ.get("TERM") != "dumb")
        self._shown: object = None
        self._pause_told: str | None = None

    def show(self, study: StudyView) -> None:
        if study.state == "paused":  # The reason is printed in full, as the line is cut short.
            self.clear()
        self._pause_told = _tell_if_paused(study, self._pause_told)
        parts = [*filter(None, [phrases.rounds(study)]), f"{phrases.progress(study)} trials"]
        # A line that is printed as a trial ends would always show one running trial too few.
        states = ("running", "failed") if self._redraws else ("failed",)
        parts += [f"{study.counts[x]} {x}" for x in states if x in study.counts]
        parts += [f"best {phrases.best(study)}"] * bool(study.best)
        reason = "paused" if study.state == "paused" else study.reason
        text = ", ".join(parts) + (f"; {one_line(reason)}" if reason else "")
        if self._redraws:
            columns = _CELL_COLUMNS if self._in_cell else os.get_terminal_size(2).columns or 80
            has_room_for_bar = len(text) + _BAR_WIDTH + 4 <= columns
            if study.planned and study.round is None and has_room_for_bar:
                filled = "#" * (_BAR_WIDTH * phrases.ended(study) // study.planned)
                text = f"[{filled:-<{_BAR_WIDTH}}] {text}"
            self._draw(text[: columns - 1])
        elif self._shown != (key := (phrases.ended(study), study.round, reason)):
            self._shown = key
            remark(text)

    def clear(self) -> None:
        if self._redraws:
            self._draw("")

    def _draw(self, text: str) -> None:
        # A cell's output knows carriage returns, but no sequence that erases.
        drawn = f"\r{text:<{_CELL_COLUMNS}}\r" if self._in_cell else f"\r\x1b[K{text}"
        click.echo(drawn, err=True, nl=False)
