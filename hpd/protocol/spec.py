"""A study as submitted, in normal form, and the study-file key that sets each of its fields.

The daemon stores specs without their defaults, so a new field needs one and none may change. An
older daemon then takes a spec unless it uses something new, which it refuses rather than ignores.
"""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Struct

Method = Literal["bayes", "random", "grid", "gp", "cmaes", "qmc", "nsga2", "pbt"]
Goal = Literal["minimize", "maximize"]


class Key(Struct, frozen=True, eq=False):
    """Makes a field a key of study files. The loader, schema, options and docs follow from it.

    The field's type says how the key is read. A key that is read but not stored is a ClassVar.
    """

    doc: str  # in Markdown. The first sentence is also the help of its option
    default: str = ""  # in words, if the field's own would not explain it; or "required"
    name: str = ""  # if it differs from the field's
    syntax: str = ""  # "size", "duration" or another of hpctl.studyfile.schema, if not the type's
    least: float | None = None
    above: float | None = None
    most: float | None = None
    words: dict[str, Any] = {}  # words that stand for a value, as `off` does for None
    expected: str = ""  # what an error tells the user to write, where the type and bounds don't
    is_option: bool = False  # of `hpctl submit` and `hpctl.submit`; not in a block that may be None
    synonyms: str = ""  # other tools' names for it, which are refused with a suggestion
    misplaced: str = ""  # likewise, the names of a nested key that are also caught at the top level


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


class Config(Struct, frozen=True):
    """The script's own file of settings. Its content is frozen with the code."""

    path: str  # from where the study was submitted
    keeps_path: bool = True  # Python is shown this path for `${config}`, and reads the copy there


# The formatter would put each key's name, type and arguments on lines of their own.
# fmt: off
class Objective(Struct, frozen=True):
    name: Annotated[str, Key("The name that trials report.", "required", synonyms="key metric")]
    goal: Annotated[Goal, Key(
        "`minimize` or `maximize`.",
        default="[by its name](#the-direction)",
        words={"min": "minimize", "minimise": "minimize",
               "max": "maximize", "maximise": "maximize"},
        synonyms="objective", misplaced="goal direction directions mode",
    )] = "minimize"
    summary: Annotated[Literal["last", "best"], Key(
        "Which report is a trial's value: `last` or `best`.",
    )] = "last"
    target: Annotated[float | None, Key(
        "No trials start once it is reached. One metric only.",
        synonyms="threshold", misplaced="target",
    )] = None

    @property
    def sign(self) -> int:
        """A value times this is a cost, of which lower is better."""
        return -1 if self.goal == "maximize" else 1


class EarlyTerminate(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """When to stop a trial that trails the others. Counts are of reports of the one objective."""

    type: Annotated[str, Key(
        "The stopping rule.",
        default="required", syntax="rule", synonyms="name method kind algorithm",
        words={"successive_halving": "asha", "async_hyperband": "asha",
               "median_stopping": "median"},
    )]
    min_iter: Annotated[int, Key(
        "The first report that is judged. Rungs lie at `min_iter` times the powers of `eta`.",
        default="1", least=1, most=10**9,
        synonyms="grace_period min_resource n_warmup_steps min_epochs min_steps",
    )]
    max_iter: ClassVar[Annotated[int, Key(
        "Rungs lie below this many reports.",
        least=1, most=10**9, synonyms="max_t max_resource max_epochs max_steps",
    )]]
    s: ClassVar[Annotated[int, Key(
        "Rungs to count down from `max_iter`.", least=1, most=100, synonyms="brackets rungs",
    )]]
    rungs: tuple[int, ...] = ()  # ascending from min_iter; none if every report is judged
    eta: Annotated[float, Key(
        "At each rung, about 1 trial in `eta` goes on.",
        above=1, synonyms="reduction_factor factor",
    )] = 3.0
    strict: Annotated[bool, Key(
        "With `false`, `hyperband` goes by a trial's best value so far.", default="`true`",
    )] = False
    brackets: int = 1  # a trial in bracket k passes over the first k rungs
    least_others: int = 3  # how many other trials the median rule waits for
    by_percentile: bool = False  # asha cuts where Ray's does: at a percentile of the others


class Pbt(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    population: Annotated[int, Key(
        "2 to 10,000 members.",
        default="`run_cap`, else 8", least=2, most=10_000,
        expected="a population of 2 to 10,000 members, which copy from each other",
        synonyms="size num_samples workers",
        misplaced="population population_size pop_size n_population num_members members",
    )]
    interval: Annotated[int, Key(
        "Steps between rounds, as trials report them: for a `Trainer`, its `global_step`.",
        default="required", least=1, most=2**53, synonyms="every steps ready",
        misplaced="interval perturbation_interval perturb_interval exploit_interval "
        "length_per_round",
    )]
    mutations: Annotated[list[Parameter], Key(
        "The parameters or groups that may change, by dotted name.",
        default="guessed", name="mutate", syntax="names",
        misplaced="mutate hyperparam_mutations mutations",
    )] = []
    quantile: Annotated[float, Key(
        "This share of the bottom, up to 0.5, copies from the top.",
        least=0, most=0.5,
        misplaced="quantile quantile_fraction truncate_fraction truncation_threshold",
    )] = 0.25
    resample: Annotated[float, Key(
        "The chance that a value is drawn afresh, not perturbed.",
        least=0, most=1, misplaced="resample resample_probability resample_prob",
    )] = 0.25
    factors: Annotated[tuple[float, ...], Key(
        "A perturbed number is multiplied by one of these.",
        above=0, most=1000, misplaced="perturbation_factors perturb_factors perturb_factor",
    )] = (0.8, 1.2)
    initial: Annotated[list[dict[str, Any]], Key(
        "Values for the first members, by dotted name. The rest are drawn.",
        syntax="mappings", misplaced="points_to_evaluate initial_points",
    )] = []
    rounds: Annotated[int, Key(
        "The most rounds.", least=1, most=2**53, misplaced="max_rounds num_rounds generations",
    )] = 1000


class Checkpoints(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    keep_best: Annotated[int, Key(
        "How many of the best trials keep their [checkpoint](checkpoints.md), or `all`.",
        least=1, words={"all": 10**9},
        expected="a whole number from 1, or `all`. The best trial's checkpoint is always kept",
        synonyms="keep save_top_k top_k save_total_limit max_to_keep save_trial_best",
        misplaced="keep_best keep_checkpoints_num num_to_keep",
    )] = 3
    max_size: Annotated[int | None, Key(
        "For checkpoints and trials' `files/`. `auto` shares half the free disk among studies.",
        default="`auto`", syntax="size", words={"auto": None},
        synonyms="size budget disk max_disk limit quota", misplaced="max_size",
    )] = None


class Resources(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What one trial asks for. Sizes are bytes."""

    gpus: Annotated[int | None, Key(
        "[GPUs](ranks.md) for each trial.",
        default="1, or 0 with no NVIDIA driver", least=0,
        expected="a whole number from 0: trials share a card by their measured memory",
        is_option=True, misplaced="gpus num_gpus n_gpus gpus_per_trial",
    )] = None
    gpu_memory: Annotated[int | Literal["auto", "exclusive"], Key(
        "On each GPU: `auto` ([measured](scheduling.md#gpu-memory)), `exclusive` or a size.",
        syntax="size", is_option=True, synonyms="vram gpu_mem gpu_ram", misplaced="gpu_memory",
    )] = "auto"
    cpus: Annotated[float, Key(
        "Cores for each trial, whole or not. Sets `OMP_NUM_THREADS` and `RAYON_NUM_THREADS` "
        "unless you do.",
        above=0, most=10**9, is_option=True, synonyms="cores threads",
        misplaced="cpus num_cpus n_cpus cpus_per_trial",
    )] = 1.0
    memory: Annotated[int | Literal["auto"], Key(
        "RAM for each trial: `auto` (measured) or a size.",
        syntax="size", is_option=True, synonyms="ram mem", misplaced="memory",
    )] = "auto"
    ranks: Annotated[int | None, Key(
        "Copies of the command.",
        default="`gpus` for Python, else 1", least=1, most=1024, is_option=True, misplaced="ranks",
    )] = None
    are_ranks_assumed: bool = False  # the daemon chose several ranks, and the user gave none


class StudySpec(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    name: Annotated[str, Key(
        "What to call the study.", default="the file's stem", is_option=True, synonyms="study_name",
    )]
    description: ClassVar[Annotated[Any, Key("For readers.", syntax="anything")]]
    command: Annotated[list[str], Key(  # words with the macros of hpd.protocol.command
        "[What a trial runs](#command).",
        syntax="command", synonyms="cmd entrypoint",
    )]
    program: ClassVar[Annotated[str, Key("A Python script to run.", synonyms="script")]]
    method: Annotated[Method, Key(
        "[How to search](#methods).",
        default="`pbt` with that key, `bayes` with a metric, else `random`",
        words={"tpe": "bayes", "bayesian": "bayes", "nsgaii": "nsga2",
               "population_based_training": "pbt"},
        synonyms="sampler algorithm algo search_alg searcher strategy",
    )] = "random"
    objectives: Annotated[list[Objective], Key(
        "What to optimize: a name, a mapping, or a list of several.",
        name="metric", syntax="metrics", synonyms="objective objectives",
    )] = []
    parameters: Annotated[list[Parameter], Key(
        "[What to vary](#parameters).",
        syntax="parameters",
        synonyms="params hyperparameters hparams search_space param_space space",
    )] = []
    run_cap: Annotated[int | None, Key(
        "The number of trials.",
        default="a whole grid, 1 if nothing varies, else no end", least=1, most=10**9,
        synonyms="n_trials num_trials max_trials trials num_samples max_runs runs count "
        "max_evals n_iter",
    )] = None
    seed: Annotated[int | None, Key(
        "With it, a study run one trial at a time repeats exactly.",
        least=0, most=2**32 - 1, synonyms="random_seed random_state",  # NumPy's limit
    )] = None
    resources: Annotated[Resources, Key(
        "What one trial needs.", synonyms="resources_per_trial",
    )] = Resources()
    max_concurrent: Annotated[int | None, Key(
        "The most trials at once. Above 1, [timed trials](scheduling.md#timed-trials) share a "
        "machine too.",
        least=1, is_option=True,
        synonyms="n_jobs parallel parallelism concurrency max_parallel max_concurrent_trials",
    )] = None
    priority: Annotated[int, Key("Higher goes first.", is_option=True)] = 0
    timeout: Annotated[float | None, Key(
        "The time limit of one attempt, such as `90m`.",
        syntax="duration", is_option=True, synonyms="time_limit trial_timeout",
        expected="a duration, such as 45s, 90m or 1h30m, or leave it out for no limit",
    )] = None
    stall_timeout: Annotated[float | None, Key(
        "Idle for this long, a trial has [stalled](trials.md#stalls); or `off`.",
        default="`10m`", syntax="duration",
        words=dict.fromkeys(("off", "no", "none", "never", "false")), is_option=True,
    )] = 600.0
    warm_start: Annotated[bool, Key(
        "Fork trials from a template, instead of starting Python afresh.", is_option=True,
    )] = True
    early_terminate: Annotated[EarlyTerminate | None, Key(
        "[Stops trials](early-stopping.md) that trail the others.",
        syntax="stopping", synonyms="early_stopping early_stop pruner",
    )] = None
    pbt: Annotated[Pbt | None, Key(
        "[Population-based training](#population-based-training).",
    )] = None
    checkpoints: Annotated[Checkpoints, Key(
        "The disk budget.", synonyms="checkpoint_config",
    )] = Checkpoints()
    judged_by: Objective | None = None  # what early stopping and PBT go by, if not the objective
    on_end: Annotated[list[str], Key(  # words with no macros
        "A command to run [when the study ends](on-end.md).",
        syntax="command", is_option=True, synonyms="on_finish on_complete on_done on_exit notify",
    )] = []
    config: Annotated[Config | None, Key(
        "The script's [YAML, JSON or TOML file](config-files.md). Each trial gets a copy with its "
        "parameters set.",
        syntax="text", synonyms="config_file config_path base_config",
    )] = None

    @property
    def policy_objective(self) -> Objective | None:
        return self.judged_by or next(iter(self.objectives), None)

    def config_copy(self, trial_dir: str) -> str:
        """Its path, if any. Scripts save the file under its own name, so this one differs."""
        return f"{trial_dir}/hpd-{self.config.path.rpartition('/')[2]}" if self.config else ""
# fmt: on


class Submitter(Struct, frozen=True):
    """Where and how trials run. `env` may hold tokens, so this is never shown or logged."""

    cwd: str
    env: dict[bytes, bytes]
    umask: int
    limits: dict[int, int] = {}  # soft resource limits

    def __repr__(self) -> str:
        return f"Submitter(cwd={self.cwd!r})"
