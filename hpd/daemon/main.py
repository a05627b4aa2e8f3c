"""The daemon's life, from taking its home to leaving it."""

import contextlib
import fcntl
import logging
import os
import resource
import signal
from collections.abc import Callable

import anyio
from anyio.abc import SocketListener

import hpd
from hpd.daemon.engine import Engine
from hpd.daemon.handlers import Handlers
from hpd.daemon.node import LOCAL, LocalNode
from hpd.daemon.options import Options
from hpd.daemon.server import serve
from hpd.gpus.selection import open_source
from hpd.gpus.sources import Source
from hpd.launch.runtime import Runtimes
from hpd.protocol.errors import Refusal
from hpd.protocol.home import Home
from hpd.protocol.views import PoolView
from hpd.store.database import Database
from hpd.store.folders import Folders
from hpd.trial import sockets

log = logging.getLogger(__name__)


class AlreadyRunning(Refusal):
    pass


def run(home: Home, options: Options, on_ready: Callable[[PoolView], None]) -> None:
    os.umask(0o077)
    os.chdir("/")
    if os.environ.get("HPD_HOME"):
        os.environ["HPD_HOME"] = home.path
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:  # as under nohup; trials would inherit it
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # trials get their submitter's
    # The lock is never closed, so whoever waits for it waits until this process is gone.
    lock = os.open(home.lock, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise AlreadyRunning(f"A daemon is already running for {home.path}.") from None
    with contextlib.closing(Database(home.database)) as db:
        anyio.run(_run, home, options, db, on_ready)


async def _run(
    home: Home, options: Options, db: Database, on_ready: Callable[[PoolView], None]
) -> None:
    source = await open_source(options.gpus, options.simulate_gpus, os.environ)
    try:
        await _serve(home, options, db, source, on_ready)
    finally:
        await source.aclose()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(home.socket)
    log.info("stopped")


async def _serve(
    home: Home, options: Options, db: Database, source: Source, on_ready: Callable[[PoolView], None]
) -> None:
    runtimes = Runtimes(home.runtimes)
    runtimes.path(runtimes.current)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(home.socket)  # we hold the lock, so it is a dead daemon's
    listener = await SocketListener.from_socket(sockets.listen(home.socket))
    async with listener, anyio.create_task_group() as tasks:
        engine = Engine(db, Folders(home), tasks)
        handlers = Handlers(engine, home, options, runtimes.current)
        node = LocalNode(home, runtimes, source, options, tasks, engine.post, engine.announce)
        shutdown = anyio.Event()
        tasks.start_soon(_stop_on_signal, shutdown)
        reading = await node.read()
        engine.attach(LOCAL, node)
        engine.post(node.describe(*reading))
        tasks.start_soon(engine.run)
        tasks.start_soon(node.watch)
        tasks.start_soon(serve, listener, handlers)
        log.info("hpd %s started for %s", hpd.__version__, home.path)
        on_ready(handlers.pool())
        await shutdown.wait()
        engine.settle()
        tasks.cancel_scope.cancel()
    await engine.samplers.aclose()


async def _stop_on_signal(shutdown: anyio.Event) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async for _ in signals:
            shutdown.set()
