"""Brings dotted names into a nested `wandb.config`, and sees which parameters are read from it."""

from __future__ import annotations

import atexit
import functools
import os
from types import ModuleType
from typing import Any

from hpd.trial import channel, parameter_receipts
from hpd.trial.parameter_receipts import module_of
from hpd.trial.patching import around, stack, wrap

#: Functions of the package that read a config for whoever calls them.
_ON_BEHALF = ("as_dict", "__getattr__", "config_static")
_keys_read: set[str] = set()


def watch(sdk: ModuleType) -> None:
    config = sdk.wandb_config.Config
    for name in ("__getitem__", "get", "items", "_as_dict"):
        wrap(config, name, _read)

    @around(config, "_sanitize")
    def sanitize(original: Any, self: Any, key: Any, val: Any, *rest: Any, **named: Any) -> Any:
        """Every way of setting a key comes through here."""
        return original(self, key, _with_dotted(key, val), *rest, **named)


def expect_reads() -> None:
    """Called once a run has started. The check comes at the first report or step, or at exit."""
    if parameter_receipts.awaited() and _check not in channel.watchers:
        channel.watchers.append(_check)
        atexit.register(_check)


def merged(default: Any, value: Any) -> Any:
    if not (isinstance(default, dict) and isinstance(value, dict)):
        return value
    return {**default, **{name: merged(default.get(name), x) for name, x in value.items()}}


def _with_dotted(key: Any, group: Any) -> Any:
    if hasattr(group, "keys") and "WANDB_SWEEP_PARAM_PATH" in os.environ:
        for parameter in parameter_receipts.parameters():
            head, *path = parameter.name.split(".")
            if head == key and path:
                value = parameter.value
                for part in reversed(path):
                    value = {part: value}
                group = merged(_plain(group), value)
                parameter_receipts.tell_adapted()
    return group


def _plain(group: Any) -> Any:
    """OmegaConf's groups, and the like, as dicts."""
    return {name: _plain(group[name]) for name in group} if hasattr(group, "keys") else group


def _read(original: Any, self: Any, *key: Any) -> Any:
    value = original(self, *key)
    if (awaited := parameter_receipts.awaited()) and _is_for_the_script():
        _keys_read.update(map(str, key[:1]))
        is_group = isinstance(value, dict)
        parameter_receipts.arrive(
            x
            for x in awaited
            if not key or key[0] == x.name or (is_group and x.name.startswith(f"{key[0]}."))
        )
    return value


def _is_for_the_script() -> bool:
    modules = [module_of(x) for x in stack() if x.f_code.co_name not in _ON_BEHALF]
    reader = next(x for x in modules if x != __name__)
    return not reader.startswith(("wandb.sdk", "hpd.trial"))


@functools.cache  # so that it runs once
def _check() -> None:
    for parameter in parameter_receipts.awaited():
        text = "the script never reads it from wandb.config"
        if _keys_read:
            text += f", only {', '.join(sorted(_keys_read)[:12])}. Name it as the script does"
        else:
            text += f". Read it there, as in wandb.config[{parameter.name!r}]"
        parameter_receipts.doubt(parameter, text, reads_config=bool(_keys_read))
