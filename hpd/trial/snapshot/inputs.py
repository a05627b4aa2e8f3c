"""Serves the frozen copies of the files that a trial opens, and records the others that it uses.

Paths are absolute and normalised. `reading` runs at every open of a data set of many small files,
so after a process's first thousand it only notes names.
"""

from __future__ import annotations

import atexit
import os
import stat
import sys
import time

from hpd.trial.files.path_classification import SITES, is_installed, is_standard, site_folders
from hpd.trial.files.unwrapped import CLOCK_LAG, file_type, lstat, names_in, real_path, tell_shim
from hpd.trial.snapshot import input_ledger, reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from typing import Any

_BATCH = 64
_ledger = input_ledger.Ledger("")  # has no file in a process that records nothing
_home, _started = "", 0  # in ns
#: For each folder, the names that are frozen in it, and whether its other files count as data.
_folders: dict[str, tuple[Collection[str], bool]] = {}
_seen: set[str] = set()  # the data files and folders that need no further record
_checks_left = input_ledger.MOST_DATA  # after which this process only lists the data that it reads
_more: list[str] = []  # the files that it has yet to list
_more_reader, _more_count = input_ledger.Reader(""), 0
_written: set[str] = set()
_links: set[str] = set()
_backups: list[str] = []  # the folders of code that the script is copying
_own_folders: set[str] = set()  # those in hpd's home that hold nothing of another study
_commands: list[tuple[float, str]] = []  # that this process has run, with their times
_used, _used_reader = set[str](), input_ledger.Reader("")


def install(file: str) -> None:
    global _ledger, _home, _started, _more_reader, _used_reader
    _ledger, _started = input_ledger.Ledger(file), time.time_ns()
    _more_reader = input_ledger.Reader(f"{file}.more")
    _used_reader = input_ledger.Reader(f"{_ledger.folder}/used")
    _home = file.rsplit("/", 5)[0] + "/"
    for path in (sys.executable, _libpython()):
        _check("interpreter", path)
    atexit.register(_flush)


def reading(path: str, is_intact: bool = False) -> str:
    """Returns the path to open in its place. A file `is_intact` if all that trials wrote at its
    path went to their private versions, though the record of written paths lists it."""
    folder, _, name = path.rpartition("/")
    frozen, holds_data = _folders.get(folder) or _classify(folder)
    if name in frozen:
        return _serve(path, is_intact)
    if holds_data and path not in _seen and not _backups:
        _seen.add(path)
        if _checks_left:
            _check_data(path, name)
        else:
            _more.append(path)
            if len(_more) >= _BATCH:
                _flush()
    return path


def has_read(path: str) -> bool:
    return path in _seen


def reading_in_home(given: str) -> None:
    """A file of another study's is data, and hpd must keep it while this one needs it."""
    folder = given.rpartition("/")[0]
    if not _ledger.file or folder in _own_folders or not input_ledger.look_at(given):
        return
    path = os.path.abspath(given)
    if not _in_another_study(path):
        _own_folders.update([folder] * given.startswith(_home))
    elif path not in _seen and _checks_left:
        _seen.add(path)
        _check_data(path, os.path.basename(path))


def following(link: str) -> None:
    """Records where a link leads, since a read of its target would not show a repointing."""
    folder, _, name = link.rpartition("/")
    if link in _links or len(_links) > input_ledger.MOST_DATA or input_ledger.is_scratch(name):
        return
    _links.add(link)
    if _classify(folder)[1] and (status := lstat(link)) and stat.S_ISLNK(status.st_mode):
        _ledger.catch_up()
        if _ledger.predates(link, status) and f"{link}/" not in _ledger.entries:
            input_ledger.append(_ledger.file, input_ledger.link_entry(f"{link}/"))


def in_place_of(path: str) -> str:
    """For a missing path, returns the copy of the file that was there, or a stand-in folder."""
    folder, _, name = path.rpartition("/")
    if name in _classify(folder)[0]:
        return _serve(path)
    if not _ledger.file or path not in reader.current.folders:
        return path
    # Another frozen folder may be one of old outputs, which the script is about to make again.
    holds_inputs = any(x.startswith(f"{path}/") for x in _known_inputs())
    _ledger.catch_up()
    return reader.current.place if holds_inputs and _ledger.unwritten([path]) else path


def writing(path: str) -> None:
    """A file that a trial writes is neither frozen nor watched."""
    if not _ledger.file or path in _written or path.startswith(("/dev/", "/proc/")):
        return
    if file_type(path) == stat.S_IFDIR:
        return  # `makedirs` of the data's own folder writes none of the data
    _written.add(path)
    if path.endswith(".py") and (file := reader.current.find(path)):  # left by an earlier run
        input_ledger.append(file.mark)
    input_ledger.note_written(_ledger.folder, path)


def without_writing(path: str, connect: Callable[[], Any]) -> Any:
    """Makes a call that opens the file for writing, but that does not show whether it will be."""
    paths = {path} - _written
    _written.update(paths)
    try:
        return connect()
    finally:
        _written.difference_update(paths)


def copying(folder: str, copy: Callable[[], Any]) -> Any:
    """A copy of a folder with the script in it is a backup, and makes no input of what it holds."""
    inside = real_path(folder).rstrip("/") + "/"
    if not any(x.startswith(inside) for x in reader.current.reached):
        return copy()
    _backups.append(folder)
    try:
        return copy()
    finally:
        _backups.remove(folder)


def missing(module: str) -> None:
    """Records a module that the user's code could not import, as installing it is a change."""
    if not _ledger.file:
        return
    _ledger.catch_up()
    paths = [f"{site}/{module}{end}" for site in site_folders() for end in (".py", "/__init__.py")]
    if new := [x for x in paths if x not in _ledger.entries and not input_ledger.look_at(x)]:
        input_ledger.append(_ledger.file, *(f"absent - - {path}" for path in new))
    atexit.register(_excuse_if_fatal, module, paths)


def _excuse_if_fatal(module: str, paths: list[str]) -> None:
    """If no trial has a result without it, installing it changes no experiment."""
    error = getattr(sys, "last_value", None)
    if isinstance(error, ModuleNotFoundError) and error.name == module:
        input_ledger.note_written(_ledger.folder, *paths)


def listing(folder: str) -> None:
    """A file that joins a folder of data may be read with the rest."""
    if _backups or folder in _seen or len(_seen) > input_ledger.MOST_DATA:
        return
    _seen.add(folder)
    frozen, holds_data = _classify(folder)
    if holds_data and not any(name.endswith(".py") for name in frozen):
        _ledger.catch_up()
        if folder not in _ledger.entries:
            input_ledger.append(_ledger.file, f"folder - - {folder}")


def running(command: str) -> None:
    """Another program may write the files that it is given."""
    _commands.append((time.time() - CLOCK_LAG, command))
    del _commands[:-100]


def importing(path: str, file: reader.File | None) -> None:
    """`file` is the module's frozen copy, if it has one."""
    if not _ledger.file:
        return
    if file:
        _use(file)
    elif path.startswith("/") and not path.startswith(_home):
        folder = os.path.dirname(path)
        if is_installed(path) or _classify(folder)[1]:
            _check("module", path)


def _libpython() -> str:
    """The executable may be a stub, which stays the same from one release to the next."""
    try:
        with open("/proc/self/maps", "rb") as file:
            mapped = [line.split(None, 5)[-1].strip() for line in file if b"/libpython" in line]
    except OSError:
        return ""
    return os.fsdecode(mapped[0]) if mapped else ""


def _classify(folder: str) -> tuple[Collection[str], bool]:
    if not _ledger.file or folder in _folders:
        return _folders.get(folder, ((), False))
    if len(_folders) > input_ledger.MOST_MORE:
        _folders.clear()
    snapshot, (above, _, name) = reader.current, folder.rpartition("/")
    if not _checks_left and above in _folders and folder not in snapshot.folders:
        # A data set may have a folder for each sample, and resolving links takes long.
        _folders[folder] = (), _folders[above][1] and not input_ledger.is_scratch(name)
    else:
        if not _checks_left and above:
            _classify(above)
        is_data = input_ledger.may_hold_data(folder, snapshot.cwd) and not is_standard(folder)
        _folders[folder] = snapshot.folder(folder or "/") or (), is_data
    return _folders[folder]


def _serve(path: str, is_intact: bool = False) -> str:
    file = reader.current.find(path)
    if file is None or file.cells:
        return path
    is_deleted_json = path.endswith(".json") and not input_ledger.look_at(path)
    if is_deleted_json and file.path not in _known_inputs():
        return path  # most likely an old result, deleted so that it is made again
    if not _backups:
        _use(file)
    if file.is_at(path) or path in _written:
        return path
    _ledger.catch_up()
    if _is_from_own_command(path):
        writing(path)
        return path
    if not (is_intact or _ledger.unwritten([path])):
        return path
    try:
        return file.copy()
    except OSError:
        tell_of_change(path)
        return path


def _is_from_own_command(path: str) -> bool:
    """Whether it has changed since a program of this attempt that is not Python was given it."""
    status, name = input_ledger.look_at(path), os.path.basename(path)
    if status is None:
        return False
    if any(name in command and at <= status.st_ctime for at, command in _commands):
        return True
    socket = lstat(os.environ.get("HPD_CHANNEL", ""))  # which was made as the attempt began
    is_by_shell = socket and socket.st_mtime_ns <= status.st_ctime_ns <= _started
    return bool(is_by_shell) and name in reader.current.handled


def _known_inputs() -> set[str]:
    _used.update(_used_reader.news())
    return _used.union(reader.current.reached)


def _use(file: reader.File) -> None:
    if file.path not in _used:
        _used.update(_used_reader.news())
        if file.path not in _used:
            input_ledger.append(_used_reader.file, file.path)


def _in_another_study(path: str) -> str | None:
    """Returns its place below `studies`, if it lies in a trial's folder of another study."""
    studies = real_path(f"{_home}studies") + "/"
    below = real_path(path).partition(studies)[2]
    study, _, rest = below.partition("/")
    is_other = study.isdigit() and not _ledger.folder.startswith(f"{_home}studies/{study}/")
    return below if is_other and rest.startswith(("trials/", "job/")) else None


def _check_data(path: str, name: str) -> None:
    global _checks_left
    _checks_left = max(_checks_left - 1, 0)
    if not (input_ledger.is_scratch_file(name) or path in _written):
        _check("data", path)
    if not _checks_left:
        _flush()


def _check(kind: str, path: str) -> None:
    """Records an input that is new, and tells the shim of one that has changed."""
    status = input_ledger.look_at(path)
    if status is None:
        return
    if path not in _ledger.entries:
        _ledger.catch_up()
    known = _ledger.entries.get(path)
    if known is None and kind == "data" and _ledger.data_files >= input_ledger.MOST_DATA:
        _more.append(path)
    elif known is None:
        _ledger.add(kind, path, status)
        if kind == "module":
            _note_version(path)
        if kind == "data" and (borrowed := _in_another_study(path)):
            input_ledger.append(f"{_ledger.folder}/borrowed", borrowed)
    elif known[1] != input_ledger.stamp(status):
        has_changed = known[2] != input_ledger.fingerprint(path, status.st_size)
        if has_changed and _ledger.unwritten([path]):
            tell_of_change(path)


def _note_version(module: str) -> None:
    """A new release may differ only in its data files."""
    site, _, name = module.removesuffix("/__init__.py").removesuffix(".py").rpartition("/")
    for each in names_in(site) if site.endswith(SITES) else ():
        if each.lower().startswith(f"{name.lower()}-") and each.endswith(".dist-info"):
            _check("version", f"{site}/{each}/METADATA")


def _flush() -> None:
    global _more, _more_count
    batch, _more = _more, []
    if (batch or not _checks_left) and _more_count < input_ledger.MOST_MORE:
        # Reading what others have noted spares later trials from noting anything.
        news = _more_reader.news()
        _seen.update(news)
        _more_count += len(news)
        if batch := list(set(batch).difference(news)):
            input_ledger.append(_more_reader.file, *batch)
    if len(_seen) > 2 * input_ledger.MOST_MORE:
        _seen.clear()


def tell_of_change(path: str) -> None:
    tell_shim(lambda wire: wire.Note("read a changed input", input_ledger.printable(path)))
