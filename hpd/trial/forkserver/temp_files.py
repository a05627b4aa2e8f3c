"""Finds the temporary files and folders that imports make, which no two trials may share."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import sys
import tempfile
import types
import weakref
from collections.abc import Iterator
from typing import Any

from hpd.trial.files import wrappers
from hpd.trial.forkserver import Unsafe, fork_hazards

#: The part of a name that comes from a clock or a UUID.
_UNIQUE = re.compile(r"(?=[a-f]*\d)[\da-f]{8}")
#: This leaves out `/name`, which is a semaphore, such as the one that joblib tries and removes.
_PATH = re.compile(r".{1,200}/.{0,200}")
_DEEPEST, _WIDEST = 4, 300  # of the search for paths in a module
_CODE = types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type


class TempFiles:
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
            is_kept = fork_hazards.is_held(name) if is_only_named else os.path.lexists(path)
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
