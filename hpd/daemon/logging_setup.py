"""Sends the daemon's log to a rotated hpd.log, and in the foreground to stderr or the journal."""

import contextlib
import logging
import os
from logging.handlers import RotatingFileHandler

from hpd.protocol.home import Home
from hpd.protocol.terminal_text import one_line

LARGEST, KEPT = 4 * 2**20, 3
_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}


def set_up(home: Home, detached: bool) -> None:
    logging.raiseExceptions = False  # on a full disk, each record would print a traceback
    file = _Rotating(home.log, detached)
    handlers: list[logging.Handler] = [file]
    if not detached:
        handlers.append(logging.StreamHandler())
        if is_journal():
            handlers[-1].setFormatter(_ForJournal())
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=handlers
    )


def is_journal() -> bool:
    stderr = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"


class _Rotating(RotatingFileHandler):
    def __init__(self, path: str, detached: bool) -> None:
        super().__init__(path, "a", LARGEST, KEPT, "utf-8", delay=True, errors="backslashreplace")
        self._detached = detached

    def doRollover(self) -> None:
        super().doRollover()
        if self._detached:  # a crash is reported on stderr, which must follow to the new file
            with contextlib.suppress(OSError), open(self.baseFilename, "ab") as new:
                os.dup2(new.fileno(), 1)
                os.dup2(new.fileno(), 2)


class _ForJournal(logging.Formatter):
    """The journal adds the time itself, and reads a priority from the start of each line."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_PRIORITIES.get(record.levelname, 6)}>"
        return "\n".join(prefix + one_line(line) for line in super().format(record).split("\n"))
