"""Studies that go on for as long as they are asked to, through the real scheduler and store."""

from typing import Any

from msgspec.structs import replace

from benchmarks.growth_pool import SPACE, Pool, spec_of
from hpd.model import events
from hpd.protocol.spec import Checkpoints, Pbt
from hpd.protocol.wire_structs import Checkpoint, Entry, Exit, Pausing, Report, Resumed
from hpd.store.database import Database

KINDS: dict[str, dict[str, Any]] = {
    "keep_best: all": {"checkpoints": Checkpoints(keep_best=2**31)},
    "pbt": {"method": "pbt", "pbt": Pbt(4, 1, SPACE[:1], rounds=10**6)},
}


class LongStudy:
    def __init__(self, kind: str, db: Database) -> None:
        self._pool = Pool(1, 0, 2, db)
        self._pool.submit(replace(spec_of(), **KINDS[kind]))

    def run_attempts(self, count: int) -> None:
        """Each takes one step and saves. The first trial stays the best, so PBT never drops it."""
        for _ in range(count):
            attempt = next(iter(self._pool.running))
            launch = self._pool.running.pop(attempt)
            began = int(launch.resume.rpartition("-")[2]) if launch.resume else 0
            step, path = began + 1, f"/1/trials/{attempt.trial}/step-{began + 1}"
            entries: list[Entry] = [Resumed(began)] if began else []
            entries += [
                Report(step, {"loss": attempt.trial}),
                Checkpoint(path, step, 99, True, True),
            ]
            entries += [Pausing(step, is_round=True)] if launch.supervision.interval else []
            for number, entry in enumerate([*entries, Exit(0, 0, None, b"")], 1):
                self._pool.post(events.Journaled(attempt, number, entry))
