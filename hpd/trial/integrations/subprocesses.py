"""Hands a program that the script starts the trial's own versions of the files that it names."""

from __future__ import annotations

import functools
import os
import re
import sys
from types import FrameType, ModuleType
from typing import Any

from hpd.trial.files import paths, wrappers
from hpd.trial.files.unwrapped import tell_shim
from hpd.trial.snapshot import inputs


def watch_subprocess(module: ModuleType) -> None:
    start = module.Popen.__init__

    @functools.wraps(start)
    def init(self: Any, args: Any, *rest: Any, **named: Any) -> None:
        inputs.running(str(args))
        if named.get("shell") and isinstance(args, str):
            args = for_a_shell(args, named.get("cwd"))
        elif isinstance(args, (list, tuple)) and not named.get("shell") and _is_the_scripts():
            args = _for_a_program(list(args), named.get("cwd"))
        start(self, args, *rest, **named)

    module.Popen.__init__ = init


def for_a_shell(command: str, cwd: Any = None) -> str:
    if not _is_the_scripts():
        return command
    folder = os.path.abspath(cwd or ".")

    def follow(found: re.Match[str]) -> str:
        place = _own_version(found[0], folder)
        return place if place and re.fullmatch(r"[\w@%+=:,./-]+", place) else found[0]

    # Only bare words, since a quotation may be any text.
    command = re.sub(r"""'[^']*'|"[^"]*"|[^\s'"=<>|;&()]+""", follow, command)
    _announce(["sh", "-c", command], folder)
    return command


def _for_a_program(words: list[Any], cwd: Any) -> list[Any]:
    folder, texts = os.path.abspath(cwd or "."), list(map(os.fsdecode, words))
    if not texts or re.match(r"python[\d.]*$", os.path.basename(texts[0])):
        return words
    for at, text in enumerate(texts):
        option, equals, value = text.rpartition("=")
        if place := _own_version(value, folder):
            words[at] = texts[at] = option + equals + place
    _announce(texts, folder)
    return words


def _announce(argv: list[str], folder: str) -> None:
    """With what the script has just found missing, which the program may be about to make."""
    view = wrappers.view
    assert view
    missing = [x for x in view.last_asked if view.entry_for(x) is None]
    tell_shim("program", argv=argv, cwd=folder, missing=missing, waits=True)


def _own_version(word: str, folder: str) -> str | None:
    view = wrappers.view
    path = view.resolve(os.path.join(folder, word))[1] if view and word else None
    return view.own_place(path) if view and path else None


def _is_the_scripts() -> bool:
    """What libraries start, such as `git` or a compiler, is their own affair."""
    frame: FrameType | None = sys._getframe()
    while frame and paths.is_plumbing(frame):
        frame = frame.f_back
    return bool(wrappers.writer and frame and not paths.is_installed(frame))
