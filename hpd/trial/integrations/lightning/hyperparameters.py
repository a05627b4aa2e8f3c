"""Keeps a trial's parameters in force where a checkpoint would bring back other values.

A checkpoint holds the arguments of its model, which `load_from_checkpoint` and LightningCLI's
`ckpt_path` use. A clone's optimizer is seen to by hpd.trial.integrations.torch.pbt.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping, MutableMapping
from types import ModuleType
from typing import Any

from hpd.trial import channel, early_exit, wire
from hpd.trial.parameter_receipts import parameters
from hpd.trial.patching import around

#: The key, in a checkpoint, of its study and its trial's parameters as JSON.
_STAMP = "hpd_params"
#: Keys of an optimizer's groups, each with a pattern for the parameters that may be meant for it.
_SETTINGS = {**dict.fromkeys(["lr", "initial_lr", "max_lr"], "lr|rate"), "weight_decay": "decay|wd"}
_SAVED = ("hyper_parameters", "datamodule_hyper_parameters")


def watch(module: ModuleType) -> None:
    torch = sys.modules["torch"]

    @around(module._CheckpointConnector, "dump_checkpoint")
    def dump_checkpoint(original: Any, *arguments: Any, **options: Any) -> Any:
        checkpoint = original(*arguments, **options)
        if "HPD_CHANNEL" in os.environ and _searched():
            checkpoint[_STAMP] = json.dumps([os.environ["HPD_STUDY"], _searched()])
        return checkpoint

    @around(module._CheckpointConnector, "restore_optimizers")
    def restore_optimizers(original: Any, self: Any) -> None:
        given = [_settings(x) for x in self.trainer.optimizers]
        original(self)
        if _stamp_of(self._loaded_checkpoint) is None and "HPD_CHANNEL" in os.environ:
            for optimizer, own in zip(self.trainer.optimizers, given):
                _check_at_first_step(optimizer, own, self._ckpt_path)

    @around(torch, "load")
    def load(original: Any, *arguments: Any, **options: Any) -> Any:
        found = original(*arguments, **options)
        if early_exit.interval() and isinstance(found, dict) and (parents := _stamp_of(found)):
            for key in _SAVED:
                _replace(found.get(key), parents)
        return found


def watch_cli(module: ModuleType) -> None:
    if not hasattr(module.LightningCLI, "_parse_ckpt_path"):
        return  # older versions take no arguments from the checkpoint

    @around(module.LightningCLI, "_parse_ckpt_path")
    def parse_ckpt_path(original: Any, self: Any) -> None:
        given = dict(self.config.items())
        original(self)
        for key, value in given.items():
            if any(_is_for(name, key) and value == x for name, x in _searched().items()):
                self.config[key] = value


def _searched() -> dict[str, Any]:
    return {x.name: x.value for x in parameters() if x.is_searched}


def _stamp_of(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """The parameters of the trial that saved it, if that is of this study."""
    study, params = json.loads(checkpoint.get(_STAMP, "[null, null]"))
    return dict(params) if study and study == os.environ.get("HPD_STUDY") else None


def _is_for(parameter: str, key: object) -> bool:
    return parameter.replace("-", "_").rpartition(".")[2] == str(key).rpartition(".")[2]


def _replace(saved: Any, parents: dict[str, Any]) -> None:
    """A drawn fraction is known by its value, whatever the script has called it."""
    own = _searched()
    for key in list(saved) if isinstance(saved, MutableMapping) else ():
        if isinstance(value := saved[key], Mapping):
            _replace(value, parents)
        elif isinstance(value, (int, float, str)):
            names = [name for name, x in parents.items() if x == value and name in own]
            is_drawn = isinstance(value, float) and float(f"{value:.6g}") != value
            if names := [x for x in names if _is_for(x, key)] or names * is_drawn:
                saved[key] = own[names[0]]


def _settings(optimizer: Any) -> list[tuple[str, Any]]:
    return [(key, x[key]) for x in optimizer.param_groups for key in _SETTINGS if key in x]


def _check_at_first_step(optimizer: Any, given: list[tuple[str, Any]], path: Any) -> None:
    """Every trial would go on with the same optimizer, unless the script sets it right again."""
    loaded = _settings(optimizer)
    overruled = [
        name
        for name, value in _searched().items()
        for key, x in given
        if x == value and (key, x) not in loaded and re.search(_SETTINGS[key], name.lower())
        if key != "lr" or ("initial_lr", x) not in loaded
    ]

    def check(*_: object) -> None:
        if overruled and _settings(optimizer) == loaded:
            text = (
                f"{overruled[0]} is searched, but takes no effect: ckpt_path={path} brings back "
                "that checkpoint's optimizer. To start from its weights alone, load them with "
                "load_from_checkpoint, and leave ckpt_path out"
            )
            channel.ask(wire.Fault("setup", text))
        overruled.clear()

    if overruled:
        optimizer.register_step_post_hook(check)
