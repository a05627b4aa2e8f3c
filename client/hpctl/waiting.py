"""Follows a study to its end, showing progress on stderr."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

import click

from hpctl import phrases
from hpctl.output import print_json, remark, say
from hpd.protocol.connection import ride_through
from hpd.protocol.messages import GetStudy, Studies
from hpd.protocol.text import one_line
from hpd.protocol.views import StudyView

_BAR = 20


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


def follow(study: StudyView, notes_shown: int = 0) -> StudyView:
    line = _StatusLine()
    request = GetStudy(str(study.id), follow=True)

    def on_gap(text: str) -> None:
        line.clear()
        remark(text)

    try:
        for answer in ride_through(lambda: request, Studies, on_gap):
            (study,) = answer.studies
            for note in study.notes[notes_shown:]:
                line.clear()
                remark(f"note: {note}")
            notes_shown = len(study.notes)
            if not study.is_over:
                line.show(study)
    finally:
        line.clear()
    return study


def conclude(study: StudyView, as_json: bool, output_shown: bool = False) -> NoReturn:
    if as_json:
        print_json(study)
    elif not output_shown:
        say(f"{phrases.title(study)} {study.state}: {phrases.counts(study) or 'no trials'}")
        if study.best:
            say(f"best: {phrases.best(study)}  {phrases.pairs(study.best.params)}".rstrip())
    if output_shown and study.state != "completed":
        cause = phrases.first_line(study.reason, 500)
        remark(f"{phrases.title(study)} {study.state}" + (f": {cause}" if cause else ""))
    elif study.reason:
        remark(study.reason)
    sys.exit(0 if study.state == "completed" else 1)


class _StatusLine:
    """Redrawn in place on a terminal. Elsewhere, a new line for each trial that ends."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._shown: object = None

    def show(self, study: StudyView) -> None:
        parts = [f"{phrases.progress(study)} trials"]
        # A line that stays would catch the count of running trials just as it dips.
        states = ("running", "failed") if self._live else ("failed",)
        parts += [f"{study.counts[x]} {x}" for x in states if x in study.counts]
        parts += [f"best {phrases.best(study)}"] * bool(study.best)
        text = ", ".join(parts) + (f"; {one_line(study.reason)}" if study.reason else "")
        if self._live:
            columns = os.get_terminal_size(2).columns or 80
            if study.planned and len(text) + _BAR + 4 <= columns:
                text = f"[{'#' * (_BAR * phrases.ended(study) // study.planned):-<{_BAR}}] {text}"
            click.echo(f"\r\x1b[K{text[: columns - 1]}", err=True, nl=False)
        elif self._shown != (news := (phrases.ended(study), study.reason)):
            self._shown = news
            remark(text)

    def clear(self) -> None:
        if self._live:
            click.echo("\r\x1b[K", err=True, nl=False)
