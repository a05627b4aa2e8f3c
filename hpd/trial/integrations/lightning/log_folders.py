"""Gives Lightning's file loggers a folder in the trial's own, and keeps every attempt's rows."""

from __future__ import annotations

import contextlib
import csv
import os
import re
from types import ModuleType
from typing import Any

from hpd.trial import checkpoints
from hpd.trial.files import wrappers
from hpd.trial.files.path_classification import is_within
from hpd.trial.integrations.lightning import output_folders, resume
from hpd.trial.patching import around

#: The loggers that have taken up a version of an earlier attempt.
_resumed: list[Any] = []


def redirect_csv(module: ModuleType) -> None:
    _redirect(module.CSVLogger)

    @around(module._ExperimentWriter, "_check_log_dir_exists")
    def clear(original: Any, self: Any) -> None:
        """The original deletes the file, which would lose a single job's rows too."""
        path, attempt = self.metrics_file_path, os.environ.get("HPD_ATTEMPT", "0")
        if attempt != "0" and os.path.isfile(path):
            if resume.is_resuming():
                with open(path, newline="") as file:
                    self.metrics_keys = next(csv.reader(file), [])
                return
            if not os.path.exists(aside := f"{self.log_dir}/before-attempt-{attempt}.csv"):
                os.rename(path, aside)
                return
        original(self)


def redirect_tensorboard(module: ModuleType) -> None:
    _redirect(module.TensorBoardLogger)


def _redirect(kind: Any) -> None:
    """Every path of a logger's is made from its version. A logger itself may be older than the
    trial, in a script's own search."""
    original = kind.version.fget

    def version(self: Any) -> Any:
        is_unused = self._experiment is None and "_hpd_has_moved" not in vars(self)
        if wrappers.writer and is_unused and "://" not in self._root_dir:
            self._hpd_has_moved = True
            _move(self)
        return original(self)

    kind.version = property(version)


def _move(logger: Any) -> None:
    asked = logger._root_dir or "."
    holds_project = is_within(os.getcwd(), os.path.abspath(asked).rstrip("/"))
    holds_project = holds_project and not checkpoints.is_in_trial_folder(f"{asked}/x")
    root = os.environ["HPD_TRIAL_DIR"] if holds_project else output_folders.moved(asked)
    logger._root_dir = logger._save_dir = root
    if logger._version is None:
        logger._version = _choose_version(logger, asked)
    if holds_project:  # which stays
        version = logger._version
        part = logger.name or (version if isinstance(version, str) else f"version_{version}")
        wrappers.move_folder(os.path.join(os.path.relpath(asked), part), is_made=False)
    if logger.name or not holds_project:
        with contextlib.suppress(OSError):  # the script may look for its files from above
            os.makedirs(os.path.expanduser(os.path.join(asked, logger.name)), exist_ok=True)


def _choose_version(logger: Any, asked: str) -> int:
    """A resumed script gets the versions that it had, in the same order. A new one follows the
    user's earlier runs too, as a script may take the highest for its own."""
    own = _versions_in(_folder_of(logger))
    if resume.is_resuming():
        others = [x for x in _resumed if _folder_of(x) == _folder_of(logger)]
        if free := own - {x._version for x in others if x._experiment is not None}:
            _resumed.append(logger)
            return min(free)
    return max(own | _versions_in(os.path.join(asked, logger.name)), default=-1) + 1


def _folder_of(logger: Any) -> str:
    return f"{logger._root_dir}/{logger.name}"


def _versions_in(folder: str) -> set[int]:
    folder = os.path.expanduser(folder)
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return {int(found[1]) for x in names if (found := re.fullmatch(r"version_(\d+)", x))}
