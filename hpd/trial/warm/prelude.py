"""Reads a script from the top, doing its library imports, until a line might affect them.

None of the user's code is run. Their own modules are read in the same way, at the point where they
would be imported. Variables and `sys.path` entries with known values are set as the script would
set them, and taken back afterwards, since each trial runs those lines again.
"""

from __future__ import annotations

import ast
import contextlib
import os
import sys
import warnings
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from typing import Any

from hpd.trial.warm import Unsafe, sources, stamp
from hpd.trial.warm.expressions import Scope, Unknown


class _Stop(Exception):
    """What follows may depend on running the script."""


class _Missing(_Stop):
    """An import will raise ModuleNotFoundError."""


class _File:
    def __init__(self, name: str, package: str, path: str) -> None:
        self.package, self.path, self.scope = package, path, Scope(name, path)


class Prelude:
    def __init__(self, module: str | None) -> None:
        """`module` is what follows `python -m`."""
        self._module = module
        self._own: dict[str, ModuleSpec] = {}
        self._variables: dict[str, tuple[str | None, str]] = {}  # before, and as set
        self._path_entries: list[str] = []
        self._stopped_at: str | None = None
        self._left_over: list[str] = []
        self.files: dict[str, list[int]] = {}

    def run(self, script: str) -> None:
        with contextlib.suppress(_Stop):
            if self._module is None:
                self._read(_File("__main__", "", script))
                return
            spec = self._own_module(self._module, main=True)
            if spec.submodule_search_locations is not None:
                self._own_module(f"{self._module}.__main__", main=True)

    def undo(self) -> None:
        for name, (before, value) in self._variables.items():
            if os.environ.get(name) != value:
                raise Unsafe(f"a library changes {name} after the script has set it")
            if before is None:
                del os.environ[name]
            else:
                os.environ[name] = before
        for entry in self._path_entries:
            with contextlib.suppress(ValueError):
                sys.path.remove(entry)

    @property
    def advice(self) -> str | None:
        """Says so if library imports are left for every trial to repeat."""
        specs = [sources.find(name) for name in self._left_over if name not in sys.modules]
        names = [
            x.name for x in specs if x and sources.is_library(x) and not sources.is_standard(x)
        ]
        if not names or self._stopped_at is None:
            return None
        return (
            f"Each trial imports {', '.join(dict.fromkeys(names))} by itself, because the line at "
            f"{self._stopped_at} runs first. Trials start faster with those imports above it."
        )

    def _read(self, file: _File) -> None:
        self.files[file.path] = stamp(file.path)
        try:
            with open(file.path, "rb") as source, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the trial will show them
                body = ast.parse(source.read()).body
        except (OSError, SyntaxError, ValueError, RecursionError) as error:
            raise _Stop from error
        self._block(body, file)

    def _block(self, body: list[ast.stmt], file: _File) -> None:
        for position, node in enumerate(body):
            try:
                self._statement(node, file)
            except (_Stop, Unknown) as stop:
                self._stopped_at = self._stopped_at or f"{file.path}:{node.lineno}"
                self._left_over += [name for x in body[position + 1 :] for name in _imported(x)]
                raise stop if isinstance(stop, _Stop) else _Stop from None

    def _statement(self, node: ast.stmt, file: _File) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                self._import(alias.name, [])
                top = alias.name.partition(".")[0]
                file.scope.bind_import(alias.asname or top, alias.name if alias.asname else top)
        elif isinstance(node, ast.ImportFrom):
            try:
                module = resolve_name("." * node.level + (node.module or ""), file.package)
            except ImportError as error:
                raise _Stop from error
            self._import(module, [alias.name for alias in node.names])
            for alias in node.names:
                file.scope.bind_import(alias.asname or alias.name, f"{module}.{alias.name}")
        elif isinstance(node, ast.Try):
            self._try(node, file)
        elif isinstance(node, ast.If) and not _is_inert(node, file.scope):
            self._block(node.body if file.scope.value(node.test) else node.orelse, file)
        elif not self._apply_setting(node, file.scope):
            if not _is_inert(node, file.scope):
                raise _Stop
            _bind_names(node, file.scope)

    def _try(self, node: ast.Try, file: _File) -> None:
        try:
            self._block(node.body, file)
        except _Missing:
            caught = ("ImportError", "ModuleNotFoundError", "Exception", "BaseException")
            for handler in node.handlers:
                if handler.type is None or any(x in ast.unparse(handler.type) for x in caught):
                    self._stopped_at = None
                    self._block(handler.body + node.finalbody, file)
                    return
            raise
        self._block(node.orelse + node.finalbody, file)

    def _import(self, module: str, names: list[str]) -> None:
        top = module.partition(".")[0]
        is_entry_package = self._module is not None and top == self._module.partition(".")[0]
        if top not in sys.modules:
            spec = self._own.get(top) or sources.find(top)
            if spec is None:
                raise _Missing
            if is_entry_package or not sources.is_library(spec):
                inside = self._own_module(module).submodule_search_locations
                for name in names:
                    if inside is not None and sources.find(f"{module}.{name}", list(inside)):
                        self._own_module(f"{module}.{name}")
                return
        with sources.libraries_only():
            try:
                # The real statement, since lazy packages import only once a name is asked for.
                exec(
                    f"from {module} import {', '.join(names)}" if names else f"import {module}", {}
                )
            except (Exception, SystemExit) as error:
                # Half a library is loaded now. A cold start shows the real error.
                raise Unsafe(f"importing {module} raises {type(error).__name__}") from error

    def _own_module(self, name: str, main: bool = False) -> ModuleSpec:
        if name in self._own and not main:
            return self._own[name]
        parent = name.rpartition(".")[0]
        inside = list(self._own_module(parent).submodule_search_locations or []) if parent else None
        try:
            spec = sources.find(name, inside)
        except KeyError as error:  # a nested namespace package wants its parent imported
            raise _Stop from error
        if spec is None:
            raise _Stop
        self._own[name] = spec
        is_package = spec.submodule_search_locations is not None
        if spec.has_location:
            runs_as = "__main__" if main and not is_package else name
            self._read(_File(runs_as, name if is_package else parent, str(spec.origin)))
        return spec

    def _apply_setting(self, node: ast.stmt, scope: Scope) -> bool:
        """Carries out a line that sets variables or adds to `sys.path`. Says whether it was one."""
        if isinstance(node, ast.Assign) and all(
            isinstance(target, ast.Subscript) and scope.dotted(target.value) == "os.environ"
            for target in node.targets
        ):
            for target in node.targets:
                assert isinstance(target, ast.Subscript)
                self._set(scope.value(target.slice), scope.value(node.value))
            return True
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
            return False
        call, function = node.value, scope.dotted(node.value.func)
        if function == "os.environ.setdefault" and len(call.args) == 2:
            name, value = map(scope.value, call.args)
            self._set(name, os.environ.get(str(name), value))
        elif function == "os.environ.update":
            for given in call.args:
                if not isinstance(given, ast.Dict):
                    raise _Stop
                for key, item in zip(given.keys, given.values):
                    self._set(scope.value(key), scope.value(item))
            for keyword in call.keywords:
                self._set(keyword.arg, scope.value(keyword.value))
        elif function in ("sys.path.insert", "sys.path.append"):
            arguments = [scope.value(argument) for argument in call.args]
            if [type(x) for x in arguments] != ([int, str] if "insert" in function else [str]):
                raise _Stop
            getattr(sys.path, function.rpartition(".")[2])(*arguments)
            self._path_entries.append(arguments[-1])
        else:
            return False
        return True

    def _set(self, name: Any, value: Any) -> None:
        try:
            before = self._variables.get(name, (os.environ.get(name),))[0]
            os.environ[name] = value
        except (TypeError, ValueError, OSError) as error:
            raise _Stop from error
        self._variables[name] = (before, value)


def _is_inert(node: ast.stmt, scope: Scope) -> bool:
    """Whether running the statement leaves later imports as they would be without it."""
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        is_class = isinstance(node, ast.ClassDef)
        header = [*node.bases, *node.keywords] if isinstance(node, ast.ClassDef) else [node.args]
        return (
            all(scope.is_harmless(part) for part in [*header, *node.decorator_list])
            and all(scope.is_harmless_function(getattr(x, "func", x)) for x in node.decorator_list)
            and (not is_class or all(_is_inert(inner, scope) for inner in node.body))
        )
    if isinstance(node, ast.If):
        branches = node.body + node.orelse
        return scope.is_harmless(node.test) and all(_is_inert(x, scope) for x in branches)
    if isinstance(node, (ast.Assign, ast.AnnAssign)):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        parts = [part for target in targets for part in ast.walk(target)]
        plain = not any(isinstance(part, (ast.Attribute, ast.Subscript)) for part in parts)
        return plain and scope.is_harmless(node)
    return isinstance(node, (ast.Expr, ast.Pass)) and scope.is_harmless(node)


def _bind_names(node: ast.stmt, scope: Scope, certain: bool = True) -> None:
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        scope.bind(node.name)
    elif isinstance(node, ast.If):
        for inner in node.body + node.orelse:
            _bind_names(inner, scope, certain=False)
    elif isinstance(node, (ast.Assign, ast.AnnAssign)):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for part in ast.walk(target):
                if isinstance(part, ast.Name):
                    scope.bind(part.id, node.value if certain and part is target else None)


def _imported(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name.partition(".")[0] for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return [node.module.partition(".")[0]]
    return []
