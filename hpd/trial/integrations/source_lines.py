"""Makes tracebacks, warnings and `inspect` show the frozen lines, even after an edit."""

from __future__ import annotations

import _thread
import io
import os
import sys
from _frozen_importlib_external import decode_source

from hpd.trial.snapshot import reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_OPEN = io.open


def wrap_printers() -> None:
    if sys.version_info < (3, 13):  # from then on, they use linecache too
        _wrap(sys, "excepthook", "__excepthook__")
        _wrap(_thread, "_excepthook")
        if "threading" in sys.modules:
            _wrap(sys.modules["threading"], "excepthook", "__excepthook__")


def watch_linecache(linecache: Any) -> None:
    if not hasattr(linecache, "updatecache"):  # it is a module of the user's
        return
    original = linecache.updatecache

    def updatecache(filename: str, module_globals: Any = None) -> Any:
        file = reader.current.find(filename)
        if file is None:
            return original(filename, module_globals)
        try:
            text = decode_source(file.read())
        except (OSError, SyntaxError, ValueError):
            return []
        lines = io.StringIO(text.removesuffix("\n") + "\n").readlines()
        linecache.cache[filename] = (file.size, None, lines, filename)  # no time: never outdated
        return lines

    linecache.updatecache = updatecache


def _wrap(module: Any, *names: str) -> None:
    """Libraries compare a hook with its default, so one that was the default stays so."""
    original = getattr(module, names[0])
    printer = _Printer(original)
    for name in names:
        if getattr(module, name, None) is original:
            setattr(module, name, printer)


class _Printer:
    """Stands in for a built-in printer of tracebacks, which gets its lines through `io.open`."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __call__(self, *arguments: Any) -> None:
        io.open = self._open
        try:
            self._original(*arguments)
        finally:
            io.open = _OPEN

    def _open(self, file: Any, *arguments: Any, **options: Any) -> Any:
        frozen = reader.current.find(file) if arguments == ("rb",) else None
        if frozen is None:
            return _OPEN(file, *arguments, **options)
        fd = os.memfd_create("source")  # the printer wants a descriptor
        os.pwrite(fd, frozen.read(), 0)
        return _OPEN(fd, "rb")

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)

    def __repr__(self) -> str:
        return repr(self._original)
