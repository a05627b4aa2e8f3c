"""Brings an attempt's files home from its node, before the entries that speak of them count.

So a checkpoint that is on record, and all that a finished trial wrote, are in the daemon's home,
and a node can die at any time.
"""

import contextlib
import os
from collections import deque
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct, field

from hpd.cluster import data_check, messages, missing_inputs
from hpd.cluster.link import Link
from hpd.cluster.messages import CheckFiles, Entered, Gone, Printed, ReadLog
from hpd.model import events
from hpd.model.records import JOB, Running
from hpd.protocol.attempts import Checkpoint, Concluded, Exit, Note, OfDriver
from hpd.protocol.machine import LOCAL, AttemptId
from hpd.scheduler import exit_classification
from hpd.trial import fsync
from hpd.trial.logfile import write_log

if TYPE_CHECKING:
    from hpd.cluster.remote_node import Pool, RemoteNode

_PAUSE = 0.2  # between copies of a growing log


class _Backlog(Struct):
    messages: deque[Entered | Gone] = field(default_factory=deque)
    copied_to: int = 0  # the entries before this one were here when the last copy began
    arrived: set[str] = set()  # the folders that it brought whole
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
                if event := await self._prepare(backlog.messages[0], backlog):
                    self._hub.post(event)
                backlog.messages.popleft()

    async def _prepare(self, message: Entered | Gone, backlog: _Backlog) -> events.Event | None:
        """None for an entry whose files could not be had."""
        attempt = message.attempt
        entry = message.entry if isinstance(message, Entered) else None
        is_end = entry is None or isinstance(entry, Exit)
        # An attempt that never began has only what it was given, and perhaps not all of that.
        found = self._hub.state.running_trial(attempt)
        has_begun = bool(found and found[1].attempts[-1].started)
        # What a trial has made of other data is neither ranked nor resumed from.
        if isinstance(entry, Exit | Checkpoint) and (why := await self._other_data(attempt)):
            if not is_end:
                return None
            self._backlogs.pop(attempt, None)
            return events.Lost(attempt, why, blameless=True)
        is_home = not has_begun or self._is_shared or await self._bring(message, backlog)
        if isinstance(entry, Concluded):
            await self._copy_record(attempt.study)
        why = await self._lack(attempt, entry) if isinstance(entry, Exit) else None
        if is_end:
            self._backlogs.pop(attempt, None)
        if isinstance(message, Gone):
            return events.Lost(attempt, message.why, message.blameless)
        if why or (is_end and not is_home):
            return events.Lost(attempt, why or "its files could not be copied", blameless=True)
        return events.Journaled(attempt, message.number, message.entry) if is_home else None

    async def _bring(self, message: Entered | Gone, backlog: _Backlog) -> bool:
        """Says whether what it speaks of is here."""
        if isinstance(message, Gone) or isinstance(message.entry, Exit | OfDriver):
            return await self._copy(message, backlog)
        if not isinstance(message.entry, Checkpoint):
            return True
        if message.number >= backlog.copied_to and not await self._copy(message, backlog):
            return False
        # A script that saves faster than the link can copy may have deleted it by now.
        folder = self._hub.folders.trial(message.attempt.study, message.attempt.trial)
        below = os.path.relpath(os.path.realpath(message.entry.path), os.path.realpath(folder))
        return not message.entry.size or f"{folder}/{below}" in backlog.arrived

    async def _copy(self, message: Entered | Gone, backlog: _Backlog) -> bool:
        """While the disk here won't take the files, they wait on the node, and the entry too.
        False if the trial is cancelled meanwhile."""
        folders, files, attempt = self._hub.folders, self._pool.files, message.attempt
        entry = message.entry if isinstance(message, Entered) else None
        while found := self._hub.state.running_trial(attempt):
            trial, last = found[1], backlog.messages[-1]
            try:
                if attempt.trial == JOB:
                    await files.pull(self._link, folders.search(attempt.study))
                elif isinstance(entry, Exit):
                    await self._link.ask(messages.CollectOutputs(attempt), None)
                if not isinstance(entry, OfDriver):
                    # The checkpoint on record stays until a newer one is.
                    spare = trial.resume.path if trial.resume else None
                    backlog.arrived = await files.pull(
                        self._link,
                        folders.trial(attempt.study, attempt.trial),
                        None if isinstance(entry, Exit) else spare,
                    )
                    backlog.copied_to = last.number + 1 if isinstance(last, Entered) else 0
                if entry is None or isinstance(entry, Exit):
                    await self._copy_log(attempt, backlog)
                    if backlog.log_offset:
                        await anyio.to_thread.run_sync(fsync.sync, folders.log(attempt))
                return True
            except ConnectionError:
                raise
            except OSError as error:
                text = (
                    f"Files cannot be copied from node {self._node.name} ({error}), so the trial "
                    "that wrote them waits. It goes on by itself once they can."
                )
                self._hub.post(events.Noted(attempt.study, Note("copying", text)))
            if trial.phase == Running("cancel"):
                break
            await anyio.sleep(2)
        return False

    async def _copy_record(self, study: int) -> None:
        """The driver has just noted this trial's result, which its next run would need."""
        driver = self._pool.driver_of(study)
        if driver and driver.has_joined and driver.link and driver.place != self._pool.place:
            with contextlib.suppress(OSError):
                await self._pool.files.pull(driver.link, self._hub.folders.search(study))

    async def _other_data(self, attempt: AttemptId) -> str | None:
        job = None if self._node.name == LOCAL else self._hub.job_of(attempt)
        if job is None:
            return None
        try:
            question = messages.ListData(attempt.study, job.inputs)
            theirs = await self._link.ask(question, dict[bytes, str])
        except ConnectionError:
            raise
        except OSError:  # its record can't be read
            return None
        record = f"{self._hub.folders.study(attempt.study)}/inputs/{LOCAL}/{job.inputs}"
        paths = (
            await anyio.to_thread.run_sync(data_check.differing, record, theirs) if theirs else []
        )
        if not paths:
            return None
        why: str = await self._link.ask(messages.RejectData(attempt.study, paths[0]), str)
        return why

    async def _lack(self, attempt: AttemptId, exit: Exit) -> str | None:
        if not exit.status or exit.stopped_for or self._node.name == LOCAL:
            return None
        job = self._hub.job_of(attempt)
        paths = await anyio.to_thread.run_sync(missing_inputs.suspected, job, exit) if job else []
        if not paths:
            return None
        question = CheckFiles(attempt.study, paths, exit_classification.death(exit))
        why: str | None = await self._link.ask(question, str | None)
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
                start, text = await self._link.ask(question, tuple[int, bytes])
                if not text:
                    return
                write_log(self._hub.folders.log(attempt), start, text)
                backlog.log_offset = start + len(text)
                self._hub.announce()
