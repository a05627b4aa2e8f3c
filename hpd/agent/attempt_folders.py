"""Prepares an attempt's folders, and hides earlier progress from one that is to start afresh."""

import contextlib
import json
import os
import re
import time

from hpd.agent.attempt_spec import Job, sweep_file
from hpd.protocol.errors import Refusal
from hpd.protocol.spec import Config
from hpd.trial.files.path_classification import RESUME_POINT
from hpd.trial.files.unwrapped import make_parents, write
from hpd.trial.snapshot.input_ledger import Reader, may_hold_data
from hpd.trial.snapshot.reader import Snapshot


def set_progress_aside(job: Job) -> None:
    """Empties the folder of a trial that starts afresh, as its script may look for checkpoints."""
    if job.is_fresh and _has_content(job.trial_dir):
        os.rename(job.trial_dir, f"{job.trial_dir}.before-attempt-{job.attempt.number}")
        os.makedirs(job.trial_dir, exist_ok=True)


def prepare_folders(job: Job) -> None:
    set_progress_aside(job)
    if job.attempt.number == 0:
        # After a database is restored, a new trial may find the files of one that it has forgotten.
        for folder in filter(_has_content, (job.trial_dir, f"{job.log}.tail")):
            os.rename(folder, f"{folder}.forgotten-{time.time_ns()}")
    os.makedirs(job.trial_dir, exist_ok=True)
    make_parents(job.log)
    if any("${args_json_file}" in word for word in job.spec.command):
        write(job.params_file, json.dumps(job.params).encode())
    if job.spec.config:
        _write_config(job, job.spec.config)
    if job.spec.parameters:
        import yaml  # it is slow to load, and the daemon starts without it

        # JSON won't do: the YAML 1.1 reader of Weights & Biases would take its 1e-05 for text.
        entries = {name: {"value": value} for name, value in job.params.items()}
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        text = yaml.dump(entries | {"wandb_version": 1}, Dumper=dumper, sort_keys=False)
        write(sweep_file(job.params_file), text.encode())


def _write_config(job: Job, config: Config) -> None:
    from hpd.protocol.config_file import ConfigFile  # it loads yaml

    frozen = Snapshot(job.code_folder or "").source(os.path.join(job.submitter.cwd, config.path))
    try:
        content = ConfigFile(config.path, frozen).for_trial(job.spec.parameters, job.params)
    except Refusal as error:  # the file has lost a parameter's place before a retry
        raise ValueError(error) from None
    write(job.spec.config_copy(job.trial_dir), content)


def hide_checkpoints(job: Job, written: str) -> None:
    """Those that a single job has left in the project. `written` lists what it wrote, and was
    touched for as long as it ran. What has changed since is someone else's."""
    paths = {x[0] for x in map(re.compile(RESUME_POINT).match, Reader(written).news()) if x}
    for folder, name in map(os.path.split, paths):
        with contextlib.suppress(OSError):
            is_its_own = os.lstat(f"{folder}/{name}").st_mtime <= os.stat(written).st_mtime + 1
            if is_its_own and may_hold_data(folder, job.submitter.cwd):
                # Hidden, so that no pattern for checkpoints finds it.
                make_parents(aside := f"{folder}/.before-attempt-{job.attempt.number}/{name}")
                if not os.path.lexists(aside):
                    os.rename(f"{folder}/{name}", aside)


def _has_content(folder: str) -> bool:
    return os.path.isdir(folder) and bool(os.listdir(folder))
