"""Where one daemon keeps its things."""

import fcntl
import os


class Home:
    def __init__(self, path: str, node: str | None = None) -> None:
        """Another `node` of a cluster has the same path, which may even be the same folder."""
        self.path = os.path.abspath(os.path.expanduser(path))
        self.socket = f"{self.path}/hpd.sock"
        self.lock = f"{self.path}/hpd.lock"
        self.config = f"{self.path}/config.toml"
        self.ballast = f"{self.path}/ballast"
        self.drain = f"{self.path}/drain.lock"
        self.log = f"{self.path}/hpd.log"
        self.database = f"{self.path}/hpd.db"
        self.roster = f"{self.path}/nodes.json"
        self.place = f"{self.path}/last-path"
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
