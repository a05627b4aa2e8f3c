"""Removes studies. One commit hides a study, and its folder and rows are deleted afterwards."""

import contextlib
import logging
import sqlite3
import time

import anyio
from anyio.abc import TaskGroup

from hpd import failpoints
from hpd.daemon.engine import Engine
from hpd.protocol.errors import Refusal
from hpd.store.writes import Receipt

log = logging.getLogger(__name__)

#: Seconds that an answer waits for the deletion, so that most studies have left the disk by then.
_WAIT = 2.0


class Removals:
    def __init__(self, engine: Engine, tasks: TaskGroup) -> None:
        self._engine, self._tasks = engine, tasks
        #: The studies whose folders or rows have yet to be deleted.
        self.pending: set[int] = set()
        self._one_at_a_time = anyio.Lock()

    def resume(self) -> None:
        """Finishes the deletions that an earlier daemon began."""
        for study in self._engine.db.removed_studies():
            self.pending.add(study)
            self._tasks.start_soon(self._purge, study)

    def check_not_pending(self, study: int) -> None:
        if study in self.pending:
            raise Refusal(f"Study {study} is being removed.")

    async def remove(self, receipt: Receipt) -> None:
        """On return the study is hidden for good, even after a crash. Raises Refusal."""
        engine, study = self._engine, receipt.study
        self.pending.add(study)
        try:
            if engine.fault or engine.disk.is_full():  # the commit may need the folder's room
                with anyio.CancelScope(shield=True):
                    await self._delete_folder(study)
            engine.db.remove_study(receipt)
        except (sqlite3.OperationalError, OSError) as error:
            raise Refusal(
                f"Study {study} cannot be removed ({error}). "
                "See that its disk has room, and remove it again."
            ) from error
        finally:
            self.pending.remove(study)
        failpoints.reach("hidden", receipt)
        self.pending.add(study)
        with anyio.move_on_after(_WAIT):
            if fault := await self._tasks.start_soon(self._purge, study):
                raise Refusal(fault)

    async def _purge(self, study: int) -> str | None:
        """Returns what has failed. The folder goes first, as the last row marks work left to do."""
        try:
            await self._delete_folder(study)
            async with self._one_at_a_time:
                with self._engine.db.stopping_on_damage():
                    await self._delete_rows(study)
            self.pending.remove(study)
        except (sqlite3.DatabaseError, OSError, Refusal) as error:
            fault = (
                f"Study {study} is removed, but not all of it could be deleted ({error}). "
                "The next `hpd start` tries again."
            )
            log.warning("%s", fault)
            return fault
        return None

    async def _delete_folder(self, study: int) -> None:
        await anyio.to_thread.run_sync(self._engine.folders.remove, study, abandon_on_cancel=True)

    async def _delete_rows(self, study: int) -> None:
        with contextlib.closing(self._engine.db.purge(study)) as batches:
            began = time.monotonic()
            for _ in batches:
                failpoints.reach("deleted a batch", self)
                # A request takes many turns of the loop, so one turn between batches is too few.
                await anyio.sleep(time.monotonic() - began)
                began = time.monotonic()
