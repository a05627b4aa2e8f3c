"""Puts off `ray.init` in a script that starts Ray only for its Trainer's search."""

from __future__ import annotations

import functools
import linecache
import sys
from types import ModuleType
from typing import Any

from hpd.trial import intercept


def watch(module: ModuleType) -> None:
    """Should the script use Ray after all, Ray starts itself, with the script's own arguments."""
    init = module.init
    put_off: list[Any] = []

    @functools.wraps(init)
    def init_if_needed(*arguments: Any, **options: Any) -> Any:
        caller = sys._getframe(1)
        if put_off and caller.f_globals.get("__name__", "").startswith("ray."):
            arguments, options = put_off.pop()
        elif intercept.current_role():
            source = "".join(linecache.getlines(caller.f_code.co_filename))
            if "hyperparameter_search(" in source and "ray.remote" not in source:
                put_off[:] = [(arguments, options)]
                return None
        return init(*arguments, **options)

    vars(module)["init"] = init_if_needed
