"""Feeds events to the scheduler, commits what it decides, and only then has that performed."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable

import anyio

from hpd import failpoints
from hpd.agent.clock_jumps import WallClock
from hpd.model.actions import Action, Effect
from hpd.model.events import ClockSet, Event
from hpd.protocol.errors import Refusal
from hpd.scheduler import transitions
from hpd.scheduler.state import State
from hpd.scheduler.step import step
from hpd.store.database import Database
from hpd.store.disk_space import Disk
from hpd.store.folders import Folders
from hpd.store.relocation import HomeWatch
from hpd.store.schema import is_damage
from hpd.store.writes import Record

log = logging.getLogger(__name__)

#: Seconds for which writes that nothing waits for, such as reports, may wait to share a commit.
_COMMIT_DELAY = 0.05


class Engine:
    def __init__(self, db: Database, watch: HomeWatch, disk: Disk, drains: int) -> None:
        self.db, self.home, self.folders, self.disk = db, watch.home, Folders(watch.home), disk
        #: Why writing has failed. From then on the engine only shows what the store holds.
        self.fault: str | None = None
        self.state = State(db.live_studies(), drains)
        self._pending: list[Action | Record] = []
        self._has_news, self._has_effects = anyio.Event(), anyio.Event()
        self._changed = anyio.Event()
        self._watch, self._has_left = watch, False
        self._wall = WallClock()

    def perform(self, effect: Effect) -> None:
        raise NotImplementedError

    def end_all(self) -> None:
        """Stops every attempt, and then this process."""
        raise NotImplementedError

    def post(self, event: Event) -> None:
        """Events that arrive together share one commit."""
        if self.fault:
            return
        if jump := self._wall.step():
            self._add(step(self.state, ClockSet(jump), time.time()))
        self._add(step(self.state, event, time.time()))

    def _add(self, actions: list[Action]) -> None:
        self._pending += actions
        self._has_news.set()
        if any(isinstance(action, Effect) for action in actions):
            self._has_effects.set()

    def record(self, *records: Record) -> None:
        """For what the scheduler has no part in."""
        if not self.fault:
            self._pending += records
            self._has_news.set()
            self.settle()

    def carry_out(self, request: Event, *records: Record) -> None:
        """On return it is on disk, with the records. Raises Refusal."""
        self.settle()
        self.post(request)
        self.record(*records)
        if self.fault:
            raise Refusal(f"Nothing was done, as {self.fault}.")

    def settle(self) -> None:
        """On return, the store agrees with the state. Whoever answers a client calls this first."""
        if not self._has_left and not self._watch.is_in_place():
            self._abandon()
        while self._pending:
            batch, self._pending = self._pending, []
            failpoints.reach("decided", *batch)
            try:
                self.db.commit(x for x in batch if not isinstance(x, Effect))
            except Exception as error:
                self._fall_back(error)
                return
            failpoints.reach("recorded", *batch)
            for action in batch:
                if isinstance(action, Effect):
                    self.perform(action)
            failpoints.reach("performed", *batch)

    async def run(self) -> None:
        """Returns once a write has failed, and writing works again."""
        while not self.fault:
            await self._has_news.wait()
            if self._pending and not self._has_effects.is_set():
                with anyio.move_on_after(_COMMIT_DELAY):
                    await self._has_effects.wait()
            self.settle()
            self._has_news, self._has_effects = anyio.Event(), anyio.Event()
            self.announce()
        await anyio.sleep(1)
        while not self.db.takes_writes():
            await anyio.sleep(1)
        self.db.reserve_room()
        log.info("the database can be written again")

    def _abandon(self) -> None:
        """Another daemon may take the home where it is now, and run these trials again. Nothing
        is closed, as whatever has the old path is no longer ours."""
        self._has_left, self._pending = True, []
        self.fault = f"{self.home.path} has been moved or deleted, so its daemon and trials end"
        log.error("%s", self.fault)
        self.end_all()

    def _fall_back(self, error: Exception) -> None:
        """The state is ahead of the disk, so it is dropped. Trials run on, and keep journals."""
        try:
            if not isinstance(error, sqlite3.OperationalError) or is_damage(error):
                raise error
            stored = self.db.live_studies()
        except Exception as cause:
            is_explained = isinstance(cause, Refusal)
            log.critical(
                "cannot use the database, so hpd ends: %s", cause, exc_info=not is_explained
            )
            os._exit(1)
        is_locked = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
        remedy = "Close whatever else has it open" if is_locked else "Make room on its disk"
        self.fault = (
            f"the database cannot be written ({error}), so no trial starts and results wait. "
            f"{remedy}, and work goes on by itself"
        )
        log.error("%s", self.fault)
        self.state = transitions.suspended(stored, self.state.machines.values(), self.fault)
        self.disk.drop_ballast()
        self._has_news.set()

    def announce(self) -> None:
        """Wakes those who follow a study or a log."""
        self._changed.set()
        self._changed = anyio.Event()

    def next_change(self) -> anyio.Event:
        """Take it before looking, so that no change slips by in between."""
        return self._changed

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.next_change().wait()
