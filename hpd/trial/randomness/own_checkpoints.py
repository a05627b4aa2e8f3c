"""Finds where training resumes in a script that resumes from files of its own.

When the script writes a file inside a loop, its generators' states are kept. A later attempt that
reads that file gets them back as it enters the loop, so a split in between stays the same. Only the
last loop to have written counts: an earlier one prepared the data.
"""

from __future__ import annotations

import _thread
import os
import posix  # hpd wraps the functions of `os` in trials
import sys
import time

from hpd.trial.files.path_classification import RANDOM_STATE
from hpd.trial.files.unwrapped import write

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: Seconds that keeping states may take, and beyond those, its share of the time.
_FREE, _SHARE = 0.5, 0.01
_DIGITS = dict.fromkeys(b"0123456789")

#: For the lines that wrote each file: its name, the loops around them, and the generators' states.
_saves: dict[str, dict[str, Any]] = {}
#: The saves of earlier attempts that this one may yet resume from, by name.
earlier: dict[str, dict[str, Any]] = {}
_path, _main, _due = "", (0, 0), 0.0


def enter_trial() -> None:
    global _path, _main
    if os.environ.get("HPD_RESUME") or "--multiprocessing-fork" in sys.argv:
        return
    _path = f"{os.environ['HPD_TRIAL_DIR']}/{RANDOM_STATE}-{os.path.basename(sys.argv[0])[:99]}"
    _main = os.getpid(), _thread.get_ident()
    if os.environ.get("HPD_ATTEMPT") != "0" and os.path.exists(_path):
        from hpd.trial import codec

        try:
            with open(_path, "rb") as file:
                _saves.update(codec.unpack(file.read()))
        except (OSError, ValueError):  # cut short by a power cut
            return
        earlier.update({save["name"]: save for save in _saves.values()})


def reading(path: Any) -> None:
    if (save := earlier.get(_name(path))) and _main == (os.getpid(), _thread.get_ident()):
        from hpd.trial.randomness import resume

        del earlier[save["name"]]
        resume.restore_own_at_loop(save)


def writing(path: Any) -> None:
    global _due
    if _main != (os.getpid(), _thread.get_ident()) or isinstance(path, int):
        return
    earlier.pop(name := _name(path), None)
    if (began := time.monotonic()) < _due or os.environ.get("RANK", "0") != "0":
        return
    due, _due = max(_due, began - _FREE / _SHARE), float("inf")  # what follows writes too
    try:
        _keep(name)
    except Exception:  # the script's own write must go ahead, say with a module of ours shadowed
        pass
    finally:
        _due = due + (time.monotonic() - began) / _SHARE


def _keep(name: str) -> None:
    from hpd.trial import codec
    from hpd.trial.randomness import resume

    if save := resume.in_own_loop():
        for site in [x for x in _saves if list(_saves[x]["loops"][0]) != list(save["loops"][0])]:
            del _saves[site]
        _saves.pop(save["site"], None)
        _saves[save["site"]] = {**save, "name": name}
        write(f"{_path}.new", codec.pack(_saves))
        posix.replace(f"{_path}.new", _path)


def _name(path: Any) -> str:
    """Without its numbers, which count epochs, and without hpd's home, which may move."""
    return os.path.abspath(os.fsdecode(path)).rpartition("/trials/")[2].translate(_DIGITS)
