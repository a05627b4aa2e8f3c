"""Notices when something outside the study overwrites a model that lies at its own path."""

from __future__ import annotations

import time

from hpd.trial.files import attempt_end, path_classification
from hpd.trial.files.ledger import Ledger, stamp
from hpd.trial.files.ledger_entries import NOBODY, Entry
from hpd.trial.files.unwrapped import CLOCK_LAG, is_open_for_writing, lstat

#: A file that has been closed and unchanged for this many seconds has been saved.
_STILL = 0.5
_SECONDS_PER_PATH = 1e-4  # between checks, for each of the trial's files


class SavedModels:
    def __init__(self, ledger: Ledger, trial: int) -> None:
        self._ledger, self._trial, self._me = ledger, trial, ledger.member(trial)
        self._due = 0.0

    def check(self, is_last: bool) -> str | None:
        """Returns a model of this trial's that something else has replaced. Checks are rationed, as
        a trial may have thousands of files, and waits for its shim's answers."""
        ledger, now = self._ledger, time.monotonic()
        if now < self._due and not is_last:
            return None
        self._due = now + max(_STILL, len(self._me.paths) * _SECONDS_PER_PATH)
        contested = [x for x in self._me.paths if _is_contested(ledger.entries[x])]
        for path in filter(path_classification.is_model, contested):
            entry = ledger.entries[path]
            if entry.maker == self._trial:
                if entry.stamp != stamp(path) and self._is_replaced(path, entry):
                    return path
            elif entry.stamp and entry.is_by_another(NOBODY) and not ledger.is_live(entry.maker):
                # The path's maker gets its copy at once, as this trial may run for hours yet.
                with attempt_end.copy_lock(ledger):
                    if not ledger.is_live(entry.maker):
                        attempt_end.give_maker_a_copy(ledger, path)
        return None

    def _is_replaced(self, path: str, entry: Entry) -> bool:
        """The trial clears the stamp before each of its saves, and this sets it afterwards."""
        with self._ledger:
            now = stamp(path)
            if entry.maker != self._trial or not now or now.is_like(entry.stamp):
                return False
            if entry.stamp:
                self._ledger.add("differs", self._trial, path)
                self._ledger.add("removed", self._trial, path)
                return True
            if _is_saved(path, entry):
                self._ledger.add("stamped", self._trial, path, now)
        return False


def _is_contested(entry: Entry) -> bool:
    """A run by hand writes where all trials do. At a path that only one trial has, a change is
    more likely the work of one of its own programs, which hpd does not see."""
    return entry.is_python_file and bool(entry.private) and entry.acts_as_output


def _is_saved(path: str, entry: Entry) -> bool:
    status = lstat(path)
    if not (status and entry.written_at - CLOCK_LAG < status.st_ctime < time.time() - _STILL):
        return False
    return status.st_size > 0 and not is_open_for_writing(entry.pid, path)
