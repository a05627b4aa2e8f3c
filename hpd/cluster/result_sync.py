"""Copies an attempt's files from its node before passing on the events that refer to them.

So a checkpoint that is on record, and all that a finished trial wrote, are in the daemon's home,
and a node can die at any time.
"""

import contextlib
import os
from collections import deque
from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct, field

from hpd.cluster import data_check, messages, missing_inputs
from hpd.cluster.engine_interface import Engine
from hpd.cluster.folder_sync import FolderSync
from hpd.cluster.link import Link
from hpd.cluster.messages import CheckFiles, NewOutput, ReadLog
from hpd.model.events import Journaled, Lost, Noted
from hpd.model.phase import Running
from hpd.model.trial import JOB
from hpd.protocol.hardware import LOCAL, AttemptId
from hpd.protocol.wire_structs import Checkpoint, Concluded, Exit, Note, OfDriver
from hpd.scheduler import exit_classification
from hpd.trial import fsync
from hpd.trial.logfile import write_log

_LOG_INTERVAL = 0.2  # between copies of a growing log


class _Backlog(Struct):
    events: deque[Journaled | Lost] = field(default_factory=deque)
    copied_to: int = 0  # the entries before this one were here when the last copy began
    arrived: set[str] = set()  # the folders that it brought whole
    log_offset: int = 0
    log_lock: anyio.Lock = field(default_factory=anyio.Lock)
    is_log_wanted: bool = False


class ResultSync:
    def __init__(
        self,
        node: str,
        link: Link,
        engine: Engine,
        sync: FolderSync,
        pull_search: Callable[[int], Awaitable[None]],
        tasks: TaskGroup,
    ) -> None:
        self._node, self._link, self._engine, self._sync = node, link, engine, sync
        self._pull_search, self._tasks = pull_search, tasks
        self.shares_disk = False
        self._backlogs: dict[AttemptId, _Backlog] = {}

    def on_message(self, message: Journaled | Lost | NewOutput) -> None:
        attempt = message.attempt
        found = self._engine.state.running_trial(attempt)
        if found is None:
            return
        backlog = self._backlogs.get(attempt) or self._backlogs.setdefault(attempt, _Backlog())
        if isinstance(message, NewOutput):
            if self.shares_disk:
                self._engine.on_output(attempt)
            elif not backlog.is_log_wanted:
                backlog.is_log_wanted = True
                self._tasks.start_soon(self._follow_log, attempt, backlog)
        elif isinstance(message, Lost) or message.number >= found[1].attempt.entries_applied:
            backlog.events.append(message)
            if len(backlog.events) == 1:
                self._tasks.start_soon(self._pass_on, backlog)

    async def _pass_on(self, backlog: _Backlog) -> None:
        with contextlib.suppress(ConnectionError):  # the next agent will send it all again
            while backlog.events:
                if event := await self._prepare(backlog.events[0], backlog):
                    if isinstance(event, Lost) or isinstance(event.entry, Exit):
                        self._backlogs.pop(event.attempt, None)
                    self._engine.post(event)
                backlog.events.popleft()

    async def _prepare(self, event: Journaled | Lost, backlog: _Backlog) -> Journaled | Lost | None:
        """Returns the event to pass on, which is none for an entry whose files can't be had."""
        attempt = event.attempt
        entry = event.entry if isinstance(event, Journaled) else None
        is_end = entry is None or isinstance(entry, Exit)
        # An attempt that never began has only what it was given, and perhaps not all of that.
        found = self._engine.state.running_trial(attempt)
        has_begun = bool(found and found[1].attempt.started)
        # What a trial has made of other data is neither ranked nor resumed from.
        if isinstance(entry, Exit | Checkpoint) and (why := await self._check_data(attempt)):
            return Lost(attempt, why, blameless=True) if is_end else None
        has_files = not has_begun or self.shares_disk or await self._fetch(event, backlog)
        if isinstance(entry, Concluded):  # the script has noted a result that a restart would need
            await self._pull_search(attempt.study)
        why = await self._check_missing(attempt, entry) if isinstance(entry, Exit) else None
        if isinstance(entry, Exit) and (why or not has_files):
            return Lost(attempt, why or "its files could not be copied", blameless=True)
        return event if has_files or is_end else None

    async def _fetch(self, event: Journaled | Lost, backlog: _Backlog) -> bool:
        """Returns whether the files that the event refers to have arrived."""
        if isinstance(event, Lost) or isinstance(event.entry, Exit | OfDriver):
            return await self._copy(event, backlog)
        if not isinstance(event.entry, Checkpoint):
            return True
        if event.number >= backlog.copied_to and not await self._copy(event, backlog):
            return False
        # A script that saves faster than the link can copy may have deleted it by now.
        folder = self._engine.folders.trial(event.attempt.study, event.attempt.trial)
        below = os.path.relpath(os.path.realpath(event.entry.path), os.path.realpath(folder))
        return not event.entry.size or f"{folder}/{below}" in backlog.arrived

    async def _copy(self, event: Journaled | Lost, backlog: _Backlog) -> bool:
        """While the disk here won't take the files, they wait on the node, and the entry too.
        Returns False if the trial is cancelled meanwhile."""
        folders, sync, attempt = self._engine.folders, self._sync, event.attempt
        entry = event.entry if isinstance(event, Journaled) else None
        while found := self._engine.state.running_trial(attempt):
            trial, last = found[1], backlog.events[-1]
            try:
                if attempt.trial == JOB:
                    await sync.pull(self._link, folders.search(attempt.study))
                elif isinstance(entry, Exit):
                    await self._link.ask(messages.CollectOutputs(attempt), None)
                if not isinstance(entry, OfDriver):
                    # The checkpoint on record stays until a newer one is.
                    resume = None if isinstance(entry, Exit) else trial.resume
                    spare = resume.path if resume else None
                    folder = folders.trial(attempt.study, attempt.trial)
                    backlog.arrived = await sync.pull(self._link, folder, spare)
                    backlog.copied_to = last.number + 1 if isinstance(last, Journaled) else 0
                if entry is None or isinstance(entry, Exit):
                    await self._copy_log(attempt, backlog)
                    if backlog.log_offset:
                        await anyio.to_thread.run_sync(fsync.sync, folders.log(attempt))
                return True
            except ConnectionError:
                raise
            except OSError as error:
                text = (
                    f"Files cannot be copied from node {self._node} ({error}), so the trial "
                    "that wrote them waits. It goes on by itself once they can."
                )
                self._engine.post(Noted(attempt.study, Note("copying", text)))
            if trial.phase == Running("cancel"):
                break
            await anyio.sleep(2)
        return False

    async def _check_data(self, attempt: AttemptId) -> str | None:
        """Says why the node is unfit, if its trials read other data than this machine has."""
        job = None if self._node == LOCAL else self._engine.job_of(attempt)
        if job is None:
            return None
        try:
            question = messages.ListData(attempt.study, job.inputs_version)
            theirs = await self._link.ask(question, dict[bytes, str])
        except ConnectionError:
            raise
        except OSError:  # its record can't be read
            return None
        record = f"{self._engine.folders.study(attempt.study)}/inputs/{LOCAL}/{job.inputs_version}"
        paths = theirs and await anyio.to_thread.run_sync(data_check.differing, record, theirs)
        if not paths:
            return None
        why: str = await self._link.ask(messages.RejectData(attempt.study, paths[0]), str)
        return why

    async def _check_missing(self, attempt: AttemptId, exit: Exit) -> str | None:
        """Says why the node is unfit, if the attempt failed for a file that is only here."""
        has_failed = exit.status and not exit.stopped_for
        job = self._engine.job_of(attempt) if has_failed and self._node != LOCAL else None
        if job is None:
            return None
        paths = await anyio.to_thread.run_sync(missing_inputs.named_by_error, job, exit)
        if not paths:
            return None
        question = CheckFiles(attempt.study, paths, exit_classification.describe_exit(exit))
        why: str | None = await self._link.ask(question, str | None)
        return why

    async def _follow_log(self, attempt: AttemptId, backlog: _Backlog) -> None:
        await anyio.sleep(_LOG_INTERVAL if backlog.log_offset else 0)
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
                write_log(self._engine.folders.log(attempt), start, text)
                backlog.log_offset = start + len(text)
                self._engine.on_output(attempt)
