"""Reads the user's code for ways in which a parameter could arrive later, or out of hpd's sight.

It is asked only about a parameter that is already in doubt, and can only lessen that doubt.
"""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from hpd.trial.forkserver import module_origins
from hpd.trial.python_syntax import imported_by, parse

#: Names that stand for reading the command line without argparse or click.
_OTHER_PARSERS = {
    *("fire", "absl", "docopt", "sacred", "optparse", "tyro", "cyclopts", "clize", "chz"),
    *("hydra", "from_cli", "jsonargparse", "LightningCLI", "FLAGS", "orig_argv"),
}
#: Libraries that never parse the command line of their own accord.
_PLAIN_LIBRARIES = {
    *("numpy", "scipy", "pandas", "sklearn", "xgboost", "lightgbm", "matplotlib", "tqdm", "yaml"),
    *("torch", "torchvision", "transformers", "datasets", "wandb", "hpd"),
}
_PROCESS_STARTERS = {"subprocess", "system", "popen", "execv", "execvp", "Process", "spawn"}
_PARSE = re.compile(r"parse_(known_)?(intermixed_)?args(_into_dataclasses)?")
_SHOWING = {"print", "debug", "info", "warning", "warn", "len"}


def is_own(names: Mapping[str, Any]) -> bool:
    """Given a module's globals. The program itself counts, wherever it is installed."""
    if names.get("__name__") in ("__main__", "__mp_main__"):
        return True
    spec = names.get("__spec__")
    return spec is not None and spec.name != "sitecustomize" and not module_origins.is_library(spec)


class OwnCode:
    def __init__(self, trees: list[ast.Module], stems: set[str], texts: list[str]) -> None:
        """`stems` name the user's modules, and `texts` are shell scripts that those name."""
        nodes = [node for tree in trees for node in ast.walk(tree)]
        attributes = [x for x in nodes if isinstance(x, ast.Attribute)]
        imported = {name for node in nodes for name in imported_by(node)}
        names = {x.attr for x in attributes} | {y for x in imported for y in x.split(".")}
        strings = {x.value for x in nodes if isinstance(x, ast.Constant) and type(x.value) is str}
        self._fields = {_name(x.target) for x in nodes if isinstance(x, ast.AnnAssign)}
        libraries = {x.partition(".")[0] for x in imported} - stems - {""}
        updated = {x.value for x in attributes if x.attr in ("update", "setdefaults")}
        updated |= {x.value for x in attributes if isinstance(x.ctx, ast.Store)}

        self.reads_all_parameters = (
            any("HPD_PARAMS" in x or "WANDB_SWEEP_PARAM_PATH" in x for x in [*strings, *texts])
            or "hpd.params" in {*imported, *(f"{_name(x.value)}.{x.attr}" for x in attributes)}
            or ("wandb" in libraries and "_items" in names)
        )
        self.reads_arguments_itself = not names.isdisjoint(_OTHER_PARSERS) or any(
            _name(node) == "argv" for tree in trees for node in _uses(tree)
        )
        self.starts_processes = not names.isdisjoint(_PROCESS_STARTERS)
        self.parses = sum(bool(_PARSE.fullmatch(x.attr)) for x in attributes)
        loaders = {"import_module", "run_module", "__import__", "exec"}
        self._imports_by_name = not loaders.isdisjoint(map(_name, nodes))
        self.is_self_contained = not self._imports_by_name and libraries <= {
            *_PLAIN_LIBRARIES,
            *getattr(sys, "stdlib_module_names", ()),
            *filter(_is_standard, libraries),
        }
        owners = [_name(x.value) for x in attributes if x.attr == "config" and x not in updated]
        of_a_run = "^(?!.*(args|model))" if "wandb" in libraries else "wandb|run|experiment|tracker"
        self.has_config = "wandb.config" in imported or any(re.search(of_a_run, x) for x in owners)
        self._keys = {*names, *strings, *self._fields}
        self._options = {x.lstrip("-") for x in strings if x.startswith("-")}
        self._patterns = [y for x in nodes if (y := _pattern(x))]

    def may_look_up(self, name: str, reads_config: bool) -> bool:
        """Whether some configuration could read it from `wandb.config`."""
        keys = {name, name.partition(".")[0]} if self.has_config or reads_config else set()
        return any(key in self._keys or self._may_compute(key) for key in keys)

    def may_declare(self, field: str, name: str) -> bool:
        """Whether some configuration could have a parser with such an option, or such a field."""
        is_written = name in self._options or field in self._fields
        return is_written or self._may_compute(f"--{name}")

    def _may_compute(self, text: str) -> bool:
        return self._imports_by_name or any(re.fullmatch(x, text) for x in self._patterns)


def read() -> OwnCode:
    """The user's modules that have been loaded, and the files that those import or name."""
    found = [getattr(x, "__dict__", {}) for x in list(sys.modules.values())]
    paths = {str(x.get("__file__")) for x in found if x.get("__file__") and is_own(x)}
    main = vars(sys.modules["__main__"])
    paths.add(main.get("__file__") or main["__loader__"].path)  # the first is gone at exit
    return _read(frozenset(x for x in paths if not x.endswith(".so")))


@functools.lru_cache(maxsize=1)
def _read(paths: frozenset[str]) -> OwnCode:
    trees, texts, waiting = {}, [], [os.path.abspath(x) for x in paths]
    stems: set[str] = set()
    while waiting:
        path = waiting.pop()
        if path in trees:
            continue
        trees[path] = parse(path)
        for node in ast.walk(trees[path]):
            named = [node.value] if isinstance(node, ast.Constant) else []
            files = [y for x in named if type(x) is str for y in re.findall(r"\S+\.(?:py|sh)\b", x)]
            modules = [x.strip(".").replace(".", "/") for x in imported_by(node)]
            for name in [*files, *(x + y for x in modules for y in (".py", "/__init__.py"))]:
                places = (os.path.dirname(path), sys.path[0], "")
                for file in {os.path.abspath(os.path.join(x, name)) for x in places}:
                    if file.endswith(".sh") and os.path.isfile(file):
                        with open(file, errors="replace") as script:
                            texts.append(script.read())
                    elif os.path.isfile(file):
                        waiting.append(file)
                        stems.add(re.split("[./]", name)[0])
    return OwnCode(list(trees.values()), stems, texts)


def discards_leftovers(caller: FrameType) -> bool:
    """Whether the line that it is at keeps only the first result of a parse, or keeps the last
    under a name that nothing uses."""
    tree = parse(caller.f_code.co_filename)
    used = {node.id for node in _uses(tree) if isinstance(node, ast.Name)}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Assign, ast.Subscript)) and isinstance(node.value, ast.Call):
            if not node.lineno <= caller.f_lineno <= (node.end_lineno or 0):
                continue
            if isinstance(node, ast.Subscript):
                return _is_first(node)
            last = getattr(node.targets[0], "elts", [None])[-1]
            return isinstance(last, ast.Name) and last.id not in used
    return False


def _uses(node: ast.AST) -> Iterator[ast.AST]:
    """The names and attributes whose content the code works with. It does not by showing one,
    asking whether it is empty, taking the program's name, or handing it to a parser."""
    if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load):
        yield node
    children = list(ast.iter_child_nodes(node))
    is_shown = isinstance(node, ast.Call) and _name(node) in _SHOWING
    if is_shown and all(map(_only_shows, ast.walk(node))):
        return
    if isinstance(node, ast.Call) and (_PARSE.fullmatch(x := _name(node.func)) or x == "main"):
        children = [x for x in children if "argv" not in (_name(x), _name(getattr(x, "value", x)))]
    elif isinstance(node, ast.Subscript) and _is_first(node) and _name(node.value) == "argv":
        return
    elif isinstance(node, ast.If) and isinstance(node.test, ast.Name):
        children.remove(node.test)
    for child in children:
        yield from _uses(child)


def _only_shows(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return _name(node) in (*_SHOWING, "join")
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Slice)
    return not isinstance(node, ast.comprehension)


def _is_first(node: ast.Subscript) -> bool:
    return isinstance(node.slice, ast.Constant) and node.slice.value == 0


def _name(node: object) -> str:
    if isinstance(node, ast.Call):
        return _name(node.func)
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _pattern(node: ast.AST) -> str | None:
    """What a key or an option could be, if the code computes one here."""
    if isinstance(node, ast.Subscript) and re.search("config|cfg", _name(node.value)):
        key = node.slice
    elif isinstance(node, ast.Call) and _name(node.func) in ("get", "getattr", "add_argument"):
        key = [*node.args, node, node][_name(node.func) == "getattr"]
    else:
        return None
    if isinstance(key, ast.JoinedStr):
        parts = [x.value if isinstance(x, ast.Constant) else None for x in key.values]
        return "".join(".+" if x is None else re.escape(str(x)) for x in parts)
    return ".+" if isinstance(key, ast.BinOp) else None


def _is_standard(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec is not None and module_origins.is_standard(spec)
