"""Decides where a trial's writes, renames and removals go."""

from __future__ import annotations

import errno
import os
import posix
import stat
import time

from hpd.trial.files import ledger as ledgers
from hpd.trial.files import locks, paths
from hpd.trial.files.reads import View
from hpd.trial.files.unwrapped import exists, make_way, read_table, write
from hpd.trial.snapshot import inputs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: Past this many records, a process's files in a folder that it made get none of their own.
_MOST_RECORDS = 1000
_HEARTBEAT = 0.2


class Changes:
    def __init__(self, view: View) -> None:
        assert view.ledger
        self._view, self._ledger, self._trial = view, view.ledger, view.trial
        self._me = view.ledger.member(view.trial)
        self._records = 0
        #: Another program names the path that it last kept apart, so the shim may have to end it.
        self.is_named = False

    def for_replacing(self, path: str, is_exclusive: bool = False) -> str:
        """Where to write. With `is_exclusive`, a file that the trial can see stays in the way."""
        view, ledger = self._view, self._ledger
        if is_exclusive and exists(found := view.find(path, follows=False) or path):
            return found
        view.is_training()
        with ledger:
            if place := view.own_place(path):
                is_news = self._me.is_in_objective and path not in self._me.results
                if is_news or (path in self._me.paths and path not in self._me.unsettled):
                    ledger.add("private", self._trial, path)
                if path in view.reread and "a" in self._me.unsettled.get(path, ""):
                    view.reread.remove(path)
                    ledger.add("private", self._trial, path, "g")
                return self._with_way(path, place)
            entry, kind = view.entry_for(path), _kind(path)
            if kind not in (None, stat.S_IFREG, stat.S_IFLNK) or not exists(os.path.dirname(path)):
                return path
            if locks.guards(path) and (kind or entry):
                return self.for_updating(path)
            if entry and entry.maker == self._trial and not entry.is_folder:
                is_again = kind and posix.lstat(path).st_size and not entry.is_rewritten
                if entry.stamp or paths.is_model(path):  # the shim must expect the change
                    ledger.add("made", self._trial, path, ledgers.signature())
                if is_again:
                    ledger.add("output", self._trial, path)
                return path
            if entry and entry.maker == self._trial:
                self._claim("made", path)
            elif self._me.has_turn and ledger.is_turn(path):
                if kind and not entry:
                    keep_earlier(ledger, path)
                ledger.add("made", self._trial, path, ledgers.signature())
            elif kind or (entry and not entry.is_folder and ledger.is_live(entry.maker)):
                return self._make_private(path, self._history(path))
            else:
                self._claim("made", path)
            return path

    def for_adding(self, path: str, is_appending: bool) -> str:
        """For `open` with `a` or `r+`. Rows that can't simply be shared are added at its end."""
        view, entry = self._view, self._view.entry_for(path)
        is_its_own = view.own_place(path) or (entry and entry.maker == self._trial)
        is_building = entry and entry.maker == self._trial and not entry.is_shared
        if entry and is_building and path in view.asked and not view.is_training():
            if time.time() - entry.touched > _HEARTBEAT:  # it builds a cache piece by piece
                self._ledger.add("made", self._trial, path, ledgers.signature())
            return view.own_place(path) or path
        if is_its_own or not _may_have_rows(path) or locks.guards(path):
            return self.for_updating(path)
        if is_appending:
            is_first = path in view.asked and path not in view.seen
            return (
                path if is_first and self.for_replacing(path) == path else self.for_updating(path)
            )
        if not exists(found := view.find(path) or path):
            return found
        view.read[path] = rows = read_table(path)
        if rows and (place := self.for_replacing(path)) != path:
            write(place, rows)
            return place
        return self.for_updating(path)

    def for_touching(self, path: str) -> str:
        """For a file that is made if it is missing, and not emptied."""
        is_there = exists(self._view.find(path) or path)
        return self.for_updating(path) if is_there else self.for_replacing(path)

    def for_filling(self, path: str) -> str:
        """For a folder into which a library writes files of its own choosing."""
        view, ledger = self._view, self._ledger
        view.is_training()
        with ledger:
            entry = view.entry_for(path)
            if place := view.own_place(path):
                return self._with_way(path, place)
            is_anothers = entry and entry.maker != self._trial and ledger.is_live(entry.maker)
            if not is_anothers and (not exists(path) or self.owns(path)):
                ledger.add("bulk", self._trial, path, ledgers.signature())
                return path
            return self._make_private(path, "d")

    def for_updating(self, path: str) -> str:
        """For an append, or a change in place. Those are shared."""
        view, ledger = self._view, self._ledger
        if place := view.own_place(path):
            if path in self._me.unsettled and "+" not in self._me.unsettled[path]:
                ledger.add("private", self._trial, path, "+" + "f" * self._may_have_heading(path))
            return place
        entry = ledger.entries.get(path)
        if not (entry and entry.is_shared):
            ledger.add("shared", self._trial, path)
        view.seen.add(path)
        return path

    def _may_have_heading(self, path: str) -> bool:
        """Whoever makes a table's folder may write its heading, without looking for the file."""
        folder = self._ledger.entries.get(path.rpartition("/")[0])
        base = self._ledger.base(self._trial, path)
        if not (folder and folder.is_folder and path.endswith((".csv", ".tsv"))) or exists(base):
            return False
        write(base, b"")
        return True

    def make_folder(self, path: str, make: Callable[[str], None]) -> None:
        view, ledger = self._view, self._ledger
        view.is_training()
        with ledger:
            if place := view.own_place(path):
                return make(self._with_way(path, place))
            if run := self._anothers_run_above(path):
                self._make_private(run, "d")
                make_way(place := ledger.place(self._trial, path))
                return make(place)
            entry = ledger.entries.get(path)
            if not exists(path):
                return self._make_new_folder(path, make)
            is_left_unfinished = entry and entry.is_unfinished and entry.maker == self._trial
            if is_left_unfinished and not (path in self._me.building or path in view.seen):
                view.seen.add(path)
                return self._begin_building(path)
            if not (entry and entry.is_folder) or entry.maker in (None, self._trial):
                return make(path)  # which fails
            if paths.is_for_one_run(path) and path not in view.seen:
                return make(self._make_private(path, "d"))
            if not entry.is_shared:
                ledger.add("shared", self._trial, path)
            if entry.is_unfinished:
                self._begin_building(path)
        was_seen = path in view.seen
        view.seen.add(path)
        return make(path) if was_seen else None

    def _make_new_folder(self, path: str, make: Callable[[str], None]) -> None:
        """It is on record before it is there, so that nobody takes it for the user's."""
        if not posix.access(path.rpartition("/")[0] or "/", os.W_OK):
            return make(path)  # which fails
        self._claim("folder", path)
        try:
            make(path)
        except OSError:
            self._let_go(path)
            raise
        return self._begin_building(path)

    def _begin_building(self, path: str) -> None:
        """A folder that is made because it was missing may be a cache of many files."""
        if path in self._view.asked and path in self._ledger.entries and not self._me.is_training:
            self._ledger.add("building", self._trial, path)

    def _anothers_run_above(self, path: str) -> str | None:
        """A script may make its run's folder only by making one inside it."""
        ledger = self._ledger
        for at, entry in ledger.above(path.rpartition("/")[0]):
            is_anothers = entry.is_folder and entry.maker not in (None, self._trial)
            is_taken = is_anothers and (at in self._view.asked or ledger.is_live(entry.maker))
            is_in_use = any(x.startswith(f"{at}/") for x in self._me.paths) if is_taken else False
            if is_taken and paths.is_for_one_run(at) and not is_in_use:
                return at
        return None

    def remove(self, path: str, remove: Callable[[str], None]) -> None:
        """A file or an empty folder."""
        view = self._view
        found = view.find(path, follows=False) or path
        if found != path or not exists(path):
            view.asked.add(path)
            return remove(found)
        is_folder = _kind(path) == stat.S_IFDIR
        if is_folder != (remove is posix.rmdir):
            return remove(path)  # which fails
        if is_folder and ((names := view.listing(path)) or (names is None and posix.listdir(path))):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        with self._ledger:
            if self.owns(path) or locks.guards(path):
                remove(path)
                return self._let_go(path)
            self._make_private(path, "d")
        return None

    def remove_tree(self, path: str, remove: Callable[[str], None]) -> None:
        """`remove` deletes a whole folder on the disk."""
        view, ledger = self._view, self._ledger
        found = view.own_place(path) or path
        if found != path or _kind(path) != stat.S_IFDIR:
            return remove(found)
        if self.owns(path):
            remove(path)
            return self._let_go(path)
        with ledger:
            for each, entry in ledger.below(path):
                if entry.maker == self._trial and _kind(each) not in (None, stat.S_IFDIR):
                    posix.unlink(each)
                    ledger.add("gone", self._trial, each)
            place = self._make_private(path, "d")
        moved = [x for at, x in self._me.moved.items() if f"{at}/".startswith(f"{path}/")]
        for each in [place, *(f"{ledger.folder_of(self._trial)}/{x}" for x in moved)]:
            if exists(each):
                remove(each)
        return None

    def rename(self, source: Any, target: Any, is_the_librarys: bool) -> bool:
        """Does it if that moves nothing but the trial's own. Else it is to copy, and remove."""
        view = self._view
        old, new = view.resolve(source)[1], view.resolve(target)[1]
        found = (old and view.find(old, follows=False)) or old or source
        kind = stat.S_IFMT(posix.lstat(found).st_mode)
        if is_the_librarys and found in (old, source):
            posix.rename(source, target)
            return True
        if old and found == old and not (self.owns(old) or locks.guards(old)):
            return False
        if new and kind == stat.S_IFDIR:
            view.is_training()
            with self._ledger:
                place = view.own_place(new)
                if place is None and exists(new):
                    if exists(there := view.find(new) or new) and posix.listdir(there):
                        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), target)
                    place = self._make_private(new, "d")
                if place is None:
                    self._claim_tree(os.fsdecode(found), new)
        else:
            place = self.for_replacing(new) if new else None
        try:
            posix.rename(found, place or target)
        except OSError as error:
            if error.errno != errno.EXDEV or (found in (old, source) and place in (new, None)):
                raise
            import shutil  # the trial's folder is on another disk

            from hpd.trial.files import wrappers

            with wrappers.bypassed():
                shutil.move(found, place or target)
        if old and found == old:
            self._let_go(old)
        return True

    def owns(self, path: str) -> bool:
        """Whether it may do away with what lies at the path, and all that is in it."""
        ledger = self._ledger
        for _, entry in ledger.below(path):
            is_anothers = entry.maker not in (None, self._trial)
            if is_anothers or self._trial in entry.private or (entry.is_shared and entry.is_folder):
                return False
        # What a program or a C library has put into a folder of the trial's has no entry.
        makers = [x for _, x in ledger.above(path) if x.maker is not None]
        return bool(makers) and makers[0].maker == self._trial

    def move_folder(self, path: str, place: str) -> None:
        if path not in self._me.moved:
            self._ledger.add("moved", self._trial, path + place, len(path))

    def _claim(self, kind: str, path: str) -> None:
        ledger = self._ledger
        self._records += 1
        if self._records > _MOST_RECORDS and not paths.is_model(path):
            for folder, entry in ledger.above(path.rpartition("/")[0]):
                if entry.maker == self._trial and entry.is_output == self._me.is_training:
                    if not entry.is_bulk or time.time() - entry.touched > _HEARTBEAT:
                        ledger.add("bulk", self._trial, folder, ledgers.signature())
                    return
        ledger.add(kind, self._trial, path, ledgers.signature())

    def _claim_tree(self, source: str, path: str) -> None:
        """For a folder that is about to be renamed."""
        self._claim("folder", path)
        for found in posix.scandir(source):
            if found.is_dir(follow_symlinks=False):
                self._claim_tree(found.path, f"{path}/{found.name}")
            else:
                self._claim("made", f"{path}/{found.name}")

    def _let_go(self, path: str) -> None:
        for each, entry in self._ledger.below(path):
            if entry.maker is not None or entry.is_shared:
                self._ledger.add("gone", self._trial, each)

    def _with_way(self, path: str, place: str) -> str:
        """The budget may have taken the trial's files since an earlier attempt."""
        if (entry := self._ledger.entries.get(path)) and self._trial in entry.private:
            make_way(place)
        return place

    def _make_private(self, path: str, history: str) -> str:
        place = self._ledger.place(self._trial, path)
        make_way(place)
        self._ledger.add("private", self._trial, path, history)
        self.is_named = any(entry.namers for _, entry in self._ledger.above(path))
        return place

    def _history(self, path: str) -> str:
        """How the trial came to replace it. A table's rows are told from what it had read."""
        view, ledger = self._view, self._ledger
        if (path in view.read or path in view.asked) and _may_have_rows(path):
            untouched = ledger.any_earlier(path) or path
            read = view.read.get(path)
            if read is None:
                read = b"" if path in view.asked else read_table(untouched)
            write(ledger.base(self._trial, path), read)
        has_resumed = paths.is_model(path) and not view.entry_for(path) and inputs.has_read(path)
        return "a" * (path in view.asked) + "t" * self._me.is_training + "r" * has_resumed


def _may_have_rows(path: str) -> bool:
    return paths.may_be_a_table(path) or path.endswith(".log")


def tracked(view: View, given: Any) -> str | None:
    """The ledger's name for a path that is about to be changed. None if that is nobody's affair."""
    plain, path, is_known = view.resolve(given)
    view.polls.clear()
    if plain:
        inputs.writing(plain)
    if path is None or (is_known and view.own_place(path)):
        return path
    return None if paths.is_a_lock(path) or paths.is_for_a_library() else path


def keep_earlier(ledger: ledgers.Ledger, path: str) -> None:
    """Copies the user's file to where it is safe, unless that has been done."""
    import shutil

    from hpd.trial.files import wrappers

    if not exists(place := ledger.earlier(path)):
        make_way(place)
        with wrappers.bypassed():
            shutil.copy2(ledger.any_earlier(path) or path, f"{place}.part", follow_symlinks=False)
        posix.rename(f"{place}.part", place)


def _kind(path: str) -> int | None:
    try:
        return stat.S_IFMT(posix.lstat(path).st_mode)
    except OSError:
        return None
