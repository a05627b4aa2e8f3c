"""Copies, compares and removes files, where a trial's view is not in force."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil

from hpd.trial import fsync
from hpd.trial.files.unwrapped import make_way


def copy(source: str, target: str) -> None:
    """The target is whole or as it was, whatever happens."""
    make_way(target)
    part = f"{target}.hpd-part"
    try:
        shutil.copy2(source, part, follow_symlinks=False)
        fsync.sync(part)
        os.rename(part, target)
    finally:
        remove(part)
    fsync.sync(os.path.dirname(target))


def link_or_copy(source: str, target: str) -> None:
    make_way(target)
    try:
        os.link(source, target)
    except OSError:
        copy(source, target)


def files_in(path: str) -> list[str]:
    """What follows the path in the name of each. For a file that is nothing."""
    if os.path.islink(path) or os.path.isfile(path):
        return [""]
    return [f"{at}/{name}"[len(path) :] for at, _, names in os.walk(path) for name in names]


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
