"""All that a node needs to start an attempt, and the variables that the attempt gets."""

import hashlib
import json
import os
import re
import time
from itertools import filterfalse
from typing import Any

from msgspec import Struct

from hpd.protocol.command import options_for, render
from hpd.protocol.home import Home
from hpd.protocol.launchers import launcher_of
from hpd.protocol.machine import AttemptId
from hpd.protocol.python_command import is_python, without_env
from hpd.protocol.spec import Choice, Constant, StudySpec, Submitter

Env = dict[bytes, bytes]


class Job(Struct, frozen=True):
    attempt: AttemptId
    spec: StudySpec
    submitter: Submitter
    runtime: str
    opened: float  # when the study was last submitted, retried or extended
    params: dict[str, Any]
    devices: list[str]
    caps: list[float]  # for torch's allocator, as a fraction of each card
    simulated: bool
    cpus: float
    one_of_several: bool
    trial_dir: str
    params_file: str
    log: str
    search: str | None = None  # the folder of a search that its script runs, or may
    resume: str | None = None
    founder: int = 0
    driver: str | None = None  # the socket that leads to its driver, if that is on another node
    inputs: int = 0  # how often its study has gone on after a change to them
    is_fresh: bool = False  # see `Order`

    @property
    def ranks(self) -> int:
        return self.spec.resources.ranks or 1


#: What the shim adds for each rank.
RANK_VARIABLES = {b"RANK", b"LOCAL_RANK", b"ROLE_RANK", b"MASTER_PORT", b"PET_MASTER_PORT"}
_SWEEP_VARIABLE = "WANDB_SWEEP_PARAM_PATH"
_RUN_VARIABLES = b"WANDB_RUN_ID WANDB_NAME WANDB_RESUME WANDB_RESUME_FROM WANDB_FORK_FROM".split()


def is_group(job: Job) -> bool:
    """Whether it has ranks, or may start some."""
    may_wrap_a_launcher = bool(job.devices) and not is_python(job.spec.command)
    is_launcher = launcher_of(job.spec.command) is not None
    return job.ranks > 1 or len(job.devices) > 1 or is_launcher or may_wrap_a_launcher


def own_variables(job: Job, channel: str, group: str) -> Env:
    """Those that differ from one attempt to the next."""
    sweep = {_SWEEP_VARIABLE: sweep_file(job.params_file)} if job.spec.parameters else {}
    role = "job" if job.attempt.trial < 0 else "trial"
    return _encoded(
        **sweep,
        **({"HPD_ROUTES": routes(job.spec)} if job.spec.parameters and not job.search else {}),
        **(_wandb_run(job) if _is_searching(job) else {}),
        **({"HPD_SEARCH": f"{role}:{job.search}"} if job.search else {}),
        **({"HPD_DRIVER": job.driver} if job.driver else {}),
        HPD_STUDY=job.attempt.study,
        HPD_TRIAL=max(job.attempt.trial, 0),
        HPD_ATTEMPT=job.attempt.number,
        HPD_PARAMS=json.dumps(job.params),
        HPD_TRIAL_DIR=job.trial_dir,
        HPD_RESUME=job.resume or "",
        HPD_FOUNDER=job.founder,
        HPD_RANDOM_STATE=f"{job.spec.seed}.{job.attempt.study}.{job.founder}",
        HPD_INTERVAL=job.spec.pbt.interval if job.spec.pbt else "",
        HPD_METRIC=job.spec.policy_objective.name if job.spec.policy_objective else "",
        HPD_JUDGED=int(job.spec.early_terminate is not None),
        HPD_CHANNEL=channel,
        HPD_GROUP=group,
        HPD_GPU_CAPS=",".join(f"{cap:.4f}" for cap in job.caps),
        HPD_REDIRECT_OUTPUT=int(job.one_of_several),
        CUDA_VISIBLE_DEVICES=",".join(job.devices),
    )


def routes(spec: StudySpec) -> str:
    """For each parameter or group, where the command puts it and whether it varies."""
    varies: dict[str, bool] = {}
    for parameter in spec.parameters:
        domain, name = parameter.domain, parameter.path[0]
        is_fixed = len(domain.values) == 1 if isinstance(domain, Choice) else False
        varies[name] = varies.get(name) or not (is_fixed or isinstance(domain, Constant))
    return json.dumps({name: [options_for(spec.command, name), x] for name, x in varies.items()})


def _is_searching(job: Job) -> bool:
    return job.one_of_several or (bool(job.spec.parameters) and not job.search)


def _wandb_run(job: Job) -> dict[str, str]:
    """A trial is a run of its own, as under `wandb agent`, and the same one in every attempt."""
    id = hashlib.sha256(os.fsencode(f"{job.trial_dir} {job.opened}")).hexdigest()[:12]
    stem = os.fsdecode(job.submitter.env.get(b"WANDB_NAME", b"")) or job.spec.name
    stem = re.sub(r"[^\w.-]+", "-", stem)[:60]  # scripts name folders after it
    name = f"{stem}-{job.attempt.study}-{job.attempt.trial}"
    return {"HPD_RUN_ID": id, "WANDB_RUN_ID": id, "WANDB_NAME": name}


def shared_variables(job: Job, home: Home, runtime: str) -> Env:
    """The submitter's, with what hpd adds for every attempt of this size."""
    copies = max(len(job.devices), 1) if launcher_of(job.spec.command) else job.ranks
    threads = max(int(job.cpus / copies), 1)
    # MKL and OpenBLAS follow OMP_NUM_THREADS. Setting their own variables too would overrule a
    # user who sets that one. Without buffering, logs are live and a crash loses no output.
    env = _encoded(OMP_NUM_THREADS=threads, RAYON_NUM_THREADS=threads, PYTHONUNBUFFERED=1)
    if job.devices:  # or these would take the whole card at once
        env |= _encoded(TF_FORCE_GPU_ALLOW_GROWTH="true", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if is_group(job):
        env |= _encoded(GLOO_SOCKET_IFNAME="lo", TORCH_NCCL_ASYNC_ERROR_HANDLING=1)
        if job.simulated or not job.devices:  # else each rank's Trainer would think itself alone
            env |= _encoded(ACCELERATE_USE_CPU="true")
    env |= job.submitter.env
    if is_group(job):
        env = {name: value for name, value in env.items() if name not in RANK_VARIABLES}
        env[b"MASTER_ADDR"] = b"127.0.0.1"
    if job.ranks > 1:
        sizes = ["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"]
        env |= _encoded(**dict.fromkeys(sizes, job.ranks), GROUP_RANK=0, GROUP_WORLD_SIZE=1)
        env |= _encoded(ROLE_NAME="default", TORCHELASTIC_RUN_ID="none")
        env |= _encoded(TORCHELASTIC_RESTART_COUNT=0, TORCHELASTIC_MAX_RESTARTS=0)
    if b"HPD_TRIAL" in env:  # that trial's parameters are not this job's
        env.pop(_SWEEP_VARIABLE.encode(), None)
        env.pop(b"HPD_ROUTES", None)
    if env.pop(b"HPD_RUN_ID", None) or _is_searching(job):  # nor is any other run a trial's
        for name in _RUN_VARIABLES:
            env.pop(name, None)
    for name in (*own_variables(job, "", ""), b"HPD_RANK_JOINED", b"HPD_SEARCH", b"HPD_DRIVER"):
        env.pop(name, None)  # it may have been submitted from inside a trial
    ours = re.compile(re.escape(os.fsencode(home.path)) + rb"(/nodes/[^/]+)?/runtimes/[^/]+")
    paths = env[b"PYTHONPATH"].split(b":") if env.get(b"PYTHONPATH") else []
    env[b"PYTHONPATH"] = b":".join([os.fsencode(runtime), *filterfalse(ours.fullmatch, paths)])
    if env.get(b"PYTHONHASHSEED", b"random") in (b"", b"random"):
        # So that a set of strings has the same order in every attempt.
        env[b"PYTHONHASHSEED"] = str((job.spec.seed or 0) % (2**32 - 1) + 1).encode()
    if job.devices:
        env[b"CUDA_DEVICE_ORDER"] = b"PCI_BUS_ID"  # by default CUDA counts fastest first
    if env.get(b"HPD_HOME"):
        env[b"HPD_HOME"] = os.fsencode(home.path)
    return env


def arguments(job: Job, env: Env, runtime: str) -> list[str]:
    argv = render(
        job.spec.command,
        job.params,
        trial_dir=job.trial_dir,
        params_file=job.params_file,
        env={os.fsdecode(name): value.decode(errors="replace") for name, value in env.items()},
    )
    for at, word in enumerate(argv[: len(argv) - len(without_env(argv))]):
        if word.startswith("PYTHONPATH="):  # it would hide the hooks
            argv[at] = f"PYTHONPATH={runtime}:{word.partition('=')[2]}".removesuffix(":")
    return argv


def set_progress_aside(job: Job) -> None:
    """A script may find its checkpoints by itself."""
    if job.is_fresh and os.path.isdir(job.trial_dir) and os.listdir(job.trial_dir):
        os.rename(job.trial_dir, f"{job.trial_dir}.before-attempt-{job.attempt.number}")
        _make(job.trial_dir)


def prepare_folders(job: Job) -> None:
    set_progress_aside(job)
    # After a database is restored, a new trial may find the files of one that it has forgotten.
    for folder in (job.trial_dir, f"{job.log}.tail") if job.attempt.number == 0 else ():
        if os.path.isdir(folder) and os.listdir(folder):
            os.rename(folder, f"{folder}.forgotten-{time.time_ns()}")
    for folder in (job.trial_dir, os.path.dirname(job.log)):
        _make(folder)
    if any("${args_json_file}" in word for word in job.spec.command):
        _write(job.params_file, json.dumps(job.params))
    if job.spec.parameters:
        import yaml  # slow to load, and the daemon starts without it

        # Not JSON: the YAML 1.1 reader of Weights & Biases would take its 1e-05 for text.
        entries = {name: {"value": value} for name, value in job.params.items()}
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        text = yaml.dump(entries | {"wandb_version": 1}, Dumper=dumper, sort_keys=False)
        _write(sweep_file(job.params_file), text)


def sweep_file(params_file: str) -> str:
    """Where a trial's parameters lie in the form that `wandb.init` reads."""
    return os.path.splitext(params_file)[0] + ".yaml"


def _make(folder: str) -> None:
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)


def _write(path: str, text: str) -> None:
    _make(os.path.dirname(path))
    with open(path, "wb") as file:
        file.write(text.encode())


def _encoded(**variables: object) -> Env:
    return {name.encode(): os.fsencode(str(value)) for name, value in variables.items()}
