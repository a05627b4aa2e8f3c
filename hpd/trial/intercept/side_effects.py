"""Notices what a script does before its search that must not be done twice.

Reading, making folders and filling caches may be repeated. A process that repeats a part of the
script is stopped before it does anything else.
"""

from __future__ import annotations

import os
import sys

from hpd.trial.files import path_classification, wrappers
from hpd.trial.files.unwrapped import exists
from hpd.trial.patching import stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_TRACKERS = ("mlflow.", "wandb.")
_DOWNLOADERS = ("huggingface_hub.", "transformers.", "torchvision.", "sklearn.datasets.")
_VERBS = {"remove": "removes", "folder": "makes", "run": "runs", "connect": "connects to"}

#: The script's first effect, and its first since its fork point.
first: str | None = None
since_fork_point: str | None = None
_missed: set[str] = set()


def watch(on_effect: Callable[[str], object] | None = None) -> None:
    def observe(how: str, what: Any) -> None:
        global first, since_fork_point
        if how == "miss":
            _missed.add(what)
        if (on_effect or not since_fork_point) and (effect := describe(how, what)):
            first, since_fork_point = first or effect, effect
            if on_effect:
                on_effect(effect)

    if on_effect:
        _missed.clear()
    if wrappers.view:
        wrappers.view.observer = observe


def callers() -> list[str]:
    """The modules through which the script has come here, other than hpd's and Python's own."""
    frame: Any = sys._getframe(1)
    found = []
    while frame:
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if file.startswith("<") and not file.startswith("<frozen"):  # code that has been generated
            file = frame.f_globals.get("__file__") or ""
        if file and path_classification.is_users(file):
            break
        if path_classification.is_installed(file) or file.startswith("<frozen importlib"):
            found.append(module)
        frame = frame.f_back
    return found


def describe(how: str, what: Any) -> str | None:
    """None for what may be repeated."""
    if how in ("miss", "read", "list", "enter", "opened"):
        return None
    libraries = callers()
    # A repeat is given a copy of the script's study, and never opens its storage.
    if any("importlib" in name or name.startswith("optuna.storages") for name in libraries):
        return None
    if tracker := next((x for x in libraries if x.startswith(_TRACKERS)), None):
        return f"uses {tracker.partition('.')[0]}"
    if how == "run":
        is_harmless = bool(libraries)  # which ask about the machine
    elif how == "connect":
        is_harmless = any(x.startswith(_DOWNLOADERS) for x in libraries)
    else:
        is_harmless = _is_repeatable(how, what)
        what = os.path.relpath(what) if what.startswith(f"{os.getcwd()}/") else what
    if is_harmless or path_classification.is_for_a_library():
        return None
    return f"{_VERBS.get(how, 'writes')} {what}"[:200]


def _is_repeatable(how: str, path: str) -> bool:
    assert wrappers.view is not None
    if path_classification.is_a_lock(path) or wrappers.view.is_for_all(path):
        return True
    if how == "folder":  # a second run would choose another such name
        is_unique = path_classification.is_for_one_run(path) or is_within_call("mkdtemp")
        return exists(path) or not is_unique
    is_a_cache = any(path_classification.is_within(path, x) for x in _missed)
    return not exists(path) if how == "remove" else is_a_cache


def is_within_call(*functions: str) -> bool:
    return any(frame.f_code.co_name in functions for frame in stack())
