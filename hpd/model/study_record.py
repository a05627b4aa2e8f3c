"""The part of a study that changes and is stored. Its size is bounded, however long the study."""

from typing import Literal

from msgspec import Struct, field

from hpd.model.footprint import Footprint
from hpd.protocol.snapshot import Origin as CodeOrigin
from hpd.protocol.wire_structs import Origin

Ending = Literal["completed", "failed", "cancelled"]


class Halt(Struct, frozen=True):
    """No new trial is created, and the study ends like this once the live ones have."""

    state: Ending
    reason: str | None


class End(Struct, frozen=True):
    state: Ending
    reason: str | None
    at: float


class Pause(Struct, frozen=True):
    reason: str
    until_undone: bool = False  # a changed input is the only cause, so undoing that ends it


class Failures(Struct):
    """The failures since a trial last completed."""

    count: int = 0
    signature: str | None = None  # what all of them share, if they are alike
    latest: str = ""
    silent: int = 0  # those that ended well, but never reported the metric
    has_trained: bool = False  # one of those gave other scores, so it did not just skip its work


class Leader(Struct, frozen=True):
    trial: int
    costs: list[float]  # the values, signed so that lower is better


class Inputs(Struct):
    """Changes to what its trials use and no snapshot holds, such as data."""

    version: int = 0  # how often it has gone on after a change
    changes: dict[str, int] = {}  # how often for each path
    has_unaccepted_change: bool = False
    accepts_change: bool = False  # if its next attempt finds one


class Borrowed(Struct, frozen=True):
    """What a study names in the folders of others."""

    root: str  # where the folders of all studies were at submit
    paths: list[str]  # below that


class DiskUsage(Struct):
    """Of its trials' checkpoints and files. Sizes are bytes."""

    budget: int | None = None
    is_shared: bool = False  # the budget is the default, which unfinished studies have together
    used: int = 0
    largest_checkpoint: int = 0
    to_delete: list[str] = []  # they stay on record until they are gone, so a crash leaves none


class StudyRecord(Struct):
    planned: int | None  # trials in all. None if there is no end
    submitted: float = 0.0
    opened: float = 0.0  # when it was last submitted, retried or extended
    created: int = 0  # trials so far
    counts: dict[str, int] = {}  # of trials, by state
    front: list[Leader] = []  # the Pareto front, best on the first objective first
    has_worked: bool = False  # a trial has completed, been pruned, or reached a pause
    failures: Failures = field(default_factory=Failures)
    paused: Pause | None = None
    halt: Halt | None = None
    end: End | None = None
    notes: dict[str, str] = {}  # by topic
    origins: dict[str, Origin] = {}  # for each objective, the best that any trial has had
    unit: str = ""  # in which the first objective is printed, if it is a time
    footprint: Footprint = field(default_factory=Footprint)
    code: CodeOrigin | None = None
    inputs: Inputs = field(default_factory=Inputs)
    disk: DiskUsage = field(default_factory=DiskUsage)
    borrowed: Borrowed | None = None
    contested_paths: list[str] = []  # at which its trials take turns
    has_files_to_place: bool = False
