"""Makes imports, and whatever else loads code by its path, find and read the frozen files."""

from __future__ import annotations

import _frozen_importlib_external as machinery  # importlib.machinery would import `warnings`
import io
import os
import sys
from _frozen_importlib import ModuleSpec

from hpd.trial.files import wrappers
from hpd.trial.files.path_classification import is_users
from hpd.trial.files.unwrapped import tell_shim
from hpd.trial.snapshot import inputs, reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_RUN_CELLS = f"__import__('{__package__}.main_script', fromlist=['']).run_cells(globals())".encode()
_open_code = io.open_code
_create_extension = machinery.ExtensionFileLoader.create_module


def install() -> None:
    sys.path_hooks.insert(0, _finder_for)
    for path in list(sys.path_importer_cache):
        if reader.current.folder(path) is not None:
            del sys.path_importer_cache[path]
    # `site` passes over a folder in a .pth file if it has been deleted.
    sys.path += [x for x in reader.current.listed if x not in sys.path and not os.path.isdir(x)]
    sys.meta_path.append(_LastFinder())
    _redirect_loader()
    io.open_code = _open_frozen_code
    machinery.ExtensionFileLoader.create_module = _Recording()  # type: ignore[method-assign, assignment]


def _redirect_loader() -> None:
    """The class itself is changed, since `spec_from_file_location` and the finders of editable
    installs make their own loaders. None of these methods is on the stack while code is compiled
    or run, so tracebacks don't show them."""
    loader: Any = machinery.SourceFileLoader
    stat, read, write = loader.path_stats, loader.get_data, loader.set_data
    # The user's __pycache__ belongs to the files as they are now. The study has its own.
    moved: dict[str, str] = {}

    def path_stats(self: object, path: str) -> Any:
        file = reader.current.find(path)
        inputs.importing(path, file)
        is_beside_frozen = file or reader.current.folder(os.path.dirname(path))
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
        if not str(path).endswith((".py", ".pyc")):  # it is data, as from `pkgutil.get_data`
            path = wrappers.for_reading(path)
        file = reader.current.find(path)
        return file.read() if file else read(self, moved.get(path) or _own_version(path))

    def set_data(self: object, path: str, data: bytes, **options: Any) -> None:
        write(self, moved.get(path, path), data, **options)

    loader.path_stats, loader.get_data, loader.set_data = path_stats, get_data, set_data


def _own_version(path: Any) -> Any:
    """A module that trials generate may lie in each one's folder."""
    is_users_module = str(path).endswith(".py") and is_users(str(path))
    return wrappers.for_reading(path) if is_users_module else path


class _Recording:
    """Records extension modules. A descriptor is off the stack by the time that one is loaded."""

    def __get__(self, loader: Any, owner: type) -> Any:
        if loader is not None:
            inputs.importing(str(loader.path), None)
        return _create_extension.__get__(loader, owner)


def _open_frozen_code(path: str) -> Any:
    """`runpy.run_path` calls it, which is how a spawned child gets the script."""
    if file := reader.current.find(path):
        return io.BytesIO(_RUN_CELLS if file.cells else file.read())
    return _open_code(_own_version(path))


def _finder_for(path: str) -> _FolderFinder:
    if not isinstance(path, str) or reader.current.folder(path) is None:
        raise ImportError("nothing is frozen there", path=path)
    return _FolderFinder(path, *machinery._get_supported_file_loaders())  # type: ignore[attr-defined]


class _FolderFinder(machinery.FileFinder):
    """Finds what the folder held at submit, and after that what it holds now."""

    def find_spec(self, fullname: str, target: Any = None) -> ModuleSpec | None:
        now = super().find_spec(fullname, target)
        if now and isinstance(now.loader, machinery.ExtensionFileLoader):
            return now
        base = os.path.join(self.path, fullname.rpartition(".")[2])
        spec = _frozen_spec(fullname, base)
        is_package = bool(now and now.submodule_search_locations)
        if spec is None and not is_package and reader.current.folder(base) is not None:
            spec = ModuleSpec(fullname, None)  # part of a namespace package
            spec.submodule_search_locations = [base]
        return spec or now


class _LastFinder:
    """Serves an editable install whose own finder has seen that the file is gone, and records what
    the user's own code could not import."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        base = reader.current.editable.get(name)
        if base and (spec := _frozen_spec(name, base)):
            return spec
        frame = sys._getframe(1)
        while frame.f_back and "importlib" in str(frame.f_globals.get("__name__")):
            frame = frame.f_back
        if path is None and reader.current.find(frame.f_code.co_filename):
            inputs.missing(name)
        return None


def _frozen_spec(name: str, base: str) -> ModuleSpec | None:
    for path in (f"{base}/__init__.py", f"{base}.py"):
        if reader.current.find(path):
            return machinery.spec_from_file_location(name, path)
    return None
