"""The scheduler's state: the machines, and only those studies and trials that are not over."""

from collections.abc import Iterator

from msgspec import Struct

from hpd.core.reasons import Reason
from hpd.core.records import Lease, Phase, Progress, Running, Trial, Waiting
from hpd.protocol.machine import AttemptId, Machine
from hpd.protocol.spec import StudySpec


class Study(Struct):
    id: int
    spec: StudySpec  # with its seed and its number of GPUs filled in
    progress: Progress
    waiting: dict[int, Trial] = {}
    running: dict[int, Trial] = {}
    sampling: Lease | None = None  # room that is held while the sampler chooses
    turn: int = 0  # when it last got room, counted in grants
    blocked: Reason | None = None

    def admit(self, trial: Trial) -> None:
        """Takes in a trial that is already counted, if it is not over."""
        if isinstance(trial.phase, Waiting):
            self.waiting[trial.number] = trial
        elif isinstance(trial.phase, Running):
            self.running[trial.number] = trial

    def move(self, trial: Trial, phase: Phase) -> None:
        counts = self.progress.counts
        counts[trial.state] -= 1
        self.waiting.pop(trial.number, None)
        self.running.pop(trial.number, None)
        trial.phase = phase
        counts[trial.state] = counts.get(trial.state, 0) + 1
        self.admit(trial)

    @property
    def has_budget(self) -> bool:
        return self.progress.budget is None or self.progress.made < self.progress.budget


class Clearing(Struct, frozen=True):
    """A card whose attempt has ended, but whose memory has not yet been seen to be free."""

    since: float
    unexplained: int


class State(Struct):
    machines: dict[str, Machine] = {}
    studies: dict[int, Study] = {}
    clearing: dict[tuple[str, str], Clearing] = {}  # by node and UUID
    grants: int = 0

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
