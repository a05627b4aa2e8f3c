"""Wraps the functions of a library, and shows a wrapper who has called it."""

from __future__ import annotations

import functools
import os
import sys

from hpd.trial.files.path_classification import is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any


def wrap(owner: Any, name: str, handler: Callable[..., Any]) -> Any:
    """Each call of `owner.name` goes to the handler, which is given the original function first.

    It raises AttributeError where a version of the library lacks the function. So a hook first
    wraps the functions that its other wrappers rely on.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return handler(original, *arguments, **options)

    setattr(owner, name, wrapper)
    return wrapper


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], Any]:
    """`wrap` as a decorator of the handler."""
    return functools.partial(wrap, owner, name)


def caller() -> FrameType:
    """In a handler, the frame that has called the wrapped function."""
    return sys._getframe(3)


def stack() -> list[FrameType]:
    """The running frames, innermost first, without those of this module."""
    frames, frame = [], sys._getframe().f_back
    while frame:
        if frame.f_globals is not globals():
            frames.append(frame)
        frame = frame.f_back
    return frames


def before_reading_variables(names: tuple[str, ...], on_read: Callable[[], None]) -> None:
    """Calls back once, just before the script's own code first reads one of them."""
    environ: Any = type(os.environ)
    get, is_due = environ.__getitem__, True

    def get_noting(self: Any, name: Any) -> Any:
        nonlocal is_due
        if is_due and name in names:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_code.co_name in ("get", "getenv", "get_noting"):
                frame = frame.f_back
            # A copy of all the variables names none. Libraries ask just to keep their logs quiet.
            if _names(frame.f_code.co_consts, name) and _is_the_scripts(frame):
                is_due = False
                on_read()
        return get(self, name)

    environ.__getitem__ = get_noting


def _names(constants: Any, name: str) -> bool:
    return any(_names(x, name) if isinstance(x, tuple) else x == name for x in constants)


def _is_the_scripts(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    main = str(getattr(sys.modules["__main__"], "__package__", "")).partition(".")[0]
    return package in ("__main__", main) or is_users(frame.f_code.co_filename)
