"""The scheduler's state: the machines, and only those studies and trials that are not over."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from hpd.core.estimates import Estimator
from hpd.core.reasons import Reason
from hpd.core.records import (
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
from hpd.protocol.attempts import Ended, News
from hpd.protocol.machine import AttemptId, Machine
from hpd.protocol.spec import StudySpec

if TYPE_CHECKING:
    from hpd.core.needs import Need


class Study(Struct):
    id: int
    spec: StudySpec  # with its seed and its numbers of GPUs and ranks filled in
    progress: Progress
    waiting: dict[int, Trial] = {}
    running: dict[int, Trial] = {}
    paused: dict[int, Trial] = {}
    is_deciding: bool = False
    discarding: set[str] = set()
    sampling: Lease | None = None  # room that is held while the sampler chooses
    turn: int = 0  # when its first in line last started, or it was submitted
    passes: int = 0  # how often its first in line has been passed by its later trials
    blocked: Reason | None = None  # for its first in line, which may not have been made yet
    reasons: dict[int, Reason] = {}  # for each waiting trial that has been considered
    parked: set[int] = set()  # out of line, waiting for a card that our trials do not hold
    estimators: dict[str, Estimator] = {}  # derived from the footprint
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
    def live(self) -> dict[int, Trial]:
        return self.waiting | self.running | self.paused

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


class State(Struct):
    machines: dict[str, Machine] = {}
    studies: dict[int, Study] = {}
    clearing: list[Clearing] = []
    spells: dict[tuple[str, str], Spell] = {}  # by node and UUID
    ours_at: dict[tuple[str, str], float] = {}  # when each card last had an attempt of ours
    sighted: set[str] = set()  # nodes where NVML's figures can be traced to our processes
    reservation: Reservation | None = None
    watched_since: float | None = None  # the first look at the cards
    disk_full_at: dict[str, float] = {}  # by node, when it last was
    drains: int = 0  # how many are waiting for all trials to end
    clock: int = 0  # counts turns

    def next_turn(self) -> int:
        self.clock += 1
        return self.clock

    def leases(self) -> Iterator[tuple[Study, Trial | None, Lease]]:
        for study in self.studies.values():
            for trial in study.running.values():
                yield study, trial, trial.attempts[-1].lease
            if study.sampling is not None:
                yield study, None, study.sampling

    def running_trial(self, attempt: AttemptId) -> tuple[Study, Trial] | None:
        """None for a late message about an attempt that is over."""
        study = self.studies.get(attempt.study)
        trial = study.running.get(attempt.trial) if study else None
        return (study, trial) if study and trial and trial.attempt_id == attempt else None
