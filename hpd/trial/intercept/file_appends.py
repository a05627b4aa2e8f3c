"""Notices when code between two searches appends to a file, as every later trial then does."""

from __future__ import annotations

import os
import sys

from hpd.trial import channel
from hpd.trial.randomness.seeding import is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_is_watching = False
_warning: str | None = None


def watch() -> None:
    global _is_watching
    _is_watching = True
    sys.addaudithook(_on_event)


def finish() -> str | None:
    global _is_watching
    _is_watching = False
    return _warning


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    global _warning
    if not (_is_watching and event == "open" and arguments[2] & os.O_APPEND):
        return
    # A log that is opened at the top does no harm.
    if not getattr(sys.modules.get("hpd.trial.intercept.search_calls"), "count", 0):
        return
    frame = sys._getframe(2)  # past this and the wrapper of `open`
    if is_users(frame.f_code.co_filename) and not isinstance(arguments[0], int):
        finish()
        _warning = (
            f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}, appends to "
            f"{os.fsdecode(arguments[0])} before the search. Every trial runs that line again. "
            "Move it, or submit with --no-intercept."
        )
        channel.note("appends", _warning)
