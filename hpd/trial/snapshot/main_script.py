"""Runs the main script from its frozen copy, if it is a notebook or the file is no longer the same.

Just before it opens a script, the interpreter asks `sys.path_hooks` whether that is an archive. If
one says so, it puts the path on `sys.path` and calls `runpy._run_module_as_main` instead. A
stand-in for `runpy` takes that call.
"""

from __future__ import annotations

import os
import sys

from hpd.trial.snapshot import reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any


def install() -> None:
    sys.path_hooks.insert(0, _claim)


def _claim(path: str) -> Any:
    is_script = sys._getframe().f_back is None  # no import is asking, but the interpreter
    if is_script and (file := reader.current.find(path)):
        is_relinked = file.home and file.home != os.path.dirname(os.path.realpath(path))
        if file.cells or is_relinked or not file.is_at(path):
            return _Runpy(path)
        if b"\0" not in file.read():
            return None  # it is no archive, so the other hooks need not open it
    raise ImportError("not a frozen script", path=path)


def folder_of(path: str) -> str:
    """The script's `sys.path[0]`, though it may be a link that has since been changed."""
    file = reader.current.find(path)
    return (file and file.home) or os.path.dirname(os.path.realpath(path))


def run_cells(namespace: dict[str, Any]) -> None:
    """Runs a notebook that `runpy.run_path` has been asked for."""
    for code in _compile(namespace["__file__"]):
        exec(code, namespace)


def _compile(path: str) -> list[CodeType]:
    file, codes, flags = reader.current.find(path), [], 0
    for name in [path + suffix for suffix, _ in file.cells] if file and file.cells else [path]:
        source = part.read() if (part := reader.current.find(name)) else b""
        try:
            codes.append(compile(source, name, "exec", flags, dont_inherit=True))
        except SyntaxError as error:
            for line in source.splitlines()[: error.lineno or 0][-1:]:
                error.text = line.decode(errors="replace")  # else it may come from the disk
            raise
        flags |= codes[-1].co_flags & annotations.compiler_flag  # it holds for later cells
    return codes


class _Runpy:
    __spec__ = None

    def __init__(self, path: str) -> None:
        self._path, self._real = path, sys.modules.get("runpy")
        sys.modules["runpy"] = self  # type: ignore[assignment]

    @property
    def _run_module_as_main(self) -> Any:
        """Leaves all as it would be for a script, and returns the function that runs it."""
        from _frozen_importlib_external import SourceFileLoader

        path = self._path
        del sys.modules["runpy"]
        if self._real:
            sys.modules["runpy"] = self._real
        sys.path_importer_cache.pop(path, None)
        sys.path[:1] = [] if getattr(sys.flags, "safe_path", False) else [folder_of(path)]
        main = vars(sys.modules["__main__"])
        main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        try:
            return _without_a_frame(_compile(path), main)
        except (SyntaxError, ValueError) as error:
            sys.last_value = error.with_traceback(None)
            sys.excepthook(type(error), error, None)
            return lambda *_: sys.exit(1)


def _without_a_frame(codes: list[CodeType], namespace: dict[str, Any]) -> Any:
    """A function that ignores its arguments and runs the codes. It is made of built-in parts, so
    that tracebacks and `inspect.stack` begin at the script: `format` looks up a key in each of
    the dicts, which run their code to fill it in."""
    partial, defaultdict = __import__("_functools").partial, __import__("_collections").defaultdict
    steps = [defaultdict(partial(exec, code, namespace)) for code in codes]
    return partial("".join(f"{{{at}[run]}}" for at in range(len(steps))).format, *steps)
