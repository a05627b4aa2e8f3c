"""Hands a program that the script starts the trial's private versions of the files it names."""

from __future__ import annotations

import os
import re
import sys
from types import FrameType
from typing import Any

from hpd.trial.files.path_classification import PYTHON, is_hpd_or_standard, is_installed
from hpd.trial.files.reads import View
from hpd.trial.files.unwrapped import exists, tell_shim
from hpd.trial.snapshot import config_copy


def redirect(view: View, command: Any, is_for_shell: bool, cwd: Any = None) -> Any:
    """`command` is a shell's text, or a program's list of arguments."""
    if not isinstance(command, str if is_for_shell else (list, tuple)) or not _is_from_script():
        return command
    folder = os.path.abspath(cwd or ".")

    def own_place(word: str) -> str | None:
        path = view.resolve(os.path.join(folder, word))[1] if word else None
        place = view.own_place(path) if path else None
        if not place and config_copy.stands_for(os.path.join(folder, word)):
            return config_copy.copy
        # In a private folder every word would name a private path, `echo` and `-f` included.
        is_plain_word = not re.match(r"(?!-).*(/|\w\.[A-Za-z])", word)
        is_in_private = path and view.own_place(path.rpartition("/")[0])
        return None if place and is_plain_word and is_in_private and not exists(place) else place

    def follow(found: re.Match[str]) -> str:
        place = own_place(found[0])
        return place if place and re.fullmatch(r"[\w@%+=:,./-]+", place) else found[0]

    if is_for_shell:  # only bare words are replaced, since a quotation may be any text
        command = re.sub(r"""'[^']*'|"[^"]*"|[^\s'"=<>|;&()]+""", follow, str(command))
        argv = ["sh", "-c", command]
    else:
        command, argv = list(command), list(map(os.fsdecode, command))
        if not argv or re.fullmatch(PYTHON, os.path.basename(argv[0])):
            return command
        for at, word in enumerate(argv):
            option, equals, value = word.rpartition("=")
            if place := own_place(value):
                command[at] = argv[at] = option + equals + place
    # The program may be about to make what the script has just found missing.
    missing = [x for x in view.last_missed if view.ledger.made_with(x) is None]
    if "\0" not in "".join([*argv, folder]):  # or it will not start
        tell_shim(lambda wire: wire.Program(argv, folder, missing), waits=True)
    return command


def _is_from_script() -> bool:
    """What libraries start, such as `git` or a compiler, is left alone."""
    frame: FrameType | None = sys._getframe()
    while frame and is_hpd_or_standard(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and not is_installed(frame.f_code.co_filename)
