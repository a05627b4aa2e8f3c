"""Decides which of the other trials' files a trial sees, and waits for those that are being made.

It sees their caches, once those are complete, and after its training has begun their tables. Their
outputs do not exist for it, so it can neither resume from one nor take one for its best.
"""

from __future__ import annotations

import posix
import time

from hpd.trial.files import script_locks
from hpd.trial.files.ledger import Ledger, stamp
from hpd.trial.files.ledger_entries import NOBODY, Entry
from hpd.trial.files.path_classification import is_for_one_run, is_model, may_be_a_table
from hpd.trial.files.unwrapped import exists, is_empty, is_open_for_writing, tell_shim

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

#: A trial that has made no file for this many seconds is taken to have finished a batch of them.
_QUIET = 0.5
#: A file that is held open is waited for until it has not grown for this many seconds.
_STUCK = 10.0
_POLL, _MOST_POLLS = 0.05, 20
#: After this many questions to the shim on whether training has begun, they are rationed.
_FREE_QUESTIONS = 100


class Visibility:
    def __init__(self, ledger: Ledger, trial: int, is_guest: bool) -> None:
        self.ledger, self.trial, self._is_guest = ledger, trial, is_guest
        self.me = ledger.member(trial)
        self.seen: set[str] = set()  # other trials' paths that it has seen, and must go on seeing
        self.missed: set[str] = set()  # the paths that it has looked for in vain
        self.polls: dict[str, int] = {}  # its looks for each hidden path since its last write
        self._found_empty: set[str] = set()
        self._lenders: set[int] = set()  # the trials whose caches it has seen
        self._questions, self._asked_at = 0, 0.0

    def is_training(self) -> bool:
        """Whether it has taken a step or reported. Only the shim knows what has been printed."""
        now = time.monotonic()
        may_ask = self._questions < _FREE_QUESTIONS or now - self._asked_at > 0.1
        if may_ask and not (self.me.is_training or self.ledger.is_locked_here):
            self._questions, self._asked_at = self._questions + 1, now
            if tell_shim(lambda wire: wire.HasTrained(), waits=True):
                self.begin_training()
        return self.me.is_training

    def begin_training(self) -> None:
        if self.ledger.study and not self.me.is_training:
            self.ledger.add("training", self.trial)

    def _begin_reading(self) -> None:
        if self.me.is_writing:
            self.ledger.add("reading", self.trial)

    def _sees_anyway(self, path: str) -> bool:
        return path in self.seen or self._is_guest or script_locks.guards(path)

    def _is_foreign_model(self, path: str) -> bool:
        """Whether something outside the study has put a model where trials save theirs. The first
        trials found nothing there, so the later ones must not."""
        entry = self.ledger.entries.get(path)
        if entry is None or entry.maker == self.trial or not is_model(path):
            return False
        if not (entry.was_made and entry.acts_as_output and entry.is_python_file):
            return False
        is_foreign = exists(path) if entry.maker is None else has_been_replaced(path, entry)
        return is_foreign and not (self._sees_anyway(path) or self.ledger.find_backup(path))

    def _sees(self, path: str, entry: Entry, is_listing: bool = False) -> bool:
        if entry.maker is None or self._sees_anyway(path):
            return True
        if entry.is_folder and is_for_one_run(path):
            return True  # so that a search for the next free number goes on
        if entry.maker == self.trial:
            return not entry.is_unfinished or path in self.me.filling
        folder = path.rpartition("/")[0]
        was_missing = path in self.missed or folder in self.missed or folder in self._found_empty
        if was_missing and entry.maker != NOBODY and may_be_a_table(path):
            return self._is_awaited(path)  # it has gone on as the file's first writer would
        if (entry.is_shared and not entry.is_folder) or has_been_replaced(path, entry):
            return True
        self._wait(lambda: not entry.acts_as_output and self._is_being_made(path, entry))
        if entry.is_half_written or entry.is_abandoned or entry.maker is None:
            return False
        if not (self._is_ready_to_share(path, entry) or self._is_awaited(path)):
            return False
        self.seen.add(path)
        # An empty file is a signal, and no part of a cache.
        if entry.maker is not None and not is_listing and not is_empty(path):
            self._lenders.add(entry.maker)
        return True

    def _sees_in_listing(self, path: str, entry: Entry) -> bool:
        if self._sees_anyway(path):
            return True
        if entry.is_folder:
            return is_for_one_run(path) or not entry.is_output
        if entry.acts_as_output and not (entry.is_shared or has_been_replaced(path, entry)):
            return self._is_awaited(path)
        return self._sees(path, entry, is_listing=True)

    def _is_ready_to_share(self, path: str, entry: Entry) -> bool:
        if entry.acts_as_output:
            if is_table := may_be_a_table(path) and self.is_training():
                until = time.monotonic() + _QUIET
                self._wait(lambda: time.monotonic() < until and _is_open(path, entry))
            return is_table
        if entry.is_folder:
            return entry.has_files and not (self._is_filling(entry) or entry.is_unfinished)
        return not (self._is_setting_up(entry) and _is_open(path, entry))

    def _is_awaited(self, path: str) -> bool:
        """A trial that does nothing but look for a file is waiting for another trial's signal."""
        self.polls[path] = self.polls.get(path, 0) + 1
        return self.polls[path] > _MOST_POLLS and not is_model(path)

    def _is_setting_up(self, entry: Entry) -> bool:
        """Whether its maker is another trial, which runs and has yet to begin its training."""
        if entry.maker is None or entry.maker == self.trial:
            return False
        maker = self.ledger.member(entry.maker)
        return maker.is_live and not maker.is_training and exists(f"/proc/{entry.pid}")

    def _is_filling(self, entry: Entry) -> bool:
        is_writing = entry.maker is not None and self.ledger.member(entry.maker).is_writing
        return is_writing and self._is_setting_up(entry)

    def _is_being_made(self, path: str, entry: Entry) -> bool:
        is_given_up = entry.is_half_written or entry.is_abandoned
        if (maker := entry.maker) is None or is_given_up or not self._is_setting_up(entry):
            return False
        if path.endswith(".log"):  # which stays open for as long as its maker runs
            return False
        written_at = (entry if entry.is_folder else self.ledger.member(maker)).written_at
        if 0 <= time.time() - written_at < _QUIET:
            return entry.has_files and (not is_empty(path) or _is_open(path, entry))
        try:
            is_growing = abs(time.time() - posix.stat(path).st_mtime) < _STUCK
        except OSError:
            return False
        return is_growing and not entry.is_folder and _is_open(path, entry)

    def _wait_for_preparation(self, path: str) -> None:
        above = [at for at, x in self.ledger.above(path) if x.preparer not in (None, self.trial)]
        if above and not self._is_guest:
            self._wait(lambda: any(is_being_prepared(self.ledger, at) for at in above))

    def _wait_for_lenders(self, folder: str, is_enough: Callable[[], bool]) -> bool:
        """A trial that has seen part of another's cache goes on as if all of it were there."""
        if not self._lenders:
            return False
        ledger = self.ledger
        near = [folder, *(f"{folder}/{name}" for name in list(ledger.children.get(folder, ())))]
        entries = [x for x in map(ledger.entries.get, near) if x and x.maker in self._lenders]
        return self._wait(lambda: any(map(self._is_filling, entries)) and not is_enough())

    def _wait(self, must_wait: Callable[[], bool]) -> bool:
        """Returns whether it had to wait."""
        if self.ledger.is_locked_here or not must_wait():
            return False
        self._begin_reading()  # or two trials could wait for each other
        while must_wait():
            time.sleep(_POLL)
            tell_shim(lambda wire: wire.Waited(_POLL))
            self.ledger.read()
        return True


def is_being_prepared(ledger: Ledger, path: str) -> bool:
    """Whether a program that is not Python is still making it."""
    preparer = ledger.entries[path].preparer
    member = ledger.member(NOBODY if preparer is None else preparer)
    return path in member.preparing and not member.is_training and exists(f"/proc/{member.pid}")


def is_rebuilt_cache(path: str, entry: Entry) -> bool:
    """Whether someone has rebuilt a trial's cache. One that is only touched keeps its size."""
    if entry.acts_as_output or not entry.is_python_file or entry.stamp is None:
        return False
    return (now := stamp(path)) is not None and now.size != entry.stamp.size


def has_been_replaced(path: str, entry: Entry) -> bool:
    """Whether a person or another program has changed it since its maker left it."""
    return entry.stamp not in (None, stamp(path))


def _is_open(path: str, entry: Entry) -> bool:
    return is_open_for_writing(entry.pid, path)
