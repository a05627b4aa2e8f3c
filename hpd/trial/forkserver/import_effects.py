"""Observes what an import depends on and what it changes, so that a trial can be handed it late."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from hpd.trial.files.path_classification import is_installed
from hpd.trial.forkserver.import_plan import Step, Variables

#: Set while the imports run. Its value shows where a library keeps a copy of all variables.
TRACER = "HPD_TRACER"
ABSENT: Any = object()
#: An import that asks for one of these by name is still held to its value.
_EACH_TRIALS_OWN = b"HPD_", b"CUDA_VISIBLE_DEVICES"
_METHODS: Any = Callable, classmethod, staticmethod, property, functools.partialmethod


class Change(NamedTuple):
    names: dict[str, Any]
    name: str
    before: Any
    after: Any

    def put(self, value: Any) -> None:
        if value is ABSENT:
            self.names.pop(self.name, None)
        else:
            self.names[self.name] = value


def changes_in(names: dict[str, Any], before: dict[str, Any]) -> list[Change]:
    both = (Change(names, x, before.get(x, ABSENT), names.get(x, ABSENT)) for x in before | names)
    return [change for change in both if change.before is not change.after]


def names_of(module: object) -> dict[str, Any]:
    """`vars` would make a lazy module load."""
    is_module = issubclass(type(module), ModuleType)
    names: dict[str, Any] = object.__getattribute__(module, "__dict__") if is_module else {}
    return names


class LibraryGlobals:
    """Finds the names in installed modules that have been bound anew."""

    def __init__(self, modules: Collection[str] = sys.modules) -> None:
        """It watches those of `modules` that have been loaded."""
        self._modules = modules
        self._seen: set[str] = set()
        self._copies: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.changes()

    def changes(self) -> list[Change]:
        """Since the last call."""
        found = []
        for names, copy in self._copies:
            with contextlib.suppress(Exception):  # a new value may be an array
                if names == copy:
                    continue
            found += changes_in(names, copy)
            copy.clear()
            copy.update(names)
        for name in (sys.modules.keys() & self._modules) - self._seen:
            self._seen.add(name)
            names = names_of(sys.modules.get(name))
            if is_installed(str(names.get("__file__") or names.get("__path__"))):
                self._copies.append((names, dict(names)))
        return found


def class_members() -> dict[int, tuple[type, dict[str, Any]]]:
    """Every class, with what it now holds."""
    found: dict[int, tuple[type, dict[str, Any]]] = {}
    todo: list[type] = [object]
    while todo:
        if id(kind := todo.pop()) not in found:
            found[id(kind)] = kind, type.__getattribute__(kind, "__dict__").copy()
            todo += type.__subclasses__(kind)
    return found


def has_patched(before: dict[int, tuple[type, dict[str, Any]]]) -> bool:
    """Whether a class has since been given a method, or has had one replaced."""
    return any(
        members.get(name, ABSENT) is not now and issubclass(type(now), _METHODS)
        for kind, members in before.values()
        for name, now in type.__getattribute__(kind, "__dict__").items()
    )


def variables() -> dict[bytes, bytes]:
    """A copy that doesn't count as a reading of them."""
    copy = dict(vars(os.environ)["_data"])
    copy.pop(TRACER.encode(), None)
    return copy


def variables_since(before: Mapping[bytes, bytes]) -> Variables:
    now = variables()
    names = (x for x in before.keys() | now.keys() if not x.startswith(_EACH_TRIALS_OWN))
    return {name: now.get(name) for name in names if now.get(name) != before.get(name)}


def set_variables(changes: Variables) -> None:
    for name, value in changes.items():
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value


def describe(name: str, variables_at_start: Mapping[bytes, bytes]) -> Step:
    """An import that is about to be done in this process."""
    path = [str(entry).replace(sys.prefix, "\0") for entry in sys.path]
    return Step(name, variables_since(variables_at_start), path, is_logging())


def is_logging() -> bool:
    root = getattr(sys.modules.get("logging"), "root", None)
    return bool(root and root.handlers)


def loggers() -> dict[str, Any]:
    root = getattr(sys.modules.get("logging"), "root", None)
    return root.manager.loggerDict if root else {}
