"""Says what the kernel would run for an executable script, such as a console script."""

from __future__ import annotations

import os
import re

from hpd.trial.files.unwrapped import read_small

_LARGEST = 2**20
#: Installers write this where the interpreter's path is long, has a space, or is to be movable.
_BY_WAY_OF_SH = re.compile(
    r"""#!/bin/sh\n'''exec' (?P<near>"\$\(dirname .*\)"/)?["']?(?P<path>.+?)["']? "\$0" "\$@"\n"""
)


def expand(program: str, cwd: str, search: str) -> list[str] | None:
    """Its interpreter's words, followed by its path. `search` is the PATH."""
    paths = [program] if "/" in program else [os.path.join(x, program) for x in search.split(":")]
    for path in paths:
        file = os.path.join(cwd, path)
        if os.path.isfile(file) and os.access(file, os.X_OK):
            words = _interpreter_of(file)
            return [*words, path] if words else None
    return None


def _interpreter_of(file: str) -> list[str]:
    text = os.fsdecode(read_small(file, _LARGEST) or b"")
    if found := _BY_WAY_OF_SH.match(text):
        folder = os.path.dirname(os.path.realpath(file)) if found["near"] else ""
        return [os.path.join(folder, found["path"])]
    line = text[2:].partition("\n")[0] if text.startswith("#!") else ""
    words = re.split(r"[ \t]+", line.strip(" \t"), maxsplit=1) if line else []
    if words[1:] and words[0].endswith("/env") and re.fullmatch(r"-S [^'\"\\$#]+", words[1]):
        return [words[0], *words[1].split()[1:]]
    return words
