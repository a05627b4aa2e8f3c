"""Lays out and deletes studies' folders. Paths are built from numbers, never from users' text."""

import contextlib
import os
import shutil
import time

from hpd.protocol.hardware import AttemptId
from hpd.protocol.home import Home

#: A pattern for the name of a checkpoint's folder, as hpd, a Trainer or Ray gives it.
CHECKPOINT_NAME = r"(?:step-|(?:[^/]*-)?checkpoint[-_])\d+"


class Folders:
    def __init__(self, home: Home) -> None:
        self.root = home.studies

    def study(self, study: int) -> str:
        return f"{self.root}/{study}"

    def trial(self, study: int, trial: int) -> str:
        return f"{self.study(study)}/job" if trial < 0 else f"{self.study(study)}/trials/{trial}"

    # These two stay out of the trial's folder, which its script may empty, or expect to be empty.
    def log(self, attempt: AttemptId) -> str:
        return f"{self.study(attempt.study)}/logs/{str(attempt).partition('.')[2]}.log"

    def params_file(self, study: int, trial: int) -> str:
        return f"{self.study(study)}/params/{trial}.json"

    def search(self, study: int) -> str:
        return f"{self.study(study)}/search"

    def code(self, study: int, digest: str) -> str:
        return f"{self.study(study)}/code-{digest}"

    def has_studies(self) -> bool:
        return bool(self.numbers())

    def numbers(self) -> set[int]:
        names = os.listdir(self.root) if os.path.isdir(self.root) else []
        return {int(name) for name in names if name.isdecimal()}

    def create(self, study: int) -> int:
        """Makes a study's folder, and returns its id. It skips ids whose folders an earlier
        database has left, but reuses an empty one, which is from an unrecorded submission."""
        while os.path.lexists(self.study(study)):
            try:
                os.rmdir(self.study(study))
            except OSError:
                study += 1
        os.makedirs(self.study(study))
        return study

    def remove(self, study: int) -> None:
        _remove(self.study(study))

    def set_aside(self, study: int, paths: list[str]) -> str:
        """Moves folders to a bin for `empty_bin`, and returns it. A path may be relative to the
        study's folder. Trials name these paths, so only real folders inside it are touched."""
        root = os.path.realpath(self.study(study))
        bin = f"{root}/.bin"
        for path in (os.path.join(root, path) for path in paths):
            real = os.path.realpath(path)
            if real.startswith((f"{root}/trials/", f"{root}/job/")) and not os.path.islink(path):
                try:
                    os.makedirs(bin, exist_ok=True)
                    os.rename(real, f"{bin}/{time.time_ns()}")
                except OSError:  # it is gone already, or the disk is full
                    shutil.rmtree(real, ignore_errors=True)
        return bin

    def set_study_aside(self, study: int) -> str:
        """Moves a node's copy of a study to a bin for `empty_bin`, and returns it."""
        bin = f"{self.root}/.bin"
        with contextlib.suppress(OSError):
            os.makedirs(bin, exist_ok=True)
            os.rename(self.study(study), f"{bin}/{time.time_ns()}")
        return bin

    def empty_bin(self, bin: str) -> None:
        with contextlib.suppress(OSError):
            for name in os.listdir(bin):
                with contextlib.suppress(OSError):
                    _remove(f"{bin}/{name}")


def _remove(folder: str) -> None:
    """Links are removed, never followed."""
    if os.path.islink(folder):
        os.unlink(folder)
    elif os.path.exists(folder):
        for parent, names, _ in os.walk(folder):  # a trial may have left read-only folders
            for path in (os.path.join(parent, name) for name in names):
                if not os.path.islink(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                    os.chmod(path, 0o700)
        shutil.rmtree(folder)
