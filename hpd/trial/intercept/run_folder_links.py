"""Shows each trial's folder as `output_dir/run-N`, but only while the script that searched runs.

A link that outlived it would let a later run write into the study. So at the script's end the best
trial's link becomes a copy, and the others go.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import shutil
import time

from hpd.trial import channel, intercept
from hpd.trial.intercept import search_record

_RECORD = "links"
#: For each search that has begun, the links of its best trials.
_best: dict[int, list[str]] = {}


def add(number: int, run: str, link: str, folder: str) -> None:
    """`number` is the search's, and `run` is what a BestRun would call the trial."""
    entry = [number, run, *map(os.fsencode, (os.path.abspath(link), folder))]
    search_record.append(_RECORD, entry, sync=True)
    _make(os.path.abspath(link), folder)


def show(number: int, best: list[str]) -> None:
    """Makes all of a search's, which an earlier attempt, or another study, may have removed."""
    if not _best:
        atexit.register(finish)
    _best[number] = []
    for search_number, run, link, folder in _recorded(intercept.folder):
        if search_number == number:
            _make(link, folder)
            _best[number] += [link] * (run in best)


def finish(keeps_all: bool = False) -> None:
    if not _best or os.getpid() != intercept.pid:
        return
    wanted = {link for links in _best.values() for link in links}
    _best.clear()
    for _, _, link, folder in _recorded(intercept.folder):
        if (keeps_all or link in wanted) and _leads_to(link, folder):
            _copy(folder, link)
    remove(intercept.folder)
    if keeps_all:  # these folders are now the script's own
        search_record.remove(_RECORD)


def remove(search_folder: str) -> None:
    """The daemon does this too, for a script that was killed."""
    for _, _, link, folder in _recorded(search_folder):
        with contextlib.suppress(OSError):
            if _leads_to(link, folder):
                os.unlink(link)


def in_this_home(search_folder: str, folder: str) -> str:
    """A trial's folder on record is from before the home was moved or copied, if it has been."""
    study = os.path.dirname(search_folder)
    found = re.search(rf"/studies/{os.path.basename(study)}(/trials/\d+/.*)", folder, re.DOTALL)
    return study + found[1] if found and not folder.startswith(f"{study}/") else folder


def _recorded(search_folder: str) -> list[tuple[int, str, str, str]]:
    try:
        entries = search_record.read(_RECORD, search_folder)
    except OSError:
        return []
    return [
        (number, run, os.fsdecode(link), in_this_home(search_folder, os.fsdecode(folder)))
        for number, run, link, folder in entries
    ]


def _leads_to(link: str, folder: str) -> bool:
    """Also if it did before the home was moved, and now leads nowhere."""
    with contextlib.suppress(OSError):
        target = os.readlink(link)
        tail = folder.rpartition("/studies/")[2]
        return target == folder or (target.endswith(f"/{tail}") and not os.path.exists(link))
    return False


def _make(link: str, folder: str) -> None:
    try:
        os.makedirs(os.path.dirname(link), exist_ok=True)
        if os.path.islink(link):
            os.unlink(link)
        elif os.path.exists(link):  # the script would take it for this trial's
            aside = os.path.join(os.path.dirname(link), time.strftime("earlier-%Y%m%d-%H%M%S"))
            os.makedirs(aside, exist_ok=True)
            os.rename(link, os.path.join(aside, os.path.basename(link)))
            text = f"What an earlier search left in {os.path.dirname(link)} is now in earlier-*."
            channel.note("earlier runs", text)
        os.symlink(folder, link)
    except OSError as error:
        _note(f"{link} could not be made ({error.strerror}).")


def _copy(folder: str, link: str) -> None:
    new = os.path.join(os.path.dirname(link), f".unfinished-{os.path.basename(link)}")
    shutil.rmtree(new, ignore_errors=True)
    try:
        shutil.copytree(folder, new, symlinks=True)
        os.unlink(link)
        os.rename(new, link)
    except OSError as error:
        shutil.rmtree(new, ignore_errors=True)
        _note(f"The best trial could not be copied to {link} ({str(error)[:200]}).")


def _note(text: str) -> None:
    text += " The trials' checkpoints are in their own folders: see `hpctl best`."
    channel.note("run folder", text)
