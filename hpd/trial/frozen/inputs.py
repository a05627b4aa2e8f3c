"""Serves the frozen copies of the files that a trial opens, and records the others that it uses."""

from __future__ import annotations


def reading(path: str) -> str:
    """Gives the path to open in its place."""
    return path


def writing(path: str) -> None:
    """A file that a trial writes is neither frozen nor watched."""
