"""Decides where a trial's reads and listings go."""

from __future__ import annotations

import _thread
import os
import posix
from itertools import chain  # is built in, so none of the script's modules can hide it

from hpd.trial.files import path_classification, script_locks
from hpd.trial.files.ledger import Ledger
from hpd.trial.files.ledger_entries import Entry
from hpd.trial.files.unwrapped import exists, link_at, read_table, spelt_as, write
from hpd.trial.files.visibility import Visibility, has_been_replaced, is_rebuilt_cache
from hpd.trial.randomness import own_checkpoints
from hpd.trial.snapshot import config_copy, inputs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Literal

    #: A path's absolute form, which is None in hpd's own folders; its name in the ledger, which is
    #: None where trials are not kept apart; and whether the ledger has anything that bears on it.
    Resolved = tuple[str | None, str | None, bool]
    How = Literal["stat", "open", "other"]

_MOST_FOLDERS, _MOST_BORROWED, _MOST_LINKS = 50_000, 50, 40
_PATH_TYPES = (str, bytes, os.PathLike)


class View(Visibility):
    """The disk as one trial sees it."""

    def __init__(
        self, places: path_classification.Places, ledger: Ledger, trial: int, is_guest: bool = False
    ) -> None:
        """A guest is a script that looks at what one of its trials has left."""
        super().__init__(ledger, trial, is_guest)
        self._places, self._links = places, self.me.links
        self._folders: dict[str, Resolved] = {}  # by spelling. The resolved forms end in a slash
        self._layout = ledger.layout
        #: The possible tables that it has read, with their content if a trial had written them.
        self.tables: dict[str, bytes | None] = {}
        self.reloaded: set[str] = set()  # its own tables that it has read since it wrote them
        self.last_missed: list[str] = []
        #: For a script's own search, this hears what is about to be done, and to what.
        self.observer: Callable[[str, Any], None] | None = None

    def resolve(self, given: Any) -> Resolved:
        if type(given) is not str:
            if not isinstance(given, _PATH_TYPES):
                return None, None, False
            given = os.fsdecode(given)
        if not given or "\0" in given:  # the call itself will refuse it
            return None, None, False
        ledger, (folder, slash, name) = self.ledger, given.rpartition("/")
        try:
            if name in ("", ".", ".."):
                folder, _, name = os.path.abspath(given).rpartition("/")
            elif given[0] != "/":
                folder = posix.getcwd() + slash + folder
            if ledger.study and posix.pread(ledger.fd, 1, ledger.offset):
                ledger.read()
            if ledger.layout != self._layout:
                self._folders, self._layout = {}, ledger.layout
            absolute, known, is_covered = self._folders.get(folder) or self._resolve_folder(folder)
        except (OSError, ValueError):  # the call itself will say what is wrong with the path
            return None, None, False
        if known is None:
            return absolute and absolute + name, None, False
        path = known + name
        return absolute + name, path, is_covered or path in ledger.entries

    def is_for_all(self, absolute: str) -> bool:
        """Whether it lies where programs see to their own sharing, as in a cache's folder."""
        return self._places.name(path_classification.real_folder(os.path.dirname(absolute))) is None

    def forget_folders(self) -> None:
        self._folders = {}

    def _resolve_folder(self, folder: str) -> Resolved:
        ledger, (parent, _, last) = self.ledger, folder.rpartition("/")
        if self._links and last and (target := self._private_link(parent, last)):
            self._folders[folder] = self._resolve_folder(os.path.join(parent, target).rstrip("/"))
            return self._folders[folder]
        if last[:1] in ("", ".") or self._places.is_border(last) or link_at(folder):
            real = path_classification.real_folder(folder)
            absolute = None if self._places.is_hpds(real) else os.path.normpath(f"{folder}/x")[:-1]
            name = self._places.name(real) if ledger.study else None
            above, is_covered = ledger.above(name or ""), False
        else:  # a data set may have a folder for each sample, so this way must be quick
            absolute, name, is_covered = self._folders.get(parent) or self._resolve_folder(parent)
            absolute, name = absolute and f"{absolute}{last}/", name and name + last
            above = [(name, ledger.entries[name])] if name and name in ledger.entries else []
        for at, entry in above:
            is_redirected = at in self.me.moved or self.trial in entry.private
            is_covered |= is_redirected or entry.covers_files or entry.preparer is not None
        if len(self._folders) > _MOST_FOLDERS:
            self._folders = {}
        found = self._folders[folder] = absolute, None if name is None else f"{name}/", is_covered
        return found

    def _private_link(self, parent: str, name: str) -> str | None:
        """Where the trial's private version of a link leads."""
        known = (self._folders.get(parent) or self._resolve_folder(parent))[1]
        place = self.own_place(known + name) if known and known + name in self._links else None
        return link_at(place) if place else None

    def spelt(self, given: Any, path: str | None, found: str | None) -> Any:
        """What to give the system. The script's spelling may lead through another trial's link."""
        is_as_given = path is None or (found in (None, path) and not self._links)
        return given if is_as_given else spelt_as(given, found or str(path))

    def for_reading(self, given: Any) -> Any:
        """What to open in place of the given path."""
        if own_checkpoints.earlier and isinstance(given, _PATH_TYPES):
            own_checkpoints.reading(given)
        absolute, path, is_known = self.resolve(given)
        if self.observer and absolute:
            self.observer("read", absolute)
        if config_copy.is_meant(absolute, given) and not (path and self.own_place(path)):
            return spelt_as(given, config_copy.opening())
        is_intact = False
        if path is not None:
            if is_known:
                if found := self._open_known(path):
                    return self.spelt(given, path, found)
                entry = self.ledger.entry(path)
                is_intact = bool(entry.private) and not (entry.named_by or entry.was_made)
            if path.endswith(path_classification.TABLES):
                self.tables[path] = None
        if absolute is None:
            if isinstance(given, _PATH_TYPES):
                inputs.reading_in_home(os.fsdecode(given))
            return given
        if script_locks.held and script_locks.guards(absolute):
            return given  # it is shared state, and not data
        found = inputs.reading(absolute, is_intact)
        return given if found == absolute and not self._links else spelt_as(given, found)

    def for_stat(self, given: Any, follows: bool = True) -> Any:
        _, path, is_known = self.resolve(given)
        return self.spelt(given, path, self.find(path, follows) if path and is_known else None)

    def consult(self, given: Any, locate: Any, ask: Any, rest: Any, named: Any, how: How) -> Any:
        """Calls `ask` with the place where `locate` says that the trial has the path.

        Another trial may make the path between the two steps. It records that beforehand, so if the
        ledger has grown, the path is located again.
        """
        ledger, offset = self.ledger, self.ledger.offset
        try:
            answer = ask(found := locate(given), *rest, **named)
            is_in_doubt = found is given and ledger.study and posix.pread(ledger.fd, 1, offset)
            if not is_in_doubt or (found := locate(given)) is given:
                return answer
            if type(answer) is int:
                posix.close(answer)
            elif hasattr(answer, "close"):
                answer.close()
            return ask(found, *rest, **named)
        except FileNotFoundError:  # it may be frozen, or about to be written
            if how == "other" or (found := self._after_a_miss(given, how == "open")) is None:
                raise
        return ask(found, *rest, **named)

    def _after_a_miss(self, given: Any, is_opening: bool) -> Any:
        absolute, path, _ = self.resolve(given)
        if self.observer and absolute:
            self.observer("miss", absolute)
        if path is not None:
            self.missed.add(path)
            self.last_missed = [*self.last_missed[-4:], path]
            if is_opening and self._wait_for_lenders(path.rpartition("/")[0], lambda: exists(path)):
                return self.for_reading(given)
            if self.own_place(path):
                return None
        copy = inputs.in_place_of(absolute) if absolute and not is_opening else absolute
        return None if copy is None or copy == absolute else spelt_as(given, copy)

    def own_place(self, path: str) -> str | None:
        """Where the path leads if that is into the trial's folder. The file there may be gone."""
        ledger, moved, is_private, new = self.ledger, self.me.moved, False, None
        for at, entry in ledger.above(path):
            if at in moved and at != path:
                place = f"{ledger.folder_of(self.trial)}/{moved[at]}{path[len(at) :]}"
                if exists(place):
                    return place
                if exists(os.path.dirname(place)) and not exists(os.path.dirname(path)):
                    new = place  # its folder is only there
            is_private = is_private or self.trial in entry.private
        return ledger.place(self.trial, path) if is_private else new

    def find(self, path: str, follows: bool = True, links: int = 0) -> str | None:
        """Where the path leads for this trial, or None if no trial has a part in it."""
        self._wait_for_preparation(path)
        found, entry = self.own_place(path), self.ledger.made_with(path)
        if found is None:
            if self._is_foreign_model(path) or (entry and not self._sees(path, entry)):
                return self.ledger.place(self.trial, path) + "/.hidden"  # which never exists
            if entry is None:
                return None
        found = found or path
        if follows and links < _MOST_LINKS and (link := link_at(found)):
            _, target, _ = self.resolve(os.path.join(path.rpartition("/")[0], link))
            return (self.find(target, True, links + 1) or target) if target else found
        return found

    def _open_known(self, path: str) -> str | None:
        """Does what `find` does, and records what the read means."""
        ledger, me, found = self.ledger, self.me, self.find(path)
        if self._is_guest:
            return found
        entry = ledger.made_with(path) if found == path else None
        maker = entry.maker if entry else None
        for at in me.preparing:
            if path_classification.is_within(path, at) and exists(path):
                ledger.add("prepared", self.trial, at)
        if maker == self.trial or (found and not entry):
            self._begin_reading()
            if path_classification.may_be_a_table(path):
                self.reloaded.add(path)
            return found
        if entry and is_rebuilt_cache(path, entry):
            inputs.tell_of_change(path)
        if path_classification.may_be_a_table(path) and path in ledger.entries:
            found = self._open_table(path) or found
        if entry and maker is not None and self._is_new_loan(path, entry):
            ledger.add("borrowed", self.trial, path, maker)
        return found

    def _open_table(self, path: str) -> str | None:
        """Rows may be added at any moment, and the trial's own are told from exactly what it read.
        So where other trials change the table, this returns a copy."""
        ledger, entry = self.ledger, self.ledger.entries[path]
        self.tables[path] = rows = read_table(path)
        if not (rows and (entry.private or entry.is_table)) or script_locks.guards(path):
            return None
        copy = ledger.base(self.trial, f"{ledger.root}/.read/{ledger.short(path)}")
        write(part := f"{copy}.{_thread.get_native_id()}", rows)
        posix.rename(part, copy)
        return copy

    def _is_new_loan(self, path: str, entry: Entry) -> bool:
        is_as_made = entry.is_unshared_file and not has_been_replaced(path, entry)
        is_noted = path in self.me.borrowed or len(self.me.borrowed) >= _MOST_BORROWED
        return is_as_made and not (is_noted or script_locks.guards(path) or self.is_training())

    def listing(self, given: Any) -> dict[str, str] | None:
        """The names in a folder, each with the folder that really holds it. It is None if all is as
        the disk has it."""
        absolute, path, is_known = self.resolve(given)
        if absolute and not script_locks.guards(f"{absolute}/"):
            inputs.listing(absolute)
        elif not absolute and not isinstance(given, int) and "/trials/" in os.fsdecode(given):
            return _without_hpds_files(os.fsdecode(given))
        if path in self._links:
            path = str(self.resolve(os.path.join(os.fsdecode(given), "x"))[1]).rpartition("/")[0]
        if path is None or not (is_known or self._links or path in self.ledger.children):
            return None
        self._wait_for_preparation(path)
        self._wait_for_lenders(path, lambda: False)
        if not self._is_guest:
            self._begin_reading()
        with self.ledger:  # so that no file comes or goes between reading the disk and the ledger
            names = self._names_on_disk(path)
            others, has_own_model = {}, False
            for name in self.ledger.children.get(path, ()):
                entry = self.ledger.entries.get(child := f"{path}/{name}")
                has_own_model |= child in self.me.paths and path_classification.is_model(name)
                if place := self.own_place(child):
                    names.pop(name, None)
                    names.update({name: place.rpartition("/")[0]} if exists(place) else {})
                elif self._is_foreign_model(child):
                    names.pop(name, None)
                elif entry and entry.is_by_another(self.trial) and names.get(name) == path:
                    others[name] = entry
        for name, entry in others.items():
            # Beside its own models, those of others would pass for its latest or its best.
            is_rival = has_own_model and path_classification.is_model(name) and not entry.is_folder
            is_rival = is_rival and not self._sees_anyway(f"{path}/{name}")
            is_seen = not is_rival and self._sees_in_listing(f"{path}/{name}", entry)
            if not is_seen or entry.maker is None:  # it may have been removed during the wait
                del names[name]
        self._found_empty.update([] if names else [path])
        return names

    def scan(self, folder: Any, names: dict[str, str]) -> _Scan:
        """What `os.scandir` gives for a `listing`. Files in the folder itself keep real entries."""
        real, entries = self.resolve(folder or ".")[1], []
        if real in names.values() and self.spelt(folder, real, None) is folder:
            entries = [x for x in posix.scandir(folder) if names.get(os.fsdecode(x.name)) == real]
            names = {name: at for name, at in names.items() if at != real}
        return _Scan(entries, [_PrivateEntry(os.fspath(folder or "."), name) for name in names])

    def _names_on_disk(self, path: str) -> dict[str, str]:
        """A moved folder shows the files at both of its places, but no old checkpoints."""
        moved, found = self.me.moved, self.own_place(path) or path
        is_in_moved = any(path.startswith(f"{x}/") for x in moved)
        folders = [path, found] if is_in_moved else [found]
        if path in moved:
            folders.append(f"{self.ledger.folder_of(self.trial)}/{moved[path]}")
        return {
            name: folder
            for folder in [x for x in dict.fromkeys(folders) if exists(x)] or [found]
            for name in posix.listdir(folder)
            if not (folder == path and path in moved and name.startswith("checkpoint-"))
        }


def _without_hpds_files(folder: str) -> dict[str, str] | None:
    """A script may count on knowing all that is in its folder, or a checkpoint of its making."""
    names = posix.listdir(folder)
    shown = {x: folder for x in names if not x.startswith(path_classification.RANDOM_STATE)}
    shown.pop(os.path.basename(config_copy.copy), None)
    return shown if len(shown) < len(names) and "trainer_state.json" not in names else None


class _Scan(chain[object]):
    def __enter__(self) -> _Scan:
        return self

    def close(self, *_: object) -> None:
        list(self)  # a closed one has no entries left

    __exit__ = close


class _PrivateEntry:
    """Stands in for an `os.DirEntry`, for a file that lies in the trial's folder."""

    def __init__(self, folder: Any, name: str) -> None:
        self.name = spelt_as(folder, name)
        self.path = os.path.join(folder, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())
