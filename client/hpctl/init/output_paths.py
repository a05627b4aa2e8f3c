"""Finds where a script saves, so that the draft can send that to the trial's folder."""

import ast
import re
from collections.abc import Iterator
from pathlib import PurePath

from hpctl.init.options import Option
from hpctl.init.ranges import words_of
from hpctl.init.script import Script, dotted, keywords, last_name

_FOLDER = re.compile(r"(out|output|save|results?|checkpoint|ckpt|log|work|run)_?(dir|folder)")
_OUTPUT = re.compile(r"(out|output|save)(_?path)?")
_SAVERS = ("save", "save_pretrained", "save_model", "save_weights", "dump", "save_file")
_LOADERS = ("load", "from_pretrained", "load_model", "load_weights", "load_file")


def per_trial_path(script: Script, option: Option) -> str | None:
    """The value that keeps each trial's output apart, if the option is surely for output."""
    name, default = words_of(option.name), option.default
    if _FOLDER.fullmatch(name):
        return "${trial_dir}"
    if option.kind != "text":
        return None
    is_output, written = _OUTPUT.fullmatch(name), list(_paths(script, written=True))
    if name in map(last_name, written):
        if is_output or name not in map(last_name, _paths(script, written=False)):
            file = PurePath(default).name if isinstance(default, str) else ""
            return "${trial_dir}/" + (file if re.fullmatch(r"\w[\w.-]*", file) else name)
    elif is_output and name in (_folder_of(path) for path in written):
        return "${trial_dir}"
    return None


def _paths(script: Script, written: bool) -> Iterator[ast.expr]:
    for call in script.calls(*(_SAVERS if written else _LOADERS), "open"):
        name, given = dotted(call.func), call.args
        if name == "open":
            mode = script.literal(given[1] if len(given) > 1 else keywords(call).get("mode"))
            yield from given[:1] if ("w" in str(mode)) == written else ()
        elif name in ("torch.save", "joblib.dump") or last_name(call.func) == "save_file":
            yield from given[1:2]
        elif not written or ("." in name and last_name(call.func) not in ("open", "dump")):
            yield from given[:1]


def _folder_of(path: ast.expr) -> str:
    """Gives `out` for `os.path.join(args.out, "a")`, `Path(out) / "a"` or `f"{out}/a"`."""
    match path:
        case ast.Call(func, [first, *_]) if last_name(func) in ("join", "Path"):
            return _folder_of(first)
        case ast.BinOp(first, ast.Div()):
            return _folder_of(first)
        case ast.JoinedStr([ast.FormattedValue(first), ast.Constant(str(rest)), *_]):
            return last_name(first) if rest.startswith("/") else ""
    return last_name(path)
