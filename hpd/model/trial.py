"""One set of parameters, and all that has become of it."""

from typing import Any

from msgspec import Struct, field

from hpd.model.attempt import Attempt
from hpd.model.checkpoint import LatestCheckpoint, ResumePoint
from hpd.model.metric_series import Series
from hpd.model.phase import Phase, Running, Waiting
from hpd.protocol.hardware import AttemptId

#: The number of a single job that may turn out to run a search, which keeps 0 free for that
#: search's first trial. Until then it is shown as trial 0.
JOB = -1


class Retries(Struct, omit_defaults=True):
    """What has gone wrong since the trial was queued, and what its next attempt therefore needs."""

    losses: int = 0
    stalls: int = 0
    ooms: int = 0
    voids: int = 0  # attempts that did not count, as they had another trial's file
    ran_out_with: int = 0  # memory on each card, the last time
    needs_largest: bool = False
    ram_floor: int = 0
    needs_all_ram: bool = False


class Parent(Struct, frozen=True):
    trial: int
    step: int
    founder: int  # its earliest ancestor
    params: dict[str, Any]


class Member(Struct, omit_defaults=True):
    """A trial's place in a population."""

    slot: int
    parent: Parent | None = None
    round_step: int = 0  # the step of its last round
    round_reports: int = 0  # how often it had reported by then


class Trial(Struct, omit_defaults=True):
    study: int
    number: int
    params: dict[str, Any]
    memo: bytes = b""  # the sampler's own account of how it chose them
    phase: Phase = Waiting()
    attempts: list[Attempt] = []
    retries: Retries = field(default_factory=Retries)
    step: int | None = None
    metrics: dict[str, Series] = {}
    checkpoint: str | None = None
    is_checkpoint_scored: bool = True  # once it has completed: the checkpoint has its value
    needed_checkpoint: str | None = None  # another that its script will read
    latest: LatestCheckpoint | None = None
    resume: ResumePoint | None = None
    member: Member | None = None
    is_retried: bool = False  # and has not started since
    is_fresh: bool = False  # its next attempt to start must find none of its progress

    @property
    def state(self) -> str:
        return str(self.phase.__struct_config__.tag)

    @property
    def runs_on(self) -> bool:
        """Whether it is running, and not being stopped."""
        return self.phase == Running()

    @property
    def is_in_place(self) -> bool:
        return bool(self.attempts) and self.attempt.is_in_place

    @property
    def shown_number(self) -> int:
        return max(self.number, 0)

    @property
    def parent(self) -> Parent | None:
        return self.member.parent if self.member else None

    @property
    def founder(self) -> int:
        """Its earliest ancestor, or itself unless it is a clone."""
        return self.parent.founder if self.parent else self.number

    @property
    def attempt(self) -> Attempt:
        """The latest."""
        return self.attempts[-1]

    @property
    def attempt_id(self) -> AttemptId:
        return AttemptId(self.study, self.number, len(self.attempts) - 1)
