"""Tells the user which imports every trial has to repeat, and what to move."""

from __future__ import annotations

import ast
import contextlib
import sys
import warnings

from hpd.trial import snapshot
from hpd.trial.forkserver import module_origins

#: Worth a word even inside a function, where an import of any other library may never run.
_SLOW = {"jax", "keras", "lightning", "pytorch_lightning", "tensorflow", "torch", "transformers"}
_MOST_FILES = 200


def advise(entry: str, obstacle: str | None) -> str | None:
    """`obstacle` is why the template stopped, if it did."""
    missed = ", ".join(_missed_libraries(entry))
    if not missed:
        return None
    why = obstacle or "that happens inside a function"
    return (
        f"Each trial imports {missed} by itself, because {why}. "
        "Trials start faster if slow imports come first in the script."
    )


def parse(path: str) -> ast.Module:
    source = snapshot.source(path)
    if source is None:
        with open(path, "rb") as file:
            source = file.read()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the trial will show them
        return ast.parse(source)


def imported_by(node: ast.AST) -> list[str]:
    """The names that may be modules. Those of a relative import begin with a dot."""
    if isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        return [module, *(f"{module}.{x.name}" for x in node.names)]
    return [x.name for x in node.names] if isinstance(node, ast.Import) else []


def _missed_libraries(entry: str) -> list[str]:
    missed: dict[str, None] = {}
    files = [entry]
    for path in files:  # grows as it is walked
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError, KeyError):
            tree = parse(path)
            for node in ast.walk(tree):
                for name in imported_by(node):
                    top = name.partition(".")[0]
                    spec = module_origins.find(top) if top and top not in sys.modules else None
                    if spec is None or module_origins.is_standard(spec):
                        continue
                    if not module_origins.is_library(spec):
                        files += [x for x in _own_files(name) if x not in files]
                        del files[_MOST_FILES:]
                    elif top in _SLOW or node in tree.body:
                        missed[top] = None
    return list(missed)


def _own_files(name: str) -> list[str]:
    found, inside, parts = [], None, name.split(".")
    for count in range(1, len(parts) + 1):
        spec = module_origins.find(".".join(parts[:count]), inside)
        if spec is not None and spec.has_location:
            found.append(str(spec.origin))
        if spec is None or spec.submodule_search_locations is None:
            break
        inside = list(spec.submodule_search_locations)
    return found
