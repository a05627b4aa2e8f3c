"""Hides the checkpoints that a single job has left in the project, when it is to start afresh."""

import contextlib
import os
import re

from hpd.trial.files.path_classification import RESUME_POINT
from hpd.trial.snapshot.input_ledger import Reader, may_hold_data


def set_aside(written: str, cwd: str, attempt: int) -> None:
    """`written` lists what the job wrote, and was touched for as long as it ran. What has changed
    since is someone else's."""
    paths = {x[0] for x in map(re.compile(RESUME_POINT).match, Reader(written).news()) if x}
    for folder, name in map(os.path.split, paths):
        with contextlib.suppress(OSError):
            is_its_own = os.lstat(f"{folder}/{name}").st_mtime <= os.stat(written).st_mtime + 1
            if is_its_own and may_hold_data(folder, cwd):
                # Hidden, so that no pattern for checkpoints finds it.
                os.makedirs(aside := f"{folder}/.before-attempt-{attempt}", exist_ok=True)
                if not os.path.lexists(f"{aside}/{name}"):
                    os.rename(f"{folder}/{name}", f"{aside}/{name}")
