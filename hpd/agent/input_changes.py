"""Sees, before each attempt, whether what a study's trials use is still as it was.

hpd.trial.snapshot.ledger describes the record. All here blocks.
"""

import contextlib
import marshal
import os
import re
import threading
import time
from collections import deque
from itertools import islice

from hpd.agent.job import Job
from hpd.agent.snapshot import shell_scripts
from hpd.agent.snapshot.command_files import which
from hpd.protocol.python_command import is_python
from hpd.protocol.snapshot import Change
from hpd.trial.forkserver import stamp as folder_stamp
from hpd.trial.snapshot import ledger
from hpd.trial.snapshot.ledger import Ledger, Reader, look_at, printable, stamp

#: Library modules and large data sets are checked in turn: so many files at each check, and so
#: many more for each second since the last.
_LEAST_IN_TURN, _IN_TURN_A_SECOND = 20, 10_000
_LONGEST_TURN, _LONGEST_SAMPLING = 2.0, 0.2
#: Of the files beyond a study's first thousand, a larger one is known by its size alone.
_LARGEST_SAMPLED = 2**16
_MOST_CHANGES = 100
_PACKAGE = re.compile(r"(.*/(?:site|dist)-packages)/([^/.]+)(\.[^/]*|/__init__\.py|/.*)")
#: A `command` is a program that is looked up on PATH.
_PROGRAMS = ("command", "program")


def entry(kind: str, path: str) -> str:
    """What `watched` holds for a file: its kind, and for code its fingerprint at submit."""
    status = look_at(path) if kind in ("code", *_PROGRAMS) else None
    return f"{kind} {ledger.fingerprint(path, status.st_size)}" if status else kind


def watched(place: str) -> dict[str, str]:
    with open(f"{place}/watched", "rb") as file:
        entries: dict[str, str] = marshal.loads(file.read())
    return entries


class WatchedInputs:
    """Of one study, on one node."""

    def __init__(self, file: str, place: str, job: Job, is_home: bool) -> None:
        self.file, self.place, self._job, self._is_home = file, place, job, is_home
        self._named, self.scripts = watched(place), shell_scripts.names_at(place)
        self._ledger = Ledger(file)
        self._more, self._sampled = Reader(f"{file}.more"), Ledger(f"{file}.sampled")
        self._unsampled: deque[str] = deque()
        self._each_time: list[str] = []
        self._in_turn: deque[str] = deque()
        self._libraries: dict[str, list[int]] = {}  # folders of packages, with their stamps
        self._listed: dict[str, list[int]] = {}  # folders of data, likewise
        self._changed: list[str] = []
        self._excused: set[str] = set()
        self._checked = -1e9
        self._lock = threading.Lock()

    def missing_program(self) -> str | None:
        """One that was there at submit, and for which there is no other."""
        for path, text in self._named.items() if self._is_home else ():
            kind = text.partition(" ")[0]
            if kind in _PROGRAMS and not os.path.exists(path) and not self._find(kind, path):
                return path
        return None

    def changes(self) -> list[Change]:
        with self._lock:
            if not self._each_time and not os.path.exists(self.file):
                self._begin()
            self._sample_some()
            self._catch_up()
            paths = dict.fromkeys([*self._changed, *self._each_time, *self._due_modules()])
            changed = [path for path in paths if self._differs(path)]
            changed += [path for path in self._take_turn() if path not in paths]
            if changed:
                used = set(Reader(f"{self._ledger.folder}/used").news())  # so from its copy
                used -= {x for x, text in self._named.items() if text.startswith("code")}
                kept = self._ledger.unwritten([x for x in changed if x not in used])
                self._excused |= set(changed).difference(kept)
                changed = kept
            self._changed = changed
            found = {x.path: x for x in map(self._describe, changed[: 100 * _MOST_CHANGES])}
            return list(found.values())[:_MOST_CHANGES]

    def shows(self, changes: list[Change]) -> bool:
        """Whether any of those still stands as it was described."""
        with self._lock:
            return any(self._differs(x) and self._describe(x) in changes for x in self._changed)

    def missing_folder(self) -> str | None:
        """One that has gone with all the data that was last found changed, as a disk may."""
        folders = [os.path.dirname(x) for x in self._changed if self._entry(x)[0] == "data"]
        is_all = len(folders) == len(self._changed) and not any(map(os.path.isdir, set(folders)))
        return min(folders, key=len) if folders and is_all else None

    def keep_up(self) -> bool:
        """While trials run. Says whether it has more to do."""
        with self._lock:
            with contextlib.suppress(OSError):  # its trials may still hold those files open
                os.utime(f"{self._ledger.folder}/written")
            self._sample_some()
            return bool(self._unsampled)

    def _sample_some(self) -> None:
        """Fingerprints files that trials have only named."""
        self._unsampled += self._more.news()
        if not self._unsampled:
            return
        self._catch_up()
        entries, deadline = {}, time.monotonic() + _LONGEST_SAMPLING
        while self._unsampled and time.monotonic() < deadline:
            path = self._unsampled.popleft()
            is_known = path in self._sampled.entries or path in self._ledger.entries
            if is_known or ledger.is_scratch_file(os.path.basename(path)):
                continue
            if (status := look_at(path)) and self._ledger.predates(path, status):
                entries[path] = f"data {stamp(status)} {_sample(path, status.st_size)} {path}"
        if entries:
            ledger.append(self._sampled.file, *entries.values())

    def _begin(self) -> None:
        """A later state begins with all that the one before knew of, as that is now."""
        folder, number = os.path.split(self.file)
        os.makedirs(folder, exist_ok=True)
        earlier = [int(x) for x in os.listdir(folder) if x.isdigit() and int(x) < int(number)]
        before = Ledger(f"{folder}/{max(earlier, default=-1)}")
        before.catch_up()
        submitted = before.submitted or int(min(self._job.opened, time.time()) * 1e9) - 10**7
        written = {path for path, text in self._named.items() if text == "written"}
        if written := written.difference(Reader(f"{folder}/written").news()):
            ledger.append(f"{folder}/written", *written)
        lines = []
        known = dict(before.entries)
        for path, text in self._named.items():
            kind, _, content = text.partition(" ")
            if number == "0" and content and (self._is_home or kind == "code"):
                lines.append(f"{kind} - {content} {path}")
            elif kind in ("data", "code", *_PROGRAMS):
                known.setdefault(path, (kind, "", ""))
        for path, (kind, old_stamp, content) in known.items():
            path = self._find(kind, path) or path
            if kind == "link":
                lines.append(ledger.link_entry(path))
            elif kind == "absent":
                lines += [] if look_at(path) else [f"absent - - {path}"]
            elif status := look_at(path):
                if stamp(status) != old_stamp:
                    content = ledger.fingerprint(path, status.st_size)
                lines.append(f"{kind} {stamp(status)} {content} {path}")
        with open(f"{self.file}.new", "wb") as file:
            file.write(
                os.fsencode("\0".join([f"began {time.time_ns()} {submitted} -", *lines, ""]))
            )
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{before.file}.more", self._more.file)
        os.rename(f"{self.file}.new", self.file)

    def _catch_up(self) -> None:
        for path in self._ledger.catch_up():
            package = _PACKAGE.fullmatch(path)
            is_deep = package and package[3] != "/__init__.py" and package[3].startswith("/")
            is_folder = self._ledger.entries[path][0] == "folder"
            (self._in_turn if is_deep or is_folder else self._each_time).append(path)
            if package:
                self._libraries.setdefault(package[1], [])
        self._in_turn += self._sampled.catch_up()

    def _due_modules(self) -> list[str]:
        """All of them, if anything has been installed."""
        before, self._libraries = self._libraries, {x: folder_stamp(x) for x in self._libraries}
        return [] if before == self._libraries else list(self._ledger.entries)

    def _take_turn(self) -> list[str]:
        now, changed = time.monotonic(), []
        allowed = _LEAST_IN_TURN + int((now - self._checked) * _IN_TURN_A_SECOND)
        for _ in range(min(allowed, len(self._in_turn))):
            self._in_turn.rotate(-1)
            if self._differs(self._in_turn[-1]):
                changed.append(self._in_turn[-1])
            if time.monotonic() > now + _LONGEST_TURN:
                break
        self._checked = time.monotonic()
        return changed

    def _entry(self, path: str) -> tuple[str, str, str]:
        return self._ledger.entries.get(path) or self._sampled.entries[path]

    def _differs(self, path: str) -> bool:
        if path in self._excused:
            return False
        kind, old_stamp, content = self._entry(path)
        if kind == "folder":
            return bool(self._newcomers(path))
        if kind == "link":
            return self._is_repointed(path[:-1], os.fsdecode(bytes.fromhex(content)))
        status = look_at(path)
        if kind == "absent":
            return status is not None
        if status is None or (kind == "command" and self._find(kind, path) != path):
            return True
        if stamp(status) == old_stamp:
            return False
        is_sampled = path not in self._ledger.entries
        if (_sample if is_sampled else ledger.fingerprint)(path, status.st_size) != content:
            return True
        file = self._sampled.file if is_sampled else self.file
        ledger.append(file, f"{kind} {stamp(status)} {content} {path}")
        return False

    def _data_in(self, folder: str) -> list[str]:
        entries = (self._sampled.entries | self._ledger.entries).items()
        return [
            x for x, (kind, *_) in entries if kind == "data" and f"{x}/".startswith(f"{folder}/")
        ]

    def _is_repointed(self, link: str, target: str) -> bool:
        is_moved = os.path.exists(link) and ledger.resolved(link) != target
        # A project may have moved, and left a link.
        return (
            is_moved
            and ledger.resolved(link) != ledger.resolved(target)
            and bool(self._data_in(target))
        )

    def _in_new_folders(self, folder: str, names: list[str]) -> list[str] | None:
        """A new class is a folder beside others that are all read, with files of their type. None
        while one is still without."""
        read = [x[len(folder) + 1 :] for x in self._data_in(folder)] if names else []
        suffixes = {os.path.splitext(x)[1] for x in read if "/" in x}
        unread = [f"{folder}/{x}" for x in set(names) - {x.partition("/")[0] for x in read}]
        if (
            not (suffixes and unread)
            or min(os.stat(x).st_ctime_ns for x in unread) < self._ledger.began
        ):
            return []
        below = (
            f"{at}/{x}" for top in sorted(unread) for at, _, files in os.walk(top) for x in files
        )
        alike = (x for x in islice(below, 1000) if os.path.splitext(x)[1] in suffixes)
        return [x for x in alike if os.stat(x).st_ctime_ns >= self._ledger.began] or None

    def _newcomers(self, folder: str) -> list[str]:
        """In a folder that trials list, the new files of a type of which they have read all."""
        now = folder_stamp(folder)
        if not now or now[0] < self._ledger.began or self._listed.get(folder) == now:
            return []
        new, read, unread, folders = [], set(), set(), []
        deeper: list[str] | None = []
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                path, suffix = f"{folder}/{name}", os.path.splitext(name)[1]
                is_known = path in self._ledger.entries or path in self._sampled.entries
                if is_known and self._entry(path)[0] != "folder":
                    read.add(suffix)
                elif not ledger.is_scratch(name) and (status := look_at(path)):
                    is_new = status.st_ctime_ns >= self._ledger.began
                    new += [path] * is_new
                    unread |= set() if is_new else {suffix}
                elif not ledger.is_scratch(name) and os.path.isdir(path):
                    folders.append(name)
            deeper = self._in_new_folders(folder, folders)
        new = [path for path in new if os.path.splitext(path)[1] in read - unread] + (deeper or [])
        if new and (new := self._ledger.unwritten(sorted(new))):
            return new
        self._listed[folder] = [] if deeper is None else now
        return []

    def _find(self, kind: str, path: str) -> str | None:
        if kind != "command":
            return None
        submitter = self._job.submitter
        search = os.fsdecode(submitter.env.get(b"PATH", os.defpath))
        return which(os.path.basename(path), submitter.cwd, search)

    def _describe(self, path: str) -> Change:
        kind, what = self._entry(path)[0], path
        if kind == "link":
            return Change(printable(path[:-1]), printable(f"{path[:-1]} leads elsewhere"))
        if kind == "version":
            site, name = os.path.split(os.path.dirname(path))
            text = f"the package {name.removesuffix('.dist-info')} in {site} is no longer as it was"
            return Change(printable(f"{site}/{name.partition('-')[0]}"), printable(text))
        if package := _PACKAGE.fullmatch(path):
            folder = f"{package[1]}/{package[2]}"
            path = folder if package[3].startswith("/") else path
            what = f"the package {package[2]} in {package[1]}"
        elif kind == "interpreter" or (kind in _PROGRAMS and is_python([path])):
            what = f"the interpreter {path}"
        how = "has changed" if os.path.exists(path) else "has gone"
        how = "has been installed" if kind == "absent" else how
        if kind == "folder" and (new := self._newcomers(path)):
            how = f"has gained {os.path.relpath(new[0], path)}"
        if (other := self._find(kind, path)) not in (None, path):
            how = f"has given way to {other}"
        return Change(printable(path), printable(f"{what} {how}"))


def _sample(path: str, size: int) -> str:
    return ledger.fingerprint(path, size) if size <= _LARGEST_SAMPLED else str(size)
