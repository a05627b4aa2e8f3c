"""Gives studies in one folder one ledger of their files, and reads that for `best`."""

import contextlib
import os

from hpd.store.folders import Folders
from hpd.trial.files.ledger import Ledger, stamp


class SharedLedgers:
    """Links the ledger of a study that begins to that of one running in the same directory."""

    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._directories: dict[int, str] = {}

    def join(self, study: int, cwd: str) -> None:
        if study in self._directories:
            return
        cwd, ledger = os.path.realpath(cwd), f"{self._folders.study(study)}/files.ledger"
        for other in [x for x, directory in self._directories.items() if directory == cwd][-1:]:
            with contextlib.suppress(OSError):  # it exists, or the disk has no hard links
                os.link(f"{self._folders.study(other)}/files.ledger", ledger)
        with contextlib.suppress(OSError):
            os.close(os.open(ledger, os.O_CREAT | os.O_WRONLY, 0o600))
        self._directories[study] = cwd

    def leave(self, study: int) -> None:
        self._directories.pop(study, None)


def find(study: str, trial: int, tied: list[int]) -> tuple[set[str], dict[str, int]]:
    """Of the files outside its folder: those that the trial alone wrote, and that are still as it
    left them; and those that the tied trials read, each with the trial that wrote it."""
    if not os.path.exists(f"{study}/files.ledger"):
        return set(), {}
    with contextlib.closing(Ledger(study)) as ledger:
        ledger.read()
    own = ((path, ledger.entries[path]) for path in ledger.member(trial).paths)
    written = {
        path
        for path, entry in own
        if entry.maker == trial and entry.stamp and entry.stamp == stamp(path)
        if not (entry.borrowers or entry.is_cache)
        if ledger.is_released or not entry.is_shared  # a script shares all that its search leaves
    }
    equals = {trial, *tied}
    return written, {
        ledger.shown(path): entry.lender
        for path, entry in ledger.entries.items()
        if tied and entry.lender is not None and ledger.is_own(entry.lender)
        if not entry.is_shared
        if equals <= entry.borrowers | entry.private | {entry.lender}
    }
