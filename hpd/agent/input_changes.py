"""Checks, before each attempt, whether what a study's trials use is still as it was.

hpd.trial.snapshot.input_ledger describes the record. Everything here blocks.
"""

import contextlib
import hashlib
import marshal
import os
import re
import threading
import time
from collections import deque
from itertools import islice
from pathlib import Path

from hpd.agent.attempt_spec import Job
from hpd.agent.snapshot import shell_scripts
from hpd.agent.snapshot.command_files import is_for_one_command, which
from hpd.protocol.python_command import is_python
from hpd.protocol.snapshot import Change
from hpd.trial.files.path_classification import SITES, is_within
from hpd.trial.files.unwrapped import CLOCK_LAG, lstat, read_small, real_path
from hpd.trial.snapshot import input_ledger
from hpd.trial.snapshot.input_ledger import Ledger, Reader, look_at, printable, stamp

#: Library modules and large data sets are checked in turn: so many files at each check, and so
#: many more for each second since the last.
_LEAST_IN_TURN, _IN_TURN_A_SECOND = 20, 10_000
_LONGEST_TURN, _LONGEST_SAMPLING = 2.0, 0.2
#: Of the files beyond a study's first thousand, a larger one is known by its size alone.
_LARGEST_SAMPLED = 2**16
_MOST_CHANGES = 100
_PACKAGE = re.compile(rf"(.*/(?:{'|'.join(SITES)}))/([^/.]+)(\.[^/]*|/__init__\.py|/.*)")
#: A `command` is a program that is looked up on PATH.
_PROGRAMS = ("command", "program")
#: The entry of a file that is known to have changed since submit: no fingerprint matches it.
CHANGED = "data changed"


def entry(kind: str, path: str) -> str:
    """What `watched` holds for a file: its kind, and for code its fingerprint at submit."""
    status = look_at(path) if kind in ("code", *_PROGRAMS) else None
    return f"{kind} {input_ledger.fingerprint(path, status.st_size)}" if status else kind


def watched(place: str) -> dict[str, str]:
    return decode_watched(Path(place, "watched").read_bytes())


def decode_watched(data: bytes) -> dict[str, str]:
    """The first release stored no kinds, but a file's SHA-256, or else its size and time."""
    entries: dict[str, str] = marshal.loads(data)
    for path, text in entries.items():
        if text.partition(" ")[0] not in ("code", "data", "needed", "written", *_PROGRAMS):
            status, content = look_at(path), read_small(path, 2**18)
            now = status and f"{status.st_size} {status.st_mtime_ns}"
            now = now if content is None else hashlib.sha256(content).hexdigest()
            entries[path] = "data" if now == text else CHANGED
    return entries


class WatchedInputs:
    """The inputs of one study, on one node."""

    def __init__(self, file: str, place: str, job: Job, is_home: bool) -> None:
        self.file, self.place, self._job, self._is_home = file, place, job, is_home
        self._named, self.scripts = watched(place), shell_scripts.names_at(place)
        self.names_python = any(is_python([path]) for path in self._named)
        self._ledger = Ledger(file)
        self._more, self._sampled = Reader(f"{file}.more"), Ledger(f"{file}.sampled")
        self._unsampled: deque[str] = deque()
        self._each_time: list[str] = []
        self._in_turn: deque[str] = deque()
        self._libraries: dict[str, str] = {}  # folders of packages, with their stamps
        self._listed: dict[str, str] = {}  # folders of data, likewise
        self._changed: list[str] = []
        self._written: set[str] = set()
        self._checked = -1e9
        self._lock = threading.Lock()

    def missing_program(self) -> str | None:
        """Returns a program that was there at submit, and for which PATH has no other."""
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
            paths = dict.fromkeys([*self._changed, *self._each_time, *self._after_install()])
            changed = [path for path in paths if self._differs(path)]
            changed += [path for path in self._check_in_turn() if path not in paths]
            if changed:
                used = set(Reader(f"{self._ledger.folder}/used").news())  # from the frozen copy
                used -= {x for x, text in self._named.items() if text.startswith("code")}
                kept = self._ledger.unwritten([x for x in changed if x not in used])
                self._written |= set(changed).difference(kept)
                changed = kept
            self._changed = changed
            found = {x.path: x for x in map(self._describe, changed[: 100 * _MOST_CHANGES])}
            return list(found.values())[:_MOST_CHANGES]

    def shows(self, changes: list[Change]) -> bool:
        """Whether any of those still stands as it was described."""
        with self._lock:
            return any(self._differs(x) and self._describe(x) in changes for x in self._changed)

    def missing_folder(self) -> str | None:
        """Returns a folder that has gone with all the changed data, as an unmounted disk does."""
        folders = [os.path.dirname(x) for x in self._changed if self._entry(x)[0] == "data"]
        is_all = len(folders) == len(self._changed) and not any(map(os.path.isdir, set(folders)))
        return min(folders, key=len) if folders and is_all else None

    def keep_up(self) -> bool:
        """Is called while trials run. Returns whether it has more to do."""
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
            if is_known or input_ledger.is_scratch_file(os.path.basename(path)):
                continue
            if (status := look_at(path)) and self._ledger.predates(path, status):
                entries[path] = f"data {stamp(status)} {_sample(path, status.st_size)} {path}"
        if entries:
            input_ledger.append(self._sampled.file, *entries.values())

    def _begin(self) -> None:
        """A later state begins with all that the one before knew of, as that is now."""
        folder, number = os.path.split(self.file)
        os.makedirs(folder, exist_ok=True)
        earlier = [int(x) for x in os.listdir(folder) if x.isdigit() and int(x) < int(number)]
        before = Ledger(f"{folder}/{max(earlier, default=-1)}")
        before.catch_up()
        submitted = before.submitted or int((min(self._job.opened, time.time()) - CLOCK_LAG) * 1e9)
        written = {path for path, text in self._named.items() if text == "written"}
        if written := written.difference(Reader(f"{folder}/written").news()):
            input_ledger.note_written(folder, *written)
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
                lines.append(input_ledger.link_entry(path))
            elif kind == "absent":
                lines += [] if look_at(path) else [f"absent - - {path}"]
            elif status := look_at(path):
                if stamp(status) != old_stamp:
                    content = input_ledger.fingerprint(path, status.st_size)
                lines.append(f"{kind} {stamp(status)} {content} {path}")
        text = "\0".join([f"began {time.time_ns()} {submitted} -", *lines, ""])
        Path(f"{self.file}.new").write_bytes(os.fsencode(text))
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
                self._libraries.setdefault(package[1], "")
        self._in_turn += self._sampled.catch_up()

    def _after_install(self) -> list[str]:
        """Returns every input, if anything has been installed since the last check."""
        now = {x: stamp(status) if (status := lstat(f"{x}/")) else "" for x in self._libraries}
        before, self._libraries = self._libraries, now
        return [] if before == self._libraries else list(self._ledger.entries)

    def _check_in_turn(self) -> list[str]:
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
        if path in self._written or is_for_one_command(path):
            return False
        kind, old_stamp, content = self._entry(path)
        if kind == "folder":
            return bool(self._new_files(path))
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
        if (_sample if is_sampled else input_ledger.fingerprint)(path, status.st_size) != content:
            return True
        file = self._sampled.file if is_sampled else self.file
        input_ledger.append(file, f"{kind} {stamp(status)} {content} {path}")
        return False

    def _data_in(self, folder: str) -> list[str]:
        entries = (self._sampled.entries | self._ledger.entries).items()
        return [x for x, (kind, *_) in entries if kind == "data" and is_within(x, folder)]

    def _is_repointed(self, link: str, target: str) -> bool:
        # Its old target may have moved with the project, and left a link.
        is_elsewhere = os.path.exists(link) and real_path(link) not in (target, real_path(target))
        return is_elsewhere and bool(self._data_in(target))

    def _in_new_folders(self, folder: str, names: list[str]) -> list[str] | None:
        """A new class of a data set is a folder beside others that are all read, with files of
        their type. Returns those files, or None while there is such a folder without any."""
        began = self._ledger.began
        read = [x[len(folder) + 1 :] for x in self._data_in(folder)] if names else []
        suffixes = {os.path.splitext(x)[1] for x in read if "/" in x}
        unread = sorted(f"{folder}/{x}" for x in set(names) - {x.partition("/")[0] for x in read})
        if not (suffixes and unread) or any(os.stat(x).st_ctime_ns < began for x in unread):
            return []
        below = (f"{at}/{x}" for top in unread for at, _, files in os.walk(top) for x in files)
        alike = (x for x in islice(below, 1000) if os.path.splitext(x)[1] in suffixes)
        return [x for x in alike if os.stat(x).st_ctime_ns >= began] or None

    def _new_files(self, folder: str) -> list[str]:
        """In a folder that trials list, the new files of a type of which they have read all."""
        began, now = self._ledger.began, lstat(f"{folder}/")
        if not now or now.st_mtime_ns < began or self._listed.get(folder) == stamp(now):
            return []
        new, read, unread, folders = [], set(), set(), []
        deeper: list[str] | None = []
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                path, suffix = f"{folder}/{name}", os.path.splitext(name)[1]
                is_known = path in self._ledger.entries or path in self._sampled.entries
                if is_known and self._entry(path)[0] != "folder":
                    read.add(suffix)
                elif input_ledger.is_scratch(name):
                    continue
                elif (status := look_at(path)) is None:
                    folders += [name] if os.path.isdir(path) else []
                elif status.st_ctime_ns >= began:
                    new.append(path)
                else:
                    unread.add(suffix)
            deeper = self._in_new_folders(folder, folders)
        new = [path for path in new if os.path.splitext(path)[1] in read - unread] + (deeper or [])
        if new and (new := self._ledger.unwritten(sorted(new))):
            return new
        self._listed[folder] = "" if deeper is None else stamp(now)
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
        if kind == "folder" and (new := self._new_files(path)):
            how = f"has gained {os.path.relpath(new[0], path)}"
        if (other := self._find(kind, path)) not in (None, path):
            how = f"has given way to {other}"
        return Change(printable(path), printable(f"{what} {how}"))


def _sample(path: str, size: int) -> str:
    return input_ledger.fingerprint(path, size) if size <= _LARGEST_SAMPLED else str(size)
