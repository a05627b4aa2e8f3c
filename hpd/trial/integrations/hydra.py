"""Gives Hydra and OmegaConf their parameters, keeps run folders apart, and follows a multirun."""

from __future__ import annotations

import functools
import os
import re
import sys
from types import ModuleType
from typing import Any

from hpd.trial import channel, intercept, parameter_receipts, training_progress, wire
from hpd.trial.files import wrappers
from hpd.trial.patching import around, wrap


def watch_arguments(module: ModuleType) -> None:
    """Hydra refuses `--lr=0.1`, so each parameter is taken out, and comes back as an override."""

    def parse_args(original: Any, args: Any = None, namespace: Any = None) -> Any:
        words, overrides = list(sys.argv[1:] if args is None else args), []
        for parameter in parameter_receipts.parameters():
            if found := parameter.find(words):
                del words[found[1]]
                key = re.sub("^--?", "", found[0])
                overrides.append(f"{key}={_in_hydras_grammar(parameter.value)}")
                parameter_receipts.arrive([parameter])
                parameter_receipts.tell_adapted()
        parsed = original(words, namespace)
        parsed.overrides += overrides
        return parsed

    @around(module, "get_args_parser")
    def get_args_parser(original: Any) -> Any:
        parser = original()
        wrap(parser, "parse_args", parse_args)
        wrap(parser, "parse_intermixed_args", parse_args)  # from Hydra 1.4 on
        return parser


def watch_errors(module: ModuleType) -> None:
    """Hydra prints an exception and exits, so that the last line would be all that hpd knows."""

    @around(module, "run_and_report")
    def run_and_report(original: Any, function: Any) -> Any:
        try:
            return original(function)
        except SystemExit as exit:
            if exit.code and exit.__context__:
                sys.last_value = exit.__context__
            raise


def _in_hydras_grammar(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_in_hydras_grammar, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{x}:{_in_hydras_grammar(y)}" for x, y in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else f"{value}"
    # Bare where it can be, as scripts name folders after their overrides.
    if re.fullmatch(r"(?ia)(?!(null|true|false|inf|nan)$)[a-z_/][\w./-]*", value):
        return value
    types = sys.modules["hydra.core.override_parser.types"]
    return str(types.QuotedString(value, types.Quote.single).with_quotes())


def watch_overrides(module: ModuleType) -> None:
    @around(module.OverridesParser, "parse_overrides")
    def parse_overrides(original: Any, self: Any, overrides: Any) -> Any:
        return original(self, [_respelt(word) for word in overrides])


def watch_omegaconf(module: ModuleType) -> None:
    @around(module.BaseContainer, "merge_with_dotlist")
    def merge_with_dotlist(original: Any, self: Any, dotlist: Any) -> Any:
        is_valid = isinstance(dotlist, (list, tuple))
        return original(self, [_respelt(word) for word in dotlist] if is_valid else dotlist)


def _respelt(word: Any) -> Any:
    """They take `null` for None, and no leading hyphens."""
    for parameter in parameter_receipts.parameters():
        for prefix in ("", "+", "++", "--"):
            if word == f"{prefix}{parameter.name}={parameter.text}":
                parameter_receipts.arrive([parameter])
                text = "null" if parameter.value is None else parameter.text
                fitted = f"{prefix.strip('-')}{parameter.name}={text}"
                if fitted != word:
                    parameter_receipts.tell_adapted()
                return fitted
    return word


def watch_run(module: ModuleType) -> None:
    """What a single run's function returns is the metric `result`."""

    @around(module.Hydra, "run")
    def run(original: Any, *arguments: Any, **options: Any) -> Any:
        intercept.may_sweep = False
        try:
            ended = original(*arguments, **options)
        except sys.modules["hydra.errors"].ConfigCompositionException as error:
            _refuse_unknown_key(error)
            raise
        channel.report_result(channel.numbers_by_name("result", ended.return_value))
        return ended


def _refuse_unknown_key(error: Exception) -> None:
    from difflib import get_close_matches

    found = re.match("Could not override '(.+?)'", str(error))
    key = found[1] if found else ""
    if any(f"{key}.".startswith(f"{x.name}.") for x in parameter_receipts.parameters()):
        cause: Any = error.__cause__
        missing = getattr(cause, "full_key", None) or key
        text = f"the parameter {key} has no effect: Hydra's config has no key {missing}"
        beside = list(map(str, getattr(cause, "parent_node", None) or ()))
        if close := get_close_matches(str(getattr(cause, "key", "")), beside, 1):
            text += f" (the nearest to {cause.key} is {close[0]})"
        text += f". Name it as the config does, or +{key} to add the key. If only one option of a "
        text += "config group has it, give it a `when`"
        channel.ask(wire.Fault("setup", text))


def watch_launchers(module: ModuleType) -> None:
    @around(module.Plugins, "instantiate_launcher")
    def instantiate_launcher(original: Any, self: Any, *arguments: Any, **setup: Any) -> Any:
        launcher = original(self, *arguments, **setup)
        if intercept.current_role():
            from hpd.trial.intercept import hydra_sweep

            setup.update(zip(("hydra_context", "task_function", "config"), arguments))
            hydra_sweep.keep_clock(setup["config"])
            launcher.launch = functools.partial(hydra_sweep.launch, launcher, setup)
        return launcher


def watch_jobs(module: ModuleType) -> None:
    """In a trial of a study file, a multirun's jobs are like folds: none stands for the others."""

    @around(module, "run_job")
    def run_job(original: Any, *arguments: Any, **options: Any) -> Any:
        if intercept.folder or options.get("job_dir_key") != "hydra.sweep.dir":
            return original(*arguments, **options)
        if number := options["config"].hydra.job.num:
            text = "Each trial runs a Hydra multirun. For one job, drop -m or set hydra.mode=RUN."
            channel.note("multirun", text)
        training_progress.tell(wire.Fold(number))
        ended = original(*arguments, **options)
        if ended.status.name == "COMPLETED":
            channel.report_result(channel.numbers_by_name("result", ended.return_value))
        training_progress.tell(wire.Fold(None))
        return ended


def redirect_output(module: ModuleType) -> None:
    """Gives a run's folder a place in the trial's own."""

    @around(module, "run_job")
    def run_job(
        original: Any, task_function: Any, config: Any, job_dir_key: str, *rest: Any, **named: Any
    ) -> Any:
        # A script that is taken there may reach its data by `../../..`, so then the folder stays.
        is_entered = module.OmegaConf.select(config, "hydra.job.chdir")
        if is_entered is None:
            is_entered = not (hasattr(module, "version") and module.version.base_at_least("1.2"))
        if wrappers.writer and not is_entered:
            module.HydraConfig.instance().set_config(config)  # the name may refer to it
            asked = str(module.OmegaConf.select(config, job_dir_key))
            if not f"{os.getcwd()}/".startswith(f"{os.path.abspath(asked)}/"):
                owner, _, key = job_dir_key.rpartition(".")
                with module.read_write(node := module.OmegaConf.select(config, owner)):
                    node[key] = wrappers.move_folder(asked).replace("${", "\\${")
        return original(task_function, config, job_dir_key, *rest, **named)
