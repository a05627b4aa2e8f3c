"""Puts `shutil.rmtree` and `subprocess` behind a trial's view of the disk."""

from __future__ import annotations

from hpd.trial.files import wrappers
from hpd.trial.files.unwrapped import bypassed
from hpd.trial.patching import around

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch_rmtree(shutil: Any) -> None:
    """It works on descriptors, which show no path."""

    @around(shutil, "rmtree")
    def rmtree(original: Any, path: Any, *rest: Any, **named: Any) -> None:
        def remove(found: Any) -> None:
            with bypassed():
                original(found, *rest, **named)

        name, writer = wrappers.changing(path, named, "remove"), wrappers.writer
        return writer.remove_tree(name, remove) if name and writer else remove(path)


def watch_subprocess(subprocess: Any) -> None:
    @around(subprocess.Popen, "__init__")
    def init(original: Any, self: Any, args: Any, *rest: Any, **named: Any) -> None:
        args = wrappers.for_running(args, bool(named.get("shell")), named.get("cwd"))
        original(self, args, *rest, **named)
