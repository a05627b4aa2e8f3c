"""Makes a trial's outputs travel with its folder between nodes that have disks of their own.

The first trial to write a path writes it in place, where the daemon's machine would never see it.
"""

import contextlib
import os

from hpd.trial.files import attempt_end, copying
from hpd.trial.files.ledger import Ledger
from hpd.trial.files.path_classification import is_model


def collect(study: str, trial: int) -> None:
    """Copies the outputs that the trial wrote in place into its folder. Blocks."""
    if not os.path.exists(f"{study}/files.ledger"):
        return
    with contextlib.closing(Ledger(study)) as ledger, attempt_end.copy_lock(ledger):
        made = {x: ledger.entries[x] for x in ledger.member(trial).paths}
        files = [
            path
            for path, entry in made.items()
            if entry.maker == trial and trial not in entry.private and os.path.isfile(path)
            if not (entry.is_shared or entry.is_cache)
        ]
        # A model's folder comes whole.
        folders = {os.path.dirname(x) for x in files if is_model(x)} - {ledger.root}
        for path in sorted(files):
            if made[path].is_output or is_model(path) or os.path.dirname(path) in folders:
                copying.copy(path, ledger.place(trial, path))
                ledger.add("handed", trial, path)


def restore(study: str, trial: int, cwd: str) -> None:
    """Lets a trial that comes from another node find its own files by their old paths. Blocks."""
    names = [x.removeprefix("/") for x in copying.files_in(f"{study}/trials/{trial}/files") if x]
    if not names:
        return
    with contextlib.closing(Ledger(study)) as ledger:
        ledger.begin(lambda: os.path.realpath(cwd))
        for name in names:
            outside = "/" + name.partition("/")[2]
            path = outside if ledger.short(outside) == name else f"{ledger.root}/{name}"
            if not any(trial in entry.private for _, entry in ledger.above(path)):
                ledger.add("handed", trial, path)
