"""Leaves the files of a script's trials as they would be had the trials run one after another.

The study's ledger keeps running trials apart. Besides, each writes down here what it has made,
removed and appended, so that this can be undone if it is void, and redone after a restart.
"""

from __future__ import annotations

import contextlib
import math
import os
import posix
import re
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from hpd.trial import channel, intercept
from hpd.trial.files import attempt_end, copying, winner_files, wrappers
from hpd.trial.files.ledger import Ledger, open_for
from hpd.trial.files.ledger_entries import NOBODY
from hpd.trial.files.path_classification import is_a_lock, is_for_a_library, is_within
from hpd.trial.files.unwrapped import bypassed, exists, file_type, link_at
from hpd.trial.intercept import far_files, script_state, search_record, side_effects

_MOST_RECORDED = 2**22  # bytes that one attempt has appended
#: Bytes. Trials that each find such a small file missing may be counting in it, though they agree.
_LEAST_CACHE = 64
_NUMBER = re.compile("[0-9]+")
_LEAST_NAME = 6  # characters, as in a time of day


class FileWatch:
    """Observes an objective, in its trial's process."""

    def __init__(
        self, search: int, inherited: list[Any], on_carrying: Callable[[str], None]
    ) -> None:
        """`on_carrying` is told of a file in which the objective builds on other trials' work."""
        assert wrappers.view is not None
        self._view, self._search, self._room = wrappers.view, search, _MOST_RECORDED
        self._on_carrying = on_carrying
        self._read: set[str] = set()
        self._changed: set[str] = set()
        self._extended: set[str] = set()
        #: Kept only on a node other than the script's.
        self._notes: list[Any] | None = [] if "HPD_DRIVER" in os.environ else None
        #: What it has missed or listed so far, each with whether the script's own code did.
        self._looked_at: dict[str, bool] = {}
        self._chosen: dict[str, bool] = {}  # likewise, the files that it wrote after such a look
        #: What it has written since it looked at other trials' results, if it has.
        self.after_looking: set[str] | None = None
        self.handed_back = ""  # the text of its attributes, which may name files
        for file in inherited:
            self._record_appends(file)
        self._view.observer = self.observe

    def made_if_missing(self) -> dict[str, int | None]:
        """The checksum of each file that it would have kept or named otherwise, had it found an
        earlier trial's. None matches no other. Libraries also look just before they overwrite."""
        found: dict[str, int | None] = dict.fromkeys(self._extended)
        for path, is_by_script in list(self._chosen.items()):
            if is_by_script or os.path.basename(path) in self.handed_back:
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    if head := file.read(2**20):
                        checksum = zlib.crc32(head) if len(head) >= _LEAST_CACHE else None
                        found[self._view.ledger.shown(path)] = checksum
        return found

    def observe(self, how: str, what: Any) -> None:
        if how == "opened":
            if not is_for_a_library():
                self._record_appends(what)
                self._watch_moved(what)
        elif how in ("run", "connect", "enter") or (path := self._view.resolve(what)[1]) is None:
            pass
        elif how == "read":
            if path not in self._changed and exists(self._view.find(path) or path):
                self._read.add(path)
        elif how in ("miss", "list"):
            if path not in self._changed and not side_effects.is_within_call(
                "copy", "copyfile", "copy2", "move"
            ):
                name = path + "/" * (how == "list")
                self._looked_at[name] = self._looked_at.get(name) or not side_effects.callers()
        elif not (is_a_lock(path) or is_for_a_library()):
            self._on_change(how, path)

    def _watch_moved(self, file: Any) -> None:
        """What it appends to in a moved output folder is its own, and lacks other trials' rows."""
        own = os.path.abspath(file.name) if isinstance(file.name, str) else ""
        for path, place in self._view.me.moved.items():
            folder = f"{self._view.ledger.folder_of(self._view.trial)}/{place}"
            if place and is_within(own, folder) and not side_effects.callers():
                self._extended.add(self._view.ledger.shown(path + own[len(folder) :]))

    def _on_change(self, how: str, path: str) -> None:
        is_first, was_there = path not in self._changed, exists(self._view.find(path) or path)
        self._changed.add(path)
        if how == "remove":
            self._note("removed", path)
            return
        if how == "replace" and self.after_looking is not None:
            self.after_looking.add(path)
        if not is_first:
            return
        if how == "update" and any(x.startswith("h5py") for x in side_effects.callers()):
            how = "edit"
        if how == "edit" and (was_there or not self._is_first_to_edit(path)):
            self._on_carrying(self._view.ledger.shown(path))
        if self._looked_at.get(f"{os.path.dirname(path)}/") and _is_next_in_line(path):
            self._on_carrying(self._view.ledger.shown(os.path.dirname(path)))
        if how == "replace" and path in self._read:
            self._on_carrying(self._view.ledger.shown(path))
        if how == "replace" and (
            looks := [x for x in _telling_looks(path) if x in self._looked_at]
        ):
            self._chosen[path] = any(map(self._looked_at.get, looks))
        self._note("used" if exists(path) else "made", path)

    def _is_first_to_edit(self, path: str) -> bool:
        """Two processes can't both change an archive in the middle."""
        mark = f"{intercept.folder}/edited-{self._search}-{zlib.crc32(os.fsencode(path))}"
        with contextlib.suppress(FileExistsError):
            os.symlink(str(self._view.trial), mark)
        return link_at(mark) == str(self._view.trial)

    def _record_appends(self, file: Any) -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            raw = getattr(file := getattr(file, "buffer", file), "raw", file)
            fd, path = raw.fileno(), link_at(f"/proc/self/fd/{raw.fileno()}") or ""
            if fd <= 2 or file_type(path) != stat.S_IFREG or not self._view.resolve(path)[1]:
                return

            def write(data: Any) -> int:  # it must not refer to the file, which closes when freed
                data = memoryview(data).cast("B")
                self._room -= len(data)
                if self._room < 0:
                    return posix.write(fd, data)
                # The note comes first, as the trial may be killed between the two.
                likely_end = posix.fstat(fd).st_size + len(data)
                self._note("appended", path, likely_end, bytes(data))
                count, end = posix.write(fd, data), posix.lseek(fd, 0, os.SEEK_CUR)
                if end != likely_end or count != len(data):
                    self._note("withdrawn", path, likely_end)
                    self._note("appended", path, end, bytes(data[:count]))
                return count

            raw.write = write

    def _note(self, kind: str, path: str, end: int = 0, data: bytes = b"") -> None:
        if self._notes is not None:
            self._notes.append([self._view.trial, kind, path, end, data])
        _note(self._search, self._view.trial, kind, path, end, data)

    def hand_over(self) -> dict[str, Any] | None:
        if self._notes is None:
            return None
        removed = [path for _, kind, path, _, _ in self._notes if kind == "removed"]
        view = self._view
        return far_files.hand_over(view.ledger, view.trial, _appends(self._notes), removed)


def _note(search: int, trial: int, kind: str, path: str, end: int, data: Any) -> None:
    with contextlib.suppress(OSError):
        entry = [trial, kind, os.fsencode(path), end, data]
        search_record.append(f"files-{search}", entry, sync=False)


def _is_next_in_line(path: str) -> bool:
    """Whether its number may be the count of a folder that holds only its like. Undoing a trial
    would leave a gap there, and the count would then name another trial's files."""
    folder, name = os.path.split(path)
    with bypassed(), contextlib.suppress(OSError, IndexError):
        number, names = int(_NUMBER.findall(name)[-1]), os.listdir(folder)
        shapes = {_NUMBER.sub("0", x) for x in [name, *names]}
        return len(shapes) == 1 and number <= len(names) + 1
    return False


def _telling_looks(path: str) -> Iterator[str]:
    """The path, and for each numbered part of it, that part and the listing of its folder."""
    yield path
    while path:
        folder, _, name = path.rpartition("/")
        if any(map(str.isdigit, name)):
            yield from (path, f"{folder}/")
        path = folder


class TrialFiles:
    """The driver's side. Trials are known by their numbers in the study."""

    def __init__(self, search: int, goal: str) -> None:
        self._search, self._sign = search, -1 if goal == "maximize" else 1
        self._study = os.path.dirname(intercept.folder)
        self._checksums: dict[str, tuple[int, int | None]] = {}
        self._costs: dict[int, float] = {}
        self.rename: Callable[[str], str] = str  # see `put_back`
        self.effect: str | None = None  # the first that a callback has had beyond its process
        #: For each trial that looked at others, what it wrote after beating the best that it knew.
        self._if_better: dict[int, list[str]] = {}

    def take(self, index: int, result: dict[str, Any], values: Any) -> str | None:
        """Names a file in which this trial should have found what an earlier one left."""
        value, bar = values[0] if isinstance(values, list) and values else values, result.get("bar")
        is_number = isinstance(value, float) and not math.isnan(value)
        cost = self._costs[index] = self._sign * value if is_number else math.inf
        if (written := result.get("after_looking")) is not None:
            self._if_better[index] = written if bar is None or cost <= self._sign * bar else []
        for path, checksum in (result.get("made_if_missing") or {}).items():
            maker, known = self._checksums.setdefault(path, (index, checksum))
            if maker != index and (checksum is None or checksum != known):
                return str(path)
        return None

    def take_over(self, trial: int, handed: dict[str, Any]) -> None:
        for note in far_files.take(study_ledger(), trial, handed):
            _note(self._search, trial, *note)

    @contextlib.contextmanager
    def of(self, trial: int) -> Iterator[None]:
        """For the block in which the script hears of a trial's result."""
        with wrappers.reading_as(study_ledger(), trial):
            assert wrappers.view is not None
            watch = FileWatch(self._search, [], lambda _: None)

            def observe(how: str, what: Any) -> None:
                self.effect = self.effect or side_effects.describe(how, what)
                watch.observe(how, what)

            wrappers.view.observer = observe
            yield

    def settle(self, first: int, kept: set[int], begun: int) -> None:
        """Where several trials wrote one path, it holds the last one's file. If each wrote it only
        after finding itself the best so far, it holds the best one's."""
        if not (begun and os.path.exists(f"{self._study}/files.ledger")):
            return
        order, ledger = [first + x for x in sorted(kept)], study_ledger()
        entries = _entries(self._search)
        removed = [(trial, path) for trial, kind, path, _, _ in entries if kind == "removed"]
        best = {}
        for path in set().union(*self._if_better.values()):
            writers = [x - first for x in order if path in ledger.member(x).paths]
            if writers and all(path in self._if_better.get(x, [path]) for x in writers):
                best[path] = first + min(writers, key=lambda x: self._costs.get(x, math.inf))
        with bypassed():
            void = {first + x for x in range(begun)}.difference(order)
            for trial in void:
                attempt_end.undo(ledger, trial)
            _undo(entries, void)
            self._set_earlier_runs_aside(ledger, order)
            winner = first + min(self._costs, key=self._costs.__getitem__, default=0)
            given = winner_files.give_to_script(ledger, order, removed, best, winner, self.rename)
        for path, own in given.items():
            source = os.fsencode(os.path.relpath(own, self._study))
            _note(self._search, winner, "given", path, 0, source)

    def _set_earlier_runs_aside(self, ledger: Ledger, order: list[int]) -> None:
        """The script would take a Trainer's checkpoints in them for those of its own trials."""
        aside = time.strftime("earlier-%Y%m%d-%H%M%S")
        ours = {path for _, _, path, _, _ in _entries(self._search)}
        for run in {self.rename(x) for trial in order for x in ledger.member(trial).moved}:
            folder, name = os.path.split(run)
            files = [run + x for x in copying.files_in(run)] if name.startswith("run-") else []
            if files and ours.isdisjoint(files):
                os.renames(run, f"{folder}/{aside}/{name}")
                text = f"What an earlier search left in {folder} is now in {aside}."
                channel.note("earlier runs", text)


def study_ledger() -> Ledger:
    (ledger := open_for(os.path.dirname(intercept.folder))).read()
    return ledger


def keep_safe() -> None:
    """A script that starts again may clear the folder that holds its finished trials' files."""
    search = 0
    while search_record.has(f"files-{search}"):
        for _, kind, path, _, _ in _entries(search):
            with bypassed(), contextlib.suppress(OSError):
                if kind == "made" and os.path.isfile(path) and not exists(_kept(search, path)):
                    copying.link_or_copy(path, _kept(search, path))
        search += 1


def put_back(search: int, objective: object) -> Callable[[str], str]:
    """Redoes what the search's trials did, where the script's new run has cleared it away or looks
    elsewhere. Returns what gives this run's name for an earlier run's path."""
    entries, study = _entries(search), os.path.dirname(intercept.folder)
    rename = _renamer(search, entries, script_state.Watch(objective).texts)
    with bypassed():
        for winner, kind, old, _, own in reversed(entries):
            if kind in ("made", "given") and not exists(path := rename(old)):
                if own:
                    winner_files.give(f"{study}/{os.fsdecode(own)}", path, winner)
                elif exists(_kept(search, old)):
                    copying.link_or_copy(_kept(search, old), path)
        copying.remove(_kept(search, ""))
        for old, spans in _appends(entries).items():
            if os.path.isfile(path := rename(old)) and os.path.getsize(path) < spans[0][0]:
                with open(path, "ab") as file:
                    file.writelines(data for _, data, _ in spans)
                _move_to_the_end(path)
    return rename


def _renamer(search: int, entries: list[Any], texts: dict[str, str]) -> Callable[[str], str]:
    """A folder that is named by the clock has another name in each run, and so has a variable that
    the objective reaches. As one may be a token, only lengths and checksums go on record."""
    parts = {x: os.fsencode(os.path.normpath(y)) for x, y in texts.items() if len(y) >= _LEAST_NAME}
    marks = {name: [len(part), zlib.crc32(part)] for name, part in parts.items()}
    _note(search, NOBODY, "names", "", 0, marks)
    earlier = (x for _, kind, _, _, found in entries if kind == "names" for x in found.items())
    changes = [(mark, parts[name]) for name, mark in earlier if marks.get(name, mark) != mark]

    def rename(given: str) -> str:
        path = os.fsencode(given)
        for (size, checksum), part in sorted(changes, reverse=True):
            for at in range(len(path) - size + 1):
                if zlib.crc32(path[at : at + size]) == checksum:
                    return os.fsdecode(path[:at] + part + path[at + size :])
        return given

    return rename


def _undo(entries: list[Any], void: set[int]) -> None:
    for path, spans in _appends(entries).items():
        if cuts := [(end - len(data), data) for end, data, trial in spans if trial in void]:
            with contextlib.suppress(OSError), open(path, "r+b") as file:
                file.seek(start := cuts[0][0])
                rest = bytearray(file.read())
                for at, data in reversed(cuts):
                    if rest[at - start : at - start + len(data)] == data:
                        del rest[at - start : at - start + len(data)]
                file.seek(start)
                file.write(rest)
                file.truncate()
            _move_to_the_end(path)
    in_use = {path for trial, _, path, _, _ in entries if trial not in void}
    made = {path for trial, kind, path, _, _ in entries if trial in void and kind == "made"}
    for path in made:
        if not any(is_within(x, path) for x in in_use):
            copying.remove(path)


def _move_to_the_end(path: str) -> None:
    """The script may have the file open, at what used to be its end."""
    for name in os.listdir("/proc/self/fd"):
        if link_at(f"/proc/self/fd/{name}") == path:
            os.lseek(int(name), 0, os.SEEK_END)


def _appends(entries: list[Any]) -> dict[str, list[tuple[int, bytes, int]]]:
    found: dict[str, list[tuple[int, bytes, int]]] = {}
    for trial, kind, path, end, data in entries:
        if kind == "appended":
            found.setdefault(path, []).append((end, data, trial))
        elif kind == "withdrawn":  # another trial's row came first
            spans = found.get(path, [])
            places = (at for at in reversed(range(len(spans))) if spans[at][::2] == (end, trial))
            if (place := next(places, None)) is not None:
                del spans[place]
    return {path: sorted(spans) for path, spans in found.items() if spans}


def _entries(search: int) -> list[Any]:
    found = search_record.read(f"files-{search}") if search_record.has(f"files-{search}") else []
    return [(trial, kind, os.fsdecode(path), *rest) for trial, kind, path, *rest in found]


def _kept(search: int, path: str) -> str:
    return f"{intercept.folder}/kept/{search}{path}"
