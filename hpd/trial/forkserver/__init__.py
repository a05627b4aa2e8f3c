"""Warm starts: a process that has done a script's imports, from which its trials are forked."""

from __future__ import annotations

import os

#: Asks a template to do more imports. A header that brings no socket ends its taking of orders,
#: and the byte after it tells that from the daemon's going.
EXTEND = bytes(4) + b"+"


class Unsafe(BaseException):
    """Forking would change what the script does, so its trials start cold. The text says why.

    Not an Exception, so that a library's `except Exception` lets it through.
    """


def stamp(path: str) -> list[int]:
    """Changes when the file does, or when a package is added to or removed from the folder."""
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_mtime_ns, status.st_ctime_ns, status.st_size]
