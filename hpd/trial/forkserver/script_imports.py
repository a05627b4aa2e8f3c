"""Reads a script from the top, doing its library imports, until a line might affect them.

None of the user's code is run. Their own modules are read in the same way, at the point where they
would be imported.
"""

from __future__ import annotations

import ast
import sys
import time
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name

from hpd.trial.forkserver import Unsafe, module_origins, stamp
from hpd.trial.forkserver.lines_before_imports import Settings
from hpd.trial.forkserver.static_evaluation import Scope, Unknown, unknown_on_error
from hpd.trial.python_syntax import parse
from hpd.trial.snapshot import reader

#: Seconds of imports for which it is worth building a second template, to stop short of a bad one.
_WORTH_KEEPING = 0.5


class _Missing(Unknown):
    """An import will raise ImportError. The text names it, if some of it has been run."""


class ScriptImports:
    def __init__(
        self, module: str | None, settings: Settings, check: Callable[[], None], limit: int
    ) -> None:
        """`module` is what follows `python -m`. `check` raises Unsafe after an import that is. No
        more than `limit` imports are done, unless it is negative."""
        self._module, self._settings, self._check, self._limit = module, settings, check, limit
        self._own: dict[str, ModuleSpec] = {}
        self._imports = 0
        self._seconds = 0.0
        #: The libraries' modules that the script has named, among other names.
        self.named: list[str] = []
        self.files: dict[str, list[int]] = {}
        #: After Unsafe, how many imports went well, if they are worth keeping.
        self.safe_imports = 0

    def run(self, script: str) -> None:
        try:
            if self._module is None:
                self._read(Scope("__main__", "", script))
            elif self._own_module(self._module, main=True).submodule_search_locations is not None:
                self._own_module(f"{self._module}.__main__", main=True)
        except Unknown as stop:
            if stop.args:
                raise Unsafe(f"importing {stop} raises ImportError") from stop
        self.safe_imports = 0

    def _read(self, scope: Scope) -> None:
        if reader.current.find(scope.path) is None:
            self.files[scope.path] = stamp(scope.path)
        with unknown_on_error():
            body = parse(scope.path).body
        self._block(body, scope)

    def _block(self, body: list[ast.stmt], scope: Scope) -> None:
        for node in body:
            self._statement(node, scope)

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                self._import(alias.name, [], scope, node.lineno)
                top = alias.name.partition(".")[0]
                scope.bind_import(alias.asname or top, alias.name if alias.asname else top)
        elif isinstance(node, ast.ImportFrom):
            with unknown_on_error():
                module = resolve_name("." * node.level + (node.module or ""), scope.package)
            self._import(module, [alias.name for alias in node.names], scope, node.lineno)
            for alias in node.names:
                scope.bind_import(alias.asname or alias.name, f"{module}.{alias.name}")
        elif isinstance(node, ast.Try):
            self._try(node, scope)
        elif isinstance(node, ast.If) and not _is_inert(node, scope):
            self._block(node.body if scope.value(node.test) else node.orelse, scope)
        elif not self._settings.apply(node, scope):
            if not _is_inert(node, scope):
                raise Unknown
            _bind_names(node, scope)

    def _try(self, node: ast.Try, scope: Scope) -> None:
        try:
            self._block(node.body, scope)
        except _Missing:
            caught = ("ImportError", "ModuleNotFoundError", "Exception", "BaseException")
            for handler in node.handlers:
                if handler.type is None or any(x in ast.unparse(handler.type) for x in caught):
                    self._block(handler.body + node.finalbody, scope)
                    return
            raise
        self._block(node.orelse + node.finalbody, scope)

    def _import(self, module: str, names: list[str], scope: Scope, line: int) -> None:
        top = module.partition(".")[0]
        is_entry_package = self._module is not None and top == self._module.partition(".")[0]
        if top in self._settings.loaded and top not in sys.builtin_module_names:
            PathFinder.find_spec(top)  # as the script would, had hpd not imported it
        elif top not in sys.modules:
            spec = self._own.get(top) or module_origins.find(top)
            if spec is None:
                raise _Missing
            if is_entry_package or not module_origins.is_library(spec):
                inside = self._own_module(module).submodule_search_locations
                for name in names:
                    if inside is not None and module_origins.find(f"{module}.{name}", list(inside)):
                        self._own_module(f"{module}.{name}")
                return
        if self._imports == self._limit:
            raise Unknown
        # The real statement, since lazy packages import only once a name is asked for, and as if
        # from the real line, which decides whether a DeprecationWarning is shown.
        text = f"from {module} import {', '.join(names)}" if names else f"import {module}"
        code = compile("\n" * (line - 1) + text, scope.path, "exec", dont_inherit=True)
        self.named += [module, *(f"{module}.{name}" for name in names)]
        began = time.monotonic()
        try:
            with module_origins.libraries_only():
                exec(code, {"__name__": scope.name, "__file__": scope.path})
        except ImportError as error:
            raise _Missing(module) from error
        except (Exception, SystemExit) as error:
            # Half a library is loaded now. A trial that imports it afresh shows the real error.
            raise Unsafe(f"importing {module} raises {type(error).__name__}") from error
        finally:
            self._imports += 1
            self._seconds += time.monotonic() - began
            self._check()
        if self._seconds >= _WORTH_KEEPING:
            self.safe_imports = self._imports

    def _own_module(self, name: str, main: bool = False) -> ModuleSpec:
        if name in self._own and not main:
            return self._own[name]
        parent = name.rpartition(".")[0]
        inside = list(self._own_module(parent).submodule_search_locations or []) if parent else None
        with unknown_on_error():  # a nested namespace package wants its parent imported
            spec = module_origins.find(name, inside)
        if spec is None:
            raise Unknown
        self._own[name] = spec
        is_package = spec.submodule_search_locations is not None
        if spec.has_location:
            runs_as = "__main__" if main and not is_package else name
            self._read(Scope(runs_as, name if is_package else parent, str(spec.origin)))
        return spec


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
