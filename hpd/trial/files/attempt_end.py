"""Compares an attempt's files with other trials' once it has ended, and keeps what differs."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator

from hpd.trial import fsync
from hpd.trial.files import ledger_entries, path_classification, table_merging
from hpd.trial.files.copying import back_up, copy, files_in, is_same, link_or_copy, remove
from hpd.trial.files.ledger import Ledger, stamp
from hpd.trial.files.ledger_entries import NOBODY
from hpd.trial.files.path_classification import is_model, is_named_as_a_table, is_within
from hpd.trial.files.unwrapped import is_open_for_writing, read_table, write

#: Bytes. A smaller file that is written in training is a result or a signal, however alike.
_LEAST_LATE_CACHE = 1024
#: Bytes. Of the larger files that a script saves by a moved folder's old name, only models join it.
_LARGEST_JOINED = 2**26


@contextlib.contextmanager
def copy_lock(ledger: Ledger) -> Iterator[None]:
    """Keeps other shims from moving files. Copying takes long, so this is not the ledger's own
    lock, for which running trials would wait."""
    with open(f"{ledger.study}/files.ledger", "rb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        ledger.read()
        yield


def borrowed_output(ledger: Ledger, trial: int) -> str | None:
    """Returns a file that the trial read as a cache, and that has proved to be another's output."""
    member = ledger.member(trial)
    for path in sorted(member.borrowed):
        entry = ledger.entries[path]
        if entry.is_shared:
            continue
        if path in member.unsettled and not is_same(ledger.place(trial, path), path):
            with contextlib.suppress(table_merging.NotATable):
                _merged(ledger, trial, path, read_table(path))
                continue
            ledger.add("differs", trial, path)
        if entry.differs or (entry.is_output and not entry.is_cache):
            return path
    return None


def undo(ledger: Ledger, trial: int) -> None:
    """Removes the outputs of a trial that is to run again, and must not go on from them."""
    member = ledger.member(trial)
    for path in list(member.paths):
        entry = ledger.entries[path]
        if trial in entry.private:
            ledger.add("dropped", trial, path)
        is_output = entry.is_output or is_model(path)
        if entry.maker == trial and is_output and entry.is_unshared_file:
            _discard(ledger, trial, path)
    for folder in ["files", *filter(None, member.moved.values())]:
        remove(f"{ledger.folder_of(trial)}/{folder}")
    remove(ledger.base(trial, ledger.root + "/"))


def inherit(ledger: Ledger, donor: int, clone: int) -> None:
    """A clone goes on with its donor's training, and so needs the best model saved so far."""
    for path in sorted(ledger.member(donor).paths) if donor != clone else []:
        entry = ledger.entries[path]
        source = ledger.place(donor, path) if donor in entry.private else path
        is_output = (entry.is_output or is_model(path)) and not entry.is_shared
        is_donors = donor in entry.private or (entry.maker == donor and is_output)
        if is_donors and not entry.is_table and os.path.isfile(source):
            copy(source, ledger.place(clone, path))
            ledger.add("handed", clone, path)


def end_attempt(ledger: Ledger, trial: int) -> list[str]:
    """Returns the tables to which a trial's rows could not be added."""
    own = {path: ledger.entries[path] for path in ledger.member(trial).paths}
    for path in [x for x, entry in own.items() if entry.maker == trial and not entry.is_folder]:
        if own[path].is_half_written:
            if os.path.lexists(path):  # for a person to see: a retry must not take it for its own
                copy(path, ledger.place(trial, path))
            restore(ledger, path)
        elif own[path].stamp != stamp(path):
            ledger.add_stamp(trial, path)
    _complete_moved_folders(ledger, trial)
    remove(ledger.base(trial, f"{ledger.root}/.read"))
    ledger.add("ended", trial)
    unmerged = []
    for other in sorted(x for x, member in ledger.members.items() if member.unsettled):
        if not ledger.is_live(other):
            unsettled = list(ledger.member(other).unsettled)
            unmerged += [path for path in unsettled if not _settle(ledger, other, path)]
    if own:
        os.fsync(ledger.fd)
    return unmerged


def claim_for_lost_attempt(ledger: Ledger) -> None:
    """A shim that was killed has not recorded which of the user's files its programs replaced."""
    for path, entry in list(ledger.entries.items()):
        if not entry.named_by or entry.is_shared or ledger.is_live(entry.maker):
            continue
        backup, is_unrecorded = ledger.backup(path), entry.stamp != stamp(path)
        if is_unrecorded and os.path.isfile(backup) and not is_same(backup, path):
            ledger.add("program-output", NOBODY, path)
            ledger.add_stamp(NOBODY, path)


def _settle(ledger: Ledger, trial: int, path: str) -> bool:
    """Compares a private version with the file at the path, or leaves that until the file's maker
    has ended. Returns False if it has rows that could not be added to that file."""
    own, entry = ledger.place(trial, path), ledger.entries[path]
    pairs = [(own + rest, path + rest) for rest in files_in(own)]
    must_wait = any(ledger.is_live(ledger.entry(real).maker) for _, real in pairs)
    with contextlib.suppress(table_merging.NotATable):
        _merged(ledger, trial, path, read_table(path))
        if not entry.is_table:
            ledger.add("table", trial, path)
        return must_wait or _add_rows(ledger, trial, path)
    had_rows = is_named_as_a_table(path) and read_table(ledger.base(trial, path))
    if must_wait and is_open_for_writing(entry.pid, path):
        return True
    different = [real for private, real in pairs if not is_same(private, real)]
    for real in different:
        if real in ledger.entries and not ledger.entries[real].differs:
            ledger.add("differs", trial, real)
    if must_wait:
        return True
    if pairs and not different and _is_duplicate_cache(ledger, trial, path):
        ledger.add("duplicate", trial, path)
        remove(own)
        with contextlib.suppress(OSError):  # at the first folder that holds something
            while (own := os.path.dirname(own)) != ledger.folder_of(trial):
                os.rmdir(own)
        return True
    for _, real in pairs:
        give_maker_a_copy(ledger, real)
    ledger.add("settled", trial, path)
    return not (had_rows and different)


def _is_duplicate_cache(ledger: Ledger, trial: int, path: str) -> bool:
    """Whether a private version with the same bytes as the file at the path can be dropped."""
    member, own = ledger.member(trial), ledger.place(trial, path)
    is_late = ledger_entries.IN_TRAINING in member.unsettled[path]
    was_missing = ledger_entries.FOUND_MISSING in member.unsettled[path]
    is_in_private_folder = any(trial in x.private for _, x in ledger.above(path)[1:])
    if is_in_private_folder or sorted(files_in(own)) != sorted(files_in(path)):
        return False
    if is_late and os.lstat(own).st_size < _LEAST_LATE_CACHE:
        return False
    if ledger.entries[path].is_rewritten or path_classification.is_named_as_a_checkpoint(path):
        return not (was_missing or is_late or is_model(path))
    if is_model(path) and (is_late or not was_missing):
        return False
    # A model's folder stays whole, though its `config.json` is like every other's.
    for model in filter(is_model, member.paths):
        folder, own_model = os.path.dirname(model), ledger.place(trial, model)
        is_beside = path.startswith(f"{folder}/") and not is_within(ledger.root, folder)
        if is_beside and os.path.isfile(own_model) and (is_late or not is_same(own_model, model)):
            return False
    return True


def _merged(ledger: Ledger, trial: int, path: str, current: bytes) -> bytes | None:
    base, own = ledger.base(trial, path), ledger.place(trial, path)
    if not (os.path.isfile(base) and os.path.isfile(own)):
        raise table_merging.NotATable
    if not os.path.getsize(base) and current.count(b"\n") > 2 and is_same(own, path):
        raise table_merging.NotATable  # a cache that was built line by line
    history = ledger.member(trial).unsettled[path]
    is_appended = ledger_entries.APPENDED in history
    has_only_rows = is_appended and ledger_entries.MAY_HAVE_HEADING not in history
    is_sure = has_only_rows or ledger.entries[path].is_table
    return table_merging.merged(path, read_table(base), read_table(own), current, is_sure)


def _add_rows(ledger: Ledger, trial: int, path: str) -> bool:
    if ledger.entries[path].maker is None and os.path.exists(path):
        back_up(ledger, path)
    give_maker_a_copy(ledger, path)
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


def give_maker_a_copy(ledger: Ledger, path: str) -> None:
    """Others have written the path too, so its maker's last version goes to that trial's folder."""
    entry = ledger.entry(path)
    if (maker := entry.maker) is None or maker == NOBODY or entry.is_folder:
        return
    if stamp(path) and (entry.stamp == stamp(path) or entry.is_shared):
        if maker not in entry.private and os.path.isdir(ledger.folder_of(maker)):
            copy(path, ledger.place(maker, path))
            ledger.add("handed", maker, path)
        ledger.add_stamp(NOBODY, path)
    elif not ledger.is_live(maker):
        ledger.add("removed", maker, path)  # a person has changed it since


def _complete_moved_folders(ledger: Ledger, trial: int) -> None:
    """What the script wrote into its output folder by the old name joins the rest."""
    for path, own, target in _written_by_old_names(ledger, trial):
        is_wanted = os.path.getsize(own) < _LARGEST_JOINED or is_model(path)
        if is_wanted and not (os.path.lexists(target) or path.endswith(".csv")):
            (copy if own == path else link_or_copy)(own, target)


def reopen_moved_folders(ledger: Ledger, trial: int) -> None:
    """Removes those copies, or a further attempt would change them and leave the files stale."""
    for _, own, target in _written_by_old_names(ledger, trial):
        if (original := stamp(own)) and original.is_like(stamp(target)):
            remove(target)


def _written_by_old_names(ledger: Ledger, trial: int) -> Iterator[tuple[str, str, str]]:
    """Yields each file's path, the trial's version of it, and its place in the moved folder."""
    for folder, place in ledger.member(trial).moved.items():
        for path, entry in [] if is_within(ledger.root, folder) else ledger.below(folder):
            own = ledger.place(trial, path) if trial in entry.private else path
            target = f"{ledger.folder_of(trial)}/{place}{path[len(folder) :]}"
            is_own = (trial in entry.private or entry.maker == trial) and not entry.is_shared
            if is_own and target != own and os.path.isfile(own):
                yield path, own, target


def set_aside(path: str) -> None:
    """No trial must take it for whole, and it is not hpd's to delete."""
    if os.path.lexists(path):
        os.rename(path, f"{path}.incomplete-{time.time_ns()}")


def backed_up(ledger: Ledger, root: str) -> list[str]:
    """The user's files at that path or below it, of which the study has a backup."""
    return [root + rest for rest in files_in(ledger.backup(root))]


def restore(ledger: Ledger, path: str) -> None:
    """Leaves the path as it was before the study."""
    if backup := ledger.find_backup(path):
        copy(backup, path)
        ledger.add("removed", NOBODY, path)
    else:
        _discard(ledger, NOBODY, path)


def _discard(ledger: Ledger, trial: int, path: str) -> None:
    with ledger:  # or the record would undo the claim of a trial that made the path in between
        remove(path)
        ledger.add("removed", trial, path)
