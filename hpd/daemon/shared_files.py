"""Reads a study's ledger for what `best` says of the files outside a trial's folder."""

import os
from typing import NamedTuple

from hpd.trial.files.ledger import Ledger, stamp


class Outside(NamedTuple):
    written: list[str]  # by that trial alone, and still as it left them
    borrowed: dict[str, int]  # what the others read, with the trial that wrote it


def find(study: str, trial: int, tied: list[int]) -> Outside:
    if not os.path.exists(f"{study}/files.ledger"):
        return Outside([], {})
    ledger = Ledger(study)
    try:
        ledger.read()
    finally:
        os.close(ledger.fd)
    own = ((path, ledger.entries[path]) for path in sorted(ledger.member(trial).paths))
    equals = {trial, *tied}
    return Outside(
        [
            path
            for path, entry in own
            if entry.maker == trial and entry.stamp and entry.stamp == stamp(path)
            if not entry.borrowers and not entry.is_cache
        ],
        {
            ledger.shown(path): entry.lender
            for path, entry in ledger.entries.items()
            if tied and entry.lender is not None and not entry.is_shared
            if equals <= entry.borrowers | entry.private | {entry.lender}
        },
    )
