"""Tells a script of the files of a trial that has run on another node.

The trial's folder reaches the script's node before the news of its end. So the trial puts its files
there, and hands over their names and the rows that it has appended to others.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from hpd.trial.files import copying, winner_files
from hpd.trial.files.ledger import Ledger
from hpd.trial.files.unwrapped import bypassed, make_parents


def hand_over(
    ledger: Ledger, trial: int, appended: dict[str, list[Any]], removed: list[str]
) -> dict[str, Any]:
    """`appended` has the end and the data of each write, by path."""
    paths, rows = [], []
    ledger.read()
    with bypassed():
        for path, own in list(winner_files.left_by(ledger, trial)):
            entry = ledger.entry(path)
            if path not in appended and not (own == path and (entry.is_cache or entry.borrowers)):
                paths.append(path)
                if own == path and not os.path.lexists(place := ledger.place(trial, path)):
                    copying.link_or_copy(path, place)
        for path in filter(os.path.isfile, appended):
            spans = [list(x[:2]) for x in appended[path]]
            rows.append([os.fsencode(path), os.stat(path).st_ino, spans])
    return {
        "root": os.fsencode(ledger.root),
        "paths": list(map(os.fsencode, paths)),
        "moved": [list(map(os.fsencode, x)) for x in ledger.member(trial).moved.items()],
        "removed": list(map(os.fsencode, removed)),
        "rows": rows,
    }


def take(ledger: Ledger, trial: int, handed: dict[str, Any]) -> Iterator[list[Any]]:
    """Yields notes like those that the trial would have made on this node."""
    ledger.begin(lambda: os.fsdecode(handed["root"]))
    for path in map(os.fsdecode, handed["paths"]):
        ledger.add("handed", trial, path)
    for path, place in ([os.fsdecode(x) for x in pair] for pair in handed["moved"]):
        if path not in ledger.member(trial).moved:  # else the nodes share a ledger
            ledger.add("moved", trial, path + place, len(path))
            ledger.add("ended", trial)
    yield from (["removed", os.fsdecode(path), 0, b""] for path in handed["removed"])
    for path, inode, spans in handed["rows"]:
        with bypassed(), contextlib.suppress(OSError):
            make_parents(path := os.fsdecode(path))
            with open(path, "a+b", buffering=0) as file:
                end, first = spans[0]
                has_it = os.pread(file.fileno(), len(first), end - len(first)) == first
                if has_it and os.fstat(file.fileno()).st_ino == inode:
                    continue  # the nodes share this disk
                data = b"".join(data for _, data in spans)
                head, _, rest = data.partition(b"\n")
                if end == len(first) and os.pread(file.fileno(), len(head) + 1, 0) == head + b"\n":
                    data = rest  # it found no file, and so wrote the header again
                file.write(data)
                end = file.tell()
            yield ["appended", path, end, data]
