"""Lets a warm trial exit without taking apart the libraries that it was forked with.

That would cost over a second with torch. All the rest of an exit is the interpreter's own: threads
are joined, atexit hooks run, the script's objects are finalised, and its status is kept.

Even so, the interpreter ends by writing to every string that it has interned, which makes the
kernel copy most of the template. Where the status is sure to be 0, the trial leaves before that.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import sys
import weakref
from itertools import takewhile
from types import AsyncGeneratorType, CoroutineType, GeneratorType, ModuleType
from typing import Any

from hpd.trial.forkserver.import_effects import names_of
from hpd.trial.prctl import libc
from hpd.trial.shim.main import kept_frames
from hpd.trial.snapshot import reader

_PLAIN_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_NOTHING_TO_FINISH = (io.BufferedReader, io.FileIO, io.BytesIO, io.StringIO)
_FRAMES = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
#: An uncaught exception leaves these in `sys`. A hook may delete some, to free what they hold.
_OF_A_FAILURE = ("last_type", "last_value", "last_traceback", "last_exc")
_PLACES_AT_EXIT = 32  # of Py_AtExit
#: Their finalisers only warn, close a descriptor or free memory.
_ONLY_TIDY_UP = {"builtins", "_socket", "_asyncio", "asyncio", "subprocess", "torch", "tqdm"}
#: Every Lightning Trainer has one. It inherits a finaliser that closes a file, and opens none.
_IDLE_PROFILER = "PassThroughProfiler"


class FastExit:
    """It is made in the template, once the imports are done."""

    def __init__(self, at_start: set[str], script: str | None) -> None:
        """`script` is None for a module."""
        self._modules = dict(sys.modules)
        self._names = [name for name in self._modules if name not in at_start]
        self._libraries = self._modules.keys() - {"__main__"}
        self._hooks = (
            ctypes.cast(libc._exit, ctypes.c_void_p),
            ctypes.cast(libc.fflush, ctypes.c_void_p),
        )
        self._keep_for_ever = ctypes.pythonapi.Py_IncRef
        self._ending = _PlainEnding(script)
        sys.modules[__name__] = sys.modules.pop(__name__)  # what comes after it is the trial's
        for finalizer, info in getattr(weakref.finalize, "_registry", {}).items():
            if getattr(info.func, "__module__", None) == "torch.library":
                finalizer.atexit = False  # it would only unregister operators

    def arm(self) -> None:
        """Called in the trial's process, before the script starts."""
        self._first_object: list[None] = []
        atexit.register(self._hook_teardown)
        if "torch" in self._modules and hasattr(libc, "on_exit"):
            # C exit handlers run newest first: the trial's own, then these two, which keep those
            # of the template from running. torch's spend a long time unregistering operators.
            leave, flush = self._hooks
            libc.on_exit(leave, None)
            libc["__cxa_atexit"](flush, None, None)

    def _hook_teardown(self) -> None:
        # Clearing sys.ps2 is among the first steps of tearing modules down, after every atexit
        # hook. Should a later Python not do that, exits would be slow but still right.
        sys.ps2 = _OnDelete(self._spare_libraries)
        self._has_threads = len(sys._current_frames()) > 1

    def _spare_libraries(self) -> None:
        is_hidden = id(self._first_object) not in map(id, gc.get_objects())  # by `gc.freeze`
        if is_hidden or self._find_work():
            # A library may hold the last reference, so only a full teardown is sure to run it.
            kept_frames.clear()  # they hold every library, which would change the order of its end
            gc.unfreeze()
            return
        if self._ending.has_come():
            _drop_own_modules(self._libraries)
            if not self._find_work() and _flush_streams():
                self._ending.leave(0)
        self._keep_for_ever(ctypes.py_object(self._modules))
        for name in self._names:
            sys.modules.pop(name, None)

    def _find_work(self) -> bool:
        return flush_files_and_find_finalisers(self._libraries, self._has_threads)


class _PlainEnding:
    """Tells a script that has run to its last line from one that raised, or called `sys.exit`."""

    def __init__(self, script: str | None) -> None:
        self._names = vars(sys.modules["__main__"])
        self._can_tell = False
        if script:
            with contextlib.suppress(OSError):
                self._can_tell = b"__cached__" not in reader.current.source(script)
        self._at_exit = ctypes.pythonapi.Py_AtExit
        self._harmless = ctypes.cast(libc.getpid, ctypes.c_void_p)
        self.leave = ctypes.PyDLL(None).exit

    def has_come(self) -> bool:
        # The interpreter lends a script two names. An exit that is asked for happens before it
        # takes them back.
        return (
            self._can_tell
            and type(self._names.get("__loader__")).__name__ == "SourceFileLoader"
            and self._names.keys().isdisjoint(("__file__", "__cached__"))
            and vars(sys).keys().isdisjoint(_OF_A_FAILURE)
            and getattr(sys.modules.get("__main__"), "__dict__", None) is self._names
            # A stream of the script's may have failed its flush, or hold what must be closed.
            and getattr(sys, "stdout", None) is sys.__stdout__
            and getattr(sys, "stderr", None) is sys.__stderr__
            # An extension's own last hook would be left out. None has one if all places are free.
            and not any(self._at_exit(self._harmless) for _ in range(_PLACES_AT_EXIT))
        )


def _drop_own_modules(libraries: set[str]) -> None:
    """Frees them as the interpreter would, which closes what they hold: an HDF5 file, say."""
    names = [x for x in takewhile(__name__.__ne__, reversed(sys.modules)) if x not in libraries]
    _empty(sys.modules["__main__"])
    modules = [weakref.ref(x) for x in map(sys.modules.pop, names) if isinstance(x, ModuleType)]
    gc.collect()
    alive = [x for module in modules if (x := module()) is not None]
    if survivors := [x for x in alive if names_of(x).get("__name__") in names]:
        for survivor in survivors:
            _empty(survivor)
        gc.collect()


def _empty(module: ModuleType) -> None:
    names = names_of(module)
    for name in list(names):
        if name not in ("__builtins__", "__name__"):
            names[name] = None


def _flush_streams() -> bool:
    try:
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream is not None:
                stream.flush()
    except Exception:
        return False
    return True


class _OnDelete:
    def __init__(self, action: Any) -> None:
        self._action = action

    def __del__(self) -> None:
        self._action()


def flush_files_and_find_finalisers(libraries: set[str], has_threads: bool = False) -> bool:
    """Says whether something that the trial made has more to do at its end than to be flushed."""
    objects = gc.get_objects()  # those of the template are frozen, and so are not listed
    kinds = {id(kind): kind for kind in map(type, objects)}
    notable = {key for key, kind in kinds.items() if _may_have_work(kind)}
    found = False
    for item in objects:
        if id(type(item)) not in notable:
            continue
        with contextlib.suppress(Exception):
            # A daemon thread may have been stopped with a file's lock, and a flush would abort.
            if type(item) in _PLAIN_FILES and not has_threads:
                item.flush()
            elif type(item) in _FRAMES:
                # One of the script's that stopped half way may have a `finally` to run.
                frame = getattr(item, _FRAMES[type(item)])
                found |= frame is not None and frame.f_globals["__name__"] not in libraries
            elif not (issubclass(type(item), io.IOBase) and item.closed):
                found = True
    return found


def _may_have_work(kind: type) -> bool:
    if kind in _NOTHING_TO_FINISH or kind is _OnDelete or kind.__name__ == _IDLE_PROFILER:
        return False
    if kind in _FRAMES:
        return True
    owners = [base for base in kind.__mro__ if "__del__" in vars(base)]
    return bool(owners) and owners[0].__module__.partition(".")[0] not in _ONLY_TIDY_UP
