"""What the daemon shows of its state. These are also the shapes of `--json`."""

from typing import Any, Literal

from msgspec import Struct

from hpd.protocol.daemon_options import Options
from hpd.protocol.spec import Objective

StudyState = Literal["waiting", "running", "paused", "completed", "failed", "cancelled"]
TrialState = Literal["waiting", "running", "paused", "completed", "pruned", "failed", "cancelled"]
#: How many of a study's newest trials `hpctl top` gets beside its live ones, unless it wants all.
NEWEST = 80


class AttemptView(Struct):
    number: int
    node: str
    gpus: list[int]
    gpu_uuids: list[str]
    gpu_memory: int | None  # leased on each card
    gpu_peak: int | None
    strayed_to: list[int]  # cards that it used without having leased them
    cpus: float
    memory: int
    memory_peak: int | None
    outcome: str | None  # None while it runs
    start: Literal["warm", "cold"] | None
    cold_reason: str | None
    exit_status: int | None  # negative for a signal
    started: float | None
    ended: float | None
    log: str
    code_changed: list[str] = []


class ParentView(Struct):
    trial: int
    step: int  # of the checkpoint that was taken over


class TrialView(Struct, kw_only=True):
    number: int
    state: TrialState
    params: dict[str, Any]
    value: float | None  # of the first objective
    values: list[float] | None
    reason: str | None
    output_tail: str | None  # of a failed trial
    step: int | None
    metrics: dict[str, float]
    dir: str
    checkpoint: str | None
    attempts: list[AttemptView]
    member: int | None = None  # of a PBT population
    parent: ParentView | None = None


class Curve(Struct):
    """The reports of one metric that count for a trial, oldest first."""

    trial: int
    name: str
    steps: list[int | None]
    values: list[float]


class BestView(TrialView, kw_only=True):
    command: list[str]
    cwd: str
    rerun: str | None  # for a shell
    pareto_front: list[TrialView]
    tied: list[int] = []  # the other trials with exactly its values
    made_no_difference: list[str] = []  # the parameters that differ among the tied trials
    tie_read: dict[str, int] = {}  # files that all tied trials read, and the trial that wrote each
    model: str | None = None  # the weights that it saved last, apart from checkpoints
    model_may_differ: bool = False  # it may be from another step than the value
    edited_since: list[str] = []  # files of its code that now differ from what it ran
    goal_is_assumed: bool = False  # nothing showed that a lower value is better


class StudyView(Struct):
    id: int
    name: str
    state: StudyState
    reason: str | None
    dir: str
    best: TrialView | None
    method: str
    metrics: list[Objective]
    planned: int | None  # None if the search has no end
    counts: dict[str, int]  # trials in each state
    notes: list[str]
    submitted: float
    ended: float | None
    git_commit: str | None = None
    git_dirty: bool | None = None
    checkpoints_size: int = 0
    checkpoints_budget: int | None = None
    round: int | None = None  # how many rounds of PBT have been decided
    priority: int = 0
    on_end_running: bool = False

    @property
    def is_over(self) -> bool:
        return self.ended is not None


class Explanation(Struct):
    trial: int
    reason: str
    count: int = 1  # of trials that failed like this one


class WhyView(Struct):
    id: int
    name: str
    state: StudyState
    reason: str | None
    waiting: list[Explanation]
    failures: list[Explanation]
    reserved: bool  # whether room is being set aside for it


class CardView(Struct):
    node: str
    index: int
    uuid: str
    name: str
    healthy: bool
    fault: str | None
    simulated: bool
    total: int
    leased: int
    foreign: int  # used by processes that hpd did not start
    free: int
    utilization: int | None
    trials: list[str]
    temperature: int | None = None  # Celsius


class NodeView(Struct):
    name: str
    cpus: int
    memory: int
    fault: str | None  # why it takes no trials, or none that need a card


class PoolView(Struct):
    pid: int
    version: str
    home: str
    options: Options  # from `hpd start` and config.toml
    cpus: int
    memory: int
    cards: list[CardView]
    absent: str | None  # why the machine is CPU-only
    fault: str | None  # why its driver cannot be read
    disk_fault: str | None = None
    nodes: list[NodeView] = []
    cluster_fault: str | None = None  # why Ray cannot be reached

    @property
    def without_cards(self) -> str:
        """What to say in place of an empty list of cards."""
        if self.absent:
            return f"No GPUs: {self.absent}, so trials run on CPUs."
        if self.fault:
            return f"{self.fault}. Until then, studies that need a GPU wait."
        return "No GPUs: the driver offers none that hpd may use."


class Focus(Struct, omit_defaults=True, frozen=True):
    study: int | None = None  # whose trials to show; by default, the first in the list
    everything: bool = False  # all of its trials, and not only the live and the newest


class Slice(Struct):
    """The part of a card's memory that one of our trials holds."""

    label: str
    study: int | None
    trial: int | None
    leased: int
    used: int


class CardUse(Struct):
    slices: list[Slice]
    others: list[str]  # other people's programs


class StudyRow(Struct):
    study: StudyView
    is_paused: bool = False  # also while it is still pausing
    seconds_left: float | None = None
    waits_for: str | None = None  # what keeps its next trial from starting


class TrialRow(Struct):
    key: int  # its number, but -1 for a submitted command that may run its own search
    trial: TrialView
    is_script: bool  # the command does run its own search, so it is not a trial
    metric: str | None
    curve: list[float]  # the latest reports of that metric
    gpu_used: int | None  # now, on the fullest of its cards


class Update(Struct):
    """What `hpctl top` is sent each second."""

    pool: PoolView
    uses: list[CardUse]  # one for each of the pool's cards
    studies: list[StudyRow]  # those that are not over, then the latest that are
    study: int | None
    trials: list[TrialRow]  # the live ones, and others that this connection has not been sent
    to_come: int = 0  # trials that have yet to be sent
    is_first: bool = False  # on its connection, so earlier rows of live trials are out of date
