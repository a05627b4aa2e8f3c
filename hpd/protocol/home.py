"""Names the files in a daemon's home folder, and locks them."""

import contextlib
import fcntl
import os
import time


class Home:
    def __init__(self, path: str, node: str | None = None) -> None:
        """A cluster's `node` gets folders of its own, as the home may be on a shared disk."""
        self.path = os.path.abspath(os.path.expanduser(path))
        self.socket = f"{self.path}/hpd.sock"
        self.lock = f"{self.path}/hpd.lock"
        self.config = f"{self.path}/config.toml"
        self.ballast = f"{self.path}/ballast"  # reserved space, given up when the disk is full
        self.drain = f"{self.path}/drain.lock"
        self.log = f"{self.path}/hpd.log"
        self.database = f"{self.path}/hpd.db"
        self.roster = f"{self.path}/nodes.json"  # the cluster's known nodes
        self.place = f"{self.path}/last-path"  # where the home was at the last start
        self.studies = f"{self.path}/studies"
        own = f"{self.path}/nodes/{node}" if node else self.path
        self.runtimes = f"{own}/runtimes"
        self.running = f"{own}/running"

    @classmethod
    def current(cls) -> "Home":
        # The socket stays out of XDG_RUNTIME_DIR, which vanishes at logout while trials run on.
        state = os.environ.get("XDG_STATE_HOME", "")
        state = state if os.path.isabs(state) else "~/.local/state"
        return cls(os.environ.get("HPD_HOME") or f"{state}/hpd")


def is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False


def take_lock(path: str) -> int | None:
    """Returns a descriptor that holds the lock until it is closed, or None if the lock is taken."""
    lock = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    for _ in range(500):
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        if is_locked(path):
            break
        time.sleep(0.01)  # `is_locked` in another process has it for a moment
    os.close(lock)
    return None
