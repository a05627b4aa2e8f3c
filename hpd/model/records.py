"""What is known of studies and trials. The store keeps these as they are, so a new field needs a
default, and any other change needs a migration."""

import math
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct, field

from hpd.profiling.features import Point, point_of
from hpd.protocol.attempts import Concluded, Ended, Fault, Origin, Pausing, Pick
from hpd.protocol.machine import AttemptId
from hpd.protocol.snapshot import Origin as CodeOrigin
from hpd.protocol.spec import StudySpec

#: The number of a job that may become a driver, which keeps 0 free for its first trial. Until
#: then it is shown as trial 0.
JOB = -1

Ending = Literal["completed", "failed", "cancelled"]
Outcome = Literal[
    "completed",
    "pruned",
    "paused",
    "failed",
    "timeout",
    "cancelled",
    "interrupted",
    "oom",
    "host_oom",
    "stalled",
]


class Share(Struct, frozen=True):
    """An attempt's part of one card."""

    uuid: str
    index: int
    memory: int
    unexplained: int  # memory in use that no living process accounted for, at the grant
    whole: bool  # no other attempt may join


class Lease(Struct, frozen=True):
    node: str
    cards: tuple[Share, ...]
    cpus: float
    memory: int


class Use(Struct):
    """What an attempt has been seen to use."""

    gpu: int | None = None  # the peak on any one of its cards; None if there is no figure
    ram: int | None = None
    grew_at: float = 0.0
    busy: float = 0.0  # per cent of a card's time that it would fill alone
    samples: int = 0  # behind `busy`
    trainer: bool = False
    exercised_at: float | None = None
    measured: int | None = None  # the GPU peak when it was first taken as the trial's need
    by_torch: bool = False  # its allocator has given a figure
    alone: bool = False  # it is uncapped, and no other attempt has joined it
    ran_out: bool = False
    vouched_at: float = 0.0
    beside: int = 0  # the most that others' processes have held on one of its cards


class Divergence(Struct, frozen=True):
    """A loss has stopped being a number, and nothing since has shown the model to be sound."""

    sign: str  # what was seen
    earlier: list[float]  # each series' lowest and highest value until then


class Attempt(Struct):
    number: int
    lease: Lease
    entries: int = 0  # how many of its journal's entries have been applied
    started: float | None = None
    cold: str | None = None
    ended: float | None = None
    status: int | None = None
    outcome: Outcome | None = None
    use: Use = field(default_factory=Use)
    strayed: list[int] = []  # cards that it used without a lease
    code: str = ""  # the digest of the copy that it ran
    inputs: int = 0  # see `Progress.inputs`
    changed: list[str] = []  # inputs that were not as for the study's first trials
    concluded: Concluded | None = None
    is_resumable: bool = False
    pausing: str | None = None  # why it has been asked to
    paused: Pausing | None = None
    resumed: bool = False
    pruned_for: str | None = None
    diverged: Divergence | None = None
    fault: Fault | None = None


class Series(Struct, omit_defaults=True):
    """An attempt's reports of one metric, from one origin. `low` and `high` leave out NaN and
    what a diverged model scored, and are NaN if nothing is left."""

    last: float
    low: float
    high: float
    count: int = 0
    total: float = 0.0
    origin: Origin = Origin()
    step: int | None = None  # of the last
    pick: Pick = "last"


class Waiting(Struct, frozen=True, tag="waiting"):
    pass


class Running(Struct, frozen=True, tag="running"):
    stopping: (
        Literal["cancel", "oom", "lost card", "makes room", "script restarts", "prune"] | None
    ) = None


class Paused(Struct, frozen=True, tag="paused"):
    """A member of a population, waiting for the rest to reach the round."""

    step: int


class Completed(Struct, frozen=True, tag="completed"):
    values: list[float]


class Pruned(Struct, frozen=True, tag="pruned"):
    reason: str


Cause = Literal["error", "diverged", "no metric", "overruled", "crashed", "setup", "external"]


class Failed(Struct, frozen=True, tag="failed"):
    reason: str
    output: str = ""
    own_fault: bool = True  # so the sampler should avoid its parameters
    cause: Cause = "error"


class Cancelled(Struct, frozen=True, tag="cancelled"):
    pass


Phase = Waiting | Running | Paused | Completed | Pruned | Failed | Cancelled


class Setbacks(Struct):
    """What has gone wrong since a person or the sampler queued the trial."""

    losses: int = 0
    stalls: int = 0
    ooms: int = 0
    voids: int = 0  # attempts that had another trial's file
    ran_out_with: int = 0  # on each card, the last time
    needs_largest: bool = False
    ram_floor: int = 0
    needs_all_ram: bool = False


class Resumption(Struct, frozen=True):
    """The checkpoint that a trial's next attempt is offered, with its metrics at that point."""

    path: str
    step: int
    metrics: dict[str, Series]
    node: str | None = None  # the last that made or read it


class Parent(Struct, frozen=True):
    trial: int
    step: int
    founder: int  # the first of its line
    params: dict[str, Any]


class Kept(Struct):
    """A checkpoint in the study's folder."""

    trial: int
    step: int
    size: int
    is_ours: bool
    twin: str | None
    value: float  # what its model scored on the first objective, or NaN if that is not known
    ending: str | None = None  # the state in which its trial ended
    is_final: bool = False  # it is the one that stands for that trial
    is_for_a_retry: bool = False  # of a clone that ended before it had one of its own
    cost: float = math.inf  # of that trial's result
    label: str = ""  # of the training that it is of


class Files(Struct, array_like=True):
    """The folder `files` of a trial."""

    size: int
    cost: float = math.inf  # of the trial's result


class Borrowed(Struct, frozen=True):
    """What a study names in the folders of others."""

    root: str  # where the folders of all studies were at submit
    paths: list[str]  # below that


class Saved(Struct):
    """The checkpoint that a trial has last saved or restored, and what its model scored."""

    path: str
    step: int | None
    origin: Origin
    value: float = math.nan
    reports: int = 0  # of the objective, when one was last taken for a checkpoint's
    is_current: bool = True  # training has not been seen to go on since


class Trial(Struct):
    study: int
    number: int
    params: dict[str, Any]
    memo: bytes = b""  # the sampler's own account of how it chose them
    phase: Phase = Waiting()
    attempts: list[Attempt] = []
    setbacks: Setbacks = field(default_factory=Setbacks)
    step: int | None = None
    metrics: dict[str, Series] = {}
    checkpoint: str | None = None
    resume: Resumption | None = None
    needed: str | None = None  # another checkpoint that its script will read
    member: int | None = None
    parent: Parent | None = None
    judged_at: int = 0  # the step of its last round
    judged_reports: int = 0  # how often it had reported by then
    saved: Saved | None = None
    is_retried: bool = False  # and has not started since
    is_fresh: bool = False  # its next attempt to start must find none of its progress
    is_checkpoint_scored: bool = True  # once it has completed: the checkpoint has its value

    @property
    def state(self) -> str:
        return str(self.phase.__struct_config__.tag)

    @property
    def shown_number(self) -> int:
        return max(self.number, 0)

    @property
    def founder(self) -> int:
        """The trial that its line began with."""
        return self.parent.founder if self.parent else self.number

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
    silent: int = 0  # those that ended well, but never reported the metric


class Leader(Struct, frozen=True):
    trial: int
    costs: list[float]  # the values, signed so that lower is better


class Observation(Struct, frozen=True, dict=True):
    params: dict[str, Any]
    peak: int

    @cached_property
    def point(self) -> Point:
        return point_of(self.params)


class Footprint(Struct):
    """What a study's trials have been seen to need. Observations are by trial, oldest first."""

    gpu: dict[int, Observation] = {}
    ram: dict[int, Observation] = {}
    growth: float = 1.0  # the most that a GPU peak has risen after it was measured
    busy: float = 0.0
    cards: list[int] = []  # by index, if its trials take these whatever they are leased


class Program(Struct, frozen=True):
    """Where and how a driver's trials run, if not as the job was submitted."""

    cwd: str
    env: dict[bytes, bytes]

    def __repr__(self) -> str:
        return f"Program(cwd={self.cwd!r})"


class Driver(Struct):
    spec: StudySpec  # the job's own. The study's is that of its trials
    lease: Lease  # the last that it held
    stage: Literal["outside", "searching", "returning"] = "outside"
    attempt: int = 0  # the one that began the search
    search: int = -1
    first: int = 0
    serial: int = 0
    held: int = 0
    method: str = ""
    program: Program | None = None
    unheard: dict[int, Ended] = {}
    fault: str | None = None
    behind: int | None = None  # the study whose driver it has made room for


class Progress(Struct):
    """The part of a study that changes."""

    submitted: float
    budget: int | None
    opened: float = 0.0  # when it was last submitted, retried or extended
    made: int = 0
    counts: dict[str, int] = {}
    front: list[Leader] = []  # the trials that nothing beats, best on the first objective first
    failures: Failures = field(default_factory=Failures)
    footprint: Footprint = field(default_factory=Footprint)
    halt: Halt | None = None
    end: End | None = None
    notes: dict[str, str] = {}
    memo: bytes = b""  # the sampler's
    code: CodeOrigin | None = None
    inputs: int = 0  # how often it has gone on after a change to what can't be frozen
    changed: dict[str, int] = {}  # how often for each path
    is_paused_by_change: bool = False
    accepts_change: bool = False  # if its next attempt finds one
    intercepts: bool = False
    driver: Driver | None = None
    paused: str | None = None  # why
    turns: list[str] = []  # the paths at which its trials take turns
    has_files_to_place: bool = False
    round: int = 0
    vacant: list[int] = []  # members that have failed since the last round
    kept: dict[str, Kept] = {}  # by path
    doomed: list[str] = []
    for_good: int = 0  # the size of those that nothing would remove, which `kept` no longer lists
    largest_for_good: int = 0
    max_size: int | None = None
    shares_disk: bool = False  # `max_size` is the default, which unfinished studies have together
    files: dict[int, Files] = {}  # by trial
    borrowed: Borrowed | None = None
    origins: dict[str, Origin] = {}  # for each objective, the best that any trial has had
    unit: str = ""  # in which the first objective is printed, if it is a time
