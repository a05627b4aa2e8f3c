"""Creates a home's folder, and keeps it private to its owner."""

import os
import stat

from hpd.protocol.errors import Refusal
from hpd.protocol.home import Home
from hpd.trial import fsync


def make_home(home: Home) -> str | None:
    """Returns a note if it had to be closed to others."""
    if os.pathsep in home.path or not home.path.isprintable():
        raise Refusal(f"The home {home.path!a} cannot go on PYTHONPATH. Set a plainer HPD_HOME.")
    try:
        if not os.path.isdir(home.path):
            os.makedirs(home.path, 0o700, exist_ok=True)
            fsync.sync_way(home.path)
        status = os.stat(home.path)
        is_for_a_group = status.st_mode & stat.S_ISGID and status.st_mode & stat.S_IWGRP
        is_shared = is_for_a_group or status.st_mode & stat.S_ISVTX
        if is_shared or status.st_uid != os.geteuid():
            raise Refusal(
                f"{home.path} is shared, or another user's. Set HPD_HOME to a folder of your own."
            )
        if status.st_mode & 0o077:
            os.chmod(home.path, 0o700)
        os.close(os.open(home.log, os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError as error:
        raise Refusal(f"Cannot use {home.path}: {error.strerror}. Set another HPD_HOME.") from None
    if status.st_mode & 0o077:
        return f"{home.path} is now closed to other users, as it will hold your environment."
    return None
