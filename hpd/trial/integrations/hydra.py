"""Spells parameters as Hydra and OmegaConf read them, and keeps trials' run folders apart."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

from hpd.trial import parameter_receipts
from hpd.trial.files import wrappers
from hpd.trial.patching import around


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
