"""Stands in for a notebook's `display`, and for `IPython.display` if IPython is not installed."""

from __future__ import annotations

from typing import Any


def display(*objects: object, **options: object) -> None:
    for item in objects:
        print(repr(item))


def clear_output(wait: bool = False) -> None:
    """Does nothing, as a log keeps everything."""


class _Shown:
    def __init__(self, data: object = None, *arguments: object, **options: object) -> None:
        self.data = data

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


def __getattr__(name: str) -> Any:
    """Makes `HTML`, `Image`, `Markdown` and the like."""
    if not name[0].isupper():
        raise AttributeError(f"IPython.display.{name} needs IPython. Install it.")
    return type(name, (_Shown,), {})
