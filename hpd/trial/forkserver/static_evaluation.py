"""Judges a script's expressions from their syntax: which are harmless, and which have a value."""

from __future__ import annotations

import ast
import builtins
import contextlib
import operator
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

#: Functions whose result is the same in every trial.
_PURE: dict[str, Callable[..., Any]] = {
    "str": str,
    "int": int,
    "os.getcwd": os.getcwd,
    "os.fspath": os.fspath,
    "pathlib.Path": pathlib.Path,
    **{
        f"os.path.{name}": getattr(os.path, name)
        for name in ("abspath", "dirname", "expanduser", "join", "normpath", "realpath")
    },
}
_PURE_PATH_METHODS = ("absolute", "as_posix", "expanduser", "joinpath", "resolve")
#: Calls that cannot change what a later import does. A final dot takes in the whole module.
_HARMLESS = (
    *_PURE,
    *("bool", "dict", "float", "frozenset", "len", "list", "print", "range", "set", "tuple"),
    *("classmethod", "property", "staticmethod", "abc.abstractmethod", "contextlib.contextmanager"),
    *("collections.", "dataclasses.", "enum.", "functools.", "math.", "os.path.", "typing."),
    *("logging.getLogger", "os.environ.get", "os.getenv", "re.compile"),
    *("time.time", "time.monotonic", "time.perf_counter", "torch.no_grad", "torch.inference_mode"),
    *(f"hpd.trial.snapshot.ipython_shell.shell.{x}_clock" for x in ("start", "stop")),  # `%time`
)


class Unknown(Exception):
    """A value, or what a line does, is known only by running the script."""


@contextlib.contextmanager
def unknown_on_error() -> Iterator[None]:
    """The script will meet the error too, and show it."""
    try:
        yield
    except Exception as error:
        raise Unknown from error


class Scope:
    """What the top-level names of one file stand for, as far as it has been read."""

    def __init__(self, name: str, package: str, path: str) -> None:
        self.name, self.package, self.path = name, package, path
        self._origins: dict[str, str | None] = {}
        self._values: dict[str, Any] = {"__name__": name, "__file__": path}

    def bind_import(self, name: str, origin: str) -> None:
        if name == "*":  # it may replace any of them
            self._values = {x: y for x, y in self._values.items() if x in ("__name__", "__file__")}
        self._values.pop(name, None)
        self._origins[name] = origin

    def bind(self, name: str, node: ast.expr | None = None) -> None:
        try:
            self._values[name] = self.value(node)
        except Unknown:
            self._values.pop(name, None)
        self._origins[name] = None

    def dotted(self, node: ast.AST) -> str | None:
        """`os.environ` for `environ`, after `from os import environ`."""
        if isinstance(node, ast.Name):
            return self._origins.get(node.id, node.id)
        if isinstance(node, ast.Attribute) and (base := self.dotted(node.value)):
            return f"{base}.{node.attr}"
        return None

    def is_harmless(self, node: ast.AST) -> bool:
        parts = list(ast.walk(node))
        assigns = any(isinstance(x, ast.NamedExpr) for x in parts)
        return not assigns and all(self._is_harmless_call(x) for x in parts if type(x) is ast.Call)

    def is_harmless_function(self, node: ast.expr) -> bool:
        name = self.dotted(node) or ""
        return any(
            name.startswith(entry) if entry.endswith(".") else name == entry for entry in _HARMLESS
        )

    def _is_harmless_call(self, call: ast.Call) -> bool:
        with contextlib.suppress(Unknown):
            self.value(call)
            return True
        return self.is_harmless_function(call.func)

    @unknown_on_error()
    def value(self, node: ast.expr | None) -> Any:
        value = self.value
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name) and node.id in self._values:
            return self._values[node.id]
        dotted = self.dotted(node) if node else None
        if dotted == "typing.TYPE_CHECKING":
            return False
        if dotted and dotted.endswith("Warning"):
            return getattr(builtins, dotted)
        if isinstance(node, ast.JoinedStr):
            return "".join(str(value(part)) for part in node.values)
        if isinstance(node, ast.FormattedValue) and node.conversion < 0 and not node.format_spec:
            return format(value(node.value))
        if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Div)):
            combine = operator.add if isinstance(node.op, ast.Add) else operator.truediv
            return combine(value(node.left), value(node.right))
        if isinstance(node, ast.Compare) and [type(op) for op in node.ops] == [ast.Eq]:
            return value(node.left) == value(node.comparators[0])
        if isinstance(node, ast.Attribute) and node.attr in ("parent", "parents"):
            return getattr(value(node.value), node.attr)
        if isinstance(node, ast.Subscript):
            return value(node.value)[value(node.slice)]
        if isinstance(node, ast.Call) and not node.keywords:
            if function := _PURE.get(self.dotted(node.func) or ""):
                return function(*map(value, node.args))
            if isinstance(node.func, ast.Attribute) and node.func.attr in _PURE_PATH_METHODS:
                return getattr(value(node.func.value), node.func.attr)(*map(value, node.args))
        raise Unknown
