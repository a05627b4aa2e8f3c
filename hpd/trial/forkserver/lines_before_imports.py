"""Carries out, in the template, a script's lines that set things up for its imports.

Each trial runs those lines again, so variables and `sys.path` entries are taken back afterwards.
"""

from __future__ import annotations

import ast
import os
import sys
import warnings
from collections.abc import Collection
from typing import Any

from hpd.trial.forkserver import Unsafe, module_origins
from hpd.trial.forkserver.static_evaluation import Scope, Unknown, unknown_on_error


class Settings:
    def __init__(self, loaded: Collection[str]) -> None:
        """`loaded` names the modules that hpd has imported, and plain Python would not have."""
        self.loaded = loaded
        self._variables: dict[str, tuple[str | None, str]] = {}  # before, and as set
        self._path_entries: list[str] = []
        self._filter_calls = {"filterwarnings": 0, "simplefilter": 0}

    def apply(self, node: ast.stmt, scope: Scope) -> bool:
        """Says whether it was such a line. Raises Unknown if its values aren't known."""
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
        call = node.value
        owner, _, function = (scope.dotted(call.func) or "").rpartition(".")
        if (owner, function) == ("os.environ", "setdefault") and len(call.args) == 2:
            name, value = map(scope.value, call.args)
            self._set(name, os.environ.get(str(name), value))
        elif (owner, function) == ("os.environ", "update"):
            self._update(call, scope)
        elif owner == "sys.path" and function in ("insert", "append"):
            arguments = [scope.value(argument) for argument in call.args]
            if function == "append":
                arguments.insert(0, len(sys.path))
            if [type(argument) for argument in arguments] != [int, str]:
                raise Unknown
            self.add_to_path(*arguments)
        elif owner == "warnings" and function in self._filter_calls:
            self._filter(function, call, scope)
        else:
            return False
        return True

    def add_to_path(self, position: int, entry: str) -> None:
        entry = (entry + " ")[:-1]  # an object of its own, to be told from an equal entry
        sys.path.insert(position, entry)
        self._path_entries.append(entry)
        module_origins.check_nothing_is_shadowed(self.loaded)

    def undo(self) -> None:
        for name, (before, value) in self._variables.items():
            if os.environ.get(name) != value:
                raise Unsafe(f"a library changes {name} after the script has set it")
            if before is None:
                del os.environ[name]
            else:
                os.environ[name] = before
        for entry in self._path_entries:
            equal = [at for at, other in enumerate(sys.path) if other == entry]
            same = [at for at in equal if sys.path[at] is entry]
            if equal:
                del sys.path[(same or equal)[0]]

    def skip_filters(self) -> None:
        """In a trial, which has them already."""
        for function, count in self._filter_calls.items():
            if count:
                _skip_calls(function, count)

    def _update(self, call: ast.Call, scope: Scope) -> None:
        for given in call.args:
            if not isinstance(given, ast.Dict):
                raise Unknown
            for key, item in zip(given.keys, given.values):
                self._set(scope.value(key), scope.value(item))
        for keyword in call.keywords:
            self._set(keyword.arg, scope.value(keyword.value))

    @unknown_on_error()
    def _set(self, name: Any, value: Any) -> None:
        before = self._variables.get(name, (os.environ.get(name),))[0]
        os.environ[name] = value
        self._variables[name] = (before, value)

    @unknown_on_error()
    def _filter(self, function: str, call: ast.Call, scope: Scope) -> None:
        arguments = [scope.value(argument) for argument in call.args]
        keywords = {str(keyword.arg): scope.value(keyword.value) for keyword in call.keywords}
        getattr(warnings, function)(*arguments, **keywords)
        self._filter_calls[function] += 1


def _skip_calls(function: str, count: int) -> None:
    """Adding a filter again would move it ahead of those that later imports have added."""
    original = getattr(warnings, function)

    def skip(*arguments: Any, **keywords: Any) -> None:
        nonlocal count
        count -= 1
        if count < 0:  # through `from warnings import ...`
            original(*arguments, **keywords)
        elif count == 0:
            setattr(warnings, function, original)

    setattr(warnings, function, skip)
