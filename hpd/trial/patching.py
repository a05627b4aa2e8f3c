"""Wraps the functions of a library, and shows a wrapper who has called it."""

from __future__ import annotations

import functools
import sys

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
