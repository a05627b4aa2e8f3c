"""Brings an attempt's files home from its node, before the entries that speak of them count.

So a checkpoint that is on record, and all that a finished trial wrote, are in the daemon's home,
and a node can die at any time.
"""

import contextlib
import logging
from collections import deque
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct, field

from hpd.cluster import lacks
from hpd.cluster.link import Link
from hpd.cluster.messages import CheckFiles, Entered, Gone, Printed, ReadLog
from hpd.core import events
from hpd.core.records import JOB, Running
from hpd.protocol.attempts import Checkpoint, Concluded, Exit, Note, OfDriver
from hpd.protocol.machine import LOCAL, AttemptId
from hpd.trial import durable
from hpd.trial.logfile import write_log

if TYPE_CHECKING:
    from hpd.cluster.remote import Pool, RemoteNode

log = logging.getLogger(__name__)

_PAUSE = 0.2  # between copies of a growing log


class _Backlog(Struct):
    messages: deque[Entered | Gone] = field(default_factory=deque)
    log_offset: int = 0
    log_lock: anyio.Lock = field(default_factory=anyio.Lock)
    is_log_wanted: bool = False


class Gatherer:
    def __init__(self, node: "RemoteNode", pool: "Pool", link: Link, tasks: TaskGroup) -> None:
        self._node, self._pool, self._link, self._tasks = node, pool, link, tasks
        self._hub = pool.hub
        self._backlogs: dict[AttemptId, _Backlog] = {}

    @property
    def _is_shared(self) -> bool:
        return self._node.place == self._pool.place

    def take(self, message: Entered | Gone | Printed) -> None:
        attempt = message.attempt
        found = self._hub.state.running_trial(attempt)
        if found is None:
            return
        backlog = self._backlogs.get(attempt) or self._backlogs.setdefault(attempt, _Backlog())
        if isinstance(message, Printed):
            if self._is_shared:
                self._hub.announce()
            elif not backlog.is_log_wanted:
                backlog.is_log_wanted = True
                self._tasks.start_soon(self._follow_log, attempt, backlog)
        elif isinstance(message, Gone) or message.number >= found[1].attempts[-1].entries:
            backlog.messages.append(message)
            if len(backlog.messages) == 1:
                self._tasks.start_soon(self._work_off, backlog)

    async def _work_off(self, backlog: _Backlog) -> None:
        with contextlib.suppress(ConnectionError):  # the next station will tell it all again
            while backlog.messages:
                self._hub.post(await self._prepare(backlog.messages[0], backlog))
                backlog.messages.popleft()

    async def _prepare(self, message: Entered | Gone, backlog: _Backlog) -> events.Event:
        attempt = message.attempt
        entry = message.entry if isinstance(message, Entered) else None
        is_end = entry is None or isinstance(entry, Exit)
        # An attempt that never began has only what it was given, and perhaps not all of that.
        found = self._hub.state.running_trial(attempt)
        if found and found[1].attempts[-1].started:
            if not self._is_shared and (is_end or isinstance(entry, Checkpoint | OfDriver)):
                await self._copy(attempt, backlog, is_end, isinstance(entry, OfDriver))
            if isinstance(entry, Concluded):
                await self._copy_record(attempt.study)
        why = await self._lack(attempt, entry) if isinstance(entry, Exit) else None
        if is_end:
            self._backlogs.pop(attempt, None)
        if isinstance(message, Gone):
            return events.Lost(attempt, message.why, message.blameless)
        if why:
            return events.Lost(attempt, why, blameless=True)
        return events.Journaled(attempt, message.number, message.entry)

    async def _copy(
        self, attempt: AttemptId, backlog: _Backlog, is_end: bool, only_record: bool
    ) -> None:
        """While the disk here won't take the files, they wait on the node, and the entry too."""
        folders, files = self._hub.folders, self._pool.files
        while True:
            try:
                if attempt.trial == JOB:
                    await files.pull(self._link, folders.search(attempt.study))
                if not only_record:
                    await files.pull(self._link, folders.trial(attempt.study, attempt.trial))
                if is_end:
                    await self._copy_log(attempt, backlog)
                    if backlog.log_offset:
                        await anyio.to_thread.run_sync(durable.sync, folders.log(attempt))
                return
            except ConnectionError:
                raise
            except OSError as error:
                text = (
                    f"Files cannot be copied from node {self._node.name} ({error}), so the trial "
                    "that wrote them waits. It goes on by itself once they can."
                )
                self._hub.post(events.Noted(attempt.study, Note("copying", text)))
            found = self._hub.state.running_trial(attempt)
            if found is None or found[1].phase == Running("cancel"):
                return
            await anyio.sleep(2)

    async def _copy_record(self, study: int) -> None:
        """The driver has just noted this trial's result, which its next run would need."""
        driver = self._pool.driver_of(study)
        if driver and driver.link and driver.place != self._pool.place:
            with contextlib.suppress(OSError):
                await self._pool.files.pull(driver.link, self._hub.folders.search(study))

    async def _lack(self, attempt: AttemptId, exit: Exit) -> str | None:
        if not exit.status or exit.stopped_for or self._node.name == LOCAL:
            return None
        job = self._hub.job_of(attempt)
        paths = await anyio.to_thread.run_sync(lacks.suspected, job, exit) if job else []
        question = CheckFiles(attempt.study, paths)
        why: str | None = await self._link.ask(question, str | None) if paths else None
        return why

    async def _follow_log(self, attempt: AttemptId, backlog: _Backlog) -> None:
        await anyio.sleep(_PAUSE if backlog.log_offset else 0)
        backlog.is_log_wanted = False
        if self._backlogs.get(attempt) is backlog:
            with contextlib.suppress(OSError):
                await self._copy_log(attempt, backlog)

    async def _copy_log(self, attempt: AttemptId, backlog: _Backlog) -> None:
        async with backlog.log_lock:
            for _ in range(32):  # more than a log keeps; one that grows faster is not chased
                question = ReadLog(attempt, backlog.log_offset)
                start, data = await self._link.ask(question, tuple[int, bytes])
                if not data:
                    return
                write_log(self._hub.folders.log(attempt), start, data)
                backlog.log_offset = start + len(data)
                self._hub.announce()
