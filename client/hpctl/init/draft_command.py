"""Works out a draft's command: what the user gave, the trial's folder, and the parameters."""

import ast
import re
from collections.abc import Iterator
from pathlib import PurePath

from hpctl.init.invocation import Invocation
from hpctl.init.options import Option
from hpctl.init.ranges import words_of
from hpctl.init.script import Script, dotted, keywords, last_name
from hpd.protocol.command import escape
from hpd.protocol.errors import Refusal

_FOLDER = re.compile(r"(out|output|save|results?|checkpoint|ckpt|log|work|run)_?(dir|folder)")
_OUTPUT = re.compile(r"(out|output|save)(_?path)?")
_SAVERS = ("save", "save_pretrained", "save_model", "save_weights", "dump", "save_file")
_LOADERS = ("load", "from_pretrained", "load_model", "load_weights", "load_file")


class Command:
    def __init__(
        self, invocation: Invocation, script: Script, options: list[Option], config: str | None
    ) -> None:
        self._invocation, self._config = invocation, config
        self._given = given = invocation.given
        self._subcommand = _subcommand(options, given)
        options = [x for x in options if x.subcommand in (None, self._subcommand)]
        unset = [x for x in options if x.flag and not self._has(*x.spellings)]
        #: The options that the user has given.
        self.fixed = [x for x in options if x.flag and x not in unset]
        positional = [x for x in options if not x.flag]
        # A script that takes a config file may take nothing beside it.
        places = [(x, None if config else _per_trial_path(script, x)) for x in unset]
        self._outputs = [(x, place) for x, place in places if place]
        #: The options that the draft may set.
        self.free = [x for x, place in places if not place]
        self._missing = [x for x in positional if x.is_required][self._count_positionals(options) :]

    def check(self, searched: list[Option]) -> None:
        """Refuses a draft that lacks a required argument, since all of its trials would fail."""
        flags = {x.flag for x in searched}
        missing = [x for x in self.free if x.is_required and x.flag not in flags] + self._missing
        if not missing:
            return
        blanks = [f"{x.flag or ''} {words_of(x.name).upper()}".strip() for x in missing]
        again = self._invocation.init_command()
        names = ", ".join(x.flag or x.name for x in missing)
        raise Refusal(
            f"{self._invocation.target} needs {names}, which only "
            f"you can know. Give {'it' if len(missing) == 1 else 'them'} after two dashes:\n"
            f"  {again} {' '.join(blanks)}"
        )

    def takes_any_option(self, searched: list[Option]) -> bool:
        """Whether parameters can simply be appended to the command as `--name=value`."""
        fits = (x.flag == f"--{x.name}" and x.subcommand == self._subcommand for x in searched)
        return "--" not in self._given and all(fits)

    def words(self, placed: list[Option], wanted: list[str]) -> list[str]:
        """`wanted` are options to add, unless the user has given them."""
        given = list(map(self._word, self._given))
        at = given.index(self._subcommand) if self._subcommand in given else None
        before, after = ([], given) if at is None else (given[:at], given[at + 1 :])
        added: dict[str | None, list[str]] = {None: [], self._subcommand: []}
        for option, place in self._outputs:
            added[option.subcommand] += [str(option.flag), place]
        for option in placed:
            added[option.subcommand] += placement(option)
        wanted = [x for x in wanted if not self._has(x.partition("=")[0])]
        words = [*map(escape, self._invocation.head), *before, *added[None], *wanted]
        if self._subcommand:
            words += [escape(self._subcommand), *added[self._subcommand]]
        return [*words, *after]

    def word_after(self, option: Option) -> str | None:
        """The word of the command before which the option must stand."""
        if option.subcommand != self._subcommand:
            return self._subcommand
        return "--" if "--" in self._given else None

    def _word(self, word: str) -> str:
        start, equals, value = word.rpartition("=")
        return escape(start + equals) + "${config}" if value == self._config else escape(word)

    def _has(self, *flags: str) -> bool:
        return any(word.partition("=")[0] in flags for word in self._given)

    def _count_positionals(self, options: list[Option]) -> int:
        """How many of the given words are not an option or its value."""
        switches = {word for x in options if x.kind == "switch" for word in x.spellings}
        return sum(
            not word.startswith("-")
            and word != self._subcommand
            and (not previous.startswith("-") or "=" in previous or previous in switches)
            for previous, word in zip(["", *self._given], self._given, strict=False)
        )


def placement(option: Option) -> list[str]:
    """The words that pass the option its parameter's value."""
    flag, macro = option.flag, f"${{{option.name}}}"
    return [] if not flag else [f"{flag}={macro}"] if flag.startswith("--") else [flag, macro]


def _subcommand(options: list[Option], given: list[str]) -> str | None:
    names = [option.subcommand for option in options if option.subcommand]
    likely = [name for name in names if re.search("train|fit|tune", name)]
    return next(iter([word for word in given if word in names] + likely + names), None)


def _per_trial_path(script: Script, option: Option) -> str | None:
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
