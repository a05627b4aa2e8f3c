"""Gathers how an attempt's processes ended, for the exit record."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, Literal

from hpd.trial import wire
from hpd.trial.shim import process_tree
from hpd.trial.timeout_clock import uptime

StopCause = Literal["request", "timeout", "signal", "stall"]
#: Seconds for which an exception may be why the attempt ended. A launcher takes a while to follow
#: its ranks.
_RECENT, _RECENT_IN_A_GROUP = 5, 60


class Outcome:
    def __init__(self, order: wire.Order, now: Callable[[], float]) -> None:
        self._order, self._now, self._began = order, now, uptime()
        #: The exit statuses that count, by pid, in the order of ending.
        self.statuses: dict[int, int] = {}
        self.exceptions: dict[int, tuple[wire.Uncaught, float]] = {}  # by pid, with the time
        self.stopped_for: StopCause | None = None
        self.stall: str | None = None
        self.is_grouped = False
        self._oom_kills = [process_tree.oom_kills(max_age=1)] * 3  # at the last few looks

    @property
    def has_failed(self) -> bool:
        return any(self.statuses.values())

    def look(self) -> None:
        self._oom_kills = [*self._oom_kills[1:], process_tree.oom_kills()]

    def on_exception(self, pid: int, exception: wire.Uncaught) -> None:
        self.exceptions[pid] = exception, self._now()

    def on_failed_sync(self, error: OSError) -> None:
        self.statuses[0] = os.EX_IOERR
        self.on_exception(0, wire.Uncaught(f"its files could not be synced: {error}", False))

    def exit_record(self, tail: bytes, **more: Any) -> wire.Exit:
        failed = [pid for pid, status in self.statuses.items() if status]
        if self.exceptions:
            more.update(self._blame(failed))
        if failed:
            more["oom_killed"] = process_tree.oom_kills() > self._oom_kills[0]
        elif self._order.ranks > 1:
            more["is_duplicated"] = not self.is_grouped
        status, seconds = self.statuses[failed[0]] if failed else 0, uptime() - self._began
        return wire.Exit(
            time.time(), status, self.stopped_for, tail, stall=self.stall, seconds=seconds, **more
        )

    def _blame(self, failed: list[int]) -> dict[str, Any]:
        """The exception of the process that failed first comes before any others."""
        since = self._now() - (_RECENT_IN_A_GROUP if self._order.group else _RECENT)
        own = [self.exceptions[pid][0].text for pid in failed[:1] if pid in self.exceptions]
        texts = own + [x.text for x, at in self.exceptions.values() if at > since]
        external = {pid for pid, (x, _) in self.exceptions.items() if x.is_external}
        is_external = not external.isdisjoint(failed if own else self.exceptions)
        return {"exceptions": texts[:16], "is_external": is_external and bool(texts)}
