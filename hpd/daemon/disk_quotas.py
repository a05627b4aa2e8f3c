"""Divides the disk among the unfinished studies' checkpoints, and protects the files of one study
that another refers to."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable

import anyio

from hpd.daemon.engine import Engine
from hpd.daemon.removal import Removals
from hpd.model.events import Allotted
from hpd.model.study import Study
from hpd.protocol.errors import Refusal
from hpd.scheduler import checkpoint_retention
from hpd.store.folders import CHECKPOINT_NAME
from hpd.trial.files.unwrapped import names_in
from hpd.trial.snapshot.input_ledger import Reader, printable

_INTERVAL = 1.0  # seconds
#: The start of a path below `studies` that retention may have deleted.
_DELETABLE = re.compile(rf"\d+/trials/(\d+)/(files|(.*/)?{CHECKPOINT_NAME})(?=/|$)")


class _Reads:
    """The paths below `studies` that a study's trials have read, from its nodes' records."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._readers: dict[str, Reader] = {}
        self.paths: set[str] = set()
        self.update()

    def update(self) -> None:
        for node in names_in(self._folder):
            reader = self._readers.setdefault(node, Reader(f"{self._folder}/{node}/borrowed"))
            self.paths.update(printable(x) for x in reader.news() if re.match(r"\d+/", x))


class DiskShares:
    def __init__(self, engine: Engine, removals: Removals) -> None:
        self._engine, self._removals = engine, removals
        #: For each study whose `on_end` is running, the best trial's folder, below `studies`.
        self.held_for_on_end: dict[int, str] = {}
        #: The bytes in use by each study that shares the default budget.
        self._used: dict[int, int] = {}
        self._spare = 0
        self._reads: dict[int, _Reads] = {}
        self._were_running: set[int] = set()
        self.update(is_loading=True)  # before any other event can lead to a deletion

    async def run(self) -> None:
        """This polls, since the disk's free room and the trials' reads change with no event."""
        while True:
            await anyio.sleep(_INTERVAL)
            self.update()

    def update(self, is_loading: bool = False) -> None:
        studies = self._engine.state.studies.values()
        # A long queue is mostly of studies that have not begun, and so hold and read nothing.
        begun = [x for x in studies if x.record.created or x.record.borrowed or x.running]
        lent = self._lent(begun)
        allowances = self._allowances([x for x in studies if x.record.disk.is_shared])
        changed = {
            x.id: new
            for x in begun
            if (new := (allowances.get(x.id), lent[x.id])) != (x.outputs.allowance, x.outputs.lent)
        }
        if changed:
            self._engine.post(Allotted(changed, is_loading))

    def admit(self, study: Study) -> None:
        """Takes in a new study. As a rule, that needs no pass over all the others."""
        if study.record.borrowed or len(self._used) < 2:
            self.update()
        elif study.record.disk.is_shared:
            self._used[study.id] = 0

    def promised(self, study: Study) -> int | None:
        """Its budget. Of a shared one, it gets what it uses and an equal part of what is left."""
        budget = checkpoint_retention.budget_of(study)
        is_shared = study.record.disk.is_shared and study.id in self._used and len(self._used) > 1
        if budget is None or not is_shared:
            return budget
        return min(budget, self._used[study.id] + max(self._spare, 0) // len(self._used))

    def lent_by(self, study: Study) -> list[str]:
        """For a finished study that is loaded to go on."""
        return self._lent(list(self._engine.state.studies.values()))[study.id]

    def check_unreferenced(self, study: Study) -> None:
        """Raises Refusal if an unfinished study names or reads a file of this one."""
        for reads in self._reads.values():
            reads.update()
        for other in self._engine.state.studies.values():
            for path in sorted(self._references(other)):
                if _split(path)[0] == study.id:
                    raise Refusal(
                        f"Study {other.id} ({other.spec.name}) is not over, and names "
                        f"{self._engine.folders.root}/{path}. Wait for it, or cancel it first: "
                        f"hpctl cancel {other.id}"
                    )

    def check_present(self, paths: Iterable[str]) -> None:
        """Raises Refusal if hpd has deleted one of these, as a script might go on without it."""
        engine, root = self._engine, self._engine.folders.root
        for path in sorted(paths):
            id = _split(path)[0]
            has_lost_folder = id < engine.db.next_id() and not os.path.isdir(f"{root}/{id}")
            if id in self._removals.pending or has_lost_folder:
                raise Refusal(f"{root}/{path} is gone, as study {id} was removed. Name another.")
            if not (deletable := _DELETABLE.match(path)):
                continue
            study, trial = engine.state.studies.get(id), int(deletable[1])
            may_be_written = study and trial in study.live
            has_run = os.path.isdir(engine.folders.trial(id, trial))
            if has_run and not may_be_written and not os.path.exists(f"{root}/{deletable[0]}"):
                raise Refusal(
                    f"{root}/{deletable[0]} does not exist. Study {id} keeps only its best "
                    f"checkpoints: see `hpctl best {id}`."
                )

    def _lent(self, studies: list[Study]) -> defaultdict[int, list[str]]:
        """For each study, the paths in its folder that these refer to."""
        self._reads = {x.id: self._reads[x.id] for x in studies if x.id in self._reads}
        running = {x.id for x in studies if x.running}
        # A trial may have read something and ended since the last pass.
        for id in (running | self._were_running) & self._reads.keys():
            self._reads[id].update()
        self._were_running = running
        paths = set(self.held_for_on_end.values()).union(*map(self._references, studies))
        lent = defaultdict[int, list[str]](list)
        for id, below in map(_split, sorted(paths)):
            lent[id].append(below)
        return lent

    def _allowances(self, sharers: list[Study]) -> dict[int, int]:
        """The most that each study which holds checkpoints may keep."""
        self._used = {x.id: x.record.disk.used for x in sharers}
        whole = max((x.record.disk.budget or 0 for x in sharers), default=0)
        self._spare = min(whole - sum(self._used.values()), self._engine.disk.default_budget())
        holders = [x for x in sharers if self._used[x.id]]
        # A study that came late gets an equal part, whatever the others happen to have left.
        return {
            x.id: min(own, max(self._used[x.id] + self._spare, own // len(holders)))
            for x in holders
            if (own := x.record.disk.budget)
        }

    def _references(self, study: Study) -> list[str]:
        """The paths below `studies` that it named at submit, or that its trials have read."""
        named = study.record.borrowed.paths if study.record.borrowed else []
        if not study.record.created:
            return named
        if study.id not in self._reads:
            self._reads[study.id] = _Reads(f"{self._engine.folders.study(study.id)}/inputs")
        return [*named, *self._reads[study.id].paths]


def _split(path: str) -> tuple[int, str]:
    id, _, below = path.partition("/")
    return int(id[:19]), below
