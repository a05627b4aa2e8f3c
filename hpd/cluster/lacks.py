"""Finds what a study needs that the user has put on the daemon's machine, but not on a node."""

import contextlib
import os
import re
import time

from hpd.launch import freezing, surroundings
from hpd.launch.job import Job
from hpd.launch.mentions import Mentions
from hpd.protocol.attempts import Exit

#: In quotes, with a slash, or as the shell and C programs put it.
_PATH = re.compile(r"""['"`]([^'"`\n]{1,1000})['"`]|([^\s'"`:,()]*/[^\s'"`:,()]+)|(\S+): No such""")
_MODULE = re.compile(r"No module named '?([A-Za-z_][\w.]*)")
_MOST_PATHS = 50
#: Seconds after which a node is tried again, as what it lacked may have been put somewhere else.
_MEMORY = 600.0


def foreseen(job: Job, code: str | None) -> list[bytes]:
    """The program, and the files that its command names. Blocks."""
    named = Mentions(job.spec, job.submitter)
    paths = [named.program, *named.others, *(freezing.watched(code) if code else ())]
    return _here([path for path in paths if path])


def suspected(job: Job, exit: Exit) -> list[bytes]:
    """What a failed attempt's last words name, and is here. Blocks."""
    lines = exit.tail.decode(errors="replace").strip().splitlines()[-3:]
    words = "\n".join(exit.exceptions[:1] or lines)
    names = [name for found in _PATH.findall(words) for name in found if name.strip("./")]
    paths = [os.path.normpath(os.path.join(job.submitter.cwd, x)) for x in names[:_MOST_PATHS]]
    if "No such file" not in words:  # frozen code keeps its path, but need not be there
        paths = [path for path in paths if not path.endswith((".py", ".ipynb"))]
    if module := _MODULE.search(words):
        named = Mentions(job.spec, job.submitter)
        found = surroundings.module_path(named.interpreter, module[1], job.submitter.cwd, named.env)
        paths = [found] if found else []
    studies = os.path.dirname(os.path.dirname(os.path.dirname(job.log)))
    return _here([x for x in paths if not x.startswith((f"{studies}/", "/proc/", "/dev/"))])


def _here(paths: list[str]) -> list[bytes]:
    return [os.fsencode(path) for path in dict.fromkeys(paths) if os.path.exists(path)]


class Lacks:
    """What a station knows that it lacks, for each study."""

    def __init__(self) -> None:
        self._missing: dict[int, tuple[bytes, str, float]] = {}

    def check(self, study: int, paths: list[bytes], cwd: str | None = None) -> str | None:
        """Makes the directory, as frozen code needs no file in it."""
        if cwd:
            with contextlib.suppress(OSError, ValueError):
                os.makedirs(cwd, exist_ok=True)
            paths = [*paths, os.fsencode(cwd)]
        for path in paths:
            if not os.path.exists(path):
                name = path.decode(errors="replace")
                why = f"lacks {name}. Put it there, and the node will take trials"
                self._missing[study] = path, why, time.monotonic() + _MEMORY
                return why
        return None

    def reasons(self) -> dict[int, str]:
        self._missing = {
            study: (path, why, until)
            for study, (path, why, until) in self._missing.items()
            if not os.path.exists(path) and time.monotonic() < until
        }
        return {study: why for study, (_, why, _) in self._missing.items()}

    def forget(self, study: int) -> None:
        self._missing.pop(study, None)
