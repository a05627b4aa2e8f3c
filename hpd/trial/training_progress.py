"""Where a script's training has got to, as the hooks of several libraries see it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from hpd.trial import channel
from hpd.trial.constants import CLAIMS
from hpd.trial.structs import Message
from hpd.trial.wire import Origin

#: A torch optimizer has taken a step.
has_stepped = False
is_in_a_fold = False
folds_begun = 0


def is_heard() -> bool:
    """The shim follows only the first rank, and only for an objective."""
    return bool(os.environ.get("HPD_METRIC")) and channel.is_first_rank()


def tell(message: Message) -> None:
    """It waits, so that what the script prints next comes after the message."""
    if is_heard() and not sys.is_finalizing():
        channel.ask(message)


@contextlib.contextmanager
def as_trainer(source: Origin, progress: float | None = None) -> Iterator[None]:
    """What is reported or saved in this block is a trainer's, and has this origin."""
    before, channel.trainer_origin = channel.trainer_origin, lambda: (source, progress)
    try:
        yield
    finally:
        channel.trainer_origin = before


def origin(kind: str, training: int, what: str = "") -> Origin:
    """`training` counts a script's trainings from 1. The first goes without a label."""
    label = f"training {training}" if training > 1 else ""
    return Origin(CLAIMS[kind], ", ".join(filter(None, [label, what])))
