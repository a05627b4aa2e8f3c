"""The real scheduler on a simulated pool, whose trials end when told to. Each step is timed."""

import random
import time
from collections import defaultdict, deque
from typing import Any

from hpd.model import actions, events
from hpd.model.phase import Cancelled
from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.protocol.hardware import AttemptId, Card, CardProcess, Cards, Machine
from hpd.protocol.spec import (
    Choice,
    FloatRange,
    IntRange,
    Objective,
    Parameter,
    Resources,
    StudySpec,
    Submitter,
)
from hpd.protocol.wire_structs import Entry, Exit, Report, Start, Usage
from hpd.samplers import draws
from hpd.scheduler import submit_checks
from hpd.scheduler.state import State
from hpd.scheduler.step import step
from hpd.sources.registry import new_study
from hpd.store.database import Database
from hpd.store.writes import NewStudy, Record

MIB, GIB = 2**20, 2**30
SPACE = [
    Parameter(("lr",), FloatRange(1e-5, 1e-2, log=True)),
    Parameter(("dropout",), FloatRange(0, 0.5)),
    Parameter(("batch_size",), Choice([8, 16, 32])),
    Parameter(("layers",), IntRange(2, 6)),
]


def spec_of(**options: Any) -> StudySpec:
    return StudySpec("study", ["true"], "random", [Objective("loss")], SPACE, **options)


class Pool:
    def __init__(self, nodes: int, cards: int, cpus: int = 0, db: Database | None = None) -> None:
        self.state, self.now, self.db = State(), 0.0, db
        self.nodes = [f"node-{number}" for number in range(nodes)]
        self.running: dict[AttemptId, actions.Launch] = {}
        self.costs: dict[str, list[float]] = defaultdict(list)  # seconds, by the kind of event
        self._cards, self._cpus = cards, cpus or 8 * cards
        self._chance, self._studies = random.Random(0), 0
        self._unsaved: list[Record] = []
        for node in self.nodes:
            self.look(node)

    def post(self, first: events.Event) -> None:
        queue = deque([first])
        while queue:
            event = queue.popleft()
            began = time.thread_time()
            decided = step(self.state, event, self.now)
            kind = event.entry if isinstance(event, events.Journaled) else event
            self.costs[type(kind).__name__].append(time.thread_time() - began)
            for action in decided:
                if isinstance(action, actions.Launch):
                    self.running[action.attempt] = action
                    queue.append(events.Journaled(action.attempt, 0, Start(self.now, 1, None)))
                elif isinstance(action, actions.PlaceFiles):
                    queue.append(events.FilesPlaced(action.study))
                elif isinstance(action, actions.Discard):
                    queue.append(events.Discarded(action.study, action.paths))
                elif self.db and isinstance(action, Record):
                    self._unsaved.append(action)
        if self.db:
            self.db.commit(self._unsaved)
            self._unsaved.clear()

    def submit(self, spec: StudySpec) -> Study:
        self._studies += 1
        spec = submit_checks.accept(self.state, spec, self._studies)
        if self.db:
            self._unsaved.append(NewStudy(self._studies, spec, Submitter("/", {}, 0o22)))
        self.post(events.Submitted(new_study(self._studies, spec)))
        return self.state.studies[self._studies]

    def retry(self, count: int) -> None:
        """A study of `auto` memory, with so many cancelled trials queued again."""
        study = self.submit(spec_of(run_cap=1))
        numbers = range(study.record.created, study.record.created + count)
        trials = [
            Trial(study.id, x, draws.at_random(study.spec, x), phase=Cancelled()) for x in numbers
        ]
        study.record.created = study.record.planned = numbers.stop
        study.record.counts["cancelled"] = count
        self.post(events.RetryAsked(study, trials, whole=True))

    def queue_jobs(self, count: int, kinds: int) -> None:
        """Studies of one trial, which ask for so many different sizes."""
        for number in range(count):
            ask = Resources(gpu_memory=10 * GIB + number % kinds * 8 * GIB // kinds)
            self.submit(spec_of(run_cap=1, resources=ask))

    def end_one(self) -> None:
        """The oldest trial. Its node is read before and after, as a real one would be."""
        attempt, launch = next(iter(self.running.items()))
        self.now += 0.1
        if self._cards:
            self.look(launch.lease.node)
        ram = self._peak(launch) // 4 if self._cards else 10 * MIB
        entries: list[Entry] = [Usage(ram=ram), Report(None, {"loss": self._chance.random()})]
        del self.running[attempt]
        for number, entry in enumerate([*entries, Exit(self.now, 0, None, b"")], 1):
            self.post(events.Journaled(attempt, number, entry))
        if self._cards:
            self.look(launch.lease.node)

    def look(self, node: str) -> None:
        processes = defaultdict(list)
        for attempt, launch in self.running.items():
            for share in launch.lease.cards if launch.lease.node == node else ():
                memory = min(self._peak(launch), share.memory)
                processes[share.index].append(CardProcess(1, memory, True, attempt))
        cards = tuple(
            Card(
                *(f"{node}-{index}", index, "24G", str(index), 24 * GIB),
                used=sum(x.memory or 0 for x in processes[index]),
                utilization=self._chance.randint(30, 40) * len(processes[index][:2]),
                processes=tuple(processes[index]),
            )
            for index in range(self._cards)
        )
        gpus = Cards(cards, absent=None if cards else "no cards")
        self.post(events.Seen(Machine(node, self._cpus, 2**42, gpus, 2**42), self.now))

    def _peak(self, launch: actions.Launch) -> int:
        return int(8 * GIB + launch.params["batch_size"] * launch.params["layers"] * 40 * MIB)
