"""The record of which trial has written which path. Every process of a study reads and adds to it.

The file is only appended to, and a record is `KIND STUDY TRIAL DETAIL PATH`. Studies that run in
one folder at the same time have links to one file, and each sees the others' trials under numbers
that are far above its own.
"""

from __future__ import annotations

import _thread
import fcntl
import os
import posix
import time

from hpd.trial.files.ledger_entries import NOBODY, RELOADED, Entry, Member, Stamp
from hpd.trial.files.unwrapped import exists, lstat, read_records, write_records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_OUTSIDE = "_outside"
#: Trial T of another study S has the number S * _STRIDE + T.
_STRIDE = 10**9
_CLAIMS = ("made", "folder", "covered")
_lockf = fcntl.lockf  # before it is wrapped


class Ledger:
    def __init__(self, study: str, is_one_run: bool = False) -> None:
        """`study` is the folder of the study or of the one run. Without one it stays empty."""
        self.study, self._is_one_run = study, is_one_run
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
        self.fd = posix.open(f"{study}/files.ledger", flags, 0o600) if study else -1
        self.offset = 0
        self.root = ""  # where the study was submitted
        self._studies, _, name = study.rpartition("/")
        self._id = 0 if is_one_run else int(name or 0)
        self._other_studies: set[int] = set()  # that have yet to end
        self.entries: dict[str, Entry] = {}
        self.members: dict[int, Member] = {}
        self.children: dict[str, set[str]] = {}
        self.turns: set[str] = set()  # the paths at which trials take turns
        self.is_released = False  # a script's search is over, and no trial has begun since
        self.layout = 0  # rises whenever what holds for a whole folder may have changed
        self.renew_lock()

    def begin(self, root: Callable[[], str]) -> None:
        self.read()
        if not self.root:
            with self:  # the record clears what came before it, so there must be only one
                if not self.root:
                    self.add("root", NOBODY, root() or "/")

    def close(self) -> None:
        posix.close(self.fd)

    def renew_lock(self) -> None:
        self._lock, self._depth = _thread.RLock(), 0

    def __enter__(self) -> None:
        """Nobody else adds a record until the block ends."""
        self._lock.acquire()
        try:
            if not self._depth:
                _lockf(self.fd, fcntl.LOCK_EX)
            self.read()
        except BaseException:
            self._lock.release()
            raise
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        try:
            if not self._depth:
                _lockf(self.fd, fcntl.LOCK_UN)
        finally:
            self._lock.release()

    @property
    def is_locked_here(self) -> bool:
        """While it is, this thread must wait for no other process, which may need the lock."""
        return bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def add(self, kind: str, trial: int, path: str = "", detail: object = "") -> None:
        with self:
            number = _own_number(trial)
            write_records(self.fd, f"{kind} {self.study_of(trial)} {number} {detail} {path}")
            self.read()

    def claim(self, trial: int, path: str, kind: str = "made") -> None:
        """Records that this process is about to write the path for that trial."""
        self.add(kind, trial, path, f"{os.getpid()},{time.time():.3f}")

    def add_stamp(self, trial: int, path: str) -> None:
        """Records that the file, as it is now, is that trial's."""
        self.add("stamped", trial, path, stamp(path) or "")

    def release(self, trial: int, path: str) -> None:
        """Records that the path has been removed, with all that was in it."""
        for each, entry in self.below(path):
            if entry.maker is not None or entry.is_shared or entry.is_unfinished:
                self.add("removed", trial, each)

    def read(self) -> None:
        with self._lock:
            records, self.offset = read_records(self.fd, self.offset)
            for fields in (record.split(" ", 4) for record in records):
                if len(fields) == 5 and fields[1].isdigit() and fields[2].lstrip("-").isdigit():
                    self._apply(fields[0], int(fields[1]), int(fields[2]), *fields[3:])

    def study_of(self, trial: int) -> int:
        return trial // _STRIDE if trial >= _STRIDE else self._id

    def is_own(self, trial: int) -> bool:
        """Whether the trial is of this study."""
        return 0 <= trial < _STRIDE

    def is_of_another_study(self, entry: Entry) -> bool:
        return entry.study != self._id

    def entry(self, path: str) -> Entry:
        """Returns a blank one for a path that has none."""
        return self.entries.get(path) or Entry()

    def member(self, trial: int) -> Member:
        return self.members.get(trial) or self.members.setdefault(trial, Member())

    def is_live(self, trial: int | None) -> bool:
        return trial is not None and self.member(trial).is_live

    def folder_of(self, trial: int) -> str:
        if self._is_one_run:
            return self.study
        return f"{self._studies}/{self.study_of(trial)}/trials/{_own_number(trial)}"

    def place(self, trial: int, path: str) -> str:
        """Where the trial's private version of the path lies."""
        return f"{self.folder_of(trial)}/files/{self.short(path)}"

    def backup(self, path: str) -> str:
        """Where the user's own file is kept while the path holds a trial's."""
        return f"{self.study}/earlier/{self.short(path)}"

    def find_backup(self, path: str) -> str | None:
        """Another study that runs in the same folder may have made it."""
        others = (f"{self._studies}/{x}/earlier/{self.short(path)}" for x in self._other_studies)
        return next(filter(exists, [self.backup(path), *others]), None)

    def base(self, trial: int, path: str) -> str:
        """Where a table is kept as the trial read it, to tell which rows it has added."""
        study = self.study if self.is_own(trial) else f"{self._studies}/{self.study_of(trial)}"
        return f"{study}/tables/{_own_number(trial)}/{self.short(path)}"

    def short(self, path: str) -> str:
        is_inside = path.startswith(f"{self.root}/")
        return path[len(self.root) + 1 :] if is_inside else f"{_OUTSIDE}{path}"

    def shown(self, path: str) -> str:
        return self.short(path).removeprefix(_OUTSIDE)

    def above(self, path: str) -> list[tuple[str, Entry]]:
        """The entries of the path and of the folders above it, nearest first."""
        found = []
        while path:
            if entry := self.entries.get(path):
                found.append((path, entry))
            path = path.rpartition("/")[0]
        return found

    def below(self, path: str) -> list[tuple[str, Entry]]:
        """The entries of the path and of all that is in it, shallowest first."""
        paths = [path]
        for each in paths:  # grows as it is walked
            paths += [f"{each}/{name}" for name in list(self.children.get(each, ()))]
        return [(x, self.entries[x]) for x in paths if x in self.entries]

    def made_with(self, path: str) -> Entry | None:
        """The entry that says who made the path: its own, or that of a folder which covers it."""
        for at, entry in self.above(path):
            if entry.covers_files or (at == path and (entry.maker is not None or entry.is_shared)):
                return entry
        return None

    def _enter(self, path: str) -> Entry:
        if path not in self.entries:
            self.entries[path], rest = Entry(), path
            while rest:
                rest, _, name = rest.rpartition("/")
                self.children.setdefault(rest, set()).add(name)
        return self.entries[path]

    def _apply(self, kind: str, study: int, trial: int, detail: str, path: str) -> None:
        if study != self._id:
            trial += study * _STRIDE if trial >= 0 else 0
            self._other_studies.add(study)
        if kind in ("root", "closed", "turns", "released"):
            self._apply_to_study(kind, study, detail, path)
        elif not path:
            self._apply_to_trial(kind, self.member(trial), detail)
        elif kind == "moved":  # the detail says where the path ends, and its new place begins
            member, folder = self.member(trial), path[: int(detail)]
            member.moved[folder], member.is_live = path[int(detail) :], True
            self._enter(folder)
            self.layout += 1
        else:
            entry = self._enter(path)
            self._apply_to_path(kind, trial, detail, path, entry)
            if kind in (*_CLAIMS, "stamped") or entry.maker is None:
                entry.study = study

    def _apply_to_study(self, kind: str, study: int, detail: str, path: str) -> None:
        if study != self._id:
            if kind == "closed":
                self._other_studies.discard(study)
            elif kind == "turns":
                self._enter(path).is_program_output = bool(detail)
        elif kind == "root":
            self.root = path
            for entry in self.entries.values():  # what finished studies have left is the user's
                if entry.study not in self._other_studies:
                    entry.__init__()  # type: ignore[misc]
        elif kind == "turns":
            self.turns = self.turns | {path} if detail else self.turns - {path}
        elif kind == "released":  # a script's search is over, and the script may use its files
            self.is_released = True
            for entry in (x for x in self.entries.values() if x.study == study):
                entry.is_shared |= entry.maker is not None
                entry.is_output = entry.has_outputs = False

    def _apply_to_trial(self, kind: str, member: Member, detail: str) -> None:
        if kind in ("began", "held"):
            member.is_live, member.pid, member.is_held = True, int(detail), kind == "held"
        elif kind in ("training", "reading"):  # either shows that it has filled its folders
            member.is_training |= kind == "training"
            member.is_writing &= kind != "reading"
            while member.filling:
                folder = self.entries[member.filling.pop()]
                folder.is_unfinished = folder.is_abandoned = False
        elif kind == "objective":
            self.is_released = False
        elif kind == "turn":
            member.has_turn = True
        elif kind == "ended":
            member.is_live = member.is_training = member.is_held = False
            member.has_turn = False
            member.borrowed, member.preparing, member.filling = set(), set(), set()

    def _apply_to_path(self, kind: str, trial: int, detail: str, path: str, entry: Entry) -> None:
        member = self.member(trial)
        if kind in _CLAIMS:
            pid, _, at = detail.partition(",")
            entry.maker, entry.pid, entry.stamp, entry.was_made = trial, int(pid), None, True
            entry.is_folder, entry.covers_files = kind != "made", kind == "covered"
            entry.is_output |= member.is_training and not entry.is_cache
            member.paths.add(path)
            member.is_live, member.is_writing, member.written_at = True, True, float(at)
            self.layout += entry.covers_files
            for _, each in self.above(path):
                each.written_at = member.written_at
                each.has_files |= kind != "folder"
                each.has_outputs |= entry.is_output and kind != "folder"
        elif kind in ("rewritten", "differs"):
            entry.is_output = True
            entry.differs |= kind == "differs"
            entry.is_rewritten |= kind == "rewritten"
            for _, each in self.above(path):
                each.has_outputs = True
        elif kind == "stamped":
            entry.maker, entry.stamp = trial, Stamp(map(int, detail.split(","))) if detail else None
        elif kind == "removed":
            entry.maker, entry.stamp, entry.is_output = None, None, entry.differs
            entry.covers_files = entry.is_shared = entry.is_half_written = False
            entry.is_unfinished = entry.is_abandoned = False
            self.layout += entry.is_folder
        elif kind in ("shared", "table"):
            entry.is_shared, entry.is_table = True, entry.is_table or kind == "table"
        elif kind in ("private", "handed"):  # the trial wrote its version, or was given a copy
            entry.private.add(trial)
            member.paths.add(path)
            self.layout += 1
            if kind == "private":
                entry.is_reloaded |= detail == RELOADED
                member.unsettled.setdefault(path, set()).update(filter(None, detail.split(",")))
                member.is_live = True
        elif kind in ("settled", "duplicate", "dropped"):
            member.unsettled.pop(path, None)
            entry.is_cache |= kind == "duplicate"
            if kind != "settled":
                entry.private.discard(trial)
                self.layout += 1
        elif kind == "borrowed":
            member.borrowed.add(path)
            entry.borrowers.add(trial)
            entry.lender, member.is_live = int(detail), True
        elif kind == "named":
            entry.named_by.add(trial)
            entry.was_missing |= bool(detail)
        elif kind in ("preparing", "prepared", "unprepared"):
            entry.preparer = None if kind == "unprepared" else trial
            others = member.preparing - {path}
            member.preparing = others | {path} if kind == "preparing" else others
            self.layout += 1
        elif kind == "filling":
            entry.is_unfinished = member.is_writing = member.is_live = True
            member.filling.add(path)
        elif kind == "half-written":
            entry.is_half_written = True
        elif kind == "abandoned":
            entry.is_abandoned = True
        elif kind == "link":
            member.links.add(path)
            self.layout += 1
        elif kind in ("program-output", "program-cache"):
            entry.is_program_output = kind == "program-output"
            entry.is_program_cache = kind == "program-cache"


def _own_number(trial: int) -> int:
    return trial % _STRIDE if trial >= 0 else trial


_last: Ledger | None = None


def open_for(study: str) -> Ledger:
    """A spare shim, and a warm trial that it forks, go on from what the shim has read already."""
    global _last
    status = lstat(f"{study}/files.ledger")
    if _last and (_last.study, os.fstat(_last.fd).st_ino) != (study, status and status.st_ino):
        _last.close()
        _last = None
    _last = _last or Ledger(study)
    return _last


def stamp(path: str) -> Stamp | None:
    status = lstat(path)
    return Stamp((status.st_ino, status.st_size, status.st_mtime_ns)) if status else None
