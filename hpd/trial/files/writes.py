"""Decides where a trial's writes, renames and removals go."""

from __future__ import annotations

import errno
import os
import posix
import stat
import time

from hpd.trial.files import ledger_entries, script_locks
from hpd.trial.files.path_classification import is_for_one_run, is_model, is_within, may_be_a_table
from hpd.trial.files.reads import View
from hpd.trial.files.unwrapped import bypassed, exists, file_type, make_parents, read_table, write
from hpd.trial.snapshot import inputs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: Past this many claims, a process's files in a folder that it made are covered by the folder's.
_MOST_CLAIMS = 1000
#: Seconds after which a claim is renewed, to show that its trial is still writing.
_HEARTBEAT = 0.2


class Writer:
    """Each `for_` method records a write that is about to happen, and returns where it is to go."""

    def __init__(self, view: View) -> None:
        self._view, self._ledger, self._trial, self._me = view, view.ledger, view.trial, view.me
        self._claims = 0
        #: Another program names the path that was last made private, so the shim must check it.
        self.may_clash = False

    def for_replacing(self, path: str, is_exclusive: bool = False) -> str:
        """With `is_exclusive`, a file that the trial can see stays in the way."""
        view, ledger = self._view, self._ledger
        is_in_the_way = is_exclusive and exists(view.find(path, follows=False) or path)
        view.is_training()  # the records that follow depend on it
        with ledger:
            if is_in_the_way and exists(found := view.find(path, follows=False) or path):
                return found
            if place := view.own_place(path):
                self._record_private_rewrite(path)
                return self._with_parents(path, place)
            entry, kind = ledger.made_with(path), file_type(path)
            if kind not in (None, stat.S_IFREG, stat.S_IFLNK) or not exists(os.path.dirname(path)):
                return path
            if script_locks.guards(path) and (kind or entry):
                return self.for_updating(path)
            is_own = entry and entry.maker == self._trial
            if entry and is_own and not entry.is_folder:
                is_rewrite = kind and posix.lstat(path).st_size and not entry.is_rewritten
                if entry.stamp or is_model(path):
                    ledger.claim(self._trial, path)  # the shim must expect the change
                if is_rewrite:
                    ledger.add("rewritten", self._trial, path)
            elif is_own:
                self._claim(path)
            elif self._me.has_turn and any(is_within(path, x) for x in ledger.turns):
                if kind and not entry:
                    from hpd.trial.files import copying

                    copying.back_up(ledger, path)
                ledger.claim(self._trial, path)
            elif kind or (entry and not entry.is_folder and ledger.is_live(entry.maker)):
                return self._make_private(path, *self._history(path))
            else:
                self._claim(path)
            return path

    def _record_private_rewrite(self, path: str) -> None:
        me = self._me
        if path in me.paths and path not in me.unsettled:
            self._ledger.add("private", self._trial, path)
        was_missing = ledger_entries.FOUND_MISSING in me.unsettled.get(path, ())
        if was_missing and path in self._view.reloaded:
            self._view.reloaded.remove(path)
            self._ledger.add("private", self._trial, path, ledger_entries.RELOADED)

    def for_adding(self, path: str, is_appending: bool) -> str:
        """For `open` with `a` or `r+`. Rows that can't simply be shared are merged later."""
        view, entry = self._view, self._ledger.made_with(path)
        is_maker = entry and entry.maker == self._trial
        was_missing = entry and is_maker and not entry.is_shared and path in view.missed
        if entry and was_missing and not view.is_training():  # it builds a cache piece by piece
            if time.time() - entry.written_at > _HEARTBEAT:
                self._ledger.claim(self._trial, path)
            return view.own_place(path) or path
        is_its_own = is_maker or view.own_place(path)
        if is_its_own or not _may_have_rows(path) or script_locks.guards(path):
            return self.for_updating(path)
        if is_appending:
            is_first = path in view.missed and path not in view.seen
            if is_first and self.for_replacing(path) == path:
                return path
        elif not exists(found := view.find(path) or path):
            return found
        else:
            view.tables[path] = rows = read_table(path)
            if rows and (place := self.for_replacing(path)) != path:
                write(place, rows)
                return place
        return self.for_updating(path)

    def for_touching(self, path: str) -> str:
        """For a file that is made if it is missing, and not emptied."""
        view = self._view
        was_there = exists(view.find(path) or path)
        view.is_training()
        with self._ledger:  # what was there may be a file that another trial has only just made
            is_there = was_there and exists(view.find(path) or path)
            return self.for_updating(path) if is_there else self.for_replacing(path)

    def for_filling(self, path: str) -> str:
        """For a folder into which a library writes files of its own choosing."""
        view, ledger = self._view, self._ledger
        view.is_training()
        with ledger:
            if place := view.own_place(path):
                return self._with_parents(path, place)
            entry = ledger.made_with(path)
            is_in_use = entry and entry.maker != self._trial and ledger.is_live(entry.maker)
            if is_in_use or (exists(path) and not self._owns(path)):
                return self._make_private(path)
            ledger.claim(self._trial, path, "covered")
            return path

    def for_updating(self, path: str) -> str:
        """For an append or a change in place, which trials share."""
        view, ledger = self._view, self._ledger
        if place := view.own_place(path):
            history = self._me.unsettled.get(path)
            if history is not None and ledger_entries.APPENDED not in history:
                heading = ledger_entries.MAY_HAVE_HEADING if self._begin_sheet(path) else ""
                ledger.add("private", self._trial, path, f"{ledger_entries.APPENDED},{heading}")
            return place
        if not ledger.entry(path).is_shared:
            ledger.add("shared", self._trial, path)
        view.seen.add(path)
        return path

    def _begin_sheet(self, path: str) -> bool:
        """Whoever makes a sheet's folder may write its heading without looking for the file."""
        is_in_new_folder = self._ledger.entry(path.rpartition("/")[0]).is_folder
        base = self._ledger.base(self._trial, path)
        if not (is_in_new_folder and path.endswith((".csv", ".tsv"))) or exists(base):
            return False
        write(base, b"")
        return True

    def make_folder(self, path: str, make: Callable[[str], None]) -> None:
        view, ledger = self._view, self._ledger
        view.is_training()
        with ledger:
            if place := view.own_place(path):
                return make(self._with_parents(path, place))
            if run := self._anothers_run_above(path):
                self._make_private(run)
                make_parents(place := ledger.place(self._trial, path))
                return make(place)
            if not exists(path):
                view.seen.add(path)
                return self._make_new_folder(path, make)
            entry, was_seen = ledger.entry(path), path in view.seen
            is_left_unfinished = entry.is_unfinished and path not in self._me.filling
            is_again = entry.is_folder and os.environ.get("HPD_ATTEMPT", "0") != "0"
            if entry.maker == self._trial and (is_left_unfinished or is_again) and not was_seen:
                view.seen.add(path)  # an earlier attempt left it, and this one goes on
                return self._begin_filling(path)
            if not (entry.is_folder and entry.is_by_another(self._trial)):
                return make(path)  # which fails
            if is_for_one_run(path) and not was_seen:
                return make(self._make_private(path))
            if not entry.is_shared:
                ledger.add("shared", self._trial, path)
            if entry.is_unfinished:
                self._begin_filling(path)
            view.seen.add(path)
            return make(path) if was_seen else None  # it fails only if the trial knew of the folder

    def for_entering(self, path: str) -> str:
        """Gives a folder that the trial alone has an empty twin at the path itself."""
        with self._ledger:
            place = self._view.own_place(path)
            if exists(path) or not place or file_type(place) != stat.S_IFDIR:
                return path if file_type(path) == stat.S_IFDIR else place or path
            self.for_entering(path.rpartition("/")[0])
            try:
                self._make_new_folder(path, posix.mkdir)
            except OSError:
                return place
        return path

    def _make_new_folder(self, path: str, make: Callable[[str], None]) -> None:
        """It is on record before it is there, so that nobody takes it for the user's."""
        if not posix.access(path.rpartition("/")[0] or "/", os.W_OK):
            return make(path)  # which fails
        self._claim(path, "folder")
        try:
            make(path)
        except OSError:
            self._ledger.release(self._trial, path)
            raise
        return self._begin_filling(path)

    def _begin_filling(self, path: str) -> None:
        """A folder that is made because it was missing may be a cache of many files."""
        if path in self._view.missed and path in self._ledger.entries and not self._me.is_training:
            self._ledger.add("filling", self._trial, path)

    def _anothers_run_above(self, path: str) -> str | None:
        """A script may make its run's folder only by making one inside it."""
        for at, entry in self._ledger.above(path.rpartition("/")[0]):
            if entry.is_folder and entry.is_by_another(self._trial) and is_for_one_run(at):
                is_taken = at in self._view.missed or self._ledger.is_live(entry.maker)
                if is_taken and not any(x.startswith(f"{at}/") for x in self._me.paths):
                    return at
        return None

    def remove(self, path: str, remove: Callable[[str], None]) -> None:
        """Removes a file or an empty folder."""
        view = self._view
        if (found := view.find(path, follows=False) or path) != path:
            view.missed.add(path)
            return remove(found)
        try:
            is_folder = stat.S_ISDIR(posix.lstat(path).st_mode)
        except OSError:  # `remove` would fail too, unless another trial made the path meanwhile
            view.missed.add(path)
            raise
        if is_folder != (remove is posix.rmdir):
            return remove(path)  # which fails
        if is_folder and ((names := view.listing(path)) or (names is None and posix.listdir(path))):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        with self._ledger:
            if self._owns(path) or script_locks.guards(path):
                remove(path)
                return self._forget(path)
            self._make_private(path)
        return None

    def remove_tree(self, path: str, remove: Callable[[str], None]) -> None:
        """`remove` deletes a whole folder on the disk."""
        ledger = self._ledger
        if place := self._view.own_place(path):
            return remove(place)
        with ledger:
            if file_type(path) != stat.S_IFDIR:
                return remove(path)  # which fails, as no trial can make the folder meanwhile
            if self._owns(path):
                remove(path)
                return self._forget(path)
            for each, entry in ledger.below(path):
                if entry.maker == self._trial and file_type(each) not in (None, stat.S_IFDIR):
                    posix.unlink(each)
                    ledger.add("removed", self._trial, each)
            place = self._make_private(path)
        own = ledger.folder_of(self._trial)
        moved = [f"{own}/{x}" for at, x in self._me.moved.items() if is_within(at, path)]
        for each in filter(exists, [place, *moved]):
            remove(each)
        return None

    def rename(self, source: Any, target: Any, is_for_a_library: bool) -> bool:
        """Returns False, having done nothing, if the source is not the trial's to move."""
        view = self._view
        old, new = view.resolve(source)[1], view.resolve(target)[1]
        found = (old and view.find(old, follows=False)) or old or source
        is_folder = stat.S_ISDIR(posix.lstat(found).st_mode)
        if is_for_a_library and found in (old, source):
            posix.rename(source, target)
            return True
        view.is_training()
        place, vacated = None, old if found == old else None
        with self._ledger:  # or another trial might enter the source, or take the target
            if vacated and not (self._owns(vacated) or script_locks.guards(vacated)):
                return False
            if new and is_folder:
                place = self._for_folder(found, new, target)
            elif new:
                place = self.for_replacing(new)
            try:
                posix.rename(found, place or target)
            except OSError as error:
                is_redirected = found not in (old, source) or place not in (new, None)
                if error.errno != errno.EXDEV or not is_redirected:
                    raise
            else:
                self._forget(vacated)
                return True
        import shutil  # the trial's folder is on another disk, and others must not wait for a copy

        with bypassed():
            shutil.move(found, place or target)
        self._forget(vacated)
        return True

    def _forget(self, path: str | None) -> None:
        """The trial has removed the path. If another makes it anew, that is not what it saw."""
        if path:
            self._view.seen.discard(path)
            self._ledger.release(self._trial, path)

    def _for_folder(self, source: Any, path: str, given: Any) -> str | None:
        """For a folder that is to be renamed to the path. Returns None if it may go there."""
        if place := self._view.own_place(path):
            return place
        if not exists(path):
            self._claim_tree(os.fsdecode(source), path)
            return None
        if exists(there := self._view.find(path) or path) and posix.listdir(there):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), given)
        return self._make_private(path)

    def _owns(self, path: str) -> bool:
        """Whether the trial may do away with what lies at the path, and all that is in it."""
        for _, entry in self._ledger.below(path):
            is_shared_folder = entry.is_shared and entry.is_folder
            if entry.is_by_another(self._trial) or self._trial in entry.private or is_shared_folder:
                return False
        # What a program or a C library has put into a folder of the trial's has no entry.
        makers = [x.maker for _, x in self._ledger.above(path) if x.maker is not None]
        return makers[:1] == [self._trial]

    def _claim(self, path: str, kind: str = "made") -> None:
        self._claims += 1
        if self._claims > _MOST_CLAIMS and not is_model(path):
            for folder, entry in self._ledger.above(path.rpartition("/")[0]):
                if entry.maker == self._trial and entry.is_output == self._me.is_training:
                    if not entry.covers_files or time.time() - entry.written_at > _HEARTBEAT:
                        self._ledger.claim(self._trial, folder, "covered")
                    return
        self._ledger.claim(self._trial, path, kind)

    def _claim_tree(self, source: str, path: str) -> None:
        self._claim(path, "folder")
        for found in posix.scandir(source):
            if found.is_dir(follow_symlinks=False):
                self._claim_tree(found.path, f"{path}/{found.name}")
            else:
                self._claim(f"{path}/{found.name}")

    def _with_parents(self, path: str, place: str) -> str:
        """The disk budget may have removed the trial's files since an earlier attempt."""
        if self._trial in self._ledger.entry(path).private:
            make_parents(place)
        return place

    def _make_private(self, path: str, *history: str) -> str:
        place = self._ledger.place(self._trial, path)
        make_parents(place)
        self._ledger.add("private", self._trial, path, ",".join(history))
        self.may_clash = any(entry.named_by for _, entry in self._ledger.above(path))
        return place

    def _history(self, path: str) -> list[str]:
        """Says how the trial came to replace the file. Of a table, it keeps what had been read."""
        view, ledger = self._view, self._ledger
        if (path in view.tables or path in view.missed) and _may_have_rows(path):
            read = view.tables.get(path)
            if read is None:
                read = b"" if path in view.missed else read_table(ledger.find_backup(path) or path)
            write(ledger.base(self._trial, path), read)
        is_users_model = is_model(path) and not ledger.made_with(path)
        facts = {
            ledger_entries.FOUND_MISSING: path in view.missed,
            ledger_entries.IN_TRAINING: self._me.is_training,
            ledger_entries.RESUMED: is_users_model and inputs.has_read(path),
        }
        return [fact for fact, holds in facts.items() if holds]


def _may_have_rows(path: str) -> bool:
    return may_be_a_table(path) or path.endswith(".log")
