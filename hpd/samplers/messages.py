"""What the daemon says to a sampler's process."""

from msgspec import Struct

from hpd.protocol.spec import StudySpec


class Past(Struct):
    number: int
    memo: bytes
    over: bool
    values: list[float] | None  # None unless it completed
    failed: bool = False  # and not for any fault of the machine or the scheduler
    # If it was pruned: its progress, or else its number of reports, and its last value.
    reached: tuple[float, float] | None = None


class Open(Struct, tag=True):
    """Starts the worker's copy of a study afresh."""

    study: int
    spec: StudySpec
    memo: bytes


class Learn(Struct, tag=True):
    """Trials that are new to the worker, in order, or have ended since it heard of them."""

    study: int
    trials: list[Past]


class Close(Struct, tag=True):
    study: int


class Ask(Struct, tag=True):
    """The only message that is answered: by the event `Suggested`, or `SamplerFailed`."""

    study: int
