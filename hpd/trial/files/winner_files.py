"""Puts the best trial's files at their paths, after a script's search and at a study's end."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterator

from hpd.trial.files import tables
from hpd.trial.files.attempt_end import (
    alone,
    claim_for_lost_attempt,
    end_attempt,
    hand_over,
    restore,
    set_aside,
)
from hpd.trial.files.disk import copy, files_in, is_same, remove
from hpd.trial.files.ledger import NOBODY, Entry, Ledger, stamp
from hpd.trial.files.unwrapped import read_table, write
from hpd.trial.files.visibility import is_output
from hpd.trial.files.writes import keep_earlier


def give_to_script(ledger: Ledger, trials: list[int]) -> None:
    """After its search, a script finds what its objective wrote. The last of `trials` prevails."""
    with alone(ledger):
        versions = {
            path + rest: ledger.place(trial, path) + rest
            for trial in trials
            for path in sorted(ledger.member(trial).results | _handed(ledger, trial))
            for rest in files_in(ledger.place(trial, path))
        }
        for path, own in versions.items():
            entry = ledger.entries.get(path)
            if not (entry and entry.is_table) and not is_same(own, path):
                if os.path.lexists(path) and (entry is None or entry.maker is None):
                    keep_earlier(ledger, path)
                _put(ledger, own, path)
        ledger.add("released", NOBODY)


def _handed(ledger: Ledger, trial: int) -> set[str]:
    """Those of which it was the first writer, and that other trials' objectives wrote too."""
    results = {x for member in ledger.members.values() for x in member.results}
    return {x for x in ledger.member(trial).paths & results if trial in ledger.entries[x].private}


def end_study(study: str, winner: int | None) -> None:
    """Each path then holds the user's earlier file, or else the winner's."""
    ledger = Ledger(study)
    try:
        with alone(ledger):
            for trial in [x for x in ledger.members if ledger.is_own(x) and ledger.is_live(x)]:
                end_attempt(ledger, trial)  # its shim was killed
                claim_for_lost_attempt(ledger)
            _set_unfinished_folders_aside(ledger)
            _put_back_users_files(ledger)
            _take_away_losers_files(ledger, winner)
            for own, path in list(_versions(ledger, winner)) if winner is not None else []:
                if _is_free(ledger, path) and not is_same(own, path):
                    _put(ledger, own, path)
            for path in [x for x, entry in ledger.entries.items() if entry.is_grown]:
                _join_rows(ledger, path)
            ledger.add("closed", NOBODY)
    finally:
        os.close(ledger.fd)


def _set_unfinished_folders_aside(ledger: Ledger) -> None:
    for path in [x for x, entry in ledger.entries.items() if entry.is_folder and entry.is_spoilt]:
        if not any(path in x.building for x in ledger.members.values()):  # another study may be
            set_aside(path)
            for each, _ in ledger.below(path):
                ledger.add("gone", NOBODY, each)


def _put_back_users_files(ledger: Ledger) -> None:
    """The copy of one that is not put back stays only if it is the last there is."""
    named = {x for x, entry in ledger.entries.items() if entry.namers or entry.private}
    for path in {x + rest for x in named | ledger.turns for rest in files_in(ledger.earlier(x))}:
        entry, earlier = ledger.entries.get(path) or Entry(), ledger.earlier(path)
        is_a_trials = entry.stamp == stamp(path) and not entry.is_spared
        if entry.is_table:
            remove(earlier)
        elif not stamp(path):
            restore(ledger, path)
        elif is_a_trials and not is_same(earlier, path):
            hand_over(ledger, path)
            if entry.is_unseen and not _has_a_copy(ledger, path):
                set_aside(path)  # it may be a person's
            restore(ledger, path)
        if is_same(earlier, path):
            remove(earlier)


def _take_away_losers_files(ledger: Ledger, winner: int | None) -> None:
    """Of an output that several trials wrote. The next run would resume from it."""
    writers = Counter(
        x for n, each in ledger.members.items() if ledger.is_own(n) for x in each.paths
    )
    for path in [x for x, count in writers.items() if count > 1]:
        entry = ledger.entries[path]
        if not is_output(entry) or entry.is_shared or entry.is_spared or entry.stamp != stamp(path):
            continue
        is_a_losers = entry.maker not in (None, winner) and not ledger.is_anothers(entry)
        has_successor = winner is not None and os.path.lexists(ledger.place(winner, path))
        if is_a_losers and entry.stamp and not has_successor:
            hand_over(ledger, path)
            restore(ledger, path)


def _join_rows(ledger: Ledger, path: str) -> None:
    """Of a table that each trial has built up by itself, having found none."""
    entry, rows = ledger.entries[path], b""
    if entry.is_table or not entry.differs or not _is_free(ledger, path):
        return
    hand_over(ledger, path)
    with contextlib.suppress(tables.NotATable):
        for trial in sorted(filter(ledger.is_own, entry.private)):
            if own := read_table(ledger.place(trial, path)):
                rows = (rows and tables.merged(path, b"", own, rows, is_sure=True)) or own
        write(joined := ledger.base(NOBODY, path), rows)
        _put(ledger, joined, path)


def _has_a_copy(ledger: Ledger, path: str) -> bool:
    return any(is_same(ledger.place(x, path), path) for x in ledger.entries[path].private)


def _is_free(ledger: Ledger, path: str) -> bool:
    """Whether it holds nothing, or what a trial left there and nobody has changed since."""
    entry = ledger.entries.get(path)
    if entry is None or entry.maker is None or (entry.is_shared and not entry.differs):
        return not os.path.lexists(path)
    return not entry.is_table and stamp(path) in ("", entry.stamp)


def _versions(ledger: Ledger, trial: int) -> Iterator[tuple[str, str]]:
    """Its files with their paths, but for any that would be mixed into a folder of the user's."""
    member = ledger.member(trial)
    places = {x: ledger.place(trial, x) for x in member.paths if trial in ledger.entries[x].private}
    outputs = {x: f"{ledger.folder_of(trial)}/{at}" for x, at in member.moved.items() if at}
    for path, own in [*places.items(), *outputs.items()]:
        if os.path.isdir(own) and not all(_is_ours(ledger, path + x) for x in files_in(path)):
            continue
        for rest in files_in(own):
            if path not in outputs or (_has_weights(own) and not rest.startswith("/checkpoint-")):
                yield own + rest, path + rest


def _is_ours(ledger: Ledger, path: str) -> bool:
    above = ledger.above(path)
    return any(
        x.is_bulk or (at == path and (x.maker is not None or x.is_shared)) for at, x in above
    )


def _has_weights(folder: str) -> bool:
    """Whether a Trainer has saved its final model there."""
    return any(x.endswith((".safetensors", "model.bin")) for x in os.listdir(folder))


def _put(ledger: Ledger, own: str, path: str) -> None:
    hand_over(ledger, path)
    copy(own, path)
    ledger.add("left", NOBODY, path, stamp(path))
    ledger.add("differs", NOBODY, path)
