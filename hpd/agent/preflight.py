"""Holds a study's attempts back if their inputs have changed, or none of them could start."""

import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Iterator

import anyio
from anyio.abc import TaskGroup

from hpd.agent.attempt_spec import Job
from hpd.agent.input_changes import WatchedInputs
from hpd.protocol.hardware import LOCAL
from hpd.protocol.home import Home
from hpd.protocol.snapshot import Change
from hpd.trial.snapshot.input_ledger import printable

_POLL, _LONGEST_BACKOFF = 0.25, 60.0
#: Seconds for which a folder of data may be missing before that counts as a change.
_FOLDER_TIMEOUT = 60.0
#: A check runs in a thread, as a disk may be slow or hang. Among very short trials the thread costs
#: more than the check, so it is left out for a moment after a check that was quick. In seconds:
_QUICK_CHECK, _QUICK_FOR = 0.002, 0.05


class Unfit(Exception):
    """This machine lacks something that the attempt needs."""


class Preflight:
    def __init__(
        self, home: Home, node: str, tasks: TaskGroup, report: Callable[[], Awaitable[None]]
    ) -> None:
        """`report` returns once the scheduler has been shown `holds`."""
        self._home, self._node, self._tasks, self._report = home, node, tasks, report
        #: By study, why this machine takes none of its trials for now.
        self.holds: dict[int, str] = {}
        self._inputs: dict[int, WatchedInputs] = {}
        self._quick_until: dict[int, float] = {}
        self._backoffs: dict[int, float] = {}
        self._missing_since: dict[int, float] = {}
        self._running: dict[WatchedInputs, int] = {}
        self._changed: dict[int, tuple[int, list[Change]]] = {}

    def inputs(self, job: Job, place: str) -> WatchedInputs:
        study = job.attempt.study
        file = f"{self._home.studies}/{study}/inputs/{self._node}/{job.inputs_version}"
        known = self._inputs.get(study)
        if known is None or (known.file, known.place) != (file, place):
            known = self._inputs[study] = WatchedInputs(file, place, job, self._node == LOCAL)
        return known

    async def check(self, job: Job, inputs: WatchedInputs | None) -> list[Change]:
        """Returns the changed inputs. If one is missing, holds the study and raises Unfit."""

        def look() -> tuple[str | None, list[Change], str | None]:
            if why := _missing(job, inputs):
                return why, [], None
            return (None, inputs.changes(), inputs.missing_folder()) if inputs else (None, [], None)

        study, began = job.attempt.study, time.monotonic()
        if began < self._quick_until.pop(study, 0):
            why, changes, folder = look()
        else:
            why, changes, folder = await anyio.to_thread.run_sync(look, abandon_on_cancel=True)
        if time.monotonic() < began + _QUICK_CHECK:
            self._quick_until[study] = began + _QUICK_FOR
        if why:
            await self.hold(study, why, lambda: _missing(job, inputs) is not None)
            raise Unfit(why)
        if folder is None:
            self._missing_since.pop(study, None)
            return changes
        end = self._missing_since.setdefault(study, time.monotonic()) + _FOLDER_TIMEOUT
        if time.monotonic() >= end:
            return changes
        why = printable(f"lacks {folder}, whose files trials read. Put it back, and they go on")
        await self.hold(study, why, lambda: time.monotonic() < end and not os.path.isdir(folder))
        raise Unfit(why)

    def changed(self) -> dict[int, int]:
        """By study, the state of its inputs from which the files differ."""
        return {study: inputs for study, (inputs, _) in self._changed.items()}

    def watch_until_undone(self, job: Job, inputs: WatchedInputs, changes: list[Change]) -> None:
        """Keeps the study among the `changed` until all of these changes have been undone."""
        study, entry = job.attempt.study, (job.inputs_version, changes)

        async def watch() -> None:
            took = 0.0
            while self._changed.get(study) is entry and self._inputs.get(study) is inputs:
                await anyio.sleep(1 + 20 * took)
                began = time.monotonic()
                if not await anyio.to_thread.run_sync(
                    inputs.shows, changes, abandon_on_cancel=True
                ):
                    break
                took = time.monotonic() - began
            if self._changed.get(study) is entry:
                del self._changed[study]
                await self._report()

        self._changed[study] = entry
        self._tasks.start_soon(watch)

    async def back_off(self, study: int, error: str) -> None:
        delay = self._backoffs.get(study, 0.5)
        if study not in self.holds:
            delay = self._backoffs[study] = min(2 * delay, _LONGEST_BACKOFF)
        end = time.monotonic() + delay
        why = printable(f"could not start a trial ({error}), and tries again in {delay:g} s")
        await self.hold(study, why, lambda: time.monotonic() < end)

    async def hold(self, study: int, why: str, lasts: Callable[[], bool]) -> None:
        """Takes none of the study's trials while `lasts`, which is called in a thread."""
        if study not in self.holds:
            self.holds[study] = why
            self._tasks.start_soon(self._lift, study, why, lasts)
        await self._report()

    def reset_backoff(self, study: int) -> None:
        self._backoffs.pop(study, None)

    @contextlib.contextmanager
    def in_use(self, inputs: WatchedInputs) -> Iterator[None]:
        """Fingerprints in the background what trials read, for as long as any is running."""
        if inputs not in self._running:
            self._tasks.start_soon(self._keep_up, inputs)
        self._running[inputs] = self._running.get(inputs, 0) + 1
        try:
            yield
        finally:
            self._running[inputs] -= 1

    def forget(self, study: int) -> None:
        tables = self.holds, self._inputs, self._quick_until, self._backoffs, self._missing_since
        for known in tables:
            known.pop(study, None)

    async def _lift(self, study: int, why: str, lasts: Callable[[], bool]) -> None:
        while self.holds.get(study) is why:
            await anyio.sleep(_POLL)
            if not await anyio.to_thread.run_sync(lasts, abandon_on_cancel=True):
                self.holds.pop(study, None)
                await self._report()

    async def _keep_up(self, inputs: WatchedInputs) -> None:
        while True:
            await anyio.sleep(1)
            was_idle = not self._running[inputs]
            while await anyio.to_thread.run_sync(inputs.keep_up, abandon_on_cancel=True):
                await anyio.sleep(0.01)  # a check may be waiting for its turn
            if was_idle and not self._running[inputs]:
                del self._running[inputs]
                return


def _missing(job: Job, inputs: WatchedInputs | None) -> str | None:
    """Names a folder or program that every trial of the study needs, if one is missing."""
    cwd = job.submitter.cwd
    if not (os.path.isdir(cwd) and os.access(cwd, os.X_OK)):
        what = f"cannot enter {cwd}, where the study was submitted"
    elif inputs and (program := inputs.missing_program()):
        what = f"lacks {os.path.normpath(program)}, which the command runs"
    else:
        return None
    return printable(f"{what}. Put it back, and trials go on")
