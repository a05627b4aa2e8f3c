"""Gives a Trainer's root and checkpoints a place in the trial's own folder."""

from __future__ import annotations

import contextlib
import os
from types import ModuleType
from typing import Any

from hpd.trial import checkpoints
from hpd.trial.files import wrappers
from hpd.trial.files.path_classification import is_within
from hpd.trial.patching import around


def redirect_root(module: ModuleType) -> None:
    @around(module.Trainer, "__init__")
    def init(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
        asked = os.fspath(options.get("default_root_dir") or ".")
        if wrappers.writer and os.path.abspath(asked) == os.getcwd():
            for name in ("lightning_logs", "checkpoints"):  # and not all of the project
                wrappers.move_folder(name, is_made=False)
            options["default_root_dir"] = os.environ["HPD_TRIAL_DIR"]
        elif wrappers.writer and "://" not in asked:
            options["default_root_dir"] = moved(asked)
        original(self, *arguments, **options)


def redirect_checkpoints(module: ModuleType) -> None:
    @around(module.ModelCheckpoint, "setup")
    def setup(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
        """It works out the folder from its logger's, unless it was given one."""
        original(self, *arguments, **options)
        if wrappers.writer and "://" not in (asked := os.fspath(self.dirpath)):
            self.dirpath = moved(asked)
            with contextlib.suppress(OSError):  # the script may look for its files from above
                os.makedirs(asked, exist_ok=True)


def keep(saver: Any, earlier: str, trainer: Any) -> None:
    """A logger may give each attempt a new folder, in which the script may look for files."""
    new, saver.dirpath = os.fspath(saver.dirpath), earlier
    if new != earlier and trainer.is_global_zero and "://" not in new:
        with contextlib.suppress(OSError):
            os.makedirs(new, exist_ok=True)
            os.rmdir(new)  # which refuses if it holds anything
            os.symlink(os.path.relpath(earlier, os.path.dirname(new)), new)


def moved(folder: str) -> str:
    """Lightning makes paths absolute, but in the trial's folder the short name will do."""
    if checkpoints.is_in_trial_folder(os.path.join(folder, "x")):
        return folder
    is_in_project = is_within(os.path.abspath(folder), os.getcwd())
    return wrappers.move_folder(os.path.relpath(folder) if is_in_project else folder)
