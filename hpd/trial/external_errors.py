"""Tells an exception that came from outside a trial from one that its parameters may cause."""

from __future__ import annotations

import errno

#: Base classes, by name, so that no library has to be imported to be recognised.
_NETWORK = {
    "ConnectionError",  # Python's own, and that of requests
    "gaierror",
    "URLError",
    "SSLError",
    "IncompleteRead",
    "RequestException",
    "HTTPError",  # urllib3, httpx and the Hugging Face hub
    "CommError",  # wandb
}
_ERRNOS = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH}


def is_external(error: BaseException | None) -> bool:
    """Whether the network or a disk failed. Libraries wrap such errors, so causes count too."""
    for _ in range(20):  # causes may form a circle
        if error is None:
            break
        if isinstance(error, OSError) and error.errno in _ERRNOS:
            return True
        if any(kind.__name__ in _NETWORK for kind in type(error).__mro__):
            return True
        error = error.__cause__
    return False
