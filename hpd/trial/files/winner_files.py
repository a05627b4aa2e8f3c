"""Puts trials' files at their paths, after a script's search and at a study's end."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator

from hpd.trial.files import attempt_end, table_merging
from hpd.trial.files.attempt_end import give_maker_a_copy, restore
from hpd.trial.files.copying import back_up, copy, files_in, is_same, link_or_copy, remove
from hpd.trial.files.ledger import Ledger, stamp
from hpd.trial.files.ledger_entries import NOBODY
from hpd.trial.files.path_classification import MARK, RANDOM_STATE, is_within
from hpd.trial.files.unwrapped import read_table, write

_VERSION = re.compile(r"(.*/version_)(\d+)/")


def give_to_script(
    ledger: Ledger,
    trials: list[int],
    removed: list[tuple[int, str]],
    best: dict[str, int],
    winner: int,
    rename: Callable[[str], str],
) -> dict[str, str]:
    """Leaves each path as if the trials had written and removed their files in this order. At
    a path in `best`, only that trial counts. Returns the source of each copy."""
    with attempt_end.copy_lock(ledger):
        versions: dict[str, str] = {}
        gone: set[str] = set()
        for trial in trials:
            for root in (path for remover, path in removed if remover == trial):
                versions = {x: y for x, y in versions.items() if not is_within(x, root)}
                gone.add(root)
            outputs = {rename(path): own for path, own in _outputs(ledger, trial)}
            left = {**outputs, **dict(left_by(ledger, trial))}
            versions.update(
                x for x in _renumbered(left, versions) if best.get(x[0], trial) == trial
            )
        for root in gone:
            needed = any(is_within(x, root) for x in versions)
            for path in [root + x for x in files_in(root)] if needed else [root]:
                if path not in versions:
                    remove(path)
        given = {x: y for x, y in versions.items() if x != y and not ledger.entry(x).is_table}
        for path, own in given.items():
            if not is_same(own, path):
                if os.path.lexists(path) and ledger.entry(path).maker is None:
                    back_up(ledger, path)
                _put(ledger, own, path, functools.partial(give, winner=winner))
        ledger.add("released", NOBODY)
    return given


def give(own: str, path: str, winner: int) -> None:
    """Checkpoints are large, so they are linked. A later run without hpd may write over
    those, so the winner's are copied."""
    trial, _, rest = own.rpartition("/trials/")[2].partition("/")
    is_checkpoint = "/checkpoint-" in rest or rest.endswith(".ckpt")
    is_linked = is_checkpoint and trial != str(winner) and not os.path.lexists(path)
    with contextlib.suppress(FileNotFoundError):  # the disk budget has just taken it
        (link_or_copy if is_linked else copy)(own, path)


def _outputs(ledger: Ledger, trial: int) -> Iterator[tuple[str, str]]:
    for path, place in ledger.member(trial).moved.items():
        own = f"{ledger.folder_of(trial)}/{place}"
        found = (x for x in files_in(own) if x and RANDOM_STATE not in x and MARK not in x)
        yield from ((path + rest, own + rest) for rest in found if place)


def _renumbered(left: dict[str, str], earlier: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Loggers take the next free `version_N`, which trials side by side all find to be the same."""
    names: dict[str, str] = {}
    for path, own in left.items():
        found = _VERSION.match(path)
        if found and own != path and found[0] not in names:
            options = (f"{found[1]}{number}/" for number in itertools.count(int(found[2])))
            taken = {x[0] for x in map(_VERSION.match, earlier) if x}
            names[found[0]] = next(x for x in options if x not in taken and not os.path.exists(x))
        yield (names[found[0]] + path[found.end() :] if found and own != path else path), own


def left_by(ledger: Ledger, trial: int) -> Iterator[tuple[str, str]]:
    """Each path at which the trial has left a file, and where that lies."""
    for path in sorted(ledger.member(trial).paths):
        entry, place = ledger.entries[path], ledger.place(trial, path)
        if trial in entry.private:
            yield from ((path + rest, place + rest) for rest in files_in(place))
        elif entry.is_cache or (
            entry.maker == trial and (entry.covers_files or not entry.is_folder)
        ):
            yield from ((path + rest, path + rest) for rest in files_in(path))


def end_study(study: str, winner: int | None) -> None:
    """Each path then holds the user's earlier file, or else the winner's."""
    with contextlib.closing(Ledger(study)) as ledger, attempt_end.copy_lock(ledger):
        if ledger.is_released:  # they are a script's, which has had the last word
            ledger.add("closed", NOBODY)
            return
        for trial in [x for x in ledger.members if ledger.is_own(x) and ledger.is_live(x)]:
            attempt_end.end_attempt(ledger, trial)  # its shim was killed
            attempt_end.claim_for_lost_attempt(ledger)
        for path in [x for x, entry in ledger.entries.items() if entry.is_abandoned]:
            if not any(path in x.filling for x in ledger.members.values()):  # for another study
                attempt_end.set_aside(path)
                ledger.release(NOBODY, path)
        _put_back_users_files(ledger)
        _take_away_losers_files(ledger, winner)
        for own, path in list(_versions(ledger, winner)) if winner is not None else []:
            if _is_free(ledger, path) and not is_same(own, path):
                _put(ledger, own, path)
        for path in [x for x, entry in ledger.entries.items() if entry.is_reloaded]:
            _join_rows(ledger, path)
        ledger.add("closed", NOBODY)


def _put_back_users_files(ledger: Ledger) -> None:
    """A backup stays only if it is the last copy of a file that a person has since replaced."""
    roots = {x for x, entry in ledger.entries.items() if entry.named_by or entry.private}
    for path in {x for root in roots | ledger.turns for x in attempt_end.backed_up(ledger, root)}:
        entry, backup = ledger.entry(path), ledger.backup(path)
        is_a_trials = entry.stamp == stamp(path) and not entry.is_program_cache
        if entry.is_table:
            remove(backup)
        elif not stamp(path):
            restore(ledger, path)
        elif is_a_trials and not is_same(backup, path):
            give_maker_a_copy(ledger, path)
            copies = (ledger.place(trial, path) for trial in entry.private)
            if entry.is_program_output and not any(is_same(x, path) for x in copies):
                attempt_end.set_aside(path)  # it may be a person's
            restore(ledger, path)
        if is_same(backup, path):
            remove(backup)


def _take_away_losers_files(ledger: Ledger, winner: int | None) -> None:
    """The next run would resume from an output that several trials wrote, if a loser's stayed."""
    members = [member for trial, member in ledger.members.items() if ledger.is_own(trial)]
    for path, writers in Counter(x for member in members for x in member.paths).items():
        entry = ledger.entries[path]
        is_output = entry.acts_as_output and not (entry.is_shared or entry.is_program_cache)
        is_losers = entry.is_by_another(winner) and not ledger.is_of_another_study(entry)
        if writers > 1 and is_output and is_losers and entry.stamp and entry.stamp == stamp(path):
            has_successor = winner is not None and os.path.lexists(ledger.place(winner, path))
            if not has_successor:
                give_maker_a_copy(ledger, path)
                restore(ledger, path)


def _join_rows(ledger: Ledger, path: str) -> None:
    """Joins the versions of a table that each trial built up by itself, having found none."""
    entry, rows = ledger.entries[path], b""
    if entry.is_table or not entry.differs or not _is_free(ledger, path):
        return
    give_maker_a_copy(ledger, path)
    with contextlib.suppress(table_merging.NotATable):
        for trial in sorted(filter(ledger.is_own, entry.private)):
            if own := read_table(ledger.place(trial, path)):
                rows = (rows and table_merging.merged(path, b"", own, rows, is_sure=True)) or own
        write(joined := ledger.base(NOBODY, path), rows)
        _put(ledger, joined, path)


def _is_free(ledger: Ledger, path: str) -> bool:
    """Whether it holds nothing, or what a trial left there and nobody has changed since."""
    entry = ledger.entry(path)
    if entry.maker is None or (entry.is_shared and not entry.differs):
        return not os.path.lexists(path)
    return not entry.is_table and stamp(path) in (None, entry.stamp)


def _versions(ledger: Ledger, trial: int) -> Iterator[tuple[str, str]]:
    """Yields its files with their paths, but none that would join a folder of the user's."""
    member = ledger.member(trial)
    places = {x: ledger.place(trial, x) for x in member.paths if trial in ledger.entries[x].private}
    outputs = {x: f"{ledger.folder_of(trial)}/{at}" for x, at in member.moved.items() if at}
    for path, own in [*places.items(), *outputs.items()]:
        if os.path.isdir(own) and not all(ledger.made_with(path + x) for x in files_in(path)):
            continue
        for rest in files_in(own):
            is_model = rest and not rest.startswith("/checkpoint-")  # a moved folder may be a link
            if path not in outputs or (is_model and _has_weights(own)):
                yield own + rest, path + rest


def _has_weights(folder: str) -> bool:
    """Whether a trainer has saved its final model there."""
    return any(x.endswith((".safetensors", "model.bin", ".ckpt")) for x in os.listdir(folder))


def _put(ledger: Ledger, own: str, path: str, how: Callable[[str, str], None] = copy) -> None:
    give_maker_a_copy(ledger, path)
    how(own, path)
    ledger.add_stamp(NOBODY, path)
    ledger.add("differs", NOBODY, path)
