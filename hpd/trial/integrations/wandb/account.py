"""Tells whether Weights & Biases could go online, without asking it: that starts its service."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

_SERVER = "https://api.wandb.ai"
_DEFAULTS = {"mode": "online", "base_url": _SERVER, "api_key": None, "identity_token_file": None}


def setting(settings: Any, name: str) -> Any:
    """`settings` is a `wandb.Settings`, a dict that stands for one, or None."""
    return settings.get(name) if isinstance(settings, Mapping) else getattr(settings, name, None)


def chosen_in(settings: Any) -> dict[str, str]:
    """What a script has set otherwise than by default."""
    found = {name: setting(settings, name) for name in _DEFAULTS}
    return {name: str(x) for name, x in found.items() if x and x != _DEFAULTS[name]}


def users_settings() -> dict[str, str]:
    """Reads the files that `wandb login` and `wandb offline` write, and the variables."""
    import configparser

    env = os.environ
    home = os.path.expanduser(env.get("WANDB_CONFIG_DIR") or "~/.config/wandb")
    here = [os.path.join(env.get("WANDB_DIR", ""), name) for name in ("wandb", ".wandb")]
    parser = configparser.RawConfigParser()
    found: dict[str, str] = {}
    with contextlib.suppress(configparser.Error, UnicodeError):
        parser.read([os.path.join(folder, "settings") for folder in (home, *here)])
        found.update(parser.items("default"))
    variables = {name: env.get(f"WANDB_{name.upper()}") for name in _DEFAULTS}
    return {**found, **{name: value for name, value in variables.items() if value}}


def would_ask_for_key(settings: Mapping[str, str]) -> bool:
    """Whether a run would stop to ask for a key, though the user has not asked to be online."""
    import netrc
    from urllib.parse import urlsplit

    if settings.get("mode", "online") != "online" or os.environ.get("WANDB_MODE") == "online":
        return False
    if settings.get("api_key") or settings.get("identity_token_file"):
        return False
    server = urlsplit(settings.get("base_url") or _SERVER)
    for path in [os.environ["NETRC"]] if os.environ.get("NETRC") else ["~/.netrc", "~/_netrc"]:
        with contextlib.suppress(OSError, UnicodeError, netrc.NetrcParseError):
            hosts = netrc.netrc(os.path.expanduser(path)).hosts
            if hosts.keys() & {server.netloc, server.hostname, "default"}:
                return False
    return True
