"""Makes imports, and whatever else loads code by its path, find and read the frozen files."""

from __future__ import annotations

import _frozen_importlib_external as machinery  # importlib.machinery would import `warnings`
import io
import os
import sys
from _frozen_importlib import ModuleSpec

from hpd.trial.files import wrappers
from hpd.trial.files.unwrapped import tell_shim
from hpd.trial.snapshot import inputs
from hpd.trial.snapshot.reader import Snapshot, is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_RUN_CELLS = f"__import__('{__package__}.main_script', fromlist=['']).run_cells(globals())".encode()


def install(snapshot: Snapshot) -> None:
    def finder_for(path: str) -> _FolderFinder:
        if not isinstance(path, str) or snapshot.folder(path) is None:
            raise ImportError("nothing is frozen there", path=path)
        return _FolderFinder(snapshot, path)

    sys.path_hooks.insert(0, finder_for)
    for path in list(sys.path_importer_cache):
        if snapshot.folder(path) is not None:
            del sys.path_importer_cache[path]
    # `site` passes over a folder in a .pth file if it has been deleted.
    sys.path += [x for x in snapshot.listed if x not in sys.path and not os.path.isdir(x)]
    sys.meta_path.append(_LastFinder(snapshot))
    _redirect_loader(snapshot)
    _redirect_open_code(snapshot)
    _record_extensions()


def _redirect_loader(snapshot: Snapshot) -> None:
    """The class itself is changed, since `spec_from_file_location` and the finders of editable
    installs make their own loaders. None of these methods is on the stack while code is compiled
    or run, so tracebacks don't show them."""
    loader: Any = machinery.SourceFileLoader
    stat, read, write = loader.path_stats, loader.get_data, loader.set_data
    # The user's __pycache__ belongs to the files as they are now. The study has its own.
    moved: dict[str, str] = {}

    def path_stats(self: object, path: str) -> Any:
        file = snapshot.find(path)
        inputs.importing(path, file)
        is_beside_frozen = file or snapshot.folder(os.path.dirname(path))
        if not is_beside_frozen and _own_version(path) == path:
            return stat(self, path)
        cached = machinery.cache_from_source(path)
        if file is None:
            moved.pop(cached, None)
            text = "is new or generated, and so not frozen: each trial imports it as it finds it."
            tell_shim(lambda wire: wire.Note("unfrozen", f"{path} {text}"))
            raise OSError("bytecode can't tell two writes in one second apart, so none is used")
        moved[cached] = f"{file.bytecode}.{os.path.basename(cached)}"
        return {"mtime": 0, "size": file.size}

    def get_data(self: object, path: str) -> Any:
        file = snapshot.find(path)
        return file.read() if file else read(self, moved.get(path) or _own_version(path))

    def set_data(self: object, path: str, data: bytes, **options: Any) -> None:
        write(self, moved.get(path, path), data, **options)

    loader.path_stats, loader.get_data, loader.set_data = path_stats, get_data, set_data


def _own_version(path: Any) -> Any:
    """A module that trials generate may lie in each one's folder."""
    return wrappers.for_reading(path) if str(path).endswith(".py") and is_users(str(path)) else path


def _record_extensions() -> None:
    """Uses a descriptor, which is off the stack by the time that the module is loaded."""
    loader: Any = machinery.ExtensionFileLoader
    create = loader.create_module

    class Recording:
        def __get__(self, instance: Any, owner: type) -> Any:
            if instance is not None:
                inputs.importing(str(instance.path), None)
            return create.__get__(instance, owner)

    loader.create_module = Recording()


def _redirect_open_code(snapshot: Snapshot) -> None:
    """`runpy.run_path` calls it, which is how a spawned child gets the script."""
    original = io.open_code

    def open_code(path: str) -> Any:
        file = snapshot.find(path)
        if file is None:
            return original(_own_version(path))
        return io.BytesIO(_RUN_CELLS if file.cells else file.read())

    io.open_code = open_code


class _FolderFinder(machinery.FileFinder):
    """Finds what the folder held at submit, and after that what it holds now."""

    def __init__(self, snapshot: Snapshot, path: str) -> None:
        super().__init__(
            path,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )
        self._snapshot = snapshot

    def find_spec(self, fullname: str, target: Any = None) -> ModuleSpec | None:
        now = super().find_spec(fullname, target)
        if now and isinstance(now.loader, machinery.ExtensionFileLoader):
            return now
        base = os.path.join(self.path, fullname.rpartition(".")[2])
        spec = _frozen_spec(self._snapshot, fullname, base)
        is_package = bool(now and now.submodule_search_locations)
        if spec is None and not is_package and self._snapshot.folder(base) is not None:
            spec = ModuleSpec(fullname, None)  # part of a namespace package
            spec.submodule_search_locations = [base]
        return spec or now


class _LastFinder:
    """Serves an editable install whose own finder has seen that the file is gone, and records what
    the user's own code could not import."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        base = self._snapshot.editable.get(name)
        if base and (spec := _frozen_spec(self._snapshot, name, base)):
            return spec
        frame = sys._getframe(1)
        while frame.f_back and "importlib" in str(frame.f_globals.get("__name__")):
            frame = frame.f_back
        if path is None and self._snapshot.find(frame.f_code.co_filename):
            inputs.missing(name)
        return None


def _frozen_spec(snapshot: Snapshot, name: str, base: str) -> ModuleSpec | None:
    for path in (f"{base}/__init__.py", f"{base}.py"):
        if snapshot.find(path):
            return machinery.spec_from_file_location(name, path)
    return None
