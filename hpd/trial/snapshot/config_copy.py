"""Gives a trial's Python processes its copy of the study's config file, at that file's own path.

So a script that opens a fixed path needs no change, and paths that start from the file's folder,
as an include's does, lead where they always did.
"""

from __future__ import annotations

import os
import sys

from hpd.trial.files.unwrapped import real_path
from hpd.trial.snapshot import reader

#: The path of the trial's copy, or nothing if the study has no `config`.
copy = ""
_file = ""
_suffixes: tuple[str, ...] = ()  # of the paths that may lead to the file
_unchecked: list[str] = []  # the process's arguments, until it first opens the copy


def enter_trial() -> None:
    global copy, _file, _suffixes
    copy, file = os.environ.get("HPD_CONFIG", ""), os.environ.get("HPD_CONFIG_FILE", "")
    if not (copy and file):
        return
    _file, _suffixes = real_path(file), (os.path.splitext(file)[1],)
    _unchecked[:] = sys.argv[1:]
    # The command has the copy's path, in case it is for a program that is not Python.
    if shown := os.environ.get("HPD_CONFIG_SHOWN"):
        shown = shown if stands_for(os.path.abspath(shown)) else file
        for at, word in enumerate(sys.argv):
            if word == copy or word.endswith(f"={copy}"):
                sys.argv[at] = word.removesuffix(copy) + shown


def stands_for(path: str) -> bool:
    """`path` is absolute."""
    return path.endswith(_suffixes) and real_path(path) == _file


def is_meant(absolute: str | None, given: object) -> bool:
    """A path in hpd's own folders, as the copy's is, comes with no `absolute` form."""
    return stands_for(absolute) if absolute else bool(copy) and str(given) == copy


def opening() -> str:
    """Returns the copy's path. The command's own options were checked at submit, but not those that
    a wrapper adds."""
    words, snapshot = _unchecked[:], reader.current
    _unchecked.clear()
    scripts = [snapshot.find(x) for x in snapshot.reached if words and x.endswith("sh")]
    if scripts and "HPD_CHANNEL" in os.environ:
        from hpd.trial import parameter_receipts

        texts = [x.read().decode(errors="replace") for x in scripts if x]
        parameter_receipts.check_overruled(words, "\n".join(texts))
    return copy
