"""Starts a daemon in the background, and stops one, from outside it."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import time

from hpd.daemon.options import Options
from hpd.protocol.connection import ask
from hpd.protocol.errors import NoDaemon, Refusal
from hpd.protocol.home import Home
from hpd.protocol.messages import GetPool, Pool
from hpd.protocol.views import PoolView
from hpd.trial import sockets

#: The exit status of a daemon that finds its home taken.
TAKEN = 75
_PATIENCE = 60.0


def make_home(home: Home) -> None:
    if os.pathsep in home.path or not home.path.isprintable():
        raise Refusal(f"The home {home.path!a} cannot go on PYTHONPATH. Set a plainer HPD_HOME.")
    try:
        os.makedirs(home.path, 0o700, exist_ok=True)
        os.close(os.open(home.log, os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError as error:
        raise Refusal(f"Cannot use {home.path}: {error.strerror}. Set another HPD_HOME.") from None


def start(home: Home, options: Options) -> tuple[PoolView, bool]:
    """Returns once a daemon answers, and says whether it is a new one."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(NoDaemon):
            return ask(GetPool(), Pool).pool, False
        if _spawn(home, options):
            return ask(GetPool(), Pool).pool, True
        time.sleep(0.1)  # another daemon is just starting or stopping
    raise Refusal(f"A daemon holds {home.lock} but does not answer. End it: hpd stop")


def stop(home: Home) -> bool:
    """Returns once the daemon is gone, and says whether there was one.

    It is signalled rather than asked, which works whatever protocol it speaks.
    """
    deadline = time.monotonic() + _PATIENCE
    pid = None
    while _is_locked(home):
        if time.monotonic() > deadline:
            remedy = f"End it with: kill -9 {pid}" if pid else f"See: fuser {home.lock}"
            raise Refusal(f"The daemon does not stop. {remedy}")
        if pid is None:
            with contextlib.suppress(OSError), sockets.connect(home.socket, 1) as line:
                pid = sockets.peer(line)[0]
                if not pid:  # and 0 would mean our own process group
                    raise Refusal("The daemon runs in another container. Stop it from there.")
                os.kill(pid, signal.SIGTERM)
        time.sleep(0.01)
    return pid is not None


def _is_locked(home: Home) -> bool:
    try:
        with open(home.lock, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except PermissionError:
        raise Refusal(f"{home.path} is another user's. Set HPD_HOME to your own.") from None
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False


def _spawn(home: Home, options: Options) -> bool:
    """False if the home is taken."""
    reader, writer = os.pipe()
    command = [sys.executable, "-P", "-m", "hpd.daemon", "start", "--foreground", *options.words()]
    with open(home.log, "ab") as log, open(reader, "rb") as news:
        with open(writer, "wb"):
            daemon = subprocess.Popen(
                [*command, f"--ready-fd={writer}"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[writer],
                start_new_session=True,
            )
        said = news.read().decode()
    if said == "ready":
        daemon.returncode = 0  # it is not ours to wait for
        return True
    if daemon.wait() == TAKEN:
        return False
    raise Refusal(said or f"The daemon ended as it started. The cause is in {home.log}")
