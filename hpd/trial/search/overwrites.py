"""Notices when code above the search deletes or overwrites files, as every trial then does."""

from __future__ import annotations

import os
import sys

from hpd.trial import channel
from hpd.trial.hooks.seeding import is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

#: For each audit event: what it does, and which of its arguments is the path.
_EVENTS = {
    "open": ("overwrites", 0),
    "os.rename": ("overwrites", 1),
    "os.truncate": ("overwrites", 0),
    "os.remove": ("deletes", 0),
    "shutil.rmtree": ("deletes", 0),
}
_CALLS = "hpd.trial.search.calls"
_watched: dict[str, tuple[str, int]] = {}
_own: set[str] = set()
_warning: str | None = None


def watch() -> None:
    _watched.update(_EVENTS)
    sys.addaudithook(_on_event)


def finish() -> str | None:
    _watched.clear()
    return _warning


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    global _warning
    if event not in _watched:
        return
    verb, at = _watched[event]
    if isinstance(arguments[at], int) or (event == "open" and not arguments[2] & os.O_ACCMODE):
        return
    path = os.path.abspath(os.fsdecode(arguments[at]))
    if not os.path.lexists(path):
        _own.add(path)
        return
    if event == "open" and not arguments[2] & os.O_TRUNC:
        # A log that is opened at the top does no harm, but results between two searches would.
        if not arguments[2] & os.O_APPEND or not getattr(sys.modules.get(_CALLS), "count", 0):
            return
        verb = "appends to"
    if path in _own or _is_scratch(path):
        return
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        if frame.f_code.co_name == "<module>" or frame.f_globals.get("__name__") == "tempfile":
            return  # a library's own affair
        frame = frame.f_back
    if frame:
        _watched.clear()
        _warning = (
            f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}, {verb} {path} "
            "before the search. Every trial runs that line again, while others are running. "
            "Move it, or submit with --no-intercept."
        )
        channel.send("note", topic="overwrites", text=_warning)


def _is_scratch(path: str) -> bool:
    places = ["/dev", "/proc", os.environ.get("HPD_TRIAL_DIR"), os.environ.get("HF_HOME")]
    is_inside = path.startswith(tuple(f"{place}/" for place in places if place))
    return is_inside or path.endswith(".lock") or "/.cache/" in path or "/__pycache__/" in path
