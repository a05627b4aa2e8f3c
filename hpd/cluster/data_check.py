"""Compares the data that trials read on a node with that on the daemon's machine."""

import functools
import os

from hpd.trial.snapshot.input_ledger import Ledger, fingerprint, look_at, stamp


def fingerprints(record: str) -> dict[bytes, str]:
    """Lists the data files in this node's record of inputs that are unchanged since. Blocks."""
    ledger = Ledger(record)
    ledger.catch_up()
    return {
        os.fsencode(path): content
        for path, (kind, old_stamp, content) in ledger.entries.items()
        if kind == "data" and (status := look_at(path)) and stamp(status) == old_stamp
    }


def differing(record: str, theirs: dict[bytes, str]) -> list[bytes]:
    """Returns those of another node's files that are here too, with other contents. Blocks."""
    found = [
        path
        for path, content in zip(map(os.fsdecode, theirs), theirs.values(), strict=True)
        if (status := look_at(path))
        and _fingerprint(path, status.st_size, stamp(status)) != content
    ]
    return list(map(os.fsencode, Ledger(record).unwritten(found))) if found else []


@functools.lru_cache(10_000)
def _fingerprint(path: str, size: int, version: str) -> str:
    return fingerprint(path, size)
