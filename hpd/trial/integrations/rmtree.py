"""Puts `shutil.rmtree` behind a trial's view. It works on descriptors, which show no path."""

from __future__ import annotations

import functools

from hpd.trial.files import wrappers
from hpd.trial.files.unwrapped import bypassed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch(shutil: Any) -> None:
    original = shutil.rmtree

    @functools.wraps(original)
    def rmtree(path: Any, *rest: Any, **named: Any) -> None:
        def remove(found: Any) -> None:
            with bypassed():
                original(found, *rest, **named)

        name, writer = wrappers.changing(path, named), wrappers.writer
        return writer.remove_tree(name, remove) if name and writer else remove(path)

    shutil.rmtree = rmtree
