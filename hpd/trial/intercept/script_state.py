"""Tells whether an objective changes the memory of its script, which a fork would lose.

What the objective can reach is compared, up to a bound: the script's variables, containers and own
objects part by part, and arrays by their written pages. A library's object goes by its identity,
unless it is a model, a table or a namespace. Others fill caches as they are read.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import dis
import functools
import io
import mmap
import posix
import sys
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import PurePath
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from hpd.trial.files.path_classification import is_users
from hpd.trial.patching import around

_MOST_PARTS = 50_000
_AT_EACH_END = 500  # of a long container
_LARGEST_HASHED = 2**16  # bytes
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_NAMESPACES = ("Namespace", "SimpleNamespace", "Queue", "UserDict", "UserList")
#: A search sets these up afresh for each trial, whoever's subclass they are.
_RESET_BY_SEARCH = ("Trainer", "TrainingArguments")
_ADDING = ("append", "extend", "add", "insert", "update")
#: By the top byte of an entry in /proc/self/pagemap: the page is one process's, and no file's.
_IS_PRIVATE = bytes(byte & 0x21 == 1 for byte in range(256))
_UNSET = object()


def foresee(objective: Any) -> str | None:
    """Names a variable of the script that the objective's own code assigns or adds to."""
    while isinstance(objective, functools.partial):
        objective = objective.func
    if not isinstance(objective, (FunctionType, MethodType)):
        objective = getattr(objective, "__call__", None)  # noqa: B004
    function = getattr(objective, "__func__", objective)
    if not isinstance(function, FunctionType):
        return None
    code, reached = function.__code__, _variables(function)
    own = code.co_varnames[:1] if isinstance(objective, MethodType) else ()
    steps = list(dis.get_instructions(code))
    for step, following in zip(steps, steps[1:]):
        name, is_load = step.argval, step.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
        is_outer = step.opname == "STORE_DEREF" and name in code.co_freevars
        if step.opname == "STORE_GLOBAL" or is_outer:
            return str(name)
        if following.opname == "STORE_ATTR" and step.opname.startswith("LOAD") and name in own:
            return f"{name}.{following.argval}"
        is_adding = following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval in _ADDING
        if is_load and is_adding and isinstance(reached.get(name), (list, set, dict)):
            return str(name)
    return None


class Watch:
    def __init__(self, objective: object) -> None:
        """A dict stands for several objects, by their names."""
        #: For each library's module that the objective can reach, the variable through which.
        self.libraries: dict[str, str] = {}
        #: A library's object that writes a file in pieces, so that only one process can use it.
        self.writer: str | None = None
        #: The variables that may be parts of paths.
        self.texts: dict[str, str] = {}
        self._checks: list[tuple[str, Callable[[], object]]] = []
        self._roots = {id(objective), id(getattr(objective, "__self__", None))}
        self._seen: dict[int, object] = {}
        self._follow(objective if type(objective) is dict else {"self": objective})

    def follow_imports(self) -> None:
        """The objective may be the first to import a module of the script's."""
        depth = 0

        @around(sys.modules["_frozen_importlib"], "_find_and_load")
        def load(original: Any, *arguments: Any) -> Any:
            nonlocal depth
            before, depth = set() if depth else set(sys.modules), depth + 1
            try:
                return original(*arguments)
            finally:
                depth -= 1
                new = {x: sys.modules.get(x) for x in (() if depth else set(sys.modules) - before)}
                self._follow({x: y for x, y in new.items() if _is_module(y) and _is_scripts(y)})

    def _follow(self, roots: dict[str, Any]) -> None:
        queue, left = collections.deque(roots.items()), _MOST_PARTS
        self._note_texts("", roots)
        while queue and left > 0:
            name, item = queue.popleft()
            if id(item) not in self._seen:
                self._seen[id(item)] = item
                with contextlib.suppress(Exception):  # an object may do anything when looked at
                    parts = self._add(name, item)
                    left -= len(parts)
                    self._note_texts(name, parts)
                    inner = (x for x in parts.items() if type(x[1]) not in _SCALARS)
                    queue += ((_name_of(name, item, key), x) for key, x in inner)

    def _note_texts(self, name: str, parts: dict[Any, Any]) -> None:
        for key, part in parts.items():
            if type(key) is str and issubclass(type(part), (str, int, PurePath)):
                self.texts[f"{name}.{key}"] = str(part)[:4096]

    def changed(self) -> str | None:
        """The first variable that is no longer as it was."""
        for name, check in self._checks:
            with contextlib.suppress(Exception):
                if found := check():
                    return found if isinstance(found, str) else name
        return None

    def _add(self, name: str, item: Any) -> dict[Any, Any]:
        is_code = isinstance(item, (type, FunctionType))
        module = item.__module__ if is_code else type(item).__module__
        self.libraries.setdefault(vars(item)["__name__"] if _is_module(item) else module, name)
        self._checks += ((name, check) for check in _content_checks(item))
        is_root = id(item) in self._roots
        if self.writer is None and _is_a_writer(item):
            self.writer = name
        if (before := _parts(item, is_root)) is None:
            return {}

        def changed_part() -> str | None:
            now = _parts(item, is_root) or {}
            for key in chain(before, now):
                if not _is_same(before.get(key, _UNSET), now.get(key, _UNSET)):
                    return _name_of(name, item, key)
            return None

        self._checks.append((name, changed_part))
        return before


def _name_of(name: str, item: object, key: object) -> str:
    if isinstance(key, str) and isinstance(item, (FunctionType, ModuleType)):
        return key
    is_attribute = isinstance(key, str) and not (isinstance(item, dict) or key.startswith("_"))
    return f"{name}.{key}" if is_attribute else name


def _is_same(old: Any, new: Any) -> bool:
    if old is new or (old is _UNSET and _is_module(new)):  # which has been imported since
        return True
    if _has_base(old, "Tensor") and _has_base(new, "Tensor"):
        return bool(old.device != new.device)  # a model has moved its buffers
    return type(old) is type(new) and type(old) in _SCALARS and bool(old == new)


def _parts(item: Any, is_root: bool) -> dict[Any, Any] | None:
    """None for an object that is not looked into."""
    kind = type(item)
    if issubclass(kind, dict):
        return {(): len(item), **dict(_ends(dict.items(item)))}
    if issubclass(kind, (list, tuple, collections.deque)):
        return {(): len(item), **dict(enumerate(_ends(item)))}
    if issubclass(kind, set):
        return {(): len(item), **{id(x): x for x in islice(item, _AT_EACH_END)}}
    if kind is FunctionType:
        return _variables(item)
    if kind in (MethodType, staticmethod, classmethod):
        return {0: getattr(item, "__self__", None), 1: item.__func__}
    if kind is property:
        return {0: item.fget}
    if kind is functools.partial:
        return dict(enumerate([item.func, item.args, item.keywords]))
    if _is_module(item):
        return _attributes(item) if _is_scripts(item) else None
    if issubclass(kind, type):
        is_own = _is_scripts(sys.modules.get(item.__module__))
        return {**_attributes(item), **dict(enumerate(item.__bases__))} if is_own else None
    return _parts_of_an_object(item, is_root)


def _parts_of_an_object(item: Any, is_root: bool) -> dict[Any, Any] | None:
    kind = type(item)
    if _has_base(item, *_RESET_BY_SEARCH):
        return {0: kind}
    if _has_base(item, "Module") and hasattr(item, "_parameters"):
        own = {x: y for x, y in _attributes(item).items() if x[0] != "_" and x != "training"}
        return {**own, 0: kind, 1: item._parameters, 2: item._buffers, 3: item._modules}
    is_own = is_root or _is_scripts(sys.modules.get(kind.__module__))
    if is_own or _has_base(item, *_NAMESPACES) or _is_a_resource(item):
        return {**_attributes(item), 0: kind}
    if kind.__module__.startswith("omegaconf."):
        return {x: vars(item).get(x) for x in ("_content", "_val")}
    if hasattr(kind, "fit"):
        return {x: y for x, y in _attributes(item).items() if x[0] != "_" and not callable(y)}
    return {"_": vars(item)["__wrapped__"]} if "__wrapped__" in vars(item) else None


def _is_a_resource(item: object) -> bool:
    return hasattr(type(item), "close") and not isinstance(item, io.IOBase)


def _is_a_writer(item: Any) -> bool:
    """Plain files and loggers are not: any process can add whole lines to those."""
    kind = type(item)
    if issubclass(kind, io.IOBase):
        inner = getattr(item, "buffer", item)
        is_wrapper = type(inner).__module__ != "_io" and not _is_scripts(
            sys.modules[kind.__module__]
        )
        return (
            is_wrapper
            and not item.closed
            and item.writable()
            and item not in (sys.stdout, sys.stderr)
        )
    if _has_base(item, "HLObject"):  # of h5py
        return bool(item) and item.file.mode != "r"
    if not _is_a_resource(item) or kind.__module__ == "tempfile":
        return False
    if _has_base(item, "Connection") and hasattr(item, "total_changes"):
        return bool(item.in_transaction)
    if _is_scripts(sys.modules.get(kind.__module__)):
        return False
    files = (
        x for x in _attributes(item).values() if type(x) in (io.BufferedWriter, io.BufferedRandom)
    )
    return kind.__name__.endswith("Writer") or any(not file.closed for file in files)


def _variables(function: FunctionType) -> dict[Any, Any]:
    """Those of the script that it names. A library's decorator leads only to what it wraps."""
    code, found = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it has yet to be assigned
            found[name] = cell.cell_contents
    if not is_users(code.co_filename):
        return {name: x for name, x in found.items() if callable(x)}
    names, variables = _names_in(code), function.__globals__
    found.update(
        {x: variables[x] for x in (variables if "globals" in names else names) if x in variables}
    )
    found.update({x: sys.modules[x] for x in names - found.keys() if x in sys.modules})
    return {**found, 0: function.__defaults__, 1: function.__kwdefaults__, 2: vars(function)}


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return frozenset(code.co_names).union(*inner)


def _attributes(item: Any) -> dict[Any, Any]:
    """Without those that Python itself fills in on first use."""
    kind = type(item)
    slots = [x for base in kind.__mro__ for x in vars(base).get("__slots__", ())]
    found = {**{x: getattr(item, x, None) for x in slots}, **getattr(item, "__dict__", {})}
    return {
        name: value
        for name, value in found.items()
        if (isinstance(value, FunctionType) or not name.startswith("__"))
        and not isinstance(getattr(kind, name, None), functools.cached_property)
    }


def _ends(items: Any) -> Iterator[Any]:
    last = min(max(len(items) - _AT_EACH_END, 0), _AT_EACH_END)
    return chain(islice(items, _AT_EACH_END), islice(reversed(items), last))


def _is_module(item: object) -> bool:
    return issubclass(type(item), ModuleType)


def _is_scripts(module: Any) -> bool:
    names = object.__getattribute__(module, "__dict__") if module else {}  # or a lazy one loads
    return names.get("__name__") == "__main__" or is_users(names.get("__file__") or "<frozen")


def _has_base(item: object, *names: str) -> bool:
    """Whether a library's class of such a name is among its bases."""
    bases = (x for x in type(item).__mro__ if x.__name__ in names)
    return any(not _is_scripts(sys.modules.get(x.__module__)) for x in bases)


def _content_checks(item: Any) -> Iterator[Callable[[], bool]]:
    """Each says whether something has changed that is not held in Python objects."""
    kind = type(item)
    if kind in (list, tuple, dict, FunctionType):
        return
    if _has_base(item, "ndarray"):
        yield _pages(item, item.ctypes.data, item.shape, item.strides, item.itemsize)
    elif _has_base(item, "Tensor") and hasattr(item, "_version"):
        yield _differs(lambda: item._version)
        if (data := item.detach()).device.type == "cpu":
            strides = [x * data.element_size() for x in data.stride()]
            yield _pages(data, data.data_ptr(), data.shape, strides, data.element_size())
    elif _has_base(item, "DataFrame", "Series") and hasattr(item, "iloc"):
        shape, step = item.shape, max(len(item) // (2 * _AT_EACH_END), 1)
        rows = item.iloc[::step].copy()
        yield lambda: item.shape != shape or not rows.equals(item.iloc[::step])
        for block in item._mgr.blocks if step > 1 else ():
            yield from _content_checks(block.values)
    elif item is sys.modules.get("matplotlib.pyplot", _UNSET) or _has_base(item, "Artist"):
        yield _differs(_open_figures)
    elif _has_base(item, "Study"):
        yield _differs(lambda: (id(item.sampler), id(item.pruner)))
    elif _has_base(item, "bytearray", "array"):
        yield _differs(lambda: zlib.crc32(item))
    elif kind is GeneratorType:
        yield _differs(lambda: (frame := item.gi_frame) and (frame.f_lasti, _plain(frame.f_locals)))
    elif kind in (io.StringIO, io.BytesIO):
        yield _differs(lambda: len(item.getvalue()))
    elif _has_base(item, "Logger"):
        for handler in getattr(item, "handlers", ()):
            yield from _content_checks(getattr(handler, "stream", None))
    elif _has_base(item, "Connection") and hasattr(item, "total_changes"):  # of SQLite
        count, file = item.total_changes, item.execute("PRAGMA database_list").fetchone()[2]
        yield lambda: item.total_changes != count and (item.in_transaction or not file)
    elif kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__"):
        head = object.__basicsize__  # its position lies in the bytes after this
        yield _differs(lambda: ctypes.string_at(id(item) + head, kind.__basicsize__ - head))


def _open_figures() -> list[int]:
    """How much has been drawn on each."""
    windows = sys.modules["matplotlib._pylab_helpers"].Gcf.get_all_fig_managers()
    return [sum(len(axes.get_children()) for axes in x.canvas.figure.axes) for x in windows]


def _plain(variables: Any) -> list[object]:
    return [x if type(x) in _SCALARS else id(x) for x in variables.values()]


def _differs(read: Callable[[], object]) -> Callable[[], bool]:
    before = read()
    return lambda: read() != before


def _pages(owner: object, address: int, shape: Any, strides: Any, size: int) -> Callable[[], bool]:
    """A page that a fork shares becomes its own once it is written. Other memory is hashed."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides)]
    start = address + sum(x for x in reaches if x < 0)
    end = address + sum(x for x in reaches if x > 0) + size if all(shape) else start
    first, last = -(-start // mmap.PAGESIZE), end // mmap.PAGESIZE
    is_shared = end - start > _LARGEST_HASHED and _private_pages(first, last) == 0
    edges = [(start, first * mmap.PAGESIZE), (last * mmap.PAGESIZE, end)]

    def read(keeps_alive: object = owner) -> object:
        spans = edges if is_shared else [(start, end)]
        sums = [zlib.crc32((ctypes.c_char * (y - x)).from_address(x)) for x, y in spans if y > x]
        return sums, is_shared and _private_pages(first, last)

    return _differs(read)


def _private_pages(first: int, last: int) -> int | None:
    with contextlib.suppress(OSError):
        fd = posix.open("/proc/self/pagemap", posix.O_RDONLY)
        try:
            entries = posix.pread(fd, 8 * (last - first), 8 * first)
            return entries[7::8].translate(_IS_PRIVATE).count(1) if entries else None
        finally:
            posix.close(fd)
    return None
