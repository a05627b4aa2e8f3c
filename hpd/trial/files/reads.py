"""Decides where a trial's reads and listings go."""

from __future__ import annotations

import os
import posix

from hpd.trial.files import locks, paths
from hpd.trial.files.ledger import Entry, Ledger
from hpd.trial.files.unwrapped import exists, link_at, read_table, spelt_as, write
from hpd.trial.files.visibility import Sight, has_been_replaced, is_another_cache
from hpd.trial.integrations import own_checkpoints
from hpd.trial.snapshot import inputs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_FOLDERS, _MOST_BORROWED = 50_000, 50


class View(Sight):
    def __init__(
        self, places: paths.Places, ledger: Ledger | None, trial: int, is_guest: bool = False
    ) -> None:
        """`ledger` is None in a single job, whose files go where it puts them. A guest is a script
        that looks at what one of its trials has left."""
        super().__init__(ledger, trial, is_guest)
        self.places = places
        #: By a folder's spelling: its plain form, its name in the ledger, and whether something
        #: holds for all that is in it. The first is None in hpd's home.
        self._folders: dict[str, tuple[str | None, str | None, bool]] = {}
        self._layout = -1
        #: The possible tables that it has read, with their content if a trial had written them.
        self.read: dict[str, bytes | None] = {}
        self.reread: set[str] = set()  # its own versions of such, since it last wrote them
        self.last_asked: list[str] = []
        self._links: set[str] = ledger.member(trial).links if ledger else set()

    def resolve(self, given: Any) -> tuple[str | None, str | None, bool]:
        """A path's plain form, its name in the ledger, and whether the ledger bears on it."""
        if type(given) is not str:
            if not isinstance(given, (str, bytes, os.PathLike)):
                return None, None, False
            given = os.fsdecode(given)
        folder, slash, name = given.rpartition("/")
        try:
            if name in ("", ".", ".."):
                if not given:
                    return None, None, False
                folder, _, name = os.path.abspath(given).rpartition("/")
            elif given[0] != "/":
                folder = posix.getcwd() + slash + folder
            ledger = self.ledger
            if ledger and posix.pread(ledger.fd, 1, ledger.offset):
                ledger.read()
            if ledger and ledger.layout != self._layout:
                self._folders, self._layout = {}, ledger.layout
            plain, known, is_covered = self._folders.get(folder) or self._learn(folder)
        except (OSError, ValueError):  # the call itself will say what is wrong with the path
            return None, None, False
        if known is None or ledger is None:
            return plain and plain + name, None, False
        path = known + name
        return plain + name, path, is_covered or path in ledger.entries

    def forget_folders(self) -> None:
        self._folders = {}

    def _learn(self, folder: str) -> tuple[str | None, str | None, bool]:
        ledger, (parent, _, last) = self.ledger, folder.rpartition("/")
        if self._links and last and (target := self._own_link(parent, last)):
            self._folders[folder] = self._learn(os.path.join(parent, target).rstrip("/"))
            return self._folders[folder]
        if last[:1] in ("", ".") or last in self.places.borders or link_at(folder):
            real = paths.real_folder(folder)
            plain = None if self.places.is_hpds(real) else os.path.normpath(f"{folder}/x")[:-1]
            name = self.places.name(real) if ledger else None
            above = ledger.above(name) if ledger and name else []
            is_covered = False
        else:  # a data set may have a folder for each sample, so this way is quick
            plain, name, is_covered = self._folders.get(parent) or self._learn(parent)
            plain, name = plain and f"{plain}{last}/", name and name + last
            entry = ledger.entries.get(name) if ledger and name else None
            above = [(name, entry)] if name and entry else []
        for at, each in above:
            is_moved = ledger and at in ledger.member(self.trial).moved
            is_special = is_moved or each.is_bulk or each.preparer is not None
            is_covered = bool(is_covered or is_special or self.trial in each.private)
        if len(self._folders) > _MOST_FOLDERS:
            self._folders = {}
        found = self._folders[folder] = plain, None if name is None else f"{name}/", is_covered
        return found

    def _own_link(self, parent: str, name: str) -> str | None:
        """Where the trial's own version of a link leads."""
        known = (self._folders.get(parent) or self._learn(parent))[1]
        place = self.own_place(known + name) if known and known + name in self._links else None
        return link_at(place) if place else None

    def spelt(self, given: Any, path: str | None, found: str | None) -> Any:
        """What to give the system. The script's own spelling may go through another's link."""
        is_as_given = path is None or (found in (None, path) and not self._links)
        return given if is_as_given else spelt_as(given, found or str(path))

    def for_reading(self, given: Any) -> Any:
        """What to open in its place."""
        if own_checkpoints.earlier and isinstance(given, (str, bytes, os.PathLike)):
            own_checkpoints.reading(given)
        plain, path, is_known = self.resolve(given)
        if path is not None:
            if is_known and (found := self._open_known(path)):
                return self.spelt(given, path, found)
            if path.endswith(paths.TABLES):
                self.read[path] = None
        if plain is None:
            if isinstance(given, (str, bytes, os.PathLike)) and "\0" not in os.fsdecode(given):
                inputs.borrowing(os.fsdecode(given))
            return given
        if locks.held and locks.guards(plain):  # which is state, and not data
            return given
        found = inputs.reading(plain, is_known and self._is_untouched(path))
        return given if found == plain and not self._links else spelt_as(given, found)

    def _is_untouched(self, path: str | None) -> bool:
        entry = self.ledger.entries.get(path) if self.ledger and path else None
        return bool(entry and entry.private and not (entry.namers or entry.was_made))

    def for_looking(self, given: Any, follows: bool = True) -> Any:
        """What to `stat` in its place."""
        _, path, is_known = self.resolve(given)
        found = self.find(path, follows) if path and is_known else None
        return self.spelt(given, path, found)

    def after_a_miss(self, given: Any, is_opening: bool) -> Any:
        """What to try instead of a path that was not found, or None."""
        plain, path, _ = self.resolve(given)
        if path is not None:
            self.asked.add(path)
            self.last_asked = [*self.last_asked[-4:], path]
            folder = path.rpartition("/")[0]
            if is_opening and self._wait_for_lenders(folder, lambda: exists(path)):
                return self.for_reading(given)
            if self.own_place(path):
                return None
        copy = inputs.in_place_of(plain) if plain and not is_opening else plain
        return None if copy is None or copy == plain else spelt_as(given, copy)

    def own_place(self, path: str) -> str | None:
        """Where in the trial's folder the path is, if it is there. It may have been removed."""
        ledger = self.ledger
        assert ledger
        moved, is_private = ledger.member(self.trial).moved, False
        for at, entry in ledger.above(path):
            if at in moved and at != path:
                place = f"{ledger.folder_of(self.trial)}/{moved[at]}{path[len(at) :]}"
                if exists(place):
                    return place
            is_private = is_private or self.trial in entry.private
        return ledger.place(self.trial, path) if is_private else None

    def entry_for(self, path: str) -> Entry | None:
        """Its own, or that of the folder with which it was made."""
        assert self.ledger
        for at, entry in self.ledger.above(path):
            if entry.is_bulk or (at == path and (entry.maker is not None or entry.is_shared)):
                return entry
        return None

    def find(self, path: str, follows: bool = True, hops: int = 0) -> str | None:
        """Where the path leads for this trial. None if no trial has a part in it."""
        self._wait_for_preparation(path)
        assert self.ledger
        found, entry = self.own_place(path), self.entry_for(path)
        if found is None and (self._is_a_stray(path) or (entry and not self._shows(path, entry))):
            return self.ledger.place(self.trial, path) + "/.hidden"
        if found is None and entry is None:
            return None
        found = found or path
        if follows and hops < 40 and (link := link_at(found)):
            _, target, _ = self.resolve(os.path.join(path.rpartition("/")[0], link))
            return (self.find(target, True, hops + 1) or target) if target else found
        return found

    def _open_known(self, path: str) -> str | None:
        ledger, found = self.ledger, self.find(path)
        assert ledger
        if self._is_guest:
            return found
        entry = self.entry_for(path) if found == path else None
        maker, me = entry.maker if entry else None, ledger.member(self.trial)
        for at in [x for x in me.preparing if f"{path}/".startswith(f"{x}/") and exists(path)]:
            ledger.add("preparing", self.trial, at, "done")
        if maker == self.trial or (found and not entry):
            if me.is_writing:
                ledger.add("reading", self.trial)
            if paths.may_be_a_table(path):
                self.reread.add(path)
            return found
        if entry and is_another_cache(path, entry):
            inputs.tell_of_change(path)
        if paths.may_be_a_table(path) and path in ledger.entries:
            self.read[path] = rows = read_table(path)
            # Rows may be added at any moment, and its own are told by exactly what it was given.
            is_changing = ledger.entries[path].private or ledger.entries[path].is_table
            if rows and is_changing and not locks.guards(path):
                found = ledger.base(self.trial, f"{ledger.root}/.read/{ledger.short(path)}")
                write(f"{found}.{posix.getpid()}", rows)
                posix.rename(f"{found}.{posix.getpid()}", found)
        is_new = entry and maker is not None and not (entry.is_shared or entry.is_folder)
        is_new = is_new and entry and not has_been_replaced(path, entry)
        is_noted = path in me.borrowed or len(me.borrowed) >= _MOST_BORROWED
        if is_new and not (is_noted or locks.guards(path) or self.is_training()):
            ledger.add("borrowed", self.trial, path, maker)
        return found

    def listing(self, given: Any) -> dict[str, str] | None:
        """The names in a folder, each with the folder that really holds it. None if all is as the
        disk has it."""
        plain, path, is_known = self.resolve(given)
        if plain and not locks.guards(f"{plain}/"):
            inputs.listing(plain)
        elif not plain and not isinstance(given, int) and "/trials/" in (at := os.fsdecode(given)):
            found_here = posix.listdir(at)
            is_the_scripts = "trainer_state.json" not in found_here  # so it knows what it put there
            if is_the_scripts and any(x.startswith(paths.RANDOM_STATE) for x in found_here):
                return {x: at for x in found_here if not x.startswith(paths.RANDOM_STATE)}
        ledger = self.ledger
        if path in self._links:
            path = str(self.resolve(os.path.join(os.fsdecode(given), "x"))[1]).rpartition("/")[0]
        if (
            path is None
            or ledger is None
            or not (is_known or self._links or path in ledger.children)
        ):
            return None
        self._wait_for_preparation(path)
        self._wait_for_lenders(path, lambda: False)
        me = ledger.member(self.trial)
        if me.is_writing and not self._is_guest:
            ledger.add("reading", self.trial)
        found = self.own_place(path) or path
        folders = [found] if found != path and not _is_moved(path, me.moved) else [path, found]
        if path in me.moved:
            folders.append(f"{ledger.folder_of(self.trial)}/{me.moved[path]}")
        names: dict[str, str] = {}
        with ledger:  # so that no file comes or goes between the disk's word and the ledger's
            for folder in [x for x in dict.fromkeys(folders) if exists(x)] or [found]:
                for name in posix.listdir(folder):
                    if folder != path or not (path in me.moved and name.startswith("checkpoint-")):
                        names[name] = folder
            others, is_a_writer = {}, False
            for name in ledger.children.get(path, ()):
                entry = ledger.entries.get(f"{path}/{name}")
                is_a_writer |= f"{path}/{name}" in me.paths and paths.is_model(name)
                if place := self.own_place(f"{path}/{name}"):
                    names.pop(name, None)
                    names.update({name: place.rpartition("/")[0]} if exists(place) else {})
                elif self._is_a_stray(f"{path}/{name}"):
                    names.pop(name, None)
                elif entry and entry.maker not in (None, self.trial) and names.get(name) == path:
                    others[name] = entry
        for name, entry in others.items():
            # Beside its own models, those of others would pass for its latest or its best.
            is_a_rival = is_a_writer and paths.is_model(name) and not entry.is_folder
            is_a_rival = is_a_rival and not self._sees_anyway(f"{path}/{name}")
            if is_a_rival or not self._lists(f"{path}/{name}", entry) or entry.maker is None:
                del names[name]
        self._found_empty.update([] if names else [path])
        return names


def _is_moved(path: str, moved: dict[str, str]) -> bool:
    return any(path.startswith(f"{x}/") for x in moved)
