"""Gives Hydra's and Lightning's folder for a run a place in the trial's own."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

from hpd.trial.files import wrappers


def watch_hydra(module: ModuleType) -> None:
    run = module.run_job

    @functools.wraps(run)
    def run_job(task_function: Any, config: Any, job_dir_key: str, *rest: Any, **named: Any) -> Any:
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
        return run(task_function, config, job_dir_key, *rest, **named)

    module.run_job = run_job  # type: ignore[attr-defined]


def watch_lightning(module: ModuleType) -> None:
    make = module.Trainer.__init__

    @functools.wraps(make)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        asked = os.fspath(options.get("default_root_dir") or ".")
        if wrappers.writer and os.path.abspath(asked) == os.getcwd():
            for name in ("lightning_logs", "checkpoints"):  # and not all of the project
                wrappers.move_folder(name, is_made=False)
            options["default_root_dir"] = os.environ["HPD_TRIAL_DIR"]
        elif wrappers.writer and "://" not in asked:
            options["default_root_dir"] = wrappers.move_folder(asked)
        make(self, *arguments, **options)

    module.Trainer.__init__ = init
