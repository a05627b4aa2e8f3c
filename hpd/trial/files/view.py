"""Decides where a trial's reads go, and which of the other trials' files it sees.

It sees their caches, once those are complete, and after its training has begun their tables. Their
outputs do not exist for it, so it can neither resume from one nor take one for its best.
"""

from __future__ import annotations

import os
import posix
import stat
import time

from hpd.trial.files import locks, paths
from hpd.trial.files.ledger import NOBODY, Entry, Ledger, stamp
from hpd.trial.frozen import inputs
from hpd.trial.hooks import own_saves

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: A trial that has made no file for this long is taken to have finished a batch of them.
_QUIET = 0.5
#: A file that is held open is waited for until it has not grown for this long.
_STUCK = 10.0
_POLL, _MOST_POLLS = 0.05, 20
_LARGEST_TABLE = 2**26
_MOST_FOLDERS, _MOST_BORROWED = 50_000, 50
#: How often the shim is asked freely whether training has begun. After that it is rationed.
_FREE_QUESTIONS = 100


class View:
    def __init__(
        self, places: paths.Places, ledger: Ledger | None, trial: int, is_guest: bool = False
    ) -> None:
        """`ledger` is None in a single job, whose files go where it puts them. A guest is a script
        that looks at what one of its trials has left."""
        self.places, self.ledger, self.trial, self._is_guest = places, ledger, trial, is_guest
        #: By a folder's spelling: its plain form, its name in the ledger, and whether something
        #: holds for all that is in it. The first is None in hpd's home.
        self._folders: dict[str, tuple[str | None, str | None, bool]] = {}
        self._layout = -1
        #: Other trials' paths that it has been shown, and so must go on seeing.
        self.seen: set[str] = set()
        self.asked: set[str] = set()  # it has looked for these in vain
        #: The possible tables that it has read, with their content if a trial had written them.
        self.read: dict[str, bytes | None] = {}
        #: How often it has asked for each hidden path since it last wrote anything.
        self.polls: dict[str, int] = {}
        self._found_empty: set[str] = set()
        self.last_asked: list[str] = []
        self._links: set[str] = ledger.member(trial).links if ledger else set()
        self._lenders: set[int] = set()
        self._questions, self._asked_at = 0, 0.0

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
        if own_saves.earlier and isinstance(given, (str, bytes, os.PathLike)):
            own_saves.reading(given)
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
        found = inputs.reading(plain)
        return given if found == plain and not self._links else spelt_as(given, found)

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
        if found is None and entry is None:
            return None
        if found is None and entry and not self._shows(path, entry):
            return self.ledger.place(self.trial, path) + "/.hidden"
        found = found or path
        if follows and hops < 40 and (link := link_at(found)):
            _, target, _ = self.resolve(os.path.join(path.rpartition("/")[0], link))
            return (self.find(target, True, hops + 1) or target) if target else found
        return found

    def _wait_for_preparation(self, path: str) -> None:
        ledger = self.ledger
        assert ledger
        above = [at for at, x in ledger.above(path) if x.preparer not in (None, self.trial)]
        if above and not self._is_guest:
            self._wait(lambda: any(is_being_prepared(ledger, at) for at in above))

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
            return found
        if paths.may_be_a_table(path) and path in ledger.entries:
            self.read[path] = read_table(path)
        is_new = entry and maker is not None and not (entry.is_shared or entry.is_folder)
        is_new = is_new and entry and not _has_been_replaced(path, entry)
        is_noted = path in me.borrowed or len(me.borrowed) >= _MOST_BORROWED
        if is_new and not (is_noted or locks.guards(path) or self.is_training()):
            ledger.add("borrowed", self.trial, path, maker)
        return found

    def _sees_anyway(self, path: str) -> bool:
        return path in self.seen or self._is_guest or locks.guards(path)

    def _shows(self, path: str, entry: Entry, is_listed: bool = False) -> bool:
        if entry.maker in (None, self.trial) or self._sees_anyway(path):
            return True
        if entry.is_folder and paths.is_for_one_run(path):
            return True  # so that a search for the next free number goes on
        folder = path.rpartition("/")[0]
        was_missing = path in self.asked or folder in self.asked or folder in self._found_empty
        if was_missing and entry.maker != NOBODY and paths.may_be_a_table(path):
            return self._is_awaited(path)  # it has gone on as the file's first writer would
        if (entry.is_shared and not entry.is_folder) or _has_been_replaced(path, entry):
            return True
        self._wait(lambda: not _is_output(entry) and self._is_being_made(path, entry))
        if entry.is_spoilt or entry.maker is None:
            return False
        if _is_output(entry):
            shows = paths.may_be_a_table(path) and self.is_training()
            until = time.monotonic() + _QUIET
            self._wait(lambda: shows and time.monotonic() < until and holds_open(entry.pid, path))
        elif entry.is_folder:
            shows = entry.has_files and not (self._is_setting_up(entry) and self._is_writing(entry))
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

    def listing(self, given: Any) -> dict[str, str] | None:
        """The names in a folder, each with the folder that really holds it. None if all is as the
        disk has it."""
        plain, path, is_known = self.resolve(given)
        if plain and not locks.guards(f"{plain}/"):
            inputs.listing(plain)
        elif not plain and not isinstance(given, int) and "/trials/" in (at := os.fsdecode(given)):
            found_here = posix.listdir(at)
            if any(x.startswith(paths.RANDOM_STATE) for x in found_here):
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

    def _lists(self, path: str, entry: Entry) -> bool:
        if self._sees_anyway(path):
            return True
        if entry.is_folder:
            return paths.is_for_one_run(path) or not entry.is_output
        if _is_output(entry) and not (entry.is_shared or _has_been_replaced(path, entry)):
            return self._is_awaited(path)
        return self._shows(path, entry, is_listed=True)


def _is_output(entry: Entry) -> bool:
    return entry.is_output or entry.has_outputs if entry.differs or not entry.is_cache else False


def is_being_prepared(ledger: Ledger, path: str) -> bool:
    """Whether a program that is not Python is still making it."""
    preparer = ledger.entries[path].preparer
    member = ledger.member(NOBODY if preparer is None else preparer)
    return path in member.preparing and not member.is_training and exists(f"/proc/{member.pid}")


def _is_a_mark(path: str) -> bool:
    """An empty file only says that something has happened."""
    return stamp(path).split(",")[1:2] == ["0"]


def _has_been_replaced(path: str, entry: Entry) -> bool:
    """By a person or another program, since its maker left it."""
    return entry.stamp not in ("", stamp(path))


def _is_moved(path: str, moved: dict[str, str]) -> bool:
    return any(path.startswith(f"{x}/") for x in moved)


def holds_open(pid: int, path: str) -> bool:
    try:
        fds = posix.listdir(f"/proc/{pid}/fd")
    except OSError:
        return False
    return any(link_at(f"/proc/{pid}/fd/{fd}") == path and _writes(pid, fd) for fd in fds)


def _writes(pid: int, fd: str) -> bool:
    try:
        return bool(posix.lstat(f"/proc/{pid}/fd/{fd}").st_mode & stat.S_IWUSR)
    except OSError:
        return False


def exists(path: str) -> bool:
    return posix.access(path, os.F_OK, follow_symlinks=False)


def link_at(path: str) -> str | None:
    try:
        return posix.readlink(path)
    except OSError:
        return None


def read_table(path: str) -> bytes:
    """Empty if it is missing, or too large for one."""
    try:
        fd = posix.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
    except OSError:
        return b""
    try:
        status = posix.fstat(fd)
        is_fit = stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_TABLE
        return posix.read(fd, status.st_size) if is_fit else b""
    finally:
        posix.close(fd)


def spelt_as(given: Any, path: str) -> str | bytes:
    return os.fsencode(path) if isinstance(os.fspath(given), bytes) else path


def tell_shim(kind: str, **fields: Any) -> bool:
    try:
        from hpd.trial import channel

        return channel.send(kind, **fields)
    except Exception:  # the script may have shadowed a module that the channel needs
        return False
