"""Decides which of the other trials' files a trial sees, and waits for those that are being made.

It sees their caches, once those are complete, and after its training has begun their tables. Their
outputs do not exist for it, so it can neither resume from one nor take one for its best.
"""

from __future__ import annotations

import posix
import time

from hpd.trial.files import locks, paths
from hpd.trial.files.ledger import NOBODY, Entry, Ledger, stamp
from hpd.trial.files.unwrapped import exists, holds_open, tell_shim

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

#: A trial that has made no file for this long is taken to have finished a batch of them.
_QUIET = 0.5
#: A file that is held open is waited for until it has not grown for this long.
_STUCK = 10.0
_POLL, _MOST_POLLS = 0.05, 20
#: How often the shim is asked freely whether training has begun. After that it is rationed.
_FREE_QUESTIONS = 100


class Sight:
    def __init__(self, ledger: Ledger | None, trial: int, is_guest: bool) -> None:
        self.ledger, self.trial, self._is_guest = ledger, trial, is_guest
        #: Other trials' paths that it has been shown, and so must go on seeing.
        self.seen: set[str] = set()
        self.asked: set[str] = set()  # it has looked for these in vain
        #: How often it has asked for each hidden path since it last wrote anything.
        self.polls: dict[str, int] = {}
        self._found_empty: set[str] = set()
        self._lenders: set[int] = set()
        self._questions, self._asked_at = 0, 0.0

    def _wait_for_preparation(self, path: str) -> None:
        ledger = self.ledger
        assert ledger
        above = [at for at, x in ledger.above(path) if x.preparer not in (None, self.trial)]
        if above and not self._is_guest:
            self._wait(lambda: any(is_being_prepared(ledger, at) for at in above))

    def _sees_anyway(self, path: str) -> bool:
        return path in self.seen or self._is_guest or locks.guards(path)

    def _is_a_stray(self, path: str) -> bool:
        """Whether someone else has put a model where trials save theirs. The first trials found
        nothing there, so the later ones must not."""
        assert self.ledger
        entry = self.ledger.entries.get(path)
        if not (entry and entry.was_made and is_output(entry) and paths.is_model(path)):
            return False
        if entry.maker == self.trial or entry.is_folder or entry.is_shared or entry.namers:
            return False
        is_foreign = exists(path) if entry.maker is None else has_been_replaced(path, entry)
        return is_foreign and not (self._sees_anyway(path) or self.ledger.any_earlier(path))

    def _shows(self, path: str, entry: Entry, is_listed: bool = False) -> bool:
        assert self.ledger
        if entry.maker is None or self._sees_anyway(path):
            return True
        if entry.is_folder and paths.is_for_one_run(path):
            return True  # so that a search for the next free number goes on
        if entry.maker == self.trial:
            return not entry.is_unfinished or path in self.ledger.member(self.trial).building
        folder = path.rpartition("/")[0]
        was_missing = path in self.asked or folder in self.asked or folder in self._found_empty
        if was_missing and entry.maker != NOBODY and paths.may_be_a_table(path):
            return self._is_awaited(path)  # it has gone on as the file's first writer would
        if (entry.is_shared and not entry.is_folder) or has_been_replaced(path, entry):
            return True
        self._wait(lambda: not is_output(entry) and self._is_being_made(path, entry))
        if entry.is_spoilt or entry.maker is None:
            return False
        if is_output(entry):
            shows = paths.may_be_a_table(path) and self.is_training()
            until = time.monotonic() + _QUIET
            self._wait(lambda: shows and time.monotonic() < until and holds_open(entry.pid, path))
        elif entry.is_folder:
            is_filling = self._is_setting_up(entry) and self._is_writing(entry)
            shows = entry.has_files and not (is_filling or entry.is_unfinished)
        else:
            shows = not (self._is_setting_up(entry) and holds_open(entry.pid, path))
        shows = shows or self._is_awaited(path)
        if shows:
            self.seen.add(path)
        if shows and entry.maker is not None and not is_listed and not _is_a_mark(path):
            self._lenders.add(entry.maker)
        return shows

    def _is_awaited(self, path: str) -> bool:
        """A trial that does nothing but ask for a file is waiting for another trial's signal."""
        self.polls[path] = self.polls.get(path, 0) + 1
        return self.polls[path] > _MOST_POLLS and not paths.is_model(path)

    def _is_setting_up(self, entry: Entry) -> bool:
        """Whether its maker may have more to add to it."""
        assert self.ledger
        if entry.maker is None or entry.maker == self.trial:
            return False
        maker = self.ledger.member(entry.maker)
        return maker.is_live and not maker.is_training and exists(f"/proc/{entry.pid}")

    def _is_writing(self, entry: Entry) -> bool:
        assert self.ledger
        return entry.maker is not None and self.ledger.member(entry.maker).is_writing

    def _is_being_made(self, path: str, entry: Entry) -> bool:
        assert self.ledger
        if not self._is_setting_up(entry) or entry.is_spoilt or path.endswith(".log"):
            return False
        assert entry.maker is not None
        touched = entry.touched if entry.is_folder else self.ledger.member(entry.maker).touched
        if 0 <= time.time() - touched < _QUIET:
            return entry.has_files and (not _is_a_mark(path) or holds_open(entry.pid, path))
        try:
            is_growing = abs(time.time() - posix.stat(path).st_mtime) < _STUCK
        except OSError:
            return False
        return is_growing and not entry.is_folder and holds_open(entry.pid, path)

    def _wait_for_lenders(self, folder: str, is_enough: Callable[[], bool]) -> bool:
        """A trial that has seen part of another's cache goes on as if all of it were there."""
        ledger = self.ledger
        if not self._lenders or ledger is None:
            return False
        near = [folder, *(f"{folder}/{name}" for name in list(ledger.children.get(folder, ())))]
        entries = [x for x in map(ledger.entries.get, near) if x and x.maker in self._lenders]

        def is_unfinished() -> bool:
            is_busy = any(self._is_setting_up(x) and self._is_writing(x) for x in entries)
            return is_busy and not is_enough()

        return self._wait(is_unfinished)

    def _wait(self, is_due: Callable[[], bool]) -> bool:
        """Says whether it had to."""
        ledger = self.ledger
        assert ledger
        if not is_due():
            return False
        if ledger.member(self.trial).is_writing:  # or two trials could wait for each other
            ledger.add("reading", self.trial)
        while is_due():
            time.sleep(_POLL)
            tell_shim("waited", seconds=_POLL)
            ledger.read()
        return True

    def is_training(self) -> bool:
        """Whether it has taken a step or reported. Only the shim knows what has been printed."""
        assert self.ledger
        me, now = self.ledger.member(self.trial), time.monotonic()
        if not me.is_training and (self._questions < _FREE_QUESTIONS or now - self._asked_at > 0.1):
            self._questions, self._asked_at = self._questions + 1, now
            if tell_shim("has trained", waits=True):
                self.begin_training()
        return me.is_training

    def begin_training(self) -> None:
        if self.ledger and not self.ledger.member(self.trial).is_training:
            self.ledger.add("training", self.trial)

    def _lists(self, path: str, entry: Entry) -> bool:
        if self._sees_anyway(path):
            return True
        if entry.is_folder:
            return paths.is_for_one_run(path) or not entry.is_output
        if is_output(entry) and not (entry.is_shared or has_been_replaced(path, entry)):
            return self._is_awaited(path)
        return self._shows(path, entry, is_listed=True)


def is_output(entry: Entry) -> bool:
    return entry.is_output or entry.has_outputs if entry.differs or not entry.is_cache else False


def is_being_prepared(ledger: Ledger, path: str) -> bool:
    """Whether a program that is not Python is still making it."""
    preparer = ledger.entries[path].preparer
    member = ledger.member(NOBODY if preparer is None else preparer)
    return path in member.preparing and not member.is_training and exists(f"/proc/{member.pid}")


def _is_a_mark(path: str) -> bool:
    """An empty file only says that something has happened."""
    return stamp(path).split(",")[1:2] == ["0"]


def is_another_cache(path: str, entry: Entry) -> bool:
    """Whether someone has rebuilt one that a trial made. One that is touched keeps its size."""
    if is_output(entry) or entry.is_shared or entry.namers or not entry.stamp:
        return False
    return stamp(path).split(",")[1:2] not in ([], entry.stamp.split(",")[1:2])


def has_been_replaced(path: str, entry: Entry) -> bool:
    """By a person or another program, since its maker left it."""
    return entry.stamp not in ("", stamp(path))
