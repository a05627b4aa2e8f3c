"""Sorts a study's files out once an attempt, a script's search or the whole study has ended."""

from __future__ import annotations

import contextlib
import fcntl
import filecmp
import os
import shutil
from collections.abc import Iterator

from hpd.trial import durable
from hpd.trial.files import paths, tables
from hpd.trial.files.changes import keep_earlier, make_way, write
from hpd.trial.files.ledger import NOBODY, Ledger, stamp
from hpd.trial.files.view import holds_open, read_table

#: Bytes. A smaller file that is written in training is a result or a mark, however alike.
_LEAST_LATE_CACHE = 1024


@contextlib.contextmanager
def alone(ledger: Ledger) -> Iterator[None]:
    """Copying takes long, so this is not the ledger's lock, for which running trials would wait."""
    fd = os.open(ledger.study, os.O_RDONLY)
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
        if path in member.unsettled and not _is_same(ledger.place(trial, path), path):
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
            _remove(path)
            ledger.add("gone", trial, path)
    own = ledger.folder_of(trial)
    for folder in ["files", *filter(None, ledger.member(trial).moved.values())]:
        _remove(f"{own}/{folder}")
    _remove(ledger.base(trial, ledger.root + "/"))


def inherit(ledger: Ledger, donor: int, clone: int) -> None:
    """A clone goes on with its donor's training, and so with the best model saved so far."""
    for path in sorted(ledger.member(donor).paths) if donor != clone else []:
        entry = ledger.entries[path]
        source = ledger.place(donor, path) if donor in entry.private else path
        is_its_own = donor in entry.private or entry.maker == donor
        is_output = entry.is_output or paths.is_model(path)
        if is_its_own and is_output and not entry.is_shared and os.path.isfile(source):
            copy(source, ledger.place(clone, path))
            ledger.add("handed", clone, path)


def end_attempt(ledger: Ledger, trial: int) -> list[str]:
    """Returns the tables to which a trial's rows could not be added."""
    for path in list(ledger.member(trial).paths):
        entry = ledger.entries[path]
        if entry.maker == trial and not entry.is_folder and entry.stamp != stamp(path):
            ledger.add("left", trial, path, stamp(path))
    _complete_moved_folders(ledger, trial)
    ledger.add("ended", trial)
    unmerged = []
    for other in sorted(ledger.unsettled):
        member = ledger.member(other)
        for path in [] if member.is_live else list(member.unsettled):
            unmerged += [] if _settle(ledger, other, path) else [path]
    if ledger.member(trial).paths:
        os.fsync(ledger.fd)
    return unmerged


def _settle(ledger: Ledger, trial: int, path: str) -> bool:
    """Compares a trial's version with the one at the path, or leaves that until its maker ends."""
    own, entry = ledger.place(trial, path), ledger.entries[path]
    pairs = [(own + rest, path + rest) for rest in _files_in(own)]
    makers = [ledger.entries[x].maker for _, x in pairs if x in ledger.entries]
    is_early = any(map(ledger.is_live, makers))
    with contextlib.suppress(tables.NotATable):
        _merged(ledger, trial, path, read_table(path))
        if not entry.is_table:
            ledger.add("table", trial, path)
        return is_early or _add_rows(ledger, trial, path)
    if is_early and holds_open(entry.pid, path):
        return True
    different = [real for mine, real in pairs if not _is_same(mine, real)]
    for real in different:
        if real in ledger.entries and not ledger.entries[real].differs:
            ledger.add("differs", trial, real)
    if is_early:
        return True
    if pairs and not different and _is_a_copy_too_many(ledger, trial, path):
        ledger.add("same", trial, path)
        _remove(own)
        with contextlib.suppress(OSError):  # at the first folder that holds something
            while (own := os.path.dirname(own)) != ledger.folder_of(trial):
                os.rmdir(own)
        return True
    for _, real in pairs:
        hand_over(ledger, real)
    ledger.add("settled", trial, path)
    return True


def _is_a_copy_too_many(ledger: Ledger, trial: int, path: str) -> bool:
    """Of a cache. A model's folder stays whole, though its `config.json` is like every other's."""
    member, own = ledger.member(trial), ledger.place(trial, path)
    history = member.unsettled[path]
    if any(trial in x.private for _, x in ledger.above(path)[1:]):
        return False
    if sorted(_files_in(own)) != sorted(_files_in(path)):
        return False
    if "t" in history and os.lstat(own).st_size < _LEAST_LATE_CACHE:
        return False
    if paths.is_model(path) and ("a" not in history or "t" in history):
        return False
    for other in member.paths:
        folder = os.path.dirname(other)
        is_beside = path.startswith(f"{folder}/") and not f"{ledger.root}/".startswith(f"{folder}/")
        model = ledger.place(trial, other)
        is_a_model = is_beside and paths.is_model(other) and os.path.isfile(model)
        if is_a_model and ("t" in history or not _is_same(model, other)):
            return False
    return True


def _merged(ledger: Ledger, trial: int, path: str, current: bytes) -> bytes | None:
    base, own = ledger.base(trial, path), ledger.place(trial, path)
    if not (os.path.isfile(base) and os.path.isfile(own)):
        raise tables.NotATable
    is_appended = "+" in ledger.member(trial).unsettled[path] or ledger.entries[path].is_table
    return tables.merged(path, read_table(base), read_table(own), current, is_appended)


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
            durable.sync(part)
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
        if maker not in entry.private:
            copy(path, ledger.place(maker, path))
            ledger.add("handed", maker, path)
        ledger.add("left", NOBODY, path, stamp(path))
    elif not ledger.is_live(maker):
        ledger.add("gone", maker, path)  # a person has changed it since


def _complete_moved_folders(ledger: Ledger, trial: int) -> None:
    """What the script wrote into its output folder by the old name joins the rest."""
    member = ledger.member(trial)
    for folder, place in member.moved.items():
        for path, entry in (
            [] if f"{ledger.root}/".startswith(f"{folder}/") else ledger.below(folder)
        ):
            own = ledger.place(trial, path) if trial in entry.private else path
            is_its_own = trial in entry.private or entry.maker == trial
            is_small = os.path.isfile(own) and os.path.getsize(own) < 2**26
            if is_its_own and os.path.isfile(own) and (is_small or paths.is_model(path)):
                target = f"{ledger.folder_of(trial)}/{place}{path[len(folder) :]}"
                if not (os.path.lexists(target) or entry.is_shared or path.endswith(".csv")):
                    link_or_copy(own, target) if own != path else copy(own, target)


def give_to_script(ledger: Ledger, trials: list[int]) -> None:
    """After its search, a script finds what its objective wrote. The last of `trials` prevails."""
    with alone(ledger):
        versions = {
            path + rest: ledger.place(trial, path) + rest
            for trial in trials
            for path in sorted(ledger.member(trial).results | _handed(ledger, trial))
            for rest in _files_in(ledger.place(trial, path))
        }
        for path, own in versions.items():
            entry = ledger.entries.get(path)
            if not (entry and entry.is_table) and not _is_same(own, path):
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
            for trial in [x for x, member in ledger.members.items() if member.is_live]:
                end_attempt(ledger, trial)  # its shim was killed
            for path, entry in list(ledger.entries.items()):
                earlier = ledger.earlier(path)
                if not os.path.isfile(earlier):
                    continue
                if _is_same(earlier, path) or entry.is_table:
                    _remove(earlier)
                elif (
                    len(entry.private) > 1 and entry.maker == NOBODY and entry.stamp == stamp(path)
                ):
                    restore(ledger, path)
            for own, path in list(_versions(ledger, winner)) if winner is not None else []:
                if _is_free(ledger, path) and not _is_same(own, path):
                    _put(ledger, own, path)
    finally:
        os.close(ledger.fd)


def _is_free(ledger: Ledger, path: str) -> bool:
    """Whether it holds nothing, or what a trial left there and nobody has changed since."""
    entry = ledger.entries.get(path)
    if entry is None or entry.maker is None or entry.is_shared:
        return not os.path.lexists(path)
    return stamp(path) in ("", entry.stamp)


def _versions(ledger: Ledger, trial: int) -> Iterator[tuple[str, str]]:
    """Its files with their paths, but for any that would be mixed into a folder of the user's."""
    member = ledger.member(trial)
    places = {x: ledger.place(trial, x) for x in member.paths if trial in ledger.entries[x].private}
    outputs = {x: f"{ledger.folder_of(trial)}/{at}" for x, at in member.moved.items() if at}
    for path, own in [*places.items(), *outputs.items()]:
        if os.path.isdir(own) and not all(_is_ours(ledger, path + x) for x in _files_in(path)):
            continue
        for rest in _files_in(own):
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


def restore(ledger: Ledger, path: str) -> None:
    """Leaves the path as it was before the study."""
    earlier = ledger.earlier(path)
    copy(earlier, path) if os.path.lexists(earlier) else _remove(path)
    ledger.add("gone", NOBODY, path)


def copy(source: str, target: str) -> None:
    """The target is whole or as it was, whatever happens."""
    make_way(target)
    part = f"{target}.hpd-part"
    try:
        shutil.copy2(source, part, follow_symlinks=False)
        durable.sync(part)
        os.rename(part, target)
    finally:
        _remove(part)
    durable.sync(os.path.dirname(target))


def link_or_copy(source: str, target: str) -> None:
    make_way(target)
    try:
        os.link(source, target)
    except OSError:
        copy(source, target)


def _files_in(path: str) -> list[str]:
    """What follows the path in the name of each. For a file that is nothing."""
    if os.path.islink(path) or os.path.isfile(path):
        return [""]
    return [f"{at}/{name}"[len(path) :] for at, _, names in os.walk(path) for name in names]


def _is_same(one: str, other: str) -> bool:
    try:
        if os.path.islink(one) or os.path.islink(other):
            return os.readlink(one) == os.readlink(other)
        filecmp.clear_cache()
        return filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(path)
