"""Runs a Hydra script as far as `--cfg job` does, and writes what Hydra composed as JSON.

It runs in the user's interpreter, so it keeps to Python 3.9 and imports nothing of hpd's.
"""

from __future__ import annotations

import enum
import importlib
import json
import os
import re
import runpy
import shutil
import sys
from typing import Any

#: These groups choose where and how a script runs, and not what it learns.
_ABOUT_THE_RUN = re.compile(
    r"(hydra|trainer|loggers?|logging|callbacks?|paths|extras|debug|experiment|hparams_search"
    r"|local|machine|cluster|launcher|sweep|wandb|hardware|device)\b"
)
_MAX_CHOICES = 12


def _leaves(tree: Any, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(value, (dict, list)):
            found.update(_leaves(value, f"{prefix}{key}."))
        else:
            found[f"{prefix}{key}"] = value
    return found


def _compose(hydra: Any, config_name: str | None, overrides: list[str]) -> dict[str, Any]:
    run = importlib.import_module("hydra.types").RunMode.RUN
    config = hydra.compose_config(config_name=config_name, overrides=overrides, run_mode=run)
    tree = importlib.import_module("omegaconf").OmegaConf.to_container(config)
    own = tree.pop("hydra")
    leaves = _leaves(tree)
    enums = {key: x for key, x in leaves.items() if isinstance(x, enum.Enum)}
    chosen = own["runtime"]["choices"].items()
    return {
        "leaves": leaves | {key: x.name for key, x in enums.items()},
        "enums": {key: [each.name for each in type(x)] for key, x in enums.items()},
        "chosen": {
            group: choice
            for group, choice in chosen
            if not _ABOUT_THE_RUN.match(group) and not isinstance(choice, list)
        },
        "is_multirun": "MULTIRUN" in str(own.get("mode")),
        "direction": str(own["sweeper"].get("direction")),
    }


def _describe(hydra: Any, config_name: str | None, overrides: list[str]) -> dict[str, Any]:
    base = _compose(hydra, config_name, overrides)
    given = {word.partition("=")[0].lstrip("+~") for word in overrides}
    groups: dict[str, dict[str, Any]] = {x: {} for x in base["chosen"] if x not in given}
    for group, composed in groups.items():
        choices = hydra.config_loader.get_group_options(
            group.partition("@")[0], config_name=config_name, overrides=overrides
        )
        current = base["chosen"][group]
        for choice in sorted(choices, key=lambda x: x != current)[:_MAX_CHOICES]:
            try:
                composed[choice] = _compose(hydra, config_name, [*overrides, f"{group}={choice}"])
            except Exception:
                continue  # a trial with this choice would fail in the same way
    return {"base": base, "groups": groups}


def main() -> None:
    output, kind, target, *arguments = sys.argv[1:]
    if kind == "script" and not target.endswith(".py"):
        target = shutil.which(target) or target  # on the PATH that a runner has set

    def show_cfg(hydra: Any, config_name: str | None, overrides: list[str], **_: Any) -> None:
        described = _describe(hydra, config_name, overrides)
        with open(output, "w") as file:
            json.dump(described, file, default=str)
        os._exit(0)  # the script may go on after its task function

    sys.argv = [target, *arguments, "--cfg", "job"]
    sys.path[0] = os.getcwd() if kind == "module" else os.path.dirname(os.path.realpath(target))
    importlib.import_module("hydra._internal.hydra").Hydra.show_cfg = show_cfg
    if kind == "module":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(target), run_name="__main__")


if __name__ == "__main__":
    main()
