"""Gives a new copy of hpd.trial the bytecode of the installed one.

Compiling it takes the first trial longer than all else before its first line, and every template
where PYTHONDONTWRITEBYTECODE is set. Other versions of Python still compile their own.
"""

import contextlib
import os
import struct
from importlib.util import MAGIC_NUMBER, cache_from_source
from pathlib import Path

import hpd


def lend(runtime: str) -> None:
    installed = Path(hpd.__file__).parents[1]
    for copy in Path(runtime, "hpd").rglob("*.py"):
        source, target = installed / copy.relative_to(runtime), Path(cache_from_source(str(copy)))
        with contextlib.suppress(OSError):
            if target.exists():
                continue
            cached = Path(cache_from_source(str(source))).read_bytes()
            if cached[:16] == _header(source) and source.read_bytes() == copy.read_bytes():
                target.parent.mkdir(exist_ok=True)
                target.with_suffix(".new").write_bytes(_header(copy) + cached[16:])
                os.replace(target.with_suffix(".new"), target)


def _header(source: Path) -> bytes:
    """By which Python knows that bytecode is of this file as it is now."""
    status = source.stat()
    return MAGIC_NUMBER + struct.pack("<III", 0, int(status.st_mtime) % 2**32, status.st_size)
