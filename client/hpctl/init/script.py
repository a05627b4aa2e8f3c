"""Parses a script, together with the definitions that it uses from its project's modules."""

import ast
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import Any, TypeVar

from hpctl.studyfile.script_parsing import find_module, import_roots, parse_script
from hpd.protocol.errors import Refusal
from hpd.trial.python_syntax import imported_by

_N = TypeVar("_N", bound=ast.AST)
_MAX_MODULES = 200
_MAX_TEXTS = 20
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Script:
    def __init__(self, path: Path | None, classes: Iterable[str] = ()) -> None:
        """`classes` are the dotted names of those that a config has it make."""
        self._nodes = _in_order(parse_script(path)) if path else []
        self._add_modules(path, list(classes))
        self._assigned: dict[str, list[ast.expr]] = {}
        for target, value in self.assignments():
            self._assigned.setdefault(target, []).append(value)

    def all(self, kind: type[_N]) -> list[_N]:
        return [node for node in self._nodes if isinstance(node, kind)]

    def calls(self, *names: str) -> list[ast.Call]:
        return [call for call in self.all(ast.Call) if last_name(call.func) in names]

    def imports(self, package: str) -> bool:
        return any(
            x.partition(".")[0] == package for node in self._nodes for x in imported_by(node)
        )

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

    def literal(self, node: ast.expr | None, computed: object = None) -> Any:
        """The value of a literal, or `computed` if only running the script would give it."""
        try:
            return ast.literal_eval(self.resolve(node) or "None")
        except (ValueError, TypeError, RecursionError):
            return computed

    def entries(self, node: ast.expr | None) -> dict[str, ast.expr]:
        """The keys and values of `{"a": 1}` or `dict(a=1)`."""
        match self.resolve(node):
            case ast.Dict(keys, values):
                pairs = zip(map(self.literal, keys), values, strict=True)
                return {key: value for key, value in pairs if isinstance(key, str)}
            case ast.Call(func) as call if last_name(func) in ("dict", "SimpleNamespace"):
                return keywords(call)
        return {}

    def texts(self, node: ast.expr | None) -> list[str]:
        """What a string may be: `f"{stage}_loss"` gives `val_loss` if `stage` is ever "val"."""
        match self.resolve(node):
            case ast.Constant(str(text)):
                return [text]
            case ast.Name(name) | ast.Attribute(_, name):
                return self._bound.get(name, [])
            case ast.JoinedStr(parts):
                parts = [x.value if isinstance(x, ast.FormattedValue) else x for x in parts]
            case ast.BinOp(left, ast.Add(), right):
                parts = [left, right]
            case _:
                return []
        each = [self._bound.get(last_name(x)) or [self.literal(x)] for x in parts]
        whole = islice(product(*each), _MAX_TEXTS)
        return ["".join(x) for x in whole if all(isinstance(part, str) for part in x)]

    @cached_property
    def _bound(self) -> dict[str, list[str]]:
        """The strings that each name is given anywhere, as an argument or by a loop."""
        pairs: list[tuple[str, ast.expr]] = []
        positional: dict[str, list[str]] = {}
        for function in self.all(ast.FunctionDef):
            names = [x.arg for x in function.args.args if x.arg != "self"]
            positional[function.name] = names
            pairs += zip(names[::-1], function.args.defaults[::-1], strict=False)
        for call in self.calls(*positional):
            pairs += zip(positional[last_name(call.func)], call.args, strict=False)
            pairs += keywords(call).items()
        for loop in self.all(ast.For):
            pairs += [
                (dotted(loop.target), x) for x in getattr(self.resolve(loop.iter), "elts", [])
            ]
        bound: dict[str, list[str]] = {}
        for name, value in pairs:
            if name and isinstance(value, ast.Constant) and isinstance(value.value, str):
                bound.setdefault(name, []).append(value.value)
        return bound

    def _add_modules(self, path: Path | None, classes: list[str]) -> None:
        """A module's own `main` may have other options, so only what is named is taken in."""
        folder = path.parent if path else Path()
        roots = [folder, *import_roots()]
        seen = {path.resolve()} if path else set()
        modules = [*_modules(self._nodes, folder, roots)]
        modules += filter(None, (find_module(x.rpartition(".")[0], roots) for x in classes))
        named = {name.rpartition(".")[2] for name in classes}
        unused: list[tuple[ast.stmt, Path]] = []
        while True:
            for module in modules:
                if module.resolve() not in seen and len(seen) < _MAX_MODULES:
                    seen.add(module.resolve())
                    unused += [(x, module.parent) for x in _statements(module)]
            named |= {last_name(node) for node in self._nodes}
            named |= {x.name for x in self.all(ast.alias) if x.asname in named}
            named -= {
                x.name for x in self._nodes if isinstance(x, _DEFINITIONS) and not x.col_offset
            }
            used = [x for x in unused if not isinstance(x[0], _DEFINITIONS) or x[0].name in named]
            if not used:
                return
            modules, unused = (
                [],
                [x for x in unused if isinstance(x[0], _DEFINITIONS) and x[0].name not in named],
            )
            for statement, folder in used:
                nodes = _in_order(statement)
                self._nodes += nodes
                modules += _modules(nodes, folder, roots)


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


def _modules(nodes: list[ast.AST], folder: Path, roots: list[Path]) -> Iterator[Path]:
    """The project's files that are imported by these nodes, of a file in `folder`."""
    for node in nodes:
        level = node.level if isinstance(node, ast.ImportFrom) else 0
        among = [folder.joinpath(*[".."] * (level - 1))] if level else roots
        yield from filter(None, (find_module(name, among) for name in imported_by(node)))


def _statements(path: Path) -> list[ast.stmt]:
    try:
        body = parse_script(path).body
    except Refusal:
        return []
    return [x for x in body if not (isinstance(x, ast.If) and "__main__" in ast.dump(x.test))]
