"""What the integrations of loggers share: reporting, a trial's name, and logs that end whole."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import signal
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hpd.trial import channel, early_exit, intercept
from hpd.trial.constants import CLAIMS, TEST, TRAIN, VAL
from hpd.trial.files.unwrapped import link_at
from hpd.trial.wire import Origin

#: Seconds for closing the logs of a trial that is signalled, of the five that it is given.
_CLOSING_TIME = 3
_SPLIT = re.compile(
    rf"(?i)(?<![a-z])(?:(?P<train>{TRAIN})|(?P<val>{VAL}|eval(?:uation)?)|(?P<test>{TEST}))(?![a-z])"
)
_thread = threading.local()
#: Each is told whether the trial is cut short.
_closers: list[Callable[[bool], None]] = []


def is_in_trial() -> bool:
    return "HPD_CHANNEL" in os.environ


def trial_name(folder: str = "") -> str | None:
    """None for a single job. A script that runs the search names its own logs, so there it is None
    too, unless another trial has taken this folder."""
    if not is_in_trial() or os.environ.get("HPD_REDIRECT_OUTPUT") != "1":
        return None
    name = f"study{os.environ['HPD_STUDY']}-trial{os.environ['HPD_TRIAL']}"
    if not intercept.folder:
        return name
    if not folder:
        return None
    mark = f"{intercept.folder}/logs-{zlib.crc32(os.fsencode(os.path.abspath(folder)))}"
    with contextlib.suppress(OSError):
        os.symlink(name, mark)
    return None if link_at(mark) == name else name


def split_of(word: str) -> str:
    """`train`, `val` or `test`, if the word names just one of them."""
    found = {str(x.lastgroup) for x in _SPLIT.finditer(word)}
    return found.pop() if len(found) == 1 else ""


@contextlib.contextmanager
def outermost() -> Iterator[bool]:
    """Says whether the script makes this call, and not a logger that passes its values on."""
    was_inside, _thread.is_inside = getattr(_thread, "is_inside", False), True
    try:
        yield is_in_trial() and not was_inside
    finally:
        _thread.is_inside = was_inside


def report(
    logger: str,
    run: str,
    step: object,
    values: Mapping[Any, object],
    split: str = "",
    label: str = "",
) -> None:
    """Called once the logger has taken the values. Raises SystemExit if the trial is to leave.

    `run` tells the logger's runs apart, as folds may have one each. An empty one is the latest.
    `label` tells several data sets of one split apart.
    """
    origin = Origin(CLAIMS[f"logged {split or 'plain'}"], f"logged {label or split}".strip())
    if not is_in_trial():
        return
    if channel.trainer_origin:
        own = channel.trainer_origin()[0]
        if own.claim != CLAIMS["reported"]:
            origin = Origin(min(own.claim, CLAIMS["logged other"]), f"logged {own.label}")
    send(logger, as_step(step), channel.numbers_in(values), origin, run)


def send(
    logger: str,
    step: int | None,
    values: dict[str, float],
    origin: Origin,
    run: str | None = None,
    may_leave: bool = True,
) -> None:
    """For a logger that knows its values' origin. Without a `run` it overrules what is printed."""
    # An exception would end only a thread, so from there the trial is left to be signalled.
    is_main = threading.current_thread() is threading.main_thread()
    deliver = (
        early_exit.report if may_leave and is_main and not channel.is_leaving else channel.report
    )
    deliver(step, values, origin, logger=logger, run=run)


def as_step(given: object) -> int | None:
    number = None if given is None else channel.as_number(given)
    return int(number) if number is not None and 0 <= number < 2**63 else None


def close_at_end(close: Callable[[bool], None]) -> None:
    """Calls back as this process exits or is signalled, with whether it is cut short."""
    if not _closers:
        atexit.register(lambda: _close(channel.is_leaving))
        with contextlib.suppress(ValueError):  # only the main thread may set a handler
            if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                signal.signal(signal.SIGTERM, _on_sigterm)
    _closers.append(close)


def _close(is_cut_short: bool) -> None:
    while _closers:
        with contextlib.suppress(Exception):  # the logger has told the script of any fault
            _closers.pop()(is_cut_short)


def _on_sigterm(*_: object) -> None:
    if signal.getsignal(signal.SIGTERM) is not _on_sigterm:
        return  # the handler that has replaced this one calls it, and ends the script itself
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # The interrupted code may hold a logger's lock, so this must not wait for one for ever.
    closing = threading.Thread(target=_close, args=[True], daemon=True)
    closing.start()
    closing.join(_CLOSING_TIME)
    os.kill(os.getpid(), signal.SIGTERM)


def _forget_logs() -> None:
    """They are the parent's to close."""
    _closers.clear()
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget_logs)
