"""The record of which trial has written which path. Every process of a study reads and adds to it.

The file is only appended to. A record is `KIND STUDY TRIAL DETAIL PATH` between two NULs, so that
one which a power cut has torn spoils no other. Studies that run in one folder at the same time have
links to one file, and each sees the others' trials under numbers that are far above its own.
"""

from __future__ import annotations

import _thread
import fcntl
import os
import posix
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

#: Stands for the trial where a file is the study's, but no longer any one trial's.
NOBODY = -2
_OUTSIDE = "_outside"
_APART = 10**9
_lockf = fcntl.lockf  # before it is wrapped


class Entry:
    """What is known of one path."""

    def __init__(self) -> None:
        self.maker: int | None = None  # the trial whose version lies at the path itself
        self.study = 0  # that last put a file there
        self.pid = 0  # that made it
        self.stamp = ""  # as its maker left it
        self.is_folder = False
        self.is_bulk = False  # the folder's files are its maker's, and have no entries
        self.is_output = False  # it was written in training, or more than once
        self.is_shared = False  # it is appended to or a table, or a folder that several use
        self.is_rewritten = self.is_table = False
        self.is_grown = False  # a trial found it missing, and has since loaded and saved its own
        self.was_made = False  # by a trial, at some time
        self.is_unfinished = False  # a folder that was missing, and that no trial has yet filled
        self.is_cache = False  # two trials have written the same bytes
        self.differs = False  # two have written different ones
        self.is_unseen = False  # a program that is not Python writes it
        self.is_spared = False  # and then a trial has completed its turn without writing it
        self.is_new = False  # it was missing when such a program first named it
        self.is_spoilt = False  # its maker is being ended half way through it
        self.preparer: int | None = None  # that is having such a program make it, or has had
        self.has_files = self.has_outputs = False  # of a folder, at any depth
        self.touched = 0.0  # when a file was last made there
        #: The trials that keep their version in their own folder, or have removed it there.
        self.private: set[int] = set()
        self.lender: int | None = None  # from which the borrowers read it before they trained
        self.borrowers: set[int] = set()
        self.namers: set[int] = set()  # up to two trials of each study whose other programs name it


class Member:
    """What is known of one trial."""

    def __init__(self) -> None:
        self.is_live = False
        self.is_training = False
        self.is_writing = False  # it has yet to read anything that it made
        self.has_turn = self.is_held = False
        self.is_in_objective = False
        self.pid = 0  # of its shim
        self.touched = 0.0
        self.paths: set[str] = set()  # all that it has made, or keeps in its own folder
        #: Its own versions that have yet to be compared with those at their paths, with how it came
        #: to write each: a (asked for it in vain), t (in training), + (appended), d (removed it),
        #: g (loaded and saved its own), r (had read the user's model there), f (appended, in a
        #: folder that trials made).
        self.unsettled: dict[str, str] = {}
        self.results: set[str] = set()  # its own versions that a script's objective wrote
        self.borrowed: set[str] = set()  # in this attempt
        self.preparing: set[str] = set()
        self.building: set[str] = set()  # the unfinished folders that this attempt is filling
        self.links: set[str] = set()  # its own versions that are symbolic links
        self.moved: dict[str, str] = {}  # output folders, with their places in its own


class Ledger:
    def __init__(self, study: str, is_one_run: bool = False) -> None:
        """`study` is the study's folder, or else that of the one run."""
        self.study, self._is_one_run = study, is_one_run
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_CLOEXEC
        self.fd = posix.open(f"{study}/files.ledger", flags, 0o600)
        self.offset = 0
        self.root = ""  # where the study was submitted
        self._studies, _, name = study.rpartition("/")
        self._id = 0 if is_one_run else int(name)
        self.open_studies: set[int] = set()  # the others
        self.entries: dict[str, Entry] = {}
        self.members: dict[int, Member] = {}
        self.unsettled: set[int] = set()  # the trials that have unsettled versions
        self.children: dict[str, set[str]] = {}
        #: The paths at which trials take turns.
        self.turns: set[str] = set()
        #: Rises whenever what holds for a whole folder may have changed.
        self.layout = 0
        self.renew_lock()

    def begin(self, root: Callable[[], str]) -> None:
        self.read()
        if not self.root:
            with self:  # the record clears what came before it, so there must be only one
                if not self.root:
                    self.add("root", NOBODY, root() or "/")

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

    def add(self, kind: str, trial: int, path: str = "", detail: object = "") -> None:
        with self:
            record = os.fsencode(
                f"\0{kind} {self.study_of(trial)} {_number(trial)} {detail} {path}\0"
            )
            while record:
                record = record[posix.write(self.fd, record) :]
            self.read()

    def read(self) -> None:
        with self._lock:
            while data := posix.pread(self.fd, 2**16, self.offset).rpartition(b"\0")[0]:
                self.offset += len(data) + 1
                for record in os.fsdecode(data).split("\0"):
                    fields = record.split(" ", 4)
                    if len(fields) == 5 and fields[1].isdigit() and fields[2].lstrip("-").isdigit():
                        self._apply(fields[0], int(fields[1]), int(fields[2]), *fields[3:])

    def study_of(self, trial: int) -> int:
        return trial // _APART if trial >= _APART else self._id

    def is_own(self, trial: int) -> bool:
        """Whether it is of this study."""
        return 0 <= trial < _APART

    def is_anothers(self, entry: Entry) -> bool:
        """Whether another study has put what lies at the path."""
        return entry.study != self._id

    def member(self, trial: int) -> Member:
        return self.members.get(trial) or self.members.setdefault(trial, Member())

    def is_live(self, trial: int | None) -> bool:
        return trial is not None and self.member(trial).is_live

    def folder_of(self, trial: int) -> str:
        if self._is_one_run:
            return self.study
        return f"{self._studies}/{self.study_of(trial)}/trials/{_number(trial)}"

    def place(self, trial: int, path: str) -> str:
        """Of the trial's own version."""
        return f"{self.folder_of(trial)}/files/{self.short(path)}"

    def earlier(self, path: str) -> str:
        """Where the user's own file is kept while the path holds a trial's."""
        return f"{self.study}/earlier/{self.short(path)}"

    def any_earlier(self, path: str) -> str | None:
        """Such a copy, of this study's or another's."""
        others = (f"{self._studies}/{x}/earlier/{self.short(path)}" for x in self.open_studies)
        return next(filter(stamp, [self.earlier(path), *others]), None)

    def base(self, trial: int, path: str) -> str:
        """Where a table is kept as the trial had read it."""
        study = self.study if self.is_own(trial) else f"{self._studies}/{self.study_of(trial)}"
        return f"{study}/tables/{_number(trial)}/{self.short(path)}"

    def short(self, path: str) -> str:
        is_inside = path.startswith(f"{self.root}/")
        return path[len(self.root) + 1 :] if is_inside else f"{_OUTSIDE}{path}"

    def shown(self, path: str) -> str:
        return self.short(path).removeprefix(_OUTSIDE)

    def above(self, path: str) -> list[tuple[str, Entry]]:
        """The path and the folders above it that have entries, nearest first."""
        found = []
        while path:
            if entry := self.entries.get(path):
                found.append((path, entry))
            path = path.rpartition("/")[0]
        return found

    def below(self, path: str) -> list[tuple[str, Entry]]:
        """Likewise the path and all that is in it, shallowest first."""
        paths = [path]
        for each in paths:  # grows as it is walked
            paths += [f"{each}/{name}" for name in list(self.children.get(each, ()))]
        return [(x, self.entries[x]) for x in paths if x in self.entries]

    def is_turn(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{x}/") for x in self.turns)

    def _entry(self, path: str) -> Entry:
        if path not in self.entries:
            self.entries[path], rest = Entry(), path
            while rest:
                rest, _, name = rest.rpartition("/")
                self.children.setdefault(rest, set()).add(name)
        return self.entries[path]

    def _apply(self, kind: str, study: int, trial: int, detail: str, path: str) -> None:
        is_own = study == self._id
        if not is_own:
            trial += study * _APART if trial >= 0 else 0
            self.open_studies.discard(study) if kind == "closed" else self.open_studies.add(study)
        member = self.member(trial)
        if kind == "root" and is_own:
            self.root = path
            for entry in self.entries.values():  # what finished studies have left is the user's
                if entry.study not in self.open_studies:
                    entry.__init__()  # type: ignore[misc]
        elif kind == "turns" and not is_own:
            self._entry(path).is_unseen = bool(detail)
        elif kind in ("root", "closed") or (kind == "released" and not is_own):
            pass
        elif kind in ("began", "held"):
            member.is_live, member.pid, member.is_held = True, int(detail), kind == "held"
        elif kind in ("training", "reading"):
            member.is_training |= kind == "training"
            member.is_writing &= kind != "reading"
            while member.building:
                folder = self.entries[member.building.pop()]
                folder.is_unfinished = folder.is_spoilt = False
        elif kind == "objective":
            member.is_in_objective = True
        elif kind == "turn":
            member.has_turn = True
        elif kind == "turns":
            self.turns = self.turns | {path} if detail else self.turns - {path}
        elif kind == "ended":
            member.is_live = member.is_training = member.has_turn = member.is_in_objective = False
            member.borrowed, member.preparing, member.is_held = set(), set(), False
            member.building = set()
        elif kind == "released":
            for entry in (x for x in self.entries.values() if x.study == study):
                entry.is_shared |= entry.maker is not None
                entry.is_output = entry.has_outputs = False
        elif kind == "moved":
            asked = path[: int(detail)]
            member.moved[asked] = path[int(detail) :]
            member.is_live = True
            self._entry(asked)
            self.layout += 1
        else:
            self._apply_to_path(kind, trial, detail, path)
            if kind in ("made", "folder", "bulk", "left") or self.entries[path].maker is None:
                self.entries[path].study = study

    def _apply_to_path(self, kind: str, trial: int, detail: str, path: str) -> None:
        member, entry = self.member(trial), self._entry(path)
        if kind in ("made", "folder", "bulk"):
            pid, _, at = detail.partition(",")
            entry.maker, entry.pid, entry.stamp = trial, int(pid), ""
            entry.is_folder, entry.is_bulk = kind != "made", kind == "bulk"
            entry.is_output |= member.is_training and not entry.is_cache
            entry.was_made = True
            member.paths.add(path)
            member.is_live = member.is_writing = True
            member.touched = float(at)
            self.layout += entry.is_bulk
            for _, each in self.above(path):
                each.touched = member.touched
                each.has_files |= kind != "folder"
                each.has_outputs |= entry.is_output and kind != "folder"
        elif kind in ("output", "differs"):
            entry.is_output, entry.differs = True, entry.differs or kind == "differs"
            entry.is_rewritten |= kind == "output"
            for _, each in self.above(path):
                each.has_outputs = True
        elif kind == "left":
            entry.maker, entry.stamp = trial, detail
        elif kind == "gone":
            entry.maker, entry.is_bulk, entry.is_shared = None, False, False
            entry.is_output, entry.stamp = entry.differs, ""
            entry.is_spoilt = entry.is_unfinished = False
            self.layout += entry.is_folder
        elif kind in ("shared", "table"):
            entry.is_shared, entry.is_table = True, entry.is_table or kind == "table"
        elif kind == "private":
            entry.private.add(trial)
            member.paths.add(path)
            entry.is_grown |= detail == "g"
            member.unsettled[path] = member.unsettled.get(path, "") + detail
            self.unsettled.add(trial)
            member.results |= {path} if member.is_in_objective else set()
            member.is_live = True
            self.layout += 1
        elif kind == "handed":
            entry.private.add(trial)
            member.paths.add(path)
            self.layout += 1
        elif kind in ("settled", "same", "dropped"):
            member.unsettled.pop(path, None)
            self.unsettled -= set() if member.unsettled else {trial}
            entry.is_cache |= kind == "same"
            if kind != "settled":
                entry.private.discard(trial)
                self.layout += 1
        elif kind == "borrowed":
            member.borrowed.add(path)
            entry.borrowers.add(trial)
            entry.lender, member.is_live = int(detail), True
        elif kind == "named":
            entry.namers.add(trial)
            entry.is_new |= bool(detail)
        elif kind == "preparing":
            entry.preparer = trial if detail != "never" else None
            member.preparing = member.preparing - {path} | ({path} if detail == "now" else set())
            self.layout += 1
        elif kind == "spoilt":
            entry.is_spoilt = True
        elif kind == "building":
            entry.is_unfinished = member.is_writing = member.is_live = True
            member.building.add(path)
        elif kind == "link":
            member.links.add(path)
            self.layout += 1
        elif kind == "unseen":
            entry.is_unseen, entry.is_spared = bool(detail), not detail


def _number(trial: int) -> int:
    return trial % _APART if trial >= 0 else trial


_last: Ledger | None = None


def open_for(study: str) -> Ledger:
    """A spare shim, and a warm trial that it forks, go on from what it has read already."""
    global _last
    inode = stamp(f"{study}/files.ledger").partition(",")[0]
    if _last and (_last.study, str(os.fstat(_last.fd).st_ino)) != (study, inode):
        os.close(_last.fd)
        _last = None
    _last = _last or Ledger(study)
    return _last


def signature() -> str:
    """The detail of a record that makes a path."""
    return f"{os.getpid()},{time.time():.3f}"


def stamp(path: str) -> str:
    """Changes when the file does. Empty if there is none."""
    try:
        status = posix.lstat(path)
    except OSError:
        return ""
    return f"{status.st_ino},{status.st_size},{status.st_mtime_ns}"


def is_same_stamp(one: str, other: str) -> bool:
    """Of a file and its copy too, which keeps its size and time."""
    return one.partition(",")[2] == other.partition(",")[2]
