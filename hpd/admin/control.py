"""Starts a daemon in the background, and stops it or its trials from another process."""

import contextlib
import glob
import os
import signal
import socket
import stat
import sys
import time
from collections.abc import Callable, Generator
from itertools import groupby, takewhile
from typing import NamedTuple

from hpd.admin.service import Service, manager_fault, systemctl
from hpd.protocol import framing
from hpd.protocol.connection import answers, ask
from hpd.protocol.daemon_options import Options
from hpd.protocol.errors import AlreadyRunning, NoDaemon, Refusal, Unanswered
from hpd.protocol.home import Home, is_locked, take_lock
from hpd.protocol.messages import Drain, Draining, GetPool, Pool
from hpd.protocol.views import PoolView
from hpd.protocol.wire_structs import Stop
from hpd.trial import fsync, sockets

_KILL_AFTER, _TIMEOUT = 15.0, 60.0  # seconds
#: Runs the daemon, and calls its argument once that is ready. Raises Refusal.
_Serve = Callable[[Callable[[], None]], None]


class StoppedTrials(NamedTuple):
    trials: int
    unreached: list[str]  # nodes


def make_home(home: Home) -> str | None:
    """Creates the folder, private to its owner. Returns a note if others could open it before."""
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


def running_pool() -> PoolView | None:
    try:
        return ask(GetPool(), Pool, patience=0).pool
    except Unanswered:
        raise
    except NoDaemon:
        return None


def check_cards(options: Options) -> None:
    """Raises Refusal if a daemon would, so that no such option gets saved."""
    if options.ray:
        return  # the cards are the nodes'
    import anyio

    from hpd.agent.gpus.selection import open_reader

    async def check() -> None:
        await (await open_reader(options.gpus, options.simulate_gpus, {})).aclose()

    anyio.run(check)


def start(home: Home, options: Options, serve: _Serve) -> tuple[PoolView, bool]:
    """Returns once a daemon answers, and says whether it is a new one."""
    deadline = time.monotonic() + _TIMEOUT
    while time.monotonic() < deadline:
        is_new = _spawn(home, options, serve)
        if pool := running_pool():
            return pool, is_new
        if is_new:
            raise Refusal(f"The daemon ended as it started. The cause is in {home.log}")
        time.sleep(0.1)  # another daemon is just starting or stopping
    raise Refusal(f"A daemon holds {home.lock} but does not answer. End it: hpd stop")


def start_service(service: Service) -> PoolView:
    service.start()
    return ask(GetPool(), Pool).pool


def drain(home: Home, held: contextlib.ExitStack, on_count: Callable[[int], None]) -> None:
    """Returns once no trial is running. The daemon starts none until `held` is closed."""
    with contextlib.suppress(OSError):  # for a daemon that starts meanwhile
        if (lock := take_lock(home.drain)) is not None:
            held.callback(os.close, lock)
    counts = held.enter_context(contextlib.closing(_count_while_draining(home)))
    for running, _ in groupby(takewhile(bool, counts)):
        on_count(running)


def end_cluster_trials(held: contextlib.ExitStack) -> StoppedTrials | None:
    """Only a daemon on Ray can end the trials on other machines. Returns None if there is none."""
    with contextlib.suppress(NoDaemon, Refusal):
        if (pool := running_pool()) and pool.options.ray:
            progress = answers(Drain(ends_them=True), Draining)
            held.enter_context(contextlib.closing(progress))
            ended = max(takewhile(bool, (x.running for x in progress)), default=0)
            nodes = (running_pool() or pool).nodes
            return StoppedTrials(ended, [x.name for x in nodes if not x.memory])
    return None


def _count_while_draining(home: Home) -> Generator[int, None, None]:
    running = 0
    while True:
        try:
            for answer in answers(Drain(), Draining):
                yield (running := answer.running)
        except Unanswered:
            raise
        except NoDaemon:
            # A daemon that is just starting has yet to take in their results.
            yield (running := count_attempts(home) or running * _is_locked(home))
        time.sleep(0.2)


def stop(home: Home) -> bool:
    """Returns once the daemon is gone, and says whether there was one.

    It is signalled rather than asked, which works whatever protocol it speaks.
    """
    was_running, service = _is_locked(home), Service(home)
    if service.is_installed and not manager_fault():
        systemctl("stop", service.name)  # even if no daemon is running, since a restart may be due
    began, pid = time.monotonic(), None
    while _is_locked(home):
        waited = time.monotonic() - began
        if waited > _TIMEOUT:
            remedy = f"It may be stuck on its disk: ps {pid}" if pid else f"See: fuser {home.lock}"
            raise Refusal(f"The daemon does not stop. {remedy}")
        with contextlib.suppress(OSError):
            if pid is None or waited > _KILL_AFTER:  # it loses nothing by being killed
                with sockets.connect(home.socket, 1) as connection:
                    pid = sockets.peer(connection)[0]
                if not pid:  # and 0 would mean our own process group
                    raise Refusal("The daemon runs in another container. Stop it from there.")
                os.kill(pid, signal.SIGKILL if waited > _KILL_AFTER else signal.SIGTERM)
        time.sleep(0.01)
    return was_running


def count_attempts(home: Home) -> int:
    """Asks the shims, so it works whether or not a daemon is there."""
    with contextlib.ExitStack() as stack:
        return len(_connect_to_shims(home, stack))


def end_attempts(home: Home) -> int:
    """Returns how many there were, once their processes are gone."""
    with contextlib.ExitStack() as stack:
        shims = _connect_to_shims(home, stack)
        for shim in shims.values():
            with contextlib.suppress(OSError):
                shim.sendall(framing.encode(Stop()))
        for attempt, shim in shims.items():
            try:
                with contextlib.suppress(ConnectionError):
                    shim.recv(1)  # a shim sends nothing here, and disconnects as it ends
            except TimeoutError:
                raise Refusal(
                    f"Attempt {attempt} does not end. A process of it may be stuck in a driver, "
                    f"or its disk may be full. See: pgrep -af 'hpd shim {attempt}'"
                ) from None
        return len(shims)


def _connect_to_shims(home: Home, stack: contextlib.ExitStack) -> dict[str, socket.socket]:
    found = {}
    for name in glob.glob("*.sock", root_dir=home.running):
        with contextlib.suppress(OSError):
            shim = stack.enter_context(sockets.connect(f"{home.running}/{name}", _TIMEOUT))
            found[name.removesuffix(".sock")] = shim
    return found


def _is_locked(home: Home) -> bool:
    try:
        return is_locked(home.lock)
    except PermissionError:
        raise Refusal(f"{home.path} is another user's. Set HPD_HOME to your own.") from None


def _spawn(home: Home, options: Options, serve: _Serve) -> bool:
    """Returns False if the home is taken. It forks, as much of the daemon is imported already."""
    reader, writer = os.pipe()

    def tell_parent(text: str) -> None:
        with contextlib.suppress(BrokenPipeError), open(writer, "wb") as pipe:  # as after Ctrl-C
            pipe.write(text.encode(errors="replace"))

    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        try:
            _detach(home, options, writer)
            serve(lambda: tell_parent("ready"))
            os._exit(0)
        except Refusal as refusal:
            tell_parent("taken" if isinstance(refusal, AlreadyRunning) else str(refusal))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as pipe:
        message = pipe.read().decode()
    if message == "ready":
        return True
    os.waitpid(pid, 0)
    if message == "taken":
        return False
    raise Refusal(message or f"The daemon ended as it started. The cause is in {home.log}")


def _detach(home: Home, options: Options, kept: int) -> None:
    from hpd.trial import prctl

    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(home.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.closerange(3, kept)
    os.closerange(kept + 1, os.sysconf("SC_OPEN_MAX"))
    if not sys.flags.safe_path:
        del sys.path[0]  # the current folder, under `python -m hpd`
    prctl.show_as(["hpd", "start", "--foreground", *options.words()])
