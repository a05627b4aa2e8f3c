"""Leaves the files of a script's trials as they would be had the trials run one after another.

The study's ledger keeps running trials apart. Besides, each writes down here what it has made,
removed and appended, so that this can be undone if it is void, and redone after a restart.
"""

from __future__ import annotations

import contextlib
import os
import posix
import stat
import zlib
from typing import Any

from hpd.trial import intercept
from hpd.trial.files import attempt_end, copying, winner_files, wrappers
from hpd.trial.files.ledger import Ledger, open_for
from hpd.trial.files.path_classification import is_for_a_library, is_within
from hpd.trial.files.unwrapped import bypassed, exists, file_type, link_at
from hpd.trial.intercept import search_record, side_effects

_MOST_RECORDED = 2**22  # bytes that one attempt has appended
#: Bytes. Trials that each find such a small file missing may be counting in it, though they agree.
_LEAST_CACHE = 64


class FileWatch:
    """Observes an objective, in its trial's process."""

    def __init__(self, search: int, inherited: list[Any]) -> None:
        assert wrappers.view is not None
        self._view, self._record, self._room = wrappers.view, f"files-{search}", _MOST_RECORDED
        self._first_use: dict[str, str] = {}
        self._written: set[str] = set()
        #: What it has written since it looked at other trials' results, if it has.
        self.after_looking: list[str] | None = None
        #: A file that the objective has read and then replaced, for the next trial to build on.
        self.carried: str | None = None
        for file in inherited:
            self._record_appends(file)
        self._view.observer = self._observe

    def made_if_missing(self) -> dict[str, int | None]:
        """The checksum of each file that it wrote after looking for it. None matches no other."""
        found: dict[str, int | None] = {}
        for path in [x for x in self._written if self._first_use[x] == "miss"]:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if size := len(head := file.read(2**20)):
                    found[self._view.ledger.shown(path)] = (
                        zlib.crc32(head) if size >= _LEAST_CACHE else None
                    )
        return found

    def _observe(self, how: str, what: Any) -> None:
        if how == "opened":
            return self._record_appends(what)
        if how in ("run", "connect", "enter") or (path := self._view.resolve(what)[1]) is None:
            return None
        if how == "miss" and side_effects.callers():
            return None  # a library looks before it saves
        is_new = path not in self._first_use
        if how != "read" or exists(self._view.find(path) or path):
            first = self._first_use.setdefault(path, how)
            if how == "replace" and not is_for_a_library():
                self._written.add(path)
                if self.after_looking is not None and path not in self.after_looking[-99:]:
                    self.after_looking.append(path)
                self.carried = (
                    self.carried or (first == "read" and self._view.ledger.shown(path)) or None
                )
            elif how == "remove":
                self._first_use[path] = how
                self._note("removed", path)
        if how in ("replace", "update", "folder") and (is_new or self._first_use[path] == "miss"):
            self._note("used" if exists(path) else "made", path)
        return None

    def _record_appends(self, file: Any) -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            raw = getattr(file := getattr(file, "buffer", file), "raw", file)
            fd, path = raw.fileno(), link_at(f"/proc/self/fd/{raw.fileno()}") or ""
            if fd <= 2 or file_type(path) != stat.S_IFREG or not self._view.resolve(path)[1]:
                return

            def write(data: Any) -> int:  # it must not refer to the file, which closes when freed
                count = posix.write(fd, data)
                self._room -= count
                if self._room >= 0:
                    end = posix.lseek(fd, 0, os.SEEK_CUR)
                    self._note("appended", path, end, bytes(memoryview(data).cast("B")[:count]))
                return count

            raw.write = write

    def _note(self, kind: str, path: str, end: int = 0, data: bytes = b"") -> None:
        with contextlib.suppress(OSError):
            entry = [self._view.trial, kind, os.fsencode(path), end, data]
            search_record.append(self._record, entry, sync=False)


class TrialFiles:
    """The driver's side. Trials are known by their numbers in the study."""

    def __init__(self, search: int, goal: str) -> None:
        self._search, self._sign = search, -1 if goal == "maximize" else 1
        self._study = os.path.dirname(intercept.folder)
        self._checksums: dict[str, tuple[int, int | None]] = {}
        #: For each path, the cost of each trial that wrote it after beating the best that it knew.
        self._if_better: dict[str, dict[int, float]] = {}

    def take(self, index: int, result: dict[str, Any], values: Any) -> str | None:
        """Names a file in which this trial should have found what an earlier one left."""
        value, bar = values[0] if isinstance(values, list) and values else values, result.get("bar")
        if isinstance(value, float) and (bar is None or self._sign * value <= self._sign * bar):
            for path in result.get("after_looking") or ():
                self._if_better.setdefault(path, {})[index] = self._sign * value
        for path, checksum in (result.get("made_if_missing") or {}).items():
            maker, known = self._checksums.setdefault(path, (index, checksum))
            if maker != index and (checksum is None or checksum != known):
                return str(path)
        return None

    def of(self, trial: int) -> wrappers.reading_as:
        """For the block in which the script hears of a trial's result."""
        return wrappers.reading_as(self._ledger(), trial)

    def settle(self, first: int, kept: set[int], begun: int) -> None:
        """Where several trials wrote one path, it holds the last one's file. If each wrote it only
        after finding itself the best so far, it holds the best one's."""
        if not (begun and os.path.exists(f"{self._study}/files.ledger")):
            return
        order, entries, ledger = (
            [first + x for x in sorted(kept)],
            _entries(self._search),
            self._ledger(),
        )
        removed = [(trial, path) for trial, kind, path, _, _ in entries if kind == "removed"]
        best = {}
        for path, costs in self._if_better.items():
            writers = [x for x in order if path in ledger.member(x).paths]
            if writers and all(x - first in costs for x in writers):
                best[path] = min(writers, key=lambda x: costs[x - first])
        with bypassed():
            void = {first + x for x in range(begun)}.difference(order)
            for trial in void:
                attempt_end.undo(ledger, trial)
            _undo(entries, void)
            winner_files.give_to_script(ledger, order, removed, best)

    def _ledger(self) -> Ledger:
        (ledger := open_for(self._study)).read()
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


def put_back(search: int) -> None:
    """Redoes what the search's trials did, where the script's new run has cleared it away."""
    entries = _entries(search)
    with bypassed():
        for _, kind, path, _, _ in entries:
            if kind == "made" and exists(_kept(search, path)) and not exists(path):
                copying.link_or_copy(_kept(search, path), path)
        copying.remove(_kept(search, ""))
        for path, spans in _appends(entries).items():
            if os.path.isfile(path) and os.path.getsize(path) < spans[0][0]:
                with open(path, "ab") as file:
                    file.writelines(data for _, data, _ in spans)
                _move_to_the_end(path)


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
    for trial, kind, path, end, data in sorted(entries, key=lambda entry: entry[3]):
        if kind == "appended":
            found.setdefault(path, []).append((end, data, trial))
    return found


def _entries(search: int) -> list[Any]:
    found = search_record.read(f"files-{search}") if search_record.has(f"files-{search}") else []
    return [(trial, kind, os.fsdecode(path), *rest) for trial, kind, path, *rest in found]


def _kept(search: int, path: str) -> str:
    return f"{intercept.folder}/kept/{search}{path}"
