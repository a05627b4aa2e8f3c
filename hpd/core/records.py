"""What is known of studies and trials. The store keeps these as they are, so a new field needs a
default, and any other change needs a migration."""

from typing import Any, Literal

from msgspec import Struct, field

from hpd.protocol.machine import AttemptId

Ending = Literal["completed", "failed", "cancelled"]
Outcome = Literal["completed", "failed", "timeout", "cancelled", "interrupted"]


class Share(Struct, frozen=True):
    """An attempt's part of one card."""

    uuid: str
    index: int
    memory: int
    unexplained: int  # memory in use that no living process accounted for, at the grant


class Lease(Struct, frozen=True):
    node: str
    cards: tuple[Share, ...]
    cpus: float
    memory: int


class Attempt(Struct):
    number: int
    lease: Lease
    entries: int = 0  # how many of its journal's entries have been applied
    started: float | None = None
    cold: str | None = None
    ended: float | None = None
    status: int | None = None
    outcome: Outcome | None = None


class Series(Struct):
    """One metric of one attempt. `low` and `high` are NaN only if every value was."""

    last: float
    low: float
    high: float


class Waiting(Struct, frozen=True, tag="waiting"):
    pass


class Running(Struct, frozen=True, tag="running"):
    cancelling: bool = False


class Completed(Struct, frozen=True, tag="completed"):
    values: list[float]


class Failed(Struct, frozen=True, tag="failed"):
    reason: str
    output: str = ""


class Cancelled(Struct, frozen=True, tag="cancelled"):
    pass


Phase = Waiting | Running | Completed | Failed | Cancelled


class Trial(Struct):
    study: int
    number: int
    params: dict[str, Any]
    memo: bytes = b""  # the sampler's own account of how it chose them
    phase: Phase = Waiting()
    attempts: list[Attempt] = []
    losses: int = 0  # attempts lost since it was last queued by a person or the sampler
    step: int | None = None
    metrics: dict[str, Series] = {}
    checkpoint: str | None = None

    @property
    def state(self) -> str:
        return str(self.phase.__struct_config__.tag)

    @property
    def attempt_id(self) -> AttemptId:
        return AttemptId(self.study, self.number, len(self.attempts) - 1)


class Halt(Struct, frozen=True):
    """No new trial is made, and the study ends like this once the live ones have."""

    state: Ending
    reason: str | None


class End(Struct, frozen=True):
    state: Ending
    reason: str | None
    at: float


class Failures(Struct):
    """The failures since a trial last completed."""

    count: int = 0
    signature: str | None = None  # what all of them share, if they are alike
    latest: str = ""


class Leader(Struct, frozen=True):
    trial: int
    costs: list[float]  # the values, signed so that lower is better


class Progress(Struct):
    """The part of a study that changes."""

    submitted: float
    budget: int | None
    opened: float = 0.0  # when it was last submitted, retried or extended
    made: int = 0
    counts: dict[str, int] = {}
    front: list[Leader] = []  # the trials that nothing beats, best on the first objective first
    failures: Failures = field(default_factory=Failures)
    halt: Halt | None = None
    end: End | None = None
    notes: dict[str, str] = {}
    memo: bytes = b""  # the sampler's
