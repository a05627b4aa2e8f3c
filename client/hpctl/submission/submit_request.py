"""Makes the request that submits a file, a dict or a command, for `hpctl submit` and for Python."""

import os
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hpctl import studyfile
from hpctl.studyfile.node import MAX_NAME
from hpctl.studyfile.script_parsing import interpreter
from hpctl.submission.options import with_options
from hpctl.submission.user_environment import (
    add_from_env_files,
    capture,
    check_command,
    with_kernels_python,
)
from hpd.protocol import space
from hpd.protocol.absent_arguments import without_absent
from hpd.protocol.command import ENVVAR, escape, macros_in, render
from hpd.protocol.connection import ask
from hpd.protocol.errors import NoDaemon, Refusal
from hpd.protocol.grid import grid_point, grid_size
from hpd.protocol.messages import Studies, Submit
from hpd.protocol.python_command import parse_python
from hpd.protocol.spec import StudySpec

_SAMPLES = 3
_OFF = ("0", "false", "off", "no")


class Sample(Struct):
    params: dict[str, Any]
    command: list[str]


class DryRun(Struct):
    """A study that passed its checks, with commands such as its trials would run."""

    name: str
    method: str
    notes: list[str]
    samples: list[Sample]


def is_script(path: str) -> bool:
    return path.endswith((".py", ".sh"))


def is_notebook(path: str) -> bool:
    return path.endswith(".ipynb")


def of_command(command: list[str], settings: Mapping[str, Any]) -> Submit:
    if is_notebook(command[0]):
        command = [interpreter(), *command]
    spec = StudySpec(_name_of(command), [escape(word) for word in command])
    is_off = os.environ.get("HPD_INTERCEPT", "").strip().lower() in _OFF
    intercept = settings.get("intercept", True) and not is_off
    request = _request(spec, [], settings)
    # These replace those of a job from which this one is submitted.
    request.submitter.env[b"HPD_ISOLATE"] = b"1" if settings.get("isolate") else b""
    request.submitter.env[b"HPD_GOAL"] = settings.get("goal", "").encode()
    return replace(request, intercept=intercept)


def of_file(path: str, settings: Mapping[str, Any]) -> Submit:
    if is_notebook(path):
        return of_command([path], settings)
    loaded = studyfile.load(Path(path))
    return _request(loaded.spec, loaded.notes, settings)


def of_mapping(keys: Mapping[str, Any], settings: Mapping[str, Any]) -> Submit:
    loaded = studyfile.load_mapping(keys)
    spec = replace(loaded.spec, name=loaded.spec.name or _name_of(loaded.spec.command))
    return _request(spec, loaded.notes, settings)


def _name_of(command: list[str]) -> str:
    python = parse_python(command)
    if python and python.is_module:
        return python.target or "job"
    return Path(python.target if python else command[0]).stem or "job"


def _request(spec: StudySpec, notes: list[str], settings: Mapping[str, Any]) -> Submit:
    if "goal" in settings and spec.objectives:
        raise Refusal("The option `goal` is for a Hydra multirun. In a study, write `metric.goal`.")
    here = capture()
    options = dict(settings)
    if options.get("on_end") in ("", []):  # an empty one removes the file's
        options["on_end"] = []
    elif "on_end" in options:
        options["on_end"], more = studyfile.load_on_end(options["on_end"])
        notes = [*notes, *more]
    spec = replace(with_options(spec, options), command=with_kernels_python(spec.command))
    if not 0 < len(spec.name.strip()) <= MAX_NAME:
        raise Refusal(f"A study's name must have from 1 to {MAX_NAME} characters.")
    check_command(spec.command, here)
    add_from_env_files(spec.command, here)
    if spec.on_end:
        spec = replace(spec, on_end=with_kernels_python(spec.on_end))
        try:
            check_command([escape(word) for word in spec.on_end], here)
        except Refusal as error:
            raise Refusal(f"on_end: {error}") from None
    return Submit(spec, here, notes)


def rehearse(request: Submit) -> DryRun:
    """Has the daemon check the request, if one is running, and draws sample commands."""
    spec, notes = request.spec, list(request.notes)
    try:
        notes += ask(replace(request, dry_run=True), Studies).notes
    except NoDaemon:
        notes.append("No daemon is running, so this was not checked against a pool.")
    rng = random.Random(spec.seed)
    is_grid = spec.method == "grid" or not spec.parameters
    initial = spec.pbt.initial if spec.pbt else []
    count = min(
        _SAMPLES,
        spec.pbt.population if spec.pbt else spec.run_cap or _SAMPLES,
        grid_size(spec.parameters) if is_grid else _SAMPLES,
    )
    names = [x.removeprefix(ENVVAR) for x in macros_in(spec.command) if x.startswith(ENVVAR)]
    samples = []
    for number in range(count):
        if is_grid:
            params = grid_point(spec.parameters, number)
        else:
            given = initial[number] if number < len(initial) else {}
            params = space.at_random(spec.parameters, rng, given)
        words = render(
            without_absent(spec, params),
            params,
            trial_dir="TRIAL_DIR",
            params_file="PARAMS_FILE",
            env={name: f"${{{name}}}" for name in names},  # they may be secrets
            config=spec.config_copy("TRIAL_DIR"),
        )
        samples.append(Sample(params, words))
    return DryRun(spec.name, spec.method, notes, samples)
