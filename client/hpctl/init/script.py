"""Parses a script, together with the definitions that it uses from the modules beside it."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from hpctl.studyfile.script_parsing import parse_script
from hpd.protocol.errors import Refusal
from hpd.trial.python_syntax import imported_by

_N = TypeVar("_N", bound=ast.AST)
_MAX_MODULES = 50
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Script:
    def __init__(self, path: str) -> None:
        self.path = path
        self._nodes = _in_order(parse_script(Path(path)))
        self._add_modules(Path(path).parent)
        self._assigned: dict[str, list[ast.expr]] = {}
        for target, value in self.assignments():
            self._assigned.setdefault(target, []).append(value)

    def all(self, kind: type[_N]) -> list[_N]:
        return [node for node in self._nodes if isinstance(node, kind)]

    def calls(self, *names: str) -> list[ast.Call]:
        return [call for call in self.all(ast.Call) if last_name(call.func) in names]

    def imports(self, package: str) -> bool:
        return any(name.partition(".")[0] == package for name in _imported(self._nodes))

    def mentions(self, name: str) -> bool:
        return any(last_name(node) == name for node in self._nodes)

    def assignments(self) -> Iterator[tuple[str, ast.expr]]:
        for node in self._nodes:
            if isinstance(node, ast.Assign):
                yield from ((dotted(target), node.value) for target in node.targets)
            elif isinstance(node, ast.AnnAssign) and node.value:
                yield dotted(node.target), node.value
            elif isinstance(node, ast.withitem) and node.optional_vars:
                yield dotted(node.optional_vars), node.context_expr

    def resolve(self, node: ast.expr | None) -> ast.expr | None:
        """What a name stands for, if it is assigned only once."""
        values = self._assigned.get(dotted(node), []) if isinstance(node, ast.Name) else []
        return values[0] if len(values) == 1 else node

    def literal(self, node: ast.expr | None) -> Any:
        """The value of a literal, or None if only running the script would give it."""
        try:
            return ast.literal_eval(self.resolve(node) or "None")
        except (ValueError, TypeError, RecursionError):
            return None

    def entries(self, node: ast.expr | None) -> dict[str, ast.expr]:
        """The keys and values of `{"a": 1}` or `dict(a=1)`."""
        match self.resolve(node):
            case ast.Dict(keys, values):
                pairs = zip(map(self.literal, keys), values, strict=True)
                return {key: value for key, value in pairs if isinstance(key, str)}
            case ast.Call(func) as call if last_name(func) in ("dict", "SimpleNamespace"):
                return keywords(call)
        return {}

    def _add_modules(self, folder: Path) -> None:
        """A module's own `main` may have other options, so only what is named is taken in."""
        seen = {Path(self.path)}
        unused: list[ast.stmt] = []
        while True:
            known = len(self._nodes)
            for name in _imported(self._nodes):
                base = folder.joinpath(*name.split("."))
                for path in (base.parent / f"{base.name}.py", base / "__init__.py"):
                    if path not in seen and len(seen) < _MAX_MODULES and path.is_file():
                        seen.add(path)
                        unused += _statements(path)
            named = {last_name(node) for node in self._nodes}
            named -= {node.name for node in self._nodes if isinstance(node, _DEFINITIONS)}
            for statement in list(unused):
                if not isinstance(statement, _DEFINITIONS) or statement.name in named:
                    unused.remove(statement)
                    self._nodes += _in_order(statement)
            if len(self._nodes) == known:
                return


def last_name(node: ast.AST | None) -> str:
    """Gives `c` for `a.b.c`."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def dotted(node: ast.AST | None) -> str:
    """Gives `a.b().c` for `a.b(x).c`, and "" for an expression of another kind."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return f"{dotted(node.func)}()" if isinstance(node, ast.Call) else last_name(node)


def keywords(call: ast.Call) -> dict[str, ast.expr]:
    return {each.arg: each.value for each in call.keywords if each.arg}


def _in_order(tree: ast.AST) -> list[ast.AST]:
    return sorted(
        ast.walk(tree), key=lambda x: (getattr(x, "lineno", 0), getattr(x, "col_offset", 0))
    )


def _imported(nodes: list[ast.AST]) -> list[str]:
    return [name for node in nodes for name in imported_by(node) if not name.startswith(".")]


def _statements(path: Path) -> list[ast.stmt]:
    try:
        body = parse_script(path).body
    except Refusal:
        return []
    return [x for x in body if not (isinstance(x, ast.If) and "__main__" in ast.dump(x.test))]
