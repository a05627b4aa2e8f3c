"""Serves the frozen copies of the files that a trial opens, and records the others that it uses.

Paths are absolute and normalised. `reading` runs at every open of a data set of many small files,
so after a process's first thousand it only notes names.
"""

from __future__ import annotations

import atexit
import os
import posix  # hpd wraps the functions of `os` in trials
import stat
import sys
import time

from hpd.trial.snapshot import ledger
from hpd.trial.snapshot.reader import File, Snapshot, is_installed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

_BATCH = 64
_TICK = 10**7  # ns. Files' times come from a clock that lags by up to this
_STANDARD = os.path.dirname(os.__file__) + "/"
_snapshot: Snapshot | None = None
_ledger = ledger.Ledger("")
_cwd = _home = ""
_started = 0  # in ns
#: For each folder, the names that are frozen in it, and whether its other files count as data.
_folders: dict[str, tuple[Collection[str], bool]] = {}
_seen: set[str] = set()
_left = ledger.MOST_DATA  # to be looked at by this process
_more: list[str] = []
_more_reader = ledger.Reader("")
_noted = 0  # in that file
_written: set[str] = set()
_links: set[str] = set()
_backups: list[str] = []  # that are being made
_own_folders: set[str] = set()
_commands: list[tuple[int, str]] = []  # that this process has run, with their times
_used: set[str] = set()
_used_reader = ledger.Reader("")


def install(snapshot: Snapshot, file: str) -> None:
    global _snapshot, _ledger, _cwd, _home, _started, _more_reader, _used_reader
    _snapshot, _ledger, _started = snapshot, ledger.Ledger(file), time.time_ns()
    _more_reader = ledger.Reader(f"{file}.more")
    _used_reader = ledger.Reader(f"{_ledger.folder}/used")
    _cwd, _home = snapshot.cwd, file.rsplit("/", 5)[0] + "/"
    for path in (sys.executable, _libpython()):
        _compare("interpreter", path)
    atexit.register(_flush)


def reading(path: str, is_untouched: bool = False) -> str:
    """Gives the path to open in its place. It is untouched if trials have only written their own
    versions of it."""
    folder, _, name = path.rpartition("/")
    frozen, holds_data = _folders.get(folder) or _classify(folder)
    if name in frozen:
        return _serve(path, is_untouched)
    if holds_data and path not in _seen and not _backups:
        _seen.add(path)
        if _left:
            _look_at_data(path, name)
        else:
            _more.append(path)
            if len(_more) >= _BATCH:
                _flush()
    return path


def has_read(path: str) -> bool:
    return path in _seen


def borrowing(given: str) -> None:
    """Of a path in hpd's own folders. What is another study's is data, which hpd must keep."""
    folder = given.rpartition("/")[0]
    if _snapshot is None or folder in _own_folders or not ledger.look_at(given):
        return
    path = os.path.abspath(given)
    if not _lent(path):
        _own_folders.update([folder] * given.startswith(_home))
    elif path not in _seen and _left:
        _seen.add(path)
        _look_at_data(path, os.path.basename(path))


def following(link: str) -> None:
    """What is read by the path that it leads to would not show that it has been repointed."""
    folder, _, name = link.rpartition("/")
    if link in _links or len(_links) > ledger.MOST_DATA or ledger.is_scratch(name):
        return
    _links.add(link)
    if (_folders.get(folder) or _classify(folder))[1]:
        _ledger.catch_up()
        try:
            status = posix.lstat(link)
        except (OSError, ValueError):
            return
        is_input = stat.S_ISLNK(status.st_mode) and _ledger.predates(link, status)
        if is_input and f"{link}/" not in _ledger.entries:
            ledger.append(_ledger.file, ledger.link_entry(f"{link}/"))


def in_place_of(path: str) -> str:
    """For a path that is not there, the copy of the file that was, or a folder to stand for one."""
    folder, _, name = path.rpartition("/")
    if name in (_folders.get(folder) or _classify(folder))[0]:
        return _serve(path)
    if _snapshot is None or path not in _snapshot.folders:
        return path
    # Another frozen folder may be one of old outputs, which the script is about to make again.
    holds_inputs = any(x.startswith(f"{path}/") for x in _known_inputs())
    _ledger.catch_up()
    return _snapshot.place if holds_inputs and _ledger.unwritten([path]) else path


def writing(path: str) -> None:
    """A file that a trial writes is neither frozen nor watched."""
    if _snapshot is None or path in _written or path.startswith(("/dev/", "/proc/")):
        return
    try:
        if stat.S_ISDIR(posix.lstat(path).st_mode):
            return  # `makedirs` of the data's own folder writes none of the data
    except (OSError, ValueError):
        pass
    _written.add(path)
    if path.endswith(".py") and (file := _snapshot.find(path)):  # left by an earlier run
        ledger.append(file.mark)
    ledger.append(f"{_ledger.folder}/written", path)


class not_yet_writing:
    """In this block, that the file is opened for writing says nothing."""

    def __init__(self, path: str) -> None:
        self._paths = {path} - _written

    def __enter__(self) -> None:
        _written.update(self._paths)

    def __exit__(self, *_: object) -> None:
        _written.difference_update(self._paths)


class copying:
    """A copy of a folder with the script in it is a backup, and makes no input of what it holds."""

    def __init__(self, folder: str) -> None:
        inside = ledger.resolved(folder).rstrip("/") + "/"
        self._is_backup = bool(_snapshot and any(x.startswith(inside) for x in _snapshot.reached))
        self._folder = folder

    def __enter__(self) -> None:
        _backups.extend([self._folder] * self._is_backup)

    def __exit__(self, *_: object) -> None:
        if self._is_backup:
            _backups.remove(self._folder)


def missing(module: str) -> None:
    """The user's code has done without it."""
    if _snapshot is None:
        return
    _ledger.catch_up()
    sites = [x for x in sys.path if str(x).endswith(("/site-packages", "/dist-packages"))]
    paths = [f"{site}/{module}{end}" for site in sites for end in (".py", "/__init__.py")]
    if new := [x for x in paths if x not in _ledger.entries and not ledger.look_at(x)]:
        ledger.append(_ledger.file, *(f"absent - - {path}" for path in new))
    atexit.register(_excuse_if_fatal, module, paths)


def _excuse_if_fatal(module: str, paths: list[str]) -> None:
    """No trial has a result without it, so installing it changes no experiment."""
    error = getattr(sys, "last_value", None)
    if isinstance(error, ModuleNotFoundError) and error.name == module:
        ledger.append(f"{_ledger.folder}/written", *paths)


def listing(folder: str) -> None:
    """A file that joins a folder of data may be read with the rest."""
    if _backups or folder in _seen or len(_seen) > ledger.MOST_DATA:
        return
    _seen.add(folder)
    frozen, holds_data = _folders.get(folder) or _classify(folder)
    if holds_data and not any(name.endswith(".py") for name in frozen):
        _ledger.catch_up()
        if folder not in _ledger.entries:
            ledger.append(_ledger.file, f"folder - - {folder}")


def running(command: str) -> None:
    """Another program may write the files that it is given."""
    _commands.append((time.time_ns() - _TICK, command))
    del _commands[:-100]


def importing(path: str, file: File | None) -> None:
    """`file` is the module's frozen copy, if it has one."""
    if _snapshot is None:
        return
    if file:
        _use(file)
    elif path.startswith("/") and not path.startswith(_home):
        folder = os.path.dirname(path)
        if is_installed(path) or (_folders.get(folder) or _classify(folder))[1]:
            _compare("module", path)


def _libpython() -> str:
    """The executable may be a stub, which stays the same from one release to the next."""
    try:
        with open("/proc/self/maps", "rb") as file:
            mapped = [line.split(None, 5)[-1].strip() for line in file if b"/libpython" in line]
    except OSError:
        return ""
    return os.fsdecode(mapped[0]) if mapped else ""


def _classify(folder: str) -> tuple[Collection[str], bool]:
    if _snapshot is None:
        return (), False
    if len(_folders) > ledger.MOST_MORE:
        _folders.clear()
    above, _, name = folder.rpartition("/")
    if not _left and above in _folders and folder not in _snapshot.folders:
        # A data set may have a folder for each sample, and resolving links takes long.
        _folders[folder] = (), _folders[above][1] and not ledger.is_scratch(name)
    else:
        is_data = ledger.may_hold_data(folder, _cwd) and not f"{folder}/".startswith(_STANDARD)
        _folders[folder] = _snapshot.folder(folder or "/") or (), is_data
        if not _left and above and above not in _folders:
            _classify(above)
    return _folders[folder]


def _serve(path: str, is_untouched: bool = False) -> str:
    file = _snapshot.find(path) if _snapshot else None
    if file is None or file.cells:
        return path
    if path.endswith(".json") and not ledger.look_at(path) and file.path not in _known_inputs():
        return path  # most likely an old result, deleted so that it is made again
    if not _backups:
        _use(file)
    if file.is_at(path) or path in _written:
        return path
    _ledger.catch_up()
    if _is_from_own_command(path):
        writing(path)
        return path
    if not (is_untouched or _ledger.unwritten([path])):
        return path
    try:
        return file.copy()
    except OSError:
        tell_of_change(path)
        return path


def _is_from_own_command(path: str) -> bool:
    """Whether it has changed since a program of this attempt that is not Python was given it."""
    status, name = ledger.look_at(path), os.path.basename(path)
    if status is None or _snapshot is None:
        return False
    changed = status.st_ctime_ns
    if any(name in command and at <= changed for at, command in _commands):
        return True
    try:
        began = posix.stat(os.environ.get("HPD_CHANNEL", "")).st_mtime_ns
    except OSError:
        return False
    return name in _snapshot.handled and began <= changed <= _started


def _known_inputs() -> set[str]:
    _used.update(_used_reader.news())
    return _used.union(_snapshot.reached if _snapshot else ())


def _use(file: File) -> None:
    if file.path not in _used:
        _used.update(_used_reader.news())
        if file.path not in _used:
            ledger.append(_used_reader.file, file.path)


def _lent(path: str) -> str | None:
    """Its place below `studies`, if it lies in a trial's folder of another study."""
    studies = ledger.resolved(f"{_home}studies") + "/"
    below = ledger.resolved(path).partition(studies)[2]
    study, _, rest = below.partition("/")
    is_other = study.isdigit() and not _ledger.folder.startswith(f"{_home}studies/{study}/")
    return below if is_other and rest.startswith(("trials/", "job/")) else None


def _look_at_data(path: str, name: str) -> None:
    global _left
    _left = max(_left - 1, 0)
    if not (ledger.is_scratch_file(name) or path in _written):
        _compare("data", path)
    if not _left:
        _flush()


def _compare(kind: str, path: str) -> None:
    status = ledger.look_at(path)
    if status is None:
        return
    if path not in _ledger.entries:
        _ledger.catch_up()
    known = _ledger.entries.get(path)
    if known is None and kind == "data" and _ledger.data >= ledger.MOST_DATA:
        _more.append(path)
    elif known is None:
        _ledger.add(kind, path, status)
        if kind == "module":
            _note_version(path)
        if kind == "data" and (lent := _lent(path)):
            ledger.append(f"{_ledger.folder}/borrowed", lent)
    elif (
        known[1] != ledger.stamp(status)
        and known[2] != ledger.fingerprint(path, status.st_size)
        and _ledger.unwritten([path])
    ):
        tell_of_change(path)


def _note_version(module: str) -> None:
    """A new release may differ only in its data files."""
    site, _, name = module.removesuffix("/__init__.py").removesuffix(".py").rpartition("/")
    for each in ledger.names_in(site) if site.endswith("-packages") else ():
        if each.lower().startswith(f"{name.lower()}-") and each.endswith(".dist-info"):
            _compare("version", f"{site}/{each}/METADATA")


def _flush() -> None:
    global _more, _noted
    batch, _more = _more, []
    if (batch or not _left) and _noted < ledger.MOST_MORE:
        # Reading what others have noted spares later trials from noting anything.
        news = _more_reader.news()
        _seen.update(news)
        _noted += len(news)
        if batch := list(set(batch).difference(news)):
            ledger.append(_more_reader.file, *batch)
    if len(_seen) > 2 * ledger.MOST_MORE:
        _seen.clear()


def tell_of_change(path: str) -> None:
    try:
        from hpd.trial import channel

        channel.send("note", topic="read a changed input", text=ledger.printable(path))
    except Exception:  # the script may have shadowed what the channel needs
        pass
