"""Runs the daemon: locks its home, opens its database and socket, and serves until it stops."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import SocketListener, TaskGroup

import hpd
from hpd.agent.clock_jumps import LOOP_OPTIONS
from hpd.agent.gpus.readers import GpuReader
from hpd.agent.gpus.selection import open_reader
from hpd.agent.local import LocalAgent
from hpd.agent.process_reset import reset_process_state
from hpd.agent.runtime_copy import Runtimes
from hpd.cluster import shared_fs
from hpd.daemon.dispatcher import Dispatcher
from hpd.daemon.handlers import Handlers
from hpd.daemon.sd_notify import Notifier
from hpd.daemon.server import serve
from hpd.model.events import DrainAsked
from hpd.protocol.daemon_options import Options
from hpd.protocol.errors import AlreadyRunning, TemporaryRefusal
from hpd.protocol.hardware import LOCAL
from hpd.protocol.home import Home, is_locked, take_lock
from hpd.protocol.views import PoolView
from hpd.store import relocation
from hpd.store.database import Database
from hpd.store.disk_space import Disk
from hpd.trial import sockets

log = logging.getLogger(__name__)

#: Seconds that a start waits for Ray to answer, and for its nodes to join.
_CLUSTER_TIMEOUT = 45.0


def run(
    home: Home, options: Options, notifier: Notifier, on_ready: Callable[[PoolView], None]
) -> None:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    reset_process_state()
    if os.environ.get("HPD_HOME"):
        os.environ["HPD_HOME"] = home.path
    # The lock is never closed, so whoever waits for it waits until this process is gone.
    if take_lock(home.lock) is None:
        raise AlreadyRunning(f"A daemon is already running for {home.path}.")
    # This is a handler even under nohup, since trials would inherit an ignored signal.
    signal.signal(
        signal.SIGHUP, lambda *_: None if under_nohup else signal.raise_signal(signal.SIGTERM)
    )
    gc.freeze()  # or each full collection would walk all that has been imported
    shared_fs.check_not_a_copy(home)
    had_moved = relocation.has_moved(home)
    disk = Disk(home, options.min_free_disk)
    if disk.is_full():
        disk.drop_ballast()
    with contextlib.closing(Database(home)) as db:
        watch = relocation.HomeWatch(home, had_moved)
        daemon = _Daemon(watch, options, db, disk, Runtimes(home.runtimes), notifier, on_ready)
        try:
            anyio.run(daemon.run, backend_options=LOOP_OPTIONS)
        except BaseExceptionGroup as group:  # `except*` would wrap the cause again before 3.11.4
            cause: BaseException | None = group.subgroup(TemporaryRefusal)
            if cause is None:
                raise
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise cause from None


def _on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # anyio wakes a socket's reader even if it was cancelled just then, which does no harm.
    is_late = isinstance(context.get("exception"), asyncio.InvalidStateError)
    if not (is_late and "Future.set_result" in context["message"]):
        loop.default_exception_handler(context)


@dataclass
class _Daemon:
    watch: relocation.HomeWatch
    options: Options
    db: Database
    disk: Disk
    runtimes: Runtimes
    notifier: Notifier
    on_ready: Callable[[PoolView], None]
    has_served: bool = False

    async def run(self) -> None:
        asyncio.get_running_loop().set_exception_handler(_on_loop_error)
        options, path = self.options, self.watch.home.socket
        source = await open_reader(options.gpus, options.simulate_gpus, os.environ, strict=False)
        try:
            Path(path).unlink(missing_ok=True)  # we hold the lock, so it is a dead daemon's
            with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as stops:
                listener = await SocketListener.from_socket(sockets.listen(path))
                async with listener, anyio.create_task_group() as tasks:
                    tasks.start_soon(self.notifier.keep_alive)
                    tasks.start_soon(self._serve_for_ever, listener, source)
                    await anext(stops)
                    self.notifier.send("STOPPING=1")
                    tasks.cancel_scope.cancel()
        finally:
            await source.aclose()
            Path(path).unlink(missing_ok=True)
        log.info("stopped")

    async def _serve_for_ever(self, listener: SocketListener, source: GpuReader) -> None:
        while True:
            await self._serve(listener, source)
            await source.aclose()  # it may have been cut off in the middle of a reading

    async def _serve(self, listener: SocketListener, source: GpuReader) -> None:
        """Returns once a write has failed and writing works again. Whatever was lost with it is
        then recovered as after a restart: from the store and the attempts' journals."""
        async with anyio.create_task_group() as tasks:
            is_draining = is_locked(self.watch.home.drain)
            engine = Dispatcher(self.db, self.watch, self.disk, int(is_draining), tasks)
            handlers = Handlers(engine, self.options, self.runtimes)
            try:
                if is_draining:
                    tasks.start_soon(self._end_drain_when_unlocked, engine)
                await self._attach_nodes(engine, handlers, source, tasks)
                relocation.record_place(self.watch.home)
                self.watch.had_moved = False
                tasks.start_soon(serve, listener, handlers)
                if not self.has_served:
                    log.info("hpd %s started for %s", hpd.__version__, engine.home.path)
                    self.notifier.send("READY=1")
                    self.on_ready(handlers.pool())
                    self.has_served = True
                tasks.start_soon(handlers.changes.prepare)
                await engine.run()
            finally:
                tasks.cancel_scope.cancel()
                await engine.samplers.aclose()

    async def _attach_nodes(
        self, engine: Dispatcher, handlers: Handlers, source: GpuReader, tasks: TaskGroup
    ) -> None:
        home, options, runtimes = self.watch.home, self.options, self.runtimes
        names = {lease.node for _, _, lease in engine.state.leases()}
        # Even without Ray, the nodes that hold leases are waited for, and then given up on.
        if options.ray or names - {LOCAL}:
            from hpd.cluster.membership import Cluster

            cluster = Cluster(engine, home, options, runtimes, tasks)
            for name in {*names, *cluster.expected()} if options.ray else names - {LOCAL}:
                cluster.node(name)
        if not options.ray:
            agent = LocalAgent(LOCAL, home, runtimes, source, self.disk, options, tasks, engine)
            await agent.join(lambda: engine.attach(LOCAL, agent))
            return
        handlers.cluster_fault = lambda: cluster.fault
        tasks.start_soon(cluster.run, options.ray)
        with anyio.move_on_after(_CLUSTER_TIMEOUT):
            while not cluster.is_gathered:
                engine.settle()
                await anyio.sleep(0.05)
        is_unusable = cluster.fault or not (names or cluster.has_met_a_node)
        if is_unusable and not self.has_served:
            no_answer = f"Ray does not answer at {options.ray}. See `ray status` on this machine"
            raise TemporaryRefusal(f"{cluster.fault or no_answer}.")

    async def _end_drain_when_unlocked(self, engine: Dispatcher) -> None:
        while is_locked(self.watch.home.drain):
            await anyio.sleep(0.2)
        engine.post(DrainAsked(begins=False))
