"""Looks for anything that imports left behind which would not survive a fork, or be shared."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import re
import resource
import signal
import stat
import sys
import tempfile
import time
import types
import weakref
from collections.abc import Iterator
from typing import Any

from hpd.trial.files import wrappers
from hpd.trial.forkserver import Unsafe

_CUDA_NOT_INITIALIZED = 3
#: The allocator sets itself right in a child. Polars, which MLflow imports if it can, only deletes
#: spill files there, and its next start deletes any that are left.
_HARMLESS_THREADS = {"jemalloc_bg_thd", "polars-ooc-clea"}
#: The part of a name that comes from a clock or a UUID.
_UNIQUE = re.compile(r"(?=[a-f]*\d)[\da-f]{8}")
#: This leaves out `/name`, which is a semaphore, such as the one that joblib tries and removes.
_PATH = re.compile(r".{1,200}/.{0,200}")
_DEEPEST, _WIDEST = 4, 300  # of the search for paths in a module
_CODE = types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type


def open_files() -> dict[int, str]:
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own descriptor
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def settings() -> dict[str, object]:
    """What each trial is given afresh from its submitter."""
    os.umask(mask := os.umask(0))
    kinds = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    limits = list(map(resource.getrlimit, kinds))
    return {"the directory": os.getcwd(), "the umask": mask, "a resource limit": limits}


def check(files_before: dict[int, str], settings_before: dict[str, object]) -> None:
    for name, value in settings().items():
        if value != settings_before[name]:
            raise Unsafe(f"an import changes {name}")
    if cuda_is_initialised():
        raise Unsafe("an import initialises CUDA")
    if len(sys._current_frames()) > 1:
        raise Unsafe("an import starts a thread")
    for fd, name in open_files().items():
        # Devices such as /dev/urandom have no position for trials to fight over.
        if files_before.get(fd) != name and not stat.S_ISCHR(os.fstat(fd).st_mode):
            raise Unsafe(f"an import keeps {name} open")
    with contextlib.suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        raise Unsafe("an import starts a process")
    if any(signal.getitimer(signal.ITIMER_REAL)):
        raise Unsafe("an import sets an alarm")
    _rehearse_fork()


@contextlib.contextmanager
def noting_opened_files() -> Iterator[None]:
    wrappers.opened_early = []
    try:
        yield
    finally:
        wrappers.opened_early = None


@contextlib.contextmanager
def checking_opened_files(config: str | None) -> Iterator[None]:
    """Only a trial has a copy of the config file. No path is noted in the block, or left from
    before it, as `is_held` would take that for a name which an import keeps."""
    if config and os.path.realpath(config) in map(os.path.realpath, wrappers.opened_early or ()):
        raise Unsafe(f"an import reads {os.path.basename(config)}, which holds the parameters")
    wrappers.opened_early = None
    yield
    wrappers.opened_early = []


def is_held(word: str) -> bool:
    """Whether any object refers to text that has this word in it."""
    wanted: dict[type, Any] = {str: word, bytes: word.encode()}
    level, seen = gc.get_objects(), {id(wanted)}
    while level:
        parts, level = gc.get_referents(*level), []
        for part in parts:
            kind = type(part)
            if kind is str or kind is bytes:
                if wanted[kind] in part:
                    return True
            elif (kind is dict or kind is tuple) and not (gc.is_tracked(part) or id(part) in seen):
                seen.add(id(part))
                level.append(part)
    return False


def cuda_is_initialised() -> bool:
    """Asks the driver itself, so it holds for any library. The call does not initialise it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)
    except (OSError, AttributeError):
        return False


def _rehearse_fork() -> None:
    """Pools that expect forks, as OpenBLAS's does, stop their threads now. Any other would hang a
    child that waits for it, as OpenMP's does."""
    if _foreign_threads():
        child = os.fork()
        if child == 0:
            os._exit(0)
        os.waitpid(child, 0)
    for _ in range(100):  # a joined thread stays listed for a moment
        if not _foreign_threads():
            return
        time.sleep(0.002)
    raise Unsafe("an import computes on a thread pool")


def thread_names() -> Iterator[str]:
    """Of all but the main one."""
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as file:
            if int(task) != os.getpid():
                yield file.read().strip()


def _foreign_threads() -> bool:
    return not _HARMLESS_THREADS.issuperset(thread_names())


class TempFiles:
    """The temporary files and folders that imports make, which no two trials may share."""

    def __init__(self) -> None:
        self._new: list[tuple[str, bool]] = []  # each with whether only its name is taken
        self._folders: list[Any] = []  # TemporaryDirectory objects
        self._searched = set(sys.modules)

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        mkdir, mkstemp, mktemp = os.mkdir, tempfile.mkstemp, tempfile.mktemp

        def make_folder(path: Any, *arguments: Any, **options: Any) -> None:
            mkdir(path, *arguments, **options)
            name = os.path.basename(os.fsdecode(path))
            is_temporary = sys._getframe(1).f_globals.get("__name__") == "tempfile"
            if is_temporary or str(os.getpid()) in name or _UNIQUE.search(name):
                self._new.append((os.fsdecode(path), False))

        def make_file(*arguments: Any, **options: Any) -> Any:
            made = mkstemp(*arguments, **options)
            self._new.append((os.fsdecode(made[1]), False))
            return made

        def make_name(*arguments: Any, **options: Any) -> Any:
            self._new.append((name := mktemp(*arguments, **options), True))
            return name

        vars(os).update(mkdir=wrappers.unbound(make_folder, mkdir, "os"))
        vars(tempfile).update(mkstemp=make_file, mktemp=make_name)
        try:
            yield
        finally:
            vars(os).update(mkdir=mkdir)
            vars(tempfile).update(mkstemp=mkstemp, mktemp=mktemp)
            for folder in self._folders:
                folder.cleanup()

    def check(self) -> None:
        """An empty TemporaryDirectory is made anew for each trial, if nothing else has its name."""
        for _ in range(len(self._new)):
            path, is_only_named = self._new.pop(0)
            folder = _owner(path)
            if folder and os.path.dirname(path) == tempfile.gettempdir() and not os.listdir(path):
                folder.cleanup()
                folder.__init__()  # for the imports that follow
                self._folders.append(folder)
                is_only_named = True
            name = os.path.basename(path)
            is_kept = is_held(name) if is_only_named else os.path.lexists(path)
            if is_kept:
                raise Unsafe(f"an import keeps {path}, which each trial needs for itself")
        self._new.clear()
        pid = re.compile(rf"(?<![^\W_]){os.getpid()}(?![^\W_])")
        for name in sys.modules.keys() - self._searched:
            self._searched.add(name)
            for path in _paths_in(sys.modules[name]):
                if pid.search(path) and not os.path.lexists(path):
                    raise Unsafe(f"an import keeps {path}, which each trial needs for itself")

    def renew(self) -> None:
        if self._folders:
            wrappers.enter_trial()  # early, or they would not be the trial's own to delete
        for folder in self._folders:
            folder.__init__()


def _paths_in(module: object) -> Iterator[str]:
    """Looks among its globals, and in what the objects there hold."""
    level = [module]
    for _ in range(_DEEPEST):
        parts, level = gc.get_referents(*level), []
        for part in parts:
            if type(part) is str:
                if _PATH.fullmatch(part):
                    yield part
            elif type(part).__name__ == "PosixPath":
                yield str(part)
            elif type(part) not in _CODE and len(level) < _WIDEST:
                level.append(part)


def _owner(path: str) -> Any:
    for info in list(getattr(weakref.finalize, "_registry", {}).values()):
        owner = info.weakref()
        if type(owner) is tempfile.TemporaryDirectory and owner.name == path:
            return owner
    return None
