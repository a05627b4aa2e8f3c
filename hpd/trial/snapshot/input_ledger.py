"""Records the inputs of a study: what its trials use, and hpd can't freeze.

Trials and the daemon append to these files, in `STUDY/inputs/NODE`:

    N          `kind stamp fingerprint path`, for the Nth state of the inputs, after a `began` entry
    N.more     the data files that were read beyond the first `MOST_DATA`
    N.sampled  the daemon's entries for those
    written    the paths that trials have written
    used       the frozen files that they have used
    borrowed   the files of other studies that they have read, as paths below `studies`
"""

from __future__ import annotations

import os
import posix  # hpd wraps the functions of `os` in trials
import stat
import sys
from io import FileIO

from hpd.trial.files.path_classification import SITES
from hpd.trial.files.unwrapped import names_in, read_records, real_path, write_records

MOST_DATA, MOST_MORE = 1000, 100_000
#: A larger file is known by its size, and by so many pieces of this length.
LARGEST_READ, _PIECES, _PIECE = 16 * 2**20, 64, 2**14
_SYSTEM = (
    *("/bin/", "/dev/", "/etc/", "/lib/", "/lib64/", "/nix/", "/proc/", "/run/", "/sbin/"),
    *("/snap/", "/sys/", "/usr/", "/var/lib/", "/var/log/", "/var/run/"),
)
_CACHES = {"cache", "caches", "cached", "pycache", "torchinductor"}
_KEPT_BY_LIBRARIES = ("mlruns", "wandb", *SITES)
_NEVER_INPUT = (".lock", ".pid", ".pyc")
#: Such a file is data only if it has lain still since the study was submitted.
_SELDOM_INPUT = (".log", ".out", ".err", ".db", ".sqlite", ".sqlite3")


def is_system(path: str) -> bool:
    return path.startswith(_SYSTEM) and not path.startswith("/run/media/")


def is_scratch(name: str) -> bool:
    """Whether a file or folder is hidden, a cache, a log, a database, or a library's own."""
    if name in _KEPT_BY_LIBRARIES or name.endswith(_SELDOM_INPUT) or is_scratch_file(name):
        return True
    return not _CACHES.isdisjoint(_words(name))


def is_scratch_file(name: str) -> bool:
    """Is stricter, for a file that a trial has read: a cache says so at an end of its name."""
    if name.startswith(".") or name.endswith(_NEVER_INPUT):
        return True
    words, stem = _words(name), _words(name.partition(".")[0])
    return not _CACHES.isdisjoint((words[0], words[-1], stem[-1]))


def _words(name: str) -> list[str]:
    return name.lower().replace("-", "_").replace(".", "_").split("_")


def may_hold_data(folder: str, cwd: str) -> bool:
    """The names of the folders that it shares with the working directory do not count."""
    names, own = folder.split("/"), cwd.rstrip("/").split("/")
    shared = 0
    while shared < min(len(names), len(own)) and names[shared] == own[shared]:
        shared += 1
    if is_system(folder + "/") and shared < 3:  # a project may lie in /usr/src
        return False
    return not any(map(is_scratch, names[shared:]))


def printable(text: str) -> str:
    """A path need not be UTF-8, and a message must be."""
    return os.fsencode(text).decode(errors="replace")


def stamp(status: os.stat_result) -> str:
    """If this is the same, so is the content: no program can set a file's `ctime` back."""
    return f"{status.st_ino}:{status.st_ctime_ns}:{status.st_mtime_ns}:{status.st_size}"


def look_at(path: str) -> os.stat_result | None:
    """Returns None unless it is a regular file."""
    try:
        status = posix.stat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def fingerprint(path: str, size: int) -> str:
    from zlib import crc32

    if size <= LARGEST_READ:
        spans = [(at, min(size - at, 2**20)) for at in range(0, size, 2**20)]
    else:
        spans = [((size - _PIECE) * x // (_PIECES - 1), _PIECE) for x in range(_PIECES)]
    check = 0
    try:
        with FileIO(posix.open(path, os.O_RDONLY | os.O_NONBLOCK)) as file:
            for at, length in spans:
                check = crc32(os.pread(file.fileno(), length, at), check)
    except OSError:
        return str(size)  # a program may be run, and not read
    return f"{size}:{check:x}"


def link_entry(link: str) -> str:
    """`link` ends with a slash, as its path may also have an entry as a file or folder."""
    return f"link - {os.fsencode(real_path(link[:-1])).hex()} {link}"


def append(file: str, *records: str) -> None:
    try:
        with FileIO(posix.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "a") as log:
            write_records(log.fileno(), *records)
    except OSError:
        pass  # a full disk must not fail the script's own `open`


def note_written(folder: str, *paths: str) -> None:
    """A change to one of these is then taken for a trial's work, and pauses no study."""
    append(f"{folder}/written", *paths)


class Reader:
    def __init__(self, file: str) -> None:
        self.file, self._offset = file, 0

    def news(self) -> list[str]:
        """The records that have been added since the last call."""
        try:
            if posix.stat(self.file).st_size <= self._offset:
                return []
            with FileIO(self.file) as log:
                records, self._offset = read_records(log.fileno(), self._offset)
        except OSError:
            return []
        return records


class Ledger:
    """One state of the inputs. Accepting a change begins the next."""

    def __init__(self, file: str) -> None:
        self.file, self.folder = file, os.path.dirname(file)
        #: By path: kind, stamp and fingerprint.
        self.entries: dict[str, tuple[str, str, str]] = {}
        self.data_files = 0
        self.began, self.submitted = sys.maxsize, 0  # in ns
        self._reader = Reader(file)

    def catch_up(self) -> list[str]:
        """Reads the new entries, and returns their paths."""
        new = []
        for line in self._reader.news():
            fields = line.split(" ", 3)
            if len(fields) < 4:
                continue  # cut short by a full disk
            kind, stamp, content, path = fields
            if kind == "began" and stamp.isdigit() and content.isdigit():
                self.began, self.submitted = int(stamp), int(content)
            elif (known := self.entries.get(path)) is None:
                self.entries[path] = kind, stamp, content
                self.data_files += kind == "data"
                new.append(path)
            elif known[2] == content:  # it has only been touched
                self.entries[path] = known[0], stamp, content
        return new

    def add(self, kind: str, path: str, status: os.stat_result) -> None:
        """Leaves out a file that is newer than the first trial, whose C code may have made it."""
        if self.predates(path, status):
            append(self.file, f"{kind} {stamp(status)} {fingerprint(path, status.st_size)} {path}")

    def predates(self, path: str, status: os.stat_result) -> bool:
        return status.st_ctime_ns < (self.submitted if path.endswith(_SELDOM_INPUT) else self.began)

    def unwritten(self, paths: list[str]) -> list[str]:
        """Those that no trial has written, of this study or of any that has run since submit."""
        studies = os.path.dirname(os.path.dirname(os.path.dirname(self.folder)))
        real = {path: real_path(path) for path in paths}
        names = {name for pair in real.items() for path in pair for name in path.split("/")}
        written: set[str] = set()
        for study in names_in(studies):
            for node in names_in(f"{studies}/{study}/inputs"):
                log = f"{studies}/{study}/inputs/{node}/written"
                if (status := look_at(log)) and status.st_mtime_ns >= self.submitted:
                    near = {x for x in Reader(log).news() if x.rpartition("/")[2] in names}
                    written.update(map(real_path, near))
        return [path for path in paths if written.isdisjoint(_ancestry(real[path]))]


def _ancestry(path: str) -> list[str]:
    """A trial may have renamed a whole folder into place."""
    names = path.split("/")
    return ["/".join(names[:end]) for end in range(2, len(names) + 1)]
