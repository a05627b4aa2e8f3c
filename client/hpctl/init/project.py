"""Gathers what a command can be given and what it reports, from its code and its config."""

import ast
import shlex
from pathlib import Path
from typing import Any, NoReturn

from msgspec import Struct
from msgspec.structs import replace

from hpctl.init import config_options, hydra_config
from hpctl.init.draft_command import Command
from hpctl.init.fine_tuning import Tool, find_tool
from hpctl.init.invocation import Invocation, read_invocation, setting_name
from hpctl.init.metric import Metric, guess_metrics, result_of, trainer_settings
from hpctl.init.options import Option, find_options, find_reads, linked_arguments
from hpctl.init.ranges import has_word, mark_scales, words_of
from hpctl.init.script import Script, last_name
from hpd.protocol.config_file import SUFFIXES, ConfigFile
from hpd.protocol.errors import Refusal

_LORA_SWITCHES = ("use_peft", "use_lora", "lora.enabled", "lora.enable")


class Project(Struct):
    name: str
    target: str  # its script, module or program
    script: Script
    command: Command
    options: list[Option]
    settings: dict[str, Any]  # every value that is known, by its dotted name
    metrics: list[Metric]
    config: str | None = None
    arguments: list[str] = []  # that trials need, to report the metric
    constants: dict[str, Any] = {}  # the same, as keys of the config file
    notes: list[str] = []


def read_project(words: list[str]) -> Project:
    invocation = read_invocation(words)
    script = Script(invocation.source)
    if script.imports("llamafactory"):  # as its own src/train.py does
        invocation, script = replace(invocation, source=None, tool="llamafactory"), Script(None)
    runs_optuna = script.imports("optuna") and script.calls("optimize")
    if runs_optuna or script.calls("hyperparameter_search"):
        _refuse_own_search(invocation)
    project = _of_hydra(invocation, script) or _of_options_and_files(invocation, script)
    classes = [last_name(call.func) for call in project.script.all(ast.Call)]
    mark_scales(project.options, classes + config_options.classes_in(project.settings))
    return project


def _of_hydra(invocation: Invocation, script: Script) -> Project | None:
    if not (function := hydra_config.task_function(script)):
        return None
    config = hydra_config.compose(invocation) or _refuse_own_search(invocation)
    settings = _by_setting_name(config.base.leaves)
    script = Script(invocation.source, config_options.classes_in(settings))
    given = invocation.settings()
    options = [x for x in config.options() if setting_name(x.name) not in given]
    metrics = guess_metrics(
        script, settings, None, result_of(script, function, settings, config.base.direction)
    )
    unsearched = {x.name for x in options if not config_options.count_usual([x])}
    notes = hydra_config.check_missing(
        [x for x in config.base.missing() if x in unsearched], script, invocation
    )
    command = Command(invocation, script, [], None)
    options = _with_lora_as_set(options, settings, None)
    target = invocation.target
    return Project(
        invocation.name, target, script, command, options, settings, metrics, notes=notes
    )


def _of_options_and_files(invocation: Invocation, script: Script) -> Project:
    own = find_options(script, {})
    spelled_out = config_options.with_default_config(invocation, own)
    files = list(config_options.given_files(spelled_out))
    if not files and not config_options.count_usual(own + find_reads(script)):
        files = list(config_options.files_named_in(script))
    given = invocation.settings()
    leaves = {name: value for each in files for name, value in each.leaves().items()}
    settings = _by_setting_name({x.name: x.default for x in own} | leaves) | given
    if classes := config_options.classes_in(settings):
        script = Script(invocation.source, classes)
    tool = find_tool(invocation, script, settings)
    is_set_by_file = not invocation.source or config_options.sets_declared_options(script)
    file = _choose_file(files, is_set_by_file or not config_options.count_usual(own))
    if not invocation.source and not file and not (tool and tool.name == "trl"):
        _refuse_unknown_program(invocation)

    inherited = {**tool.defaults, "output_dir": None} if tool else {}
    linked = set(map(setting_name, linked_arguments(script)))
    declared = [x for x in find_options(script, inherited) if setting_name(x.name) not in linked]
    in_files = {setting_name(x) for each in files for x in each.values()}
    supplied = in_files if is_set_by_file else set()
    declared = [
        replace(x, is_required=False) if setting_name(x.name) in supplied else x for x in declared
    ]
    needed = trainer_settings(script, tool)
    needed = {x: value for x, value in needed.items() if x not in in_files and x not in given}
    if "evaluation_strategy" in in_files:
        needed.pop("eval_strategy", None)
    settings |= needed
    metrics = guess_metrics(script, settings, tool, None)
    name = Path(file.name).stem if file and not invocation.source else invocation.name

    command = Command(
        spelled_out if file else invocation, script, declared, file.name if file else None
    )
    project = Project(name, invocation.target, script, command, [], settings, metrics)
    if file:
        later = {setting_name(x) for each in files[files.index(file) + 1 :] for x in each.leaves()}
        elsewhere = in_files - {setting_name(x) for x in file.values()}
        flags = [*invocation.given, *(x.name for x in command.fixed)]
        flags += config_options.by_key(file, command.fixed, is_set_by_file)
        fixed = {*given, *map(setting_name, flags), *linked, *later, *elsewhere}
        merged = config_options.merge(file, script, command.free, is_set_by_file)
        project.options = [x for x in merged if setting_name(x.name) not in fixed]
        project.config, project.constants = file.name, needed
    else:
        project.options = command.free + _reads(script, declared)
        project.arguments = [f"--{x}" if y is True else f"--{x}={y}" for x, y in needed.items()]
    project.options = _with_lora_as_set(project.options, settings, tool)
    for option in project.options:
        if tool and tool.is_rewarded and has_word(option.name, "batch|accumulation|generations"):
            option.kind = "bounded"  # a batch must hold whole groups
    return project


def _reads(script: Script, declared: list[Option]) -> list[Option]:
    taken = {words_of(option.name) for option in declared}
    reads = [x for x in find_reads(script) if words_of(x.name) not in taken]
    # Beside options, what has no default of its own is an option under another name.
    return [x for x in reads if not declared or x.is_required or x.default is not None]


def _choose_file(files: list[ConfigFile], takes_any: bool) -> ConfigFile | None:
    """The one with the most to search. Of equals the last, which overrules the others."""
    counts = {x: config_options.count_usual(config_options.options_in(x)) for x in files}
    best = max(reversed(files), key=counts.__getitem__, default=None)
    return best if best and (takes_any or counts[best]) else None


def _with_lora_as_set(
    options: list[Option], settings: dict[str, Any], tool: Tool | None
) -> list[Option]:
    """LoRA's settings have no effect while it is off."""
    is_off = any(name.endswith(_LORA_SWITCHES) and not on for name, on in settings.items())
    if not is_off and not (tool and tool.has_lora_off):
        return options
    return [replace(x, is_usual=False) if has_word(x.name, "lora|peft") else x for x in options]


def _by_setting_name(values: dict[str, Any]) -> dict[str, Any]:
    return {setting_name(name): value for name, value in values.items()}


def _refuse_own_search(invocation: Invocation) -> NoReturn:
    raise Refusal(
        f"{invocation.target} runs its own search, so it needs no study file:\n"
        f"  hpctl submit --wait -- {shlex.join([*invocation.head, *invocation.given])}"
    )


def _refuse_unknown_program(invocation: Invocation) -> NoReturn:
    target = invocation.target
    if invocation.is_module:
        raise Refusal(
            f"There is no module {target} in this folder, src/ or PYTHONPATH. Check its name, and "
            "change to the project's folder."
        )
    if target.lower().endswith(SUFFIXES):
        raise Refusal(
            f"Give the whole command that reads {target}, as in:\n"
            f"  hpctl init -- python train.py --config {shlex.quote(target)}"
        )
    raise Refusal(
        f"{target} is not a Python script, and is given no YAML, JSON or TOML file. Name your "
        "training script, such as train.py. For any other program, write a study file with "
        "`command`, `metric` and `parameters`."
    )
