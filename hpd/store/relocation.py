"""Lets a home be moved or copied, by rewriting stored paths to lead into its present folder."""

import contextlib
import os
import re
import time
from typing import Any

from msgspec.structs import replace

from hpd.model.checkpoint import Outputs
from hpd.model.study_record import Borrowed
from hpd.model.trial import Trial
from hpd.protocol.errors import Refusal
from hpd.protocol.home import Home
from hpd.protocol.wire_structs import Checkpoint
from hpd.trial.fsync import replace_file

_RETRIES = 30


class Relocation:
    """A path in a trial's folder is known by its shape, wherever the home was at the time."""

    def __init__(self, home: Home) -> None:
        self._root = home.studies

    def path(self, study: int, path: str) -> str:
        if path.startswith(f"{self._root}/"):
            return path
        found = re.search(rf"/studies(/{study}/(trials/\d+|job)/.*)", path, re.DOTALL)
        return self._root + found[1] if found else path

    def trial(self, trial: Trial) -> Trial:
        paths = trial.checkpoint, trial.needed_checkpoint
        trial.checkpoint, trial.needed_checkpoint = (x and self.path(trial.study, x) for x in paths)
        if trial.resume:
            trial.resume = replace(trial.resume, path=self.path(trial.study, trial.resume.path))
        if trial.latest:
            trial.latest.path = self.path(trial.study, trial.latest.path)
        return trial

    def outputs(self, study: int, outputs: Outputs) -> Outputs:
        outputs.checkpoints = {self.path(study, path): x for path, x in outputs.checkpoints.items()}
        for stored in outputs.checkpoints.values():
            stored.twin = stored.twin and self.path(study, stored.twin)
        return outputs

    def checkpoint(self, study: int, entry: Checkpoint) -> Checkpoint:
        twin, needed = (x and self.path(study, x) for x in (entry.twin, entry.needed))
        return replace(entry, path=self.path(study, entry.path), twin=twin, needed=needed)

    def text(self, borrowed: Borrowed | None, value: Any) -> Any:
        """Rewrites the paths in a command or in parameters that name files of other studies."""
        if borrowed is None or borrowed.root == self._root:
            return value
        if isinstance(value, dict):
            return {name: self.text(borrowed, x) for name, x in value.items()}
        if isinstance(value, list):
            return [self.text(borrowed, x) for x in value]
        is_text = isinstance(value, str)
        return value.replace(f"{borrowed.root}/", f"{self._root}/") if is_text else value


class HomeWatch:
    """Knows whether the home had moved before this daemon took it, and whether it has since."""

    def __init__(self, home: Home, had_moved: bool) -> None:
        self.home, self.had_moved = home, had_moved
        self._database = os.stat(home.database)

    def is_in_place(self) -> bool:
        """Before it says no, it waits a moment for a link to take the moved folder's place."""
        for _ in range(_RETRIES):
            try:
                if os.path.samestat(os.stat(self.home.database), self._database):
                    return True
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError:  # such as an I/O error, which doesn't show a move
                return True
            time.sleep(0.01)
        return False


def has_moved(home: Home) -> bool:
    """Whether the path that the last daemon gave its trials now leads elsewhere, or nowhere.

    Raises Refusal if this is a copy whose `studies` is still the original's folder.
    """
    before = _last_place(home)
    if not before or _is_same(before, home.path):
        return False
    original = Home(before)
    if os.path.exists(original.database) and _is_same(original.studies, home.studies):
        raise Refusal(
            f"{home.path} is a copy of {before}, but its studies leads to the very same folder. "
            "Copy that folder too, and put it or a link to it in that place."
        )
    return True


def record_place(home: Home) -> None:
    with contextlib.suppress(OSError):  # the disk may be full
        if _last_place(home) != home.path:
            replace_file(home.place, os.fsencode(home.path))


def _last_place(home: Home) -> str | None:
    with contextlib.suppress(OSError), open(home.place, "rb") as file:
        return os.fsdecode(file.read())
    return None


def _is_same(one: str, other: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(one, other)
    return False
