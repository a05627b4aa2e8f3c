"""Tells each unfinished study what the others mean for its budget: how much of the disk they leave
it, and which of its files they name."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

import anyio

from hpd.model.events import Allotted
from hpd.protocol.errors import Refusal
from hpd.scheduler import checkpoint_retention
from hpd.scheduler.state import Study
from hpd.trial.snapshot.ledger import Reader, names_in, printable

if TYPE_CHECKING:
    from hpd.daemon.engine import Engine

_PAUSE = 1.0
#: The start of a path below `studies` that the budget may have deleted.
_DELETABLE = re.compile(r"\d+/trials/(\d+)/(files|(.*/)?(step|checkpoint)-\d+)(?=/|$)")


class Budgets:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        #: For each study whose `on_end` is running, the best trial's folder, below `studies`.
        self.announced: dict[int, str] = {}
        self._used: dict[int, int] = {}  # of those that share the default budget
        self._spare = 0
        #: By study: its nodes' records of what its trials have read in others' folders, and that.
        self._read: dict[int, tuple[dict[str, Reader], set[str]]] = {}
        self._busy: set[int] = set()
        for event in self._changes():  # before any journal is read
            study = engine.state.studies[event.study]
            study.allowance, study.lent = event.allowance, event.lent

    async def run(self) -> None:
        while True:
            await anyio.sleep(_PAUSE)
            self.update()

    def update(self) -> None:
        for event in self._changes():
            self._engine.post(event)

    def admit(self, study: Study) -> None:
        """For one just submitted, without a look at all the others unless that is needed."""
        if study.progress.borrowed or len(self._used) < 2:
            self.update()
        elif study.progress.shares_disk:
            self._used[study.id] = 0

    def promised(self, study: Study) -> int | None:
        """Of a shared budget: what it uses, and an equal part of what is left."""
        budget = checkpoint_retention.budget_of(study)
        is_shared = study.progress.shares_disk and study.id in self._used and len(self._used) > 1
        if budget is None or not is_shared:
            return budget
        return min(budget, self._used[study.id] + max(self._spare, 0) // len(self._used))

    def check_unborrowed(self, study: Study) -> None:
        """Raises Refusal if an unfinished study names or reads something of this one's."""
        for other in self._engine.state.studies.values():
            for path in self._borrowed(other, looks=True):
                if _split(path)[0] == study.id:
                    raise Refusal(
                        f"Study {other.id} ({other.spec.name}) is not over, and names "
                        f"{self._engine.folders.root}/{path}. Wait for it, or cancel it first: "
                        f"hpctl cancel {other.id}"
                    )

    def check_present(self, paths: Iterable[str]) -> None:
        """Raises Refusal if hpd has deleted one of these, which a script might do without."""
        engine, root = self._engine, self._engine.folders.root
        for path in sorted(paths):
            id, found = _split(path)[0], _DELETABLE.match(path)
            if id in engine.removals.pending or (
                id < engine.db.next_id() and not os.path.isdir(f"{root}/{id}")
            ):
                raise Refusal(f"{root}/{path} is gone, as study {id} was removed. Name another.")
            study = engine.state.studies.get(id)
            may_come = found and study and int(found[1]) in study.live
            has_run = found and os.path.isdir(engine.folders.trial(id, int(found[1])))
            if found and has_run and not may_come and not os.path.exists(f"{root}/{found[0]}"):
                raise Refusal(
                    f"{root}/{found[0]} does not exist. Study {id} keeps only its best "
                    f"checkpoints: see `hpctl best {id}`."
                )

    def _changes(self) -> list[Allotted]:
        studies = self._engine.state.studies.values()
        # A trial may have read something and ended since the last look.
        busy, self._busy = self._busy, {x.id for x in studies if x.running}
        busy |= self._busy
        self._read = {id: x for id, x in self._read.items() if id in self._engine.state.studies}
        lent = defaultdict[int, list[str]](list)
        named = {
            *self.announced.values(),
            *(path for x in studies for path in self._borrowed(x, x.id in busy)),
        }
        for id, below in map(_split, sorted(named)):
            lent[id].append(below)
        sharers = [x for x in studies if x.progress.shares_disk]
        self._used = {x.id: checkpoint_retention.used(x) for x in sharers}
        whole = max((x.progress.max_size or 0 for x in sharers), default=0)
        self._spare = min(
            whole - sum(self._used.values()), self._engine.disk.free_for_studies() // 2
        )
        holders = sum(map(bool, self._used.values()))
        changes = []
        for study in studies:
            allowance, own = None, study.progress.max_size
            if own and (used := self._used.get(study.id)):
                # One that came late is not held to what the others happen to have left.
                allowance = min(own, max(used + self._spare, own // holders))
            if allowance != study.allowance or lent.get(study.id, []) != study.lent:
                changes.append(Allotted(study.id, allowance, lent.get(study.id, [])))
        return changes

    def _borrowed(self, study: Study, looks: bool) -> list[str]:
        named = study.progress.borrowed.paths if study.progress.borrowed else []
        if not study.progress.made:
            return named
        looks |= study.id not in self._read
        readers, read = self._read.setdefault(study.id, ({}, set()))
        folder = f"{self._engine.folders.study(study.id)}/inputs"
        for file in [f"{folder}/{node}/borrowed" for node in names_in(folder)] if looks else ():
            news = readers.setdefault(file, Reader(file)).news()
            read.update(printable(x) for x in news if re.match(r"\d+/", x))
        return [*named, *sorted(read)]


def _split(path: str) -> tuple[int, str]:
    id, _, below = path.partition("/")
    return int(id[:19]), below
