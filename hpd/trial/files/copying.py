"""Copies, compares and removes files as they are on the disk, whatever a trial sees."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
from collections.abc import Iterator

from hpd.trial import fsync
from hpd.trial.files.ledger import Ledger
from hpd.trial.files.unwrapped import bypassed, exists, make_parents


def copy(source: str, target: str) -> None:
    """The target is whole or as it was, whatever happens."""
    make_parents(target)
    part = f"{target}.hpd-part"
    try:
        shutil.copy2(source, part, follow_symlinks=False)
        fsync.sync(part)
        os.rename(part, target)
    finally:
        remove(part)
    fsync.sync(os.path.dirname(target))


def link_or_copy(source: str, target: str) -> None:
    make_parents(target)
    try:
        os.link(source, target)
    except OSError:
        copy(source, target)


def back_up(ledger: Ledger, path: str) -> None:
    """Copies the user's file into the study's folder, unless that has been done."""
    if not exists(ledger.backup(path)):
        with bypassed():
            copy(ledger.find_backup(path) or path, ledger.backup(path))


def files_in(path: str) -> Iterator[str]:
    """Yields what follows the path in each file's name. For a file or a link, that is nothing."""
    if os.path.islink(path) or os.path.isfile(path):
        yield ""
    else:
        for folder, _, names in os.walk(path):
            yield from (os.path.join(folder, name)[len(path) :] for name in names)


def is_same(one: str, other: str) -> bool:
    try:
        if os.path.islink(one) or os.path.islink(other):
            return os.readlink(one) == os.readlink(other)
        filecmp.clear_cache()
        return filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(path)
