"""Tells installed libraries from the user's own code, without importing either."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder

from hpd.trial.files import path_classification
from hpd.trial.forkserver import Unsafe


@contextlib.contextmanager
def _without_caching_finders() -> Iterator[None]:
    """Python fixes what an entry of `sys.path` means as it first looks there: where a relative one
    leads, and whether it exists. Only the script's own imports may decide that."""
    known = set(sys.path_importer_cache)
    try:
        yield
    finally:
        forget_finders_since(known)


def forget_finders_since(known: set[str]) -> None:
    for entry in sys.path_importer_cache.keys() - known:
        del sys.path_importer_cache[entry]


def forget_missing_folders() -> None:
    """An earlier trial may have made one of them since the template looked."""
    for entry, finder in list(sys.path_importer_cache.items()):
        if finder is None and os.path.isdir(entry):
            del sys.path_importer_cache[entry]


@_without_caching_finders()
def find(name: str, within: Sequence[str] | None = None) -> ModuleSpec | None:
    return _find(name, within)


def _find(name: str, within: Sequence[str] | None) -> ModuleSpec | None:
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and not isinstance(finder, _Guard):
            spec = finder.find_spec(name, within)
            if spec is not None:
                return spec
    return None


def is_standard(spec: ModuleSpec) -> bool:
    origin = str(spec.origin)
    return origin in ("built-in", "frozen") or path_classification.is_standard(origin)


def is_library(spec: ModuleSpec) -> bool:
    """An editable install does not count as one, since people edit those."""
    if is_standard(spec) or spec.name.partition(".")[0] == "hpd":
        return True
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return all(path_classification.is_installed(str(place)) for place in places)


@_without_caching_finders()
def check_nothing_is_shadowed(loaded: Iterable[str]) -> None:
    """The script must get its own `queue.py`, say, though hpd has imported the standard one."""
    for name in loaded:
        spec = getattr(sys.modules[name], "__spec__", None)
        if "." not in name and spec is not None and spec.has_location and name != "hpd":
            local = PathFinder.find_spec(name)
            if local is not None and local.has_location and local.origin != spec.origin:
                raise Unsafe(f"{local.origin} has the name of a standard module")


@contextlib.contextmanager
def libraries_only() -> Iterator[None]:
    """Raises Unsafe rather than let a library import the user's code."""
    guard = _Guard()
    sys.meta_path.insert(0, guard)
    try:
        yield
    finally:
        sys.meta_path.remove(guard)
    if guard.tripped:  # in case a library caught everything
        raise guard.tripped


class _Guard:
    tripped: Unsafe | None = None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if path is not None and all(map(path_classification.is_installed, path)):
            return None
        spec = _find(name, path)
        if spec is not None and spec.has_location and not is_library(spec):
            # Libraries often just ask whether a module exists, which runs nothing.
            spec.loader = _Refuser(self, spec.loader)  # type: ignore[assignment]
        return spec


class _Refuser:
    def __init__(self, guard: _Guard, loader: object) -> None:
        self._guard, self._loader = guard, loader

    def create_module(self, spec: ModuleSpec) -> None:
        self._guard.tripped = Unsafe(f"a library imports {spec.origin}, which is your own code")
        raise self._guard.tripped

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)
