"""The scheduler's state: the machines, and only those studies and trials that are not over."""

from bisect import bisect_left
from collections import ChainMap, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from msgspec import Struct, field

from hpd.model.reasons import Reason
from hpd.model.records import (
    JOB,
    Failed,
    Lease,
    Paused,
    Phase,
    Progress,
    Pruned,
    Running,
    Share,
    Trial,
    Waiting,
)
from hpd.profiling.memory_model import Estimator
from hpd.protocol.attempts import Ended, News
from hpd.protocol.machine import AttemptId, Machine
from hpd.protocol.spec import Resources, StudySpec

if TYPE_CHECKING:
    from hpd.profiling.resource_request import Need
    from hpd.scheduler.accounting import Account

#: Lower goes first. The last part is the study's id.
Rank = tuple[int, float, bool, int, int]


class Ask(Struct, frozen=True):
    """All that decides what a study with nothing special about it is granted."""

    needs: "tuple[Need, ...]"  # of its line
    draws: bool  # the last of them is for a trial that has yet to be made
    resources: Resources
    may_reserve: bool


class Queue(Struct):
    """Studies that ask for the very same, and so wait for the same reasons."""

    ask: Ask
    ranks: list[Rank] = []  # in order
    blocked: Reason | None = None
    reasons: list[Reason] = []  # for each waiting trial in a study's line


class Study(Struct):
    id: int
    spec: StudySpec  # with its seed and its numbers of GPUs and ranks filled in
    progress: Progress
    # The first item of a plain dict takes longer to find with each one that has left before it.
    waiting: OrderedDict[int, Trial] = field(default_factory=OrderedDict)
    running: dict[int, Trial] = {}
    paused: dict[int, Trial] = {}
    rungs: dict[str, dict[int, float]] = {}  # costs by trial, for each bracket and count of reports
    is_deciding: bool = False
    discarding: set[str] = set()
    is_placing_files: bool = False  # no trial starts meanwhile
    allowance: int | None = None  # what others leave it of a `max_size` that it shares
    lent: list[str] = []  # paths below its folder that other unfinished studies name
    sampling: Lease | None = None  # room that is held while the sampler chooses
    turn: int = 0  # when its first in line last started, or it was submitted
    passes: int = 0  # how often its first in line has been passed by its later trials
    own_blocked: Reason | None = None
    own_reasons: dict[int, Reason] = {}
    queue: Queue | None = None
    rank: Rank | None = None  # its place there
    part: float | None = None  # of the pool, that it holds. None if that has changed
    parked: set[int] = set()  # out of line, waiting for a card that our trials do not hold
    estimators: dict[str, Estimator] = {}  # derived from the footprint
    unfit: dict[str, str] = {}  # why nodes take none of its trials
    told: tuple[AttemptId, News] | None = None  # to its driver

    def admit(self, trial: Trial) -> None:
        """Takes in a trial that is already counted, if it is not over."""
        if isinstance(trial.phase, Waiting):
            self.waiting[trial.number] = trial
        elif isinstance(trial.phase, Running):
            self.running[trial.number] = trial
        elif isinstance(trial.phase, Paused):
            self.paused[trial.number] = trial

    @property
    def live(self) -> Mapping[int, Trial]:
        """A view, which changes as they move."""
        return ChainMap(self.paused, self.running, self.waiting)

    @property
    def blocked(self) -> Reason | None:
        """For its first in line, which may not have been made yet."""
        return self.queue.blocked if self.queue else self.own_blocked

    @blocked.setter
    def blocked(self, reason: Reason | None) -> None:
        self.own_blocked = reason

    @property
    def reasons(self) -> Mapping[int, Reason]:
        """For each waiting trial that has been considered."""
        if self.queue:
            return dict(zip(self.waiting, self.queue.reasons, strict=False))
        return self.own_reasons

    def move(self, trial: Trial, phase: Phase) -> None:
        counts = {} if self.is_driver(trial) else self.progress.counts  # it is not a trial
        counts[trial.state] = counts.get(trial.state, 0) - 1
        self.waiting.pop(trial.number, None)
        self.running.pop(trial.number, None)
        self.paused.pop(trial.number, None)
        trial.phase = phase
        counts[trial.state] = counts.get(trial.state, 0) + 1
        self.admit(trial)
        if (driver := self.progress.driver) and trial.number != JOB:
            driver.unheard.pop(trial.number, None)
            if not isinstance(phase, Waiting | Running | Paused):
                reason = phase.reason[:500] if isinstance(phase, Failed | Pruned) else trial.state
                ended = Ended(trial.number, trial.attempt_id.number, trial.state, reason)
                driver.unheard[trial.number] = ended

    def is_driver(self, trial: Trial | None) -> bool:
        return trial is not None and trial.number == JOB and self.progress.driver is not None

    @property
    def waiting_driver(self) -> Trial | None:
        driver = self.progress.driver
        return self.running.get(JOB) if driver and driver.stage != "outside" else None

    def is_one_of_several(self, trial: int) -> bool:
        """Whether its files are kept apart from other trials'."""
        return trial != JOB and (self.progress.driver is not None or self.progress.budget != 1)

    def spec_of(self, trial: Trial | None) -> StudySpec:
        driver = self.progress.driver
        return driver.spec if driver and self.is_driver(trial) else self.spec

    def label(self, trial: Trial | None) -> str:
        if self.is_driver(trial):
            return f"{self.spec.name}'s script"
        return f"{self.spec.name} #{trial.shown_number if trial else self.progress.made}"

    @property
    def has_budget(self) -> bool:
        return self.progress.budget is None or self.progress.made < self.progress.budget


class Clearing(Struct):
    """A share whose attempt has ended, but whose memory has not yet been seen to be free."""

    node: str
    attempt: AttemptId
    label: str
    share: Share
    since: float
    looked: bool = False  # at the card since then, so that its figures can be trusted again


class Spell(Struct):
    """Someone else's stretch of computing on a card."""

    began: float
    last: float


class Limit(Struct, frozen=True):
    """How far others may fill a reserved card without delaying whoever it is reserved for."""

    leased: int
    load: float


class Reservation(Struct, frozen=True):
    study: int
    label: str
    node: str
    cards: dict[str, Limit]  # by UUID
    cpus: float
    memory: int
    need: "Need | None" = None


class Build(Struct, frozen=True):
    """What a node would offer if it were empty, or once it is back."""

    cpus: int
    memory: int
    cards: tuple[int, ...]  # capacities, smallest first
    working: tuple[int, ...] = ()  # of those that a trial could have now


class Refused(Struct):
    """The accounts, by node, that had no room for one need."""

    now: "dict[str, tuple[Account, Reason]]" = {}
    even_if_empty: "dict[str, Account]" = {}


class State:
    """Whatever is derived, to spare work, has its check in `invariants`."""

    def __init__(self, studies: dict[int, Study] | None = None) -> None:
        self.machines: dict[str, Machine] = {}
        self.clearing: list[Clearing] = []
        self.spells: dict[tuple[str, str], Spell] = {}  # by node and UUID
        self.ours_at: dict[tuple[str, str], float] = {}  # when each card last had an attempt
        self.sighted: set[str] = set()  # nodes where NVML's figures can be traced to our processes
        self.reservation: Reservation | None = None
        self.watched_since: float | None = None  # the first look at the cards
        self.disk_full_at: dict[str, float] = {}  # by node, when it last was
        self.drains = 0  # how many are waiting for all trials to end
        self.clock = 0  # counts turns
        self.sizes: dict[str, dict[str, int]] = {}  # the cards' capacities, by node and UUID
        self.builds: dict[str, Build] = {}
        self.studies = studies or {}

    @property
    def studies(self) -> dict[int, Study]:
        return self._studies

    @studies.setter
    def studies(self, studies: dict[int, Study]) -> None:
        """All that is derived from them starts afresh."""
        self._studies = studies
        #: Those that the next round looks at one by one. `queues` files the others.
        self.loose = dict(studies)
        self.queues: dict[Ask, Queue] = {}
        self.books: dict[str, Account] = {}  # of the nodes where nothing has changed since
        self.refused: dict[Need, Refused] = {}
        self._holders: dict[str, dict[tuple[int, int | None], tuple[Study, Trial | None]]]
        self._holders = defaultdict(dict)
        for study in studies.values():
            study.queue = None
            for trial in study.running.values():
                self.hold(study, trial)
            if study.sampling:
                self.hold(study, None)

    def next_turn(self) -> int:
        self.clock += 1
        return self.clock

    def see(self, machine: Machine) -> None:
        node, before = machine.node, self.machines.get(machine.node)
        sizes = {card.uuid: card.capacity for card in machine.gpus.cards}
        if before is None or before.cpus != machine.cpus or sizes != self.sizes.get(node):
            for study, _, _ in self.leases():
                study.part = None
                self.loosen(study)
        self.machines[node], self.sizes[node] = machine, sizes
        self.books.pop(node, None)  # even the same figures say more at a later time
        hardware = machine.hardware
        is_open = not (machine.away or machine.disk_fault or machine.gpus.fault)
        working = sorted(x.capacity for x in machine.gpus.cards if is_open and not x.fault)
        build = Build(hardware.cpus, hardware.memory, hardware.cards, tuple(working))
        if build != self.builds.get(node):
            self.builds[node] = build
            self.books.clear()  # which card is the largest depends on all nodes
        for id in {*machine.unfit, *(before.unfit if before else ())} & self.studies.keys():
            study, why = self.studies[id], machine.unfit.get(id)
            if why != study.unfit.get(node):
                self.loosen(study)
                others = {name: x for name, x in study.unfit.items() if name != node}
                study.unfit = others | ({node: why} if why else {})

    def loosen(self, study: Study) -> None:
        """Takes it out of its queue, with the reasons that it had there."""
        if (queue := study.queue) and study.rank:
            study.own_blocked, study.own_reasons = queue.blocked, dict(study.reasons)
            del queue.ranks[bisect_left(queue.ranks, study.rank)]
            if not queue.ranks:
                del self.queues[queue.ask]
        study.queue = None
        self.loose[study.id] = study

    def hold(self, study: Study, trial: Trial | None) -> None:
        """Its lease is new, or has changed. With no trial, it is the one held for the sampler."""
        node = _lease(study, trial).node
        self._holders[node][study.id, trial.number if trial else None] = study, trial
        self.books.pop(node, None)
        study.part = None

    def release(self, study: Study, trial: Trial | None) -> None:
        node = _lease(study, trial).node
        del self._holders[node][study.id, trial.number if trial else None]
        self.books.pop(node, None)
        study.part = None

    def leases(self, node: str | None = None) -> Iterator[tuple[Study, Trial | None, Lease]]:
        """On one node, or on all."""
        for holders in self._holders.values() if node is None else [self._holders[node]]:
            for study, trial in holders.values():
                yield study, trial, _lease(study, trial)

    def running_trial(self, attempt: AttemptId) -> tuple[Study, Trial] | None:
        """None for a late message about an attempt that is over."""
        study = self.studies.get(attempt.study)
        trial = study.running.get(attempt.trial) if study else None
        return (study, trial) if study and trial and trial.attempt_id == attempt else None


def _lease(study: Study, trial: Trial | None) -> Lease:
    lease = trial.attempts[-1].lease if trial else study.sampling
    assert lease is not None
    return lease
