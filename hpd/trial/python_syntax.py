"""Reads Python code as trials run it, without running it."""

from __future__ import annotations

import ast
import warnings

from hpd.trial.snapshot import reader


def parse(path: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # running the code shows them
        return ast.parse(reader.current.source(path))


def imported_by(node: ast.AST) -> list[str]:
    """The names that may be modules. Those of a relative import begin with a dot."""
    if isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        return [module, *(f"{module}.{x.name}" for x in node.names)]
    return [x.name for x in node.names] if isinstance(node, ast.Import) else []
