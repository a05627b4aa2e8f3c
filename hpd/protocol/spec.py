"""A study as submitted, in normal form. The daemon stores it, so new fields need defaults.

A spec travels without its defaults, which therefore never change. So an older daemon takes it
unless it uses something new, and then refuses it rather than ignoring that.
"""

from typing import Any, Literal

from msgspec import Struct

Method = Literal["bayes", "random", "grid", "gp", "cmaes", "qmc", "nsga2", "pbt"]
StoppingRule = Literal["hyperband", "asha", "median"]
STALL_TIMEOUT = 600.0


class Constant(Struct, frozen=True, tag="constant"):
    value: Any


class Choice(Struct, frozen=True, tag="choice"):
    values: list[Any]
    weights: list[float] | None = None


class IntRange(Struct, frozen=True, tag="int"):
    """Both ends included."""

    low: int
    high: int
    log: bool = False


class FloatRange(Struct, frozen=True, tag="float"):
    """Bounds are values, never exponents. `q` rounds to its multiples, as ints if it is an int."""

    low: float
    high: float
    log: bool = False
    q: int | float | None = None


class Normal(Struct, frozen=True, tag="normal"):
    """With `log`, the logarithm of the value is what is normally distributed."""

    mu: float = 0.0
    sigma: float = 1.0
    log: bool = False
    q: int | float | None = None


class Beta(Struct, frozen=True, tag="beta"):
    """Values from 0 to 1, with the mean a / (a + b)."""

    a: float = 1.0
    b: float = 1.0
    q: int | float | None = None


Domain = Constant | Choice | IntRange | FloatRange | Normal | Beta


class Parameter(Struct, frozen=True):
    path: tuple[str, ...]  # several parts only inside a nested group
    domain: Domain

    @property
    def name(self) -> str:
        return ".".join(self.path)


class Objective(Struct, frozen=True):
    name: str
    goal: Literal["minimize", "maximize"] = "minimize"
    summary: Literal["last", "best"] = "last"
    target: float | None = None

    @property
    def sign(self) -> int:
        """A value times this is a cost, of which lower is better."""
        return -1 if self.goal == "maximize" else 1


class EarlyTerminate(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """When to stop a trial that trails the others. Counts are of reports of the one objective."""

    type: StoppingRule
    min_iter: int  # no trial is judged before this report; the median rule judges each from here
    rungs: tuple[int, ...] = ()  # ascending from min_iter; none for the median rule
    eta: float = 3.0  # at each rung, about the best 1 in eta go on
    strict: bool = False  # hyperband goes by a trial's value at the rung, and not by its best
    brackets: int = 1  # a trial in bracket k passes over the first k rungs
    least_others: int = 3  # for the median rule
    by_percentile: bool = False  # asha cuts where Ray's does: at a percentile of the others


class Pbt(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    population: int
    interval: int  # steps from one round to the next
    mutations: list[Parameter] = []  # a clone keeps its donor's values of the rest
    quantile: float = 0.25
    resample: float = 0.25
    factors: tuple[float, ...] = (0.8, 1.2)
    initial: list[dict[str, Any]] = []  # for the first members, by dotted name; the rest is drawn
    rounds: int = 1000  # after which members end, even if their script would go on


class Checkpoints(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    keep_best: int = 3
    max_size: int | None = None  # None: half of what is free on the disk at submit


class Resources(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What one trial asks for. Sizes are bytes."""

    gpus: int | None = None  # None: one, or none on a machine without a driver
    gpu_memory: int | Literal["auto", "exclusive"] = "auto"
    cpus: float = 1.0
    memory: int | Literal["auto"] = "auto"
    ranks: int | None = None  # None: one for each GPU if the command is Python, else one
    are_ranks_assumed: bool = False  # the daemon has filled in several


class StudySpec(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    command: list[str]  # words with macros: see hpd.protocol.command
    method: Method = "random"
    objectives: list[Objective] = []
    parameters: list[Parameter] = []
    run_cap: int | None = None  # None: the whole grid, one trial if nothing varies, or no end
    seed: int | None = None
    resources: Resources = Resources()
    max_concurrent: int | None = None
    priority: int = 0
    timeout: float | None = None  # seconds, for one attempt
    stall_timeout: float | None = STALL_TIMEOUT
    warm_start: bool = True
    early_terminate: EarlyTerminate | None = None
    pbt: Pbt | None = None  # with method pbt
    checkpoints: Checkpoints = Checkpoints()
    judged_by: Objective | None = None  # what stopping and PBT go by, if not the objective
    on_end: list[str] = []  # a command, word for word, to run each time that the study ends

    @property
    def policy_objective(self) -> Objective | None:
        return self.judged_by or next(iter(self.objectives), None)


class Submitter(Struct, frozen=True):
    """Where and how trials run. `env` may hold tokens, so this is never shown or logged."""

    cwd: str
    env: dict[bytes, bytes]
    umask: int
    limits: dict[int, int] = {}  # soft resource limits

    def __repr__(self) -> str:
        return f"Submitter(cwd={self.cwd!r})"
