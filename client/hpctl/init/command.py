"""Works out a draft's command: what the user gave, the trial's folder, and the parameters."""

import re
import shlex

from hpctl.init.metric import trainer_arguments
from hpctl.init.options import Option
from hpctl.init.output_paths import per_trial_path
from hpctl.init.ranges import words_of
from hpctl.init.script import Script
from hpctl.studyfile.python_script import interpreter
from hpd.protocol.command import escape
from hpd.protocol.errors import Refusal


class Command:
    def __init__(self, script: Script, options: list[Option], given: list[str]) -> None:
        self._script, self._given = script, given
        self._subcommand = _subcommand(options, given)
        options = [x for x in options if x.subcommand in (None, self._subcommand)]
        unset = [x for x in options if x.flag and not self._has(*x.spellings)]
        positional = [x for x in options if not x.flag]
        places = [(x, per_trial_path(script, x)) for x in unset]
        self._outputs = [(x, place) for x, place in places if place]
        #: The options that the draft may set.
        self.free = [x for x, place in places if not place]
        self._missing = [x for x in positional if x.is_required][self._count_positionals(options) :]

    def check(self, searched: list[Option]) -> None:
        """Refuses a draft that lacks a required argument, since all of its trials would fail."""
        missing = [x for x in self.free if x.is_required and x not in searched] + self._missing
        if not missing:
            return
        blanks = [f"{x.flag or ''} {words_of(x.name).upper()}".strip() for x in missing]
        again = shlex.join(["hpctl", "init", self._script.path, "--", *self._given])
        raise Refusal(
            f"{self._script.path} needs {', '.join(x.flag or x.name for x in missing)}, which only "
            f"you can know. Give {'it' if len(missing) == 1 else 'them'} after two dashes:\n"
            f"  {again} {' '.join(blanks)}"
        )

    def takes_any_option(self, searched: list[Option]) -> bool:
        """Whether parameters can simply be appended to the command as `--name=value`."""
        return "--" not in self._given and all(
            x.flag == f"--{x.name}" and x.subcommand == self._subcommand for x in searched
        )

    def words(self, placed: list[Option]) -> list[str]:
        given = [escape(word) for word in self._given]
        at = given.index(self._subcommand) if self._subcommand in given else None
        before, after = ([], given) if at is None else (given[:at], given[at + 1 :])
        added: dict[str | None, list[str]] = {None: [], self._subcommand: []}
        for option, place in self._outputs:
            added[option.subcommand] += [str(option.flag), place]
        for option in placed:
            if option.flag:
                joint = "=" if option.flag.startswith("--") else " "
                added[option.subcommand] += f"{option.flag}{joint}${{{option.name}}}".split(" ")
        wanted = [x for x in trainer_arguments(self._script) if not self._has(x.partition("=")[0])]
        path = self._script.path
        words = [interpreter(), escape(f"./{path}" if path.startswith("-") else path)]
        words += [*before, *added[None], *wanted]
        if self._subcommand:
            words += [escape(self._subcommand), *added[self._subcommand]]
        return [*words, *after]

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


def _subcommand(options: list[Option], given: list[str]) -> str | None:
    names = [option.subcommand for option in options if option.subcommand]
    likely = [name for name in names if re.search("train|fit|tune", name)]
    return next(iter([word for word in given if word in names] + likely + names), None)
