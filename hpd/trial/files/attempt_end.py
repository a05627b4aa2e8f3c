"""Compares an attempt's files with other trials' once it has ended, and keeps what differs."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator

from hpd.trial import fsync
from hpd.trial.files import paths, tables
from hpd.trial.files.disk import copy, files_in, is_same, link_or_copy, remove
from hpd.trial.files.ledger import NOBODY, Ledger, is_same_stamp, stamp
from hpd.trial.files.unwrapped import holds_open, read_table, write
from hpd.trial.files.writes import keep_earlier

#: Bytes. A smaller file that is written in training is a result or a mark, however alike.
_LEAST_LATE_CACHE = 1024


@contextlib.contextmanager
def alone(ledger: Ledger) -> Iterator[None]:
    """Copying takes long, so this is not the ledger's lock, for which running trials would wait."""
    fd = os.open(f"{ledger.study}/files.ledger", os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        ledger.read()
        yield
    finally:
        os.close(fd)


def misread(ledger: Ledger, trial: int) -> str | None:
    """A file of another trial's that it took for a cache, and that has proved to be an output."""
    member = ledger.member(trial)
    for path in sorted(member.borrowed):
        entry = ledger.entries.get(path)
        if entry is None or entry.is_shared:
            continue
        if path in member.unsettled and not is_same(ledger.place(trial, path), path):
            try:
                _merged(ledger, trial, path, read_table(path))
                continue
            except tables.NotATable:
                ledger.add("differs", trial, path)
        if entry.differs or (entry.is_output and not entry.is_cache):
            return path
    return None


def undo(ledger: Ledger, trial: int) -> None:
    """The trial is to run again, and must not go on from what it has written."""
    for path in list(ledger.member(trial).paths):
        entry = ledger.entries[path]
        if trial in entry.private:
            ledger.add("dropped", trial, path)
        is_output = entry.is_output or paths.is_model(path)
        if entry.maker == trial and is_output and not (entry.is_folder or entry.is_shared):
            remove(path)
            ledger.add("gone", trial, path)
    own = ledger.folder_of(trial)
    for folder in ["files", *filter(None, ledger.member(trial).moved.values())]:
        remove(f"{own}/{folder}")
    remove(ledger.base(trial, ledger.root + "/"))


def inherit(ledger: Ledger, donor: int, clone: int) -> None:
    """A clone goes on with its donor's training, and so with the best model saved so far."""
    for path in sorted(ledger.member(donor).paths) if donor != clone else []:
        entry = ledger.entries[path]
        source = ledger.place(donor, path) if donor in entry.private else path
        is_output = (entry.is_output or paths.is_model(path)) and not entry.is_shared
        is_its_own = donor in entry.private or (entry.maker == donor and is_output)
        if is_its_own and not entry.is_table and os.path.isfile(source):
            copy(source, ledger.place(clone, path))
            ledger.add("handed", clone, path)


def end_attempt(ledger: Ledger, trial: int) -> list[str]:
    """Returns the tables to which a trial's rows could not be added."""
    for path in list(ledger.member(trial).paths):
        entry = ledger.entries[path]
        if entry.maker == trial and entry.is_spoilt and not entry.is_folder:
            if os.path.lexists(path):  # for a person to see: a retry must not take it for its own
                copy(path, ledger.place(trial, path))
            restore(ledger, path)
        elif entry.maker == trial and not entry.is_folder and entry.stamp != stamp(path):
            ledger.add("left", trial, path, stamp(path))
    _complete_moved_folders(ledger, trial)
    remove(ledger.base(trial, f"{ledger.root}/.read"))
    ledger.add("ended", trial)
    unmerged = []
    for other in sorted(ledger.unsettled):
        member = ledger.member(other)
        for path in [] if member.is_live else list(member.unsettled):
            unmerged += [] if _settle(ledger, other, path) else [path]
    if ledger.member(trial).paths:
        os.fsync(ledger.fd)
    return unmerged


def claim_for_lost_attempt(ledger: Ledger) -> None:
    """A shim that was killed has not recorded which of the user's files its programs replaced."""
    for path, entry in list(ledger.entries.items()):
        if not entry.namers or entry.is_shared or ledger.is_live(entry.maker):
            continue
        earlier, is_unrecorded = ledger.earlier(path), entry.stamp != stamp(path)
        if is_unrecorded and os.path.isfile(earlier) and not is_same(earlier, path):
            ledger.add("unseen", NOBODY, path, "yes")
            ledger.add("left", NOBODY, path, stamp(path))


def _settle(ledger: Ledger, trial: int, path: str) -> bool:
    """Compares a trial's version with the one at the path, or leaves that until its maker ends."""
    own, entry = ledger.place(trial, path), ledger.entries[path]
    pairs = [(own + rest, path + rest) for rest in files_in(own)]
    makers = [ledger.entries[x].maker for _, x in pairs if x in ledger.entries]
    is_early = any(map(ledger.is_live, makers))
    with contextlib.suppress(tables.NotATable):
        _merged(ledger, trial, path, read_table(path))
        if not entry.is_table:
            ledger.add("table", trial, path)
        return is_early or _add_rows(ledger, trial, path)
    has_lost_rows = paths.is_named_as_a_table(path) and bool(read_table(ledger.base(trial, path)))
    if is_early and holds_open(entry.pid, path):
        return True
    different = [real for mine, real in pairs if not is_same(mine, real)]
    for real in different:
        if real in ledger.entries and not ledger.entries[real].differs:
            ledger.add("differs", trial, real)
    if is_early:
        return True
    if pairs and not different and _is_a_copy_too_many(ledger, trial, path):
        ledger.add("same", trial, path)
        remove(own)
        with contextlib.suppress(OSError):  # at the first folder that holds something
            while (own := os.path.dirname(own)) != ledger.folder_of(trial):
                os.rmdir(own)
        return True
    for _, real in pairs:
        hand_over(ledger, real)
    ledger.add("settled", trial, path)
    return not (has_lost_rows and different)


def _is_a_copy_too_many(ledger: Ledger, trial: int, path: str) -> bool:
    """Of a cache. A model's folder stays whole, though its `config.json` is like every other's."""
    member, own = ledger.member(trial), ledger.place(trial, path)
    history = member.unsettled[path]
    if any(trial in x.private for _, x in ledger.above(path)[1:]):
        return False
    if sorted(files_in(own)) != sorted(files_in(path)):
        return False
    if "t" in history and os.lstat(own).st_size < _LEAST_LATE_CACHE:
        return False
    if ledger.entries[path].is_rewritten or paths.is_a_checkpoint(path):
        return "a" not in history and not paths.is_model(path) and "t" not in history
    if paths.is_model(path) and ("a" not in history or "t" in history):
        return False
    for other in member.paths:
        folder = os.path.dirname(other)
        is_beside = path.startswith(f"{folder}/") and not f"{ledger.root}/".startswith(f"{folder}/")
        model = ledger.place(trial, other)
        is_a_model = is_beside and paths.is_model(other) and os.path.isfile(model)
        if is_a_model and ("t" in history or not is_same(model, other)):
            return False
    return True


def _merged(ledger: Ledger, trial: int, path: str, current: bytes) -> bytes | None:
    base, own = ledger.base(trial, path), ledger.place(trial, path)
    if not (os.path.isfile(base) and os.path.isfile(own)):
        raise tables.NotATable
    if not os.path.getsize(base) and current.count(b"\n") > 2 and is_same(own, path):
        raise tables.NotATable  # a cache that was built line by line
    history = ledger.member(trial).unsettled[path]
    is_sure = ("+" in history and "f" not in history) or ledger.entries[path].is_table
    return tables.merged(path, read_table(base), read_table(own), current, is_sure)


def _add_rows(ledger: Ledger, trial: int, path: str) -> bool:
    if ledger.entries[path].maker is None and os.path.exists(path):
        keep_earlier(ledger, path)
    hand_over(ledger, path)
    real, current = os.path.realpath(path), read_table(path)
    if (rows := _merged(ledger, trial, path, current)) is not None:
        if rows.startswith(current):  # others may be appending to it
            with open(real, "ab") as file:
                file.write(rows[len(current) :])
        else:
            write(part := f"{real}.hpd-part", rows)
            shutil.copymode(real, part)
            fsync.sync(part)
            os.rename(part, real)
        write(ledger.base(trial, path), read_table(ledger.place(trial, path)))
    ledger.add("settled", trial, path)
    return rows is not None


def hand_over(ledger: Ledger, path: str) -> None:
    """Others have written the path too, so its maker's last version goes to that one's folder."""
    entry = ledger.entries.get(path)
    if entry is None or entry.is_folder or entry.maker in (None, NOBODY):
        return
    maker = entry.maker
    assert maker is not None
    if stamp(path) and (entry.stamp == stamp(path) or entry.is_shared):
        if maker not in entry.private and os.path.isdir(ledger.folder_of(maker)):
            copy(path, ledger.place(maker, path))
            ledger.add("handed", maker, path)
        ledger.add("left", NOBODY, path, stamp(path))
    elif not ledger.is_live(maker):
        ledger.add("gone", maker, path)  # a person has changed it since


def _complete_moved_folders(ledger: Ledger, trial: int) -> None:
    """What the script wrote into its output folder by the old name joins the rest."""
    for path, own, target in _written_by_old_names(ledger, trial):
        is_wanted = os.path.getsize(own) < 2**26 or paths.is_model(path)
        if is_wanted and not (os.path.lexists(target) or path.endswith(".csv")):
            link_or_copy(own, target) if own != path else copy(own, target)


def reopen_moved_folders(ledger: Ledger, trial: int) -> None:
    """A further attempt would replace or remove those copies, and leave the files as they were."""
    for _, own, target in _written_by_old_names(ledger, trial):
        if is_same_stamp(stamp(own), stamp(target)):
            remove(target)


def _written_by_old_names(ledger: Ledger, trial: int) -> Iterator[tuple[str, str, str]]:
    """Each file's path, where the trial's version lies, and its place in the moved folder."""
    for folder, place in ledger.member(trial).moved.items():
        holds_project = f"{ledger.root}/".startswith(f"{folder}/")
        for path, entry in [] if holds_project else ledger.below(folder):
            own = ledger.place(trial, path) if trial in entry.private else path
            is_its_own = trial in entry.private or entry.maker == trial
            if is_its_own and os.path.isfile(own) and not entry.is_shared:
                target = f"{ledger.folder_of(trial)}/{place}{path[len(folder) :]}"
                if target != own:
                    yield path, own, target


def restore_removed(ledger: Ledger, root: str) -> None:
    for rest in files_in(ledger.earlier(root)):
        if not os.path.lexists(root + rest):
            restore(ledger, root + rest)


def set_aside(path: str) -> None:
    """No trial must take it for whole, and it is not hpd's to delete."""
    if os.path.lexists(path):
        os.rename(path, f"{path}.incomplete-{time.time_ns()}")


def take_away(ledger: Ledger, trial: int, path: str) -> None:
    """Moves its version to its own folder, and leaves the path as it was before the study."""
    if os.path.lexists(path):
        copy(path, ledger.place(trial, path))
        ledger.add("handed", trial, path)
    restore(ledger, path)


def restore(ledger: Ledger, path: str) -> None:
    """Leaves the path as it was before the study."""
    copy(earlier, path) if (earlier := ledger.any_earlier(path)) else remove(path)
    ledger.add("gone", NOBODY, path)
