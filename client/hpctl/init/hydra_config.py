"""Has Hydra compose a script's config, and makes options of its values and its groups."""

import ast
import json
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from hpctl.init.invocation import Invocation
from hpctl.init.options import Option, option_for_setting
from hpctl.init.ranges import has_word, is_component
from hpctl.init.script import Script, dotted, last_name
from hpd.protocol.errors import Refusal

_SECONDS = 120
_MISSING = "???"
_SCHEMA = re.compile(r"_.*|(.*_)?(base|schema)(_.*)?")


class Composition(Struct):
    leaves: dict[str, Any]
    enums: dict[str, list[str]]
    chosen: dict[str, str | None]
    is_multirun: bool
    direction: str  # of a sweeper plugin

    def missing(self) -> list[str]:
        return [name for name, value in self.leaves.items() if value == _MISSING]

    def options(self) -> dict[str, Option]:
        made = (option_for_setting(x, None if y == _MISSING else y) for x, y in self.leaves.items())
        found = {x.name: x for x in made if x}
        for name in found.keys() & self.missing():
            found[name].is_usual = None  # unlike null, it does not turn something off
        for name, choices in self.enums.items():
            found[name] = Option(name, None, "text", self.leaves[name], choices)
        return found


class HydraConfig(Struct):
    base: Composition
    groups: dict[str, dict[str, Composition]]  # the result of each choice of each group

    def options(self) -> list[Option]:
        groups = self._groups()
        found = {x.name: x for x in groups} | self.base.options()
        for group in groups:
            results = {x: self.groups[group.name][x] for x in group.choices}
            options = {choice: result.options() for choice, result in results.items()}
            if group.is_usual:
                for option in (x for each in options.values() for x in each.values()):
                    found.setdefault(option.name, option).other_defaults.append(option.default)
            for name, option in found.items():
                having = [x for x in results if name in options[x] or name in results[x].chosen]
                if having and len(having) < len(results) and group.default:
                    option.when[group.name] = having if group.is_usual else [group.default]
        for option in found.values():
            option.flag = f"--{option.name}"  # hpd respells it for Hydra
        return list(found.values())

    def _groups(self) -> list[Option]:
        missing, groups = set(self.base.missing()), []
        for name, results in self.groups.items():
            current = self.base.chosen[name]
            # A group also holds the schemas that its real choices extend.
            whole = [x for x, result in results.items() if missing >= set(result.missing())]
            choices = sorted(x for x in whole if x == current or not _SCHEMA.fullmatch(x))
            if len(choices) > 1:
                groups.append(Option(name, None, "text", current, choices))
        # With several data sets, each model may be for one of them.
        has_data = any(has_word(x.name, r"data|datasets?|datamodule|task|env") for x in groups)
        for group in groups:
            name = group.name.partition("@")[0].rpartition("/")[2]
            is_model = name in ("model", "net", "network", "backbone", "arch") and not has_data
            group.is_usual = bool(group.default) and (is_model or is_component(name))
        return groups


def task_function(script: Script) -> ast.FunctionDef | None:
    """The function that `@hydra.main` decorates."""
    names = {"hydra.main()"}
    for statement in script.all(ast.ImportFrom):
        if statement.module == "hydra":
            names |= {f"{x.asname or x.name}()" for x in statement.names if x.name == "main"}
    calls = [x for x in script.all(ast.Call) if dotted(x.func) in names]  # hydra.main(...)(train)
    wrapped = {last_name(argument) for call in calls for argument in call.args}
    for function in script.all(ast.FunctionDef):
        if function.name in wrapped or names & {*map(dotted, function.decorator_list)}:
            return function
    return None


def check_missing(names: list[str], script: Script, invocation: Invocation) -> list[str]:
    """Refuses a `???` that the script reads, and gives a note on those that it may not need."""
    uses = script.all(ast.Attribute)
    filled = {
        last_name(x) for x in uses if isinstance(x.ctx, ast.Store) and dotted(x.value) != "self"
    }
    filled |= {x.arg or "" for call in script.calls("instantiate", "call") for x in call.keywords}
    names = [name for name in names if name.rpartition(".")[2] not in filled]
    cause = f"The config has no value for {', '.join(names)}"
    again = " ".join([invocation.init_command(), *(f"{name}=VALUE" for name in names)])
    read = {dotted(x).partition(".")[2] for x in uses if not dotted(x).startswith("self.")}
    if read & set(names):
        raise Refusal(f"{cause}, which only you can know. Give it after two dashes:\n  {again}")
    return [f"{cause}. If trials need one, draft again with: {again}"] if names else []


def compose(invocation: Invocation) -> HydraConfig | None:
    """Gives None for a multirun, which is a search already."""
    if {"-m", "--multirun"} & set(invocation.given):
        return None
    by_hand = shlex.join([*invocation.head, *invocation.given, "--cfg", "job"])
    with tempfile.NamedTemporaryFile("r") as output, tempfile.TemporaryFile() as errors:
        command = [*invocation.python, str(Path(__file__).with_name("hydra_probe.py")), output.name]
        kind = "module" if invocation.is_module else "script"
        command += [kind, invocation.target, *invocation.given]
        quiet = subprocess.DEVNULL
        try:
            subprocess.run(command, stdin=quiet, stdout=quiet, stderr=errors, timeout=_SECONDS)
        except OSError as error:
            raise Refusal(f"Cannot run {command[0]}: {error.strerror}. Check PATH.") from None
        except subprocess.TimeoutExpired:
            raise Refusal(
                f"{invocation.target} did not reach its Hydra function in {_SECONDS} s. "
                "Move its slow work into that function, or write the study file by hand."
            ) from None
        if not (text := output.read()):
            errors.seek(0)
            raise Refusal(
                f"Hydra could not compose the config of {invocation.target}:\n"
                f"{_cause(errors.read().decode(errors='replace'))}\n"
                f"Draft from the folder and environment in which `{by_hand}` works. Overrides go "
                f"last:\n  {invocation.init_command()} NAME=VALUE"
            )
    config = msgspec.convert(json.loads(text), HydraConfig)  # msgspec's reader refuses `Infinity`
    return None if config.base.is_multirun else config


def _cause(stderr: str) -> str:
    """The end of the output, without a traceback's frames or Hydra's list of search paths."""
    text = re.split(r'(?m)^  File ".*\n(?:    .*\n)*', stderr)[-1]
    text = re.split(r"Config search path:|Set the environment variable HYDRA_FULL", text)[0]
    lines = [f"  {line.strip()}" for line in text.splitlines() if line.strip()]
    return "\n".join(lines[-12:]) or "  The script ended before it called its Hydra function."
