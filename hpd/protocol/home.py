"""Where one daemon keeps its things."""

import fcntl
import os


class Home:
    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self.socket = f"{self.path}/hpd.sock"
        self.lock = f"{self.path}/hpd.lock"
        self.config = f"{self.path}/config.toml"
        self.ballast = f"{self.path}/ballast"
        self.drain = f"{self.path}/drain.lock"
        self.log = f"{self.path}/hpd.log"
        self.database = f"{self.path}/hpd.db"
        self.studies = f"{self.path}/studies"
        self.runtimes = f"{self.path}/runtimes"
        self.running = f"{self.path}/running"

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
