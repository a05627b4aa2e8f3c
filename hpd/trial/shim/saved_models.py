"""Guards the models that lie at their own paths, where a run by hand may overwrite them."""

from __future__ import annotations

import os
import time

from hpd.trial.files import attempt_end, paths
from hpd.trial.files.ledger import Entry, Ledger, is_same_stamp, stamp
from hpd.trial.files.unwrapped import holds_open
from hpd.trial.files.visibility import is_output

#: Seconds. A file that has been closed and still for so long has been saved.
_STILL = 0.5
_A_PATH = 1e-4  # between looks, for each of its files
_TICK = 0.02  # files' times come from a clock that lags by up to this


class SavedModels:
    def __init__(self, ledger: Ledger, trial: int) -> None:
        self._ledger, self._trial, self._me = ledger, trial, ledger.member(trial)
        self._due = 0.0

    def is_due(self) -> bool:
        """A trial may have thousands of files, and waits for its shim's answers."""
        now = time.monotonic()
        if is_due := now >= self._due:
            self._due = now + max(_STILL, len(self._me.paths) * _A_PATH)
        return is_due

    def look(self) -> str | None:
        """Returns a model of this trial's that something else has replaced."""
        ledger = self._ledger
        outputs = [x for x in self._me.paths if _is_contested(ledger.entries[x])]
        for path in filter(paths.is_model, outputs):
            entry = ledger.entries[path]
            if entry.maker == self._trial:
                if entry.stamp != stamp(path) and self._is_replaced(path, entry):
                    return path
            elif entry.stamp and entry.maker is not None and entry.maker >= 0:
                self._copy_rivals(path, entry.maker)
        return None

    def _is_replaced(self, path: str, entry: Entry) -> bool:
        """The trial clears the stamp before each of its own saves."""
        with self._ledger:
            now = stamp(path)
            if entry.maker != self._trial or not now or is_same_stamp(now, entry.stamp):
                return False
            if entry.stamp:
                self._ledger.add("differs", self._trial, path)
                self._ledger.add("gone", self._trial, path)
                return True
            if _is_saved(path, entry):
                self._ledger.add("left", self._trial, path, now)
        return False

    def _copy_rivals(self, path: str, rival: int) -> None:
        """The path's first writer gets its copy at once, as this trial may run for hours yet."""
        if not self._ledger.is_live(rival):
            with attempt_end.alone(self._ledger):
                if not self._ledger.is_live(self._ledger.entries[path].maker):
                    attempt_end.hand_over(self._ledger, path)


def _is_contested(entry: Entry) -> bool:
    """A run by hand writes where all trials do. At a path that only one trial has, a change is
    more likely the work of one of its own programs, which hpd does not see."""
    is_plain = not (entry.is_folder or entry.is_shared or entry.namers)
    return is_plain and bool(entry.private) and is_output(entry)


def _is_saved(path: str, entry: Entry) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    is_still = entry.touched - _TICK < status.st_ctime < time.time() - _STILL
    return is_still and status.st_size > 0 and not holds_open(entry.pid, path)
