"""Brings dotted names into a nested `wandb.config`, and sees which parameters are read from it."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from types import ModuleType
from typing import Any

from hpd.trial import channel, parameter_receipts

#: Functions of the package that read a config for whoever calls them.
_ON_BEHALF = ("as_dict", "__getattr__", "config_static")
_keys_read: set[str] = set()
_is_checked = False


def watch(sdk: ModuleType) -> None:
    config = sdk.wandb_config.Config
    for name in ("__getitem__", "get", "items", "_as_dict"):
        setattr(config, name, _as_a_receipt(getattr(config, name)))
    sanitize = config._sanitize

    @functools.wraps(sanitize)
    def _sanitize(self: Any, key: Any, val: Any, *arguments: Any, **keywords: Any) -> Any:
        """Every way of setting a key comes through here."""
        return sanitize(self, key, _with_dotted(key, val), *arguments, **keywords)

    config._sanitize = _sanitize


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


def _as_a_receipt(method: Any) -> Any:
    @functools.wraps(method)
    def read(self: Any, *key: Any) -> Any:
        value = method(self, *key)
        if (awaited := parameter_receipts.awaited()) and _is_for_the_script(sys._getframe(1)):
            _keys_read.update(map(str, key[:1]))
            is_group = isinstance(value, dict)
            parameter_receipts.arrive(
                x
                for x in awaited
                if not key or key[0] == x.name or (is_group and x.name.startswith(f"{key[0]}."))
            )
        return value

    return read


def _is_for_the_script(frame: Any) -> bool:
    while frame.f_code.co_name in _ON_BEHALF or parameter_receipts.module_of(frame) == __name__:
        frame = frame.f_back
    return not parameter_receipts.module_of(frame).startswith(("wandb.sdk", "hpd.trial"))


def _check() -> None:
    global _is_checked
    if _is_checked:
        return
    _is_checked = True
    for parameter in parameter_receipts.awaited():
        text = "the script never reads it from wandb.config"
        if _keys_read:
            text += f", only {', '.join(sorted(_keys_read)[:12])}. Name it as the script does"
        else:
            text += f". Read it there, as in wandb.config[{parameter.name!r}]"
        parameter_receipts.unread(parameter, text, reads_others=bool(_keys_read))
