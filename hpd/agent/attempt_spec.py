"""Describes an attempt to its agent, and works out its variables and command."""

import hashlib
import json
import os
import re
from itertools import filterfalse

from hpd.model.actions import Launch
from hpd.protocol.absent_arguments import without_absent
from hpd.protocol.command import ENVVAR, macros_in, options_for, render
from hpd.protocol.dependencies import needs
from hpd.protocol.home import Home
from hpd.protocol.launchers import launcher_of
from hpd.protocol.python_command import is_python, without_env
from hpd.protocol.spec import Choice, Constant, StudySpec, Submitter

Env = dict[bytes, bytes]

#: The shim sets these for each rank.
RANK_VARIABLES = {b"RANK", b"LOCAL_RANK", b"ROLE_RANK", b"MASTER_PORT", b"PET_MASTER_PORT"}
#: A study that is submitted from inside a trial must not inherit these.
_NOT_INHERITED = b"HPD_RANK_JOINED HPD_SEARCH HPD_DRIVER HPD_CODE HPD_INPUTS".split()
_NOT_INHERITED += b"HPD_CONFIG HPD_CONFIG_FILE HPD_CONFIG_SHOWN".split()
_SWEEP_VARIABLE = b"WANDB_SWEEP_PARAM_PATH"
_RUN_VARIABLES = b"WANDB_RUN_ID WANDB_NAME WANDB_RESUME WANDB_RESUME_FROM WANDB_FORK_FROM".split()


class Job(Launch, frozen=True, kw_only=True):
    """A launch, with what the daemon adds from its database, its home and the node's cards."""

    submitter: Submitter
    trial_dir: str
    params_file: str
    log: str
    devices: tuple[str, ...] = ()
    caps: tuple[float, ...] = ()  # for torch's allocator, as a fraction of each card
    simulated: bool = False
    code_folder: str | None = None
    search: str | None = None  # the folder for the record of a script's own search
    relay: str | None = None  # the socket that leads to its script, if that runs on another node

    @property
    def ranks(self) -> int:
        return self.spec.resources.ranks or 1

    @property
    def is_trial(self) -> bool:
        """False for a single job, and for a script that runs its own search."""
        return self.attempt.trial >= 0

    @property
    def forks_from_script(self) -> bool:
        return self.is_trial and self.search is not None


def is_group(job: Job) -> bool:
    """Whether the attempt has several ranks, or may start some."""
    if job.ranks > 1 or len(job.devices) > 1:
        return True
    if job.forks_from_script:
        return False
    may_wrap_a_launcher = bool(job.devices) and not is_python(job.spec.command)
    return may_wrap_a_launcher or launcher_of(job.spec.command) is not None


def own_variables(job: Job, channel: str, group: str) -> Env:
    """The variables that differ from one attempt to the next, and so stay out of templates."""
    spec, attempt = job.spec, job.attempt
    env = _encoded(
        HPD_STUDY=attempt.study,
        HPD_TRIAL=max(attempt.trial, 0),
        HPD_ATTEMPT=attempt.number,
        HPD_PARAMS=json.dumps(job.params),
        HPD_TRIAL_DIR=job.trial_dir,
        HPD_RESUME=job.resume or "",
        HPD_FOUNDER=job.founder,
        HPD_RANDOM_STATE=f"{spec.seed}.{attempt.study}.{job.founder}",
        HPD_INTERVAL=job.supervision.interval or "",
        HPD_METRIC=spec.policy_objective.name if spec.policy_objective else "",
        HPD_JUDGED=int(job.supervision.is_judged),
        HPD_CHANNEL=channel,
        HPD_GROUP=group,
        HPD_GPU_CAPS=",".join(f"{cap:.4f}" for cap in job.caps),
        HPD_REDIRECT_OUTPUT=int(job.is_one_of_several),
        CUDA_VISIBLE_DEVICES=",".join(job.devices),
    )
    if spec.parameters:
        env[_SWEEP_VARIABLE] = os.fsencode(sweep_file(job.params_file))
    env |= _encoded(**config_variables(spec, job.submitter.cwd, job.trial_dir))
    if job.search:
        if not job.is_trial:
            own_pool = int(b"RAYON_NUM_THREADS" in job.submitter.env)
            env |= _encoded(HPD_SEARCH=f"job:{job.search}", HPD_OWN_POOL=own_pool)
    elif spec.parameters:
        env |= _encoded(HPD_ROUTES=routes(spec))
    if job.relay:
        env |= _encoded(HPD_DRIVER=job.relay)
    return env | _wandb_run(job) if _is_own_wandb_run(job) else env


def routes(spec: StudySpec) -> str:
    """For each parameter or group, where the command puts it and whether it varies."""
    varies: dict[str, bool] = {}
    for parameter in spec.parameters:
        domain, name = parameter.domain, parameter.path[0]
        has_one_choice = isinstance(domain, Choice) and len(domain.values) == 1
        varies[name] = varies.get(name) or not (has_one_choice or isinstance(domain, Constant))
    in_config = [""] * bool(spec.config)
    needed = {name for parameter in spec.parameters for name in needs(parameter)}
    places = {name: [options_for(spec.command, name) + in_config, x] for name, x in varies.items()}
    for name in {x.path[0] for x in spec.parameters if x.name in needed}:
        places[name].append(True)  # others depend on it
    return json.dumps(places)


def config_variables(spec: StudySpec, cwd: str, trial_dir: str) -> dict[str, str]:
    """For hpd.trial.snapshot.config_copy."""
    if not (config := spec.config):
        return {}
    return {
        "HPD_CONFIG": spec.config_copy(trial_dir),
        "HPD_CONFIG_FILE": os.path.join(cwd, config.path),
        "HPD_CONFIG_SHOWN": config.path * config.keeps_path,
    }


def _is_own_wandb_run(job: Job) -> bool:
    return job.is_one_of_several or (bool(job.spec.parameters) and not job.search)


def _wandb_run(job: Job) -> Env:
    """A trial is a run of its own, as under `wandb agent`, and the same one in every attempt."""
    id = hashlib.sha256(os.fsencode(f"{job.trial_dir} {job.opened}")).hexdigest()[:12]
    stem = os.fsdecode(job.submitter.env.get(b"WANDB_NAME", b"")) or job.spec.name
    stem = re.sub(r"[^\w.-]+", "-", stem)[:60]  # scripts name folders after it
    name = f"{stem}-{job.attempt.study}-{job.attempt.trial}"
    return _encoded(HPD_RUN_ID=id, WANDB_RUN_ID=id, WANDB_NAME=name)


def shared_key(job: Job) -> object:
    """All of the job that `shared_variables` depends on."""
    size = len(job.devices), job.simulated
    return job.spec, job.submitter, size, job.is_one_of_several, job.search


def shared_variables(job: Job, home: Home, runtime: str) -> Env:
    """The submitter's variables, with those that hpd adds for every attempt of this size."""
    env = _defaults(job) | _inherited(job) | _encoded(HPD_RUNTIME=runtime)
    if config := job.spec.config:  # a template's imports must not read it
        env |= _encoded(HPD_CONFIG_FILE=os.path.join(job.submitter.cwd, config.path))
    if is_group(job):
        env = {name: value for name, value in env.items() if name not in RANK_VARIABLES}
        env |= group_variables(job)
    runtimes = re.compile(re.escape(os.fsencode(home.path)) + rb"(/nodes/[^/]+)?/runtimes/[^/]+")
    paths = env[b"PYTHONPATH"].split(b":") if env.get(b"PYTHONPATH") else []
    env[b"PYTHONPATH"] = b":".join([os.fsencode(runtime), *filterfalse(runtimes.fullmatch, paths)])
    if env.get(b"PYTHONHASHSEED", b"random") in (b"", b"random"):
        # A set of strings must have the same order in every attempt.
        env[b"PYTHONHASHSEED"] = str((job.spec.seed or 0) % (2**32 - 1) + 1).encode()
    if job.devices:
        env[b"CUDA_DEVICE_ORDER"] = b"PCI_BUS_ID"  # by default CUDA counts fastest first
    if env.get(b"HPD_HOME"):
        env[b"HPD_HOME"] = os.fsencode(home.path)
    return env


def group_variables(job: Job) -> Env:
    """What a launcher would tell all ranks alike."""
    env = _encoded(MASTER_ADDR="127.0.0.1")
    if job.ranks > 1:
        sizes = ["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"]
        env |= _encoded(**dict.fromkeys(sizes, job.ranks), GROUP_RANK=0, GROUP_WORLD_SIZE=1)
        env |= _encoded(ROLE_NAME="default", TORCHELASTIC_RUN_ID="none")
        env |= _encoded(TORCHELASTIC_RESTART_COUNT=0, TORCHELASTIC_MAX_RESTARTS=0)
    return env


def fork_variables(job: Job) -> Env:
    """What a trial needs for its ranks, of which the script that it forks from may have fewer."""
    if not is_group(job):
        return {}
    inherited = _inherited(job)
    return {x: y for x, y in _defaults(job).items() if x not in inherited} | group_variables(job)


def _defaults(job: Job) -> Env:
    """The variables that the submitter's own overrule."""
    processes = max(len(job.devices), 1) if launcher_of(job.spec.command) else job.ranks
    threads = max(int(job.spec.resources.cpus / processes), 1)
    # MKL and OpenBLAS follow OMP_NUM_THREADS. Setting their own variables too would overrule a
    # user who sets that one. Without buffering, logs are live and a crash loses no output.
    env = _encoded(OMP_NUM_THREADS=threads, RAYON_NUM_THREADS=threads, PYTHONUNBUFFERED=1)
    if job.devices:  # TensorFlow and JAX would take the whole card at once
        env |= _encoded(TF_FORCE_GPU_ALLOW_GROWTH="true", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if is_group(job):
        env |= _encoded(GLOO_SOCKET_IFNAME="lo", TORCH_NCCL_ASYNC_ERROR_HANDLING=1)
        if job.simulated or not job.devices:  # else each rank's Trainer would think itself alone
            env |= _encoded(ACCELERATE_USE_CPU="true")
    return env


def _inherited(job: Job) -> Env:
    """The submitter's variables, without those of another trial or Weights & Biases run."""
    env = job.submitter.env
    dropped = {*own_variables(job, "", ""), *_NOT_INHERITED, b"HPD_RUN_ID"}
    if b"HPD_TRIAL" in env:
        dropped |= {_SWEEP_VARIABLE, b"HPD_ROUTES"}
    if env.get(b"HPD_RUN_ID") or _is_own_wandb_run(job):
        dropped.update(_RUN_VARIABLES)
    return {name: value for name, value in env.items() if name not in dropped}


def arguments(job: Job, env: Env, runtime: str) -> list[str]:
    command = without_absent(job.spec, job.params)
    names = [x.removeprefix(ENVVAR) for x in macros_in(command) if x.startswith(ENVVAR)]
    values = {name: env.get(os.fsencode(name), b"").decode(errors="replace") for name in names}
    argv = render(
        command,
        job.params,
        trial_dir=job.trial_dir,
        params_file=job.params_file,
        env=values,
        config=job.spec.config_copy(job.trial_dir),
    )
    return with_runtime_on_path(argv, runtime)


def with_runtime_on_path(argv: list[str], runtime: str) -> list[str]:
    """Adds the runtime to a leading `env PYTHONPATH=...`, which would hide hpd's hooks."""
    argv = list(argv)
    for at, word in enumerate(argv[: len(argv) - len(without_env(argv))]):
        if word.startswith("PYTHONPATH="):
            argv[at] = f"PYTHONPATH={runtime}:{word.partition('=')[2]}".removesuffix(":")
    return argv


def sweep_file(params_file: str) -> str:
    """The file that holds a trial's parameters in the form that `wandb.init` reads."""
    return os.path.splitext(params_file)[0] + ".yaml"


def _encoded(**variables: object) -> Env:
    return {name.encode(): os.fsencode(str(value)) for name, value in variables.items()}
