"""All that a node needs to start an attempt, and the variables that the attempt gets."""

import json
import os
from typing import Any

from msgspec import Struct

from hpd.protocol.command import render
from hpd.protocol.home import Home
from hpd.protocol.machine import AttemptId
from hpd.protocol.python_command import without_env
from hpd.protocol.spec import StudySpec, Submitter

Env = dict[bytes, bytes]


class Job(Struct, frozen=True):
    attempt: AttemptId
    spec: StudySpec
    submitter: Submitter
    runtime: str
    opened: float  # when the study was last submitted, retried or extended
    params: dict[str, Any]
    devices: list[str]
    cpus: float
    one_of_several: bool
    trial_dir: str
    params_file: str
    log: str


def own_variables(job: Job, channel: str) -> Env:
    """Those that differ from one attempt to the next."""
    return _encoded(
        HPD_STUDY=job.attempt.study,
        HPD_TRIAL=job.attempt.trial,
        HPD_ATTEMPT=job.attempt.number,
        HPD_PARAMS=json.dumps(job.params),
        HPD_TRIAL_DIR=job.trial_dir,
        HPD_CHANNEL=channel,
        HPD_REDIRECT_OUTPUT=int(job.one_of_several),
        CUDA_VISIBLE_DEVICES=",".join(job.devices),
    )


def shared_variables(job: Job, home: Home, runtime: str) -> Env:
    """The submitter's, with what hpd adds for every attempt of this size."""
    threads = max(int(job.cpus), 1)
    # MKL and OpenBLAS follow OMP_NUM_THREADS. Setting their own variables too would overrule a
    # user who sets that one. Without buffering, logs are live and a crash loses no output.
    env = _encoded(OMP_NUM_THREADS=threads, RAYON_NUM_THREADS=threads, PYTHONUNBUFFERED=1)
    env |= job.submitter.env
    for name in own_variables(job, ""):
        env.pop(name, None)  # it may have been submitted from inside a trial
    runtimes = os.fsencode(home.runtimes)
    paths = env[b"PYTHONPATH"].split(b":") if env.get(b"PYTHONPATH") else []
    paths = [os.fsencode(runtime), *(path for path in paths if os.path.dirname(path) != runtimes)]
    env[b"PYTHONPATH"] = b":".join(paths)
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


def prepare_folders(job: Job) -> None:
    os.makedirs(job.trial_dir, exist_ok=True)
    os.makedirs(os.path.dirname(job.log), exist_ok=True)
    if any("${args_json_file}" in word for word in job.spec.command):
        os.makedirs(os.path.dirname(job.params_file), exist_ok=True)
        with open(job.params_file, "w") as file:
            json.dump(job.params, file)


def _encoded(**variables: object) -> Env:
    return {name.encode(): os.fsencode(str(value)) for name, value in variables.items()}
