"""`hpctl submit`."""

import math
import random
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from hpctl import phrases, submitter, waiting
from hpctl.output import json_option, print_json, remark, say
from hpctl.relay import relay
from hpd.protocol import space
from hpd.protocol.command import ENVVAR, escape, macros_in, render
from hpd.protocol.connection import ask
from hpd.protocol.errors import NoDaemon, Refusal
from hpd.protocol.messages import GetLog, Studies, Submit
from hpd.protocol.python_command import parse_python
from hpd.protocol.spec import Resources, StudySpec
from hpd.protocol.units import parse_duration, parse_size

_SAMPLES = 3
_WHOLE = 2**31


class _SplitAtDashes(click.Command):
    """Click drops `--`, but it is what tells a command from a file."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            at = args.index("--")
            args, ctx.meta["command"] = args[:at], args[at + 1 :]
        return super().parse_args(ctx, args)


def _size_or(*words: str) -> Callable[[str], int | str]:
    return lambda text: text.lower() if text.lower() in words else parse_size(text)


def _patience(text: str) -> float:
    return math.inf if text.lower() == "off" else parse_duration(text)


def _cores(text: str) -> float:
    if not 0.001 <= float(text) < math.inf:
        raise ValueError(f"{text} is not a number of cores. Give one above 0.")
    return float(text)


@click.command(cls=_SplitAtDashes, options_metavar="[OPTIONS]")
@click.argument("files", nargs=-1, metavar="FILE | -- COMMAND...")
@click.option("--wait", is_flag=True, help="Follow it to its end.")
@click.option("--dry-run", is_flag=True, help="Check it and show sample commands.")
@click.option("--name", help="What to call the study.")
@click.option("--gpus", type=click.IntRange(0, _WHOLE), metavar="N", help="GPUs for each trial.")
@click.option("--ranks", type=click.IntRange(1, 1024), metavar="N", help="Copies of the command.")
@click.option(
    "--gpu-memory",
    type=_size_or("auto", "exclusive"),
    metavar="SIZE",
    help="On each GPU: auto, exclusive, or a size such as 6GiB.",
)
@click.option("--cpus", type=_cores, metavar="N", help="Cores for each trial.")
@click.option("--memory", type=_size_or("auto"), metavar="SIZE", help="RAM for each trial.")
@click.option(
    "--max-concurrent", type=click.IntRange(1, _WHOLE), metavar="N", help="Trials at once."
)
@click.option(
    "--priority", type=click.IntRange(-_WHOLE, _WHOLE), metavar="N", help="Higher goes first."
)
@click.option("--timeout", type=parse_duration, metavar="90m", help="For each trial.")
@click.option("--stall-timeout", type=_patience, metavar="10m", help="Or `off`.")
@click.option("--warm-start/--no-warm-start", default=None, help="Fork trials from a template.")
@json_option
@click.pass_context
def submit(
    ctx: click.Context,
    /,
    files: tuple[str, ...],
    wait: bool,
    dry_run: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Submit a study file, or one command as a job.

    Trials run in the current directory, with the current environment. Options overrule the file.

    \b
      hpctl submit study.yaml --wait
      hpctl submit --gpus 1 --timeout 2h -- python train.py --lr 3e-4
    """
    here = submitter.capture()
    command = ctx.meta.get("command")
    spec, notes = _read(files, command)
    spec = _overrule(spec, {name: value for name, value in options.items() if value is not None})
    submitter.check_command(spec.command)
    request = Submit(spec, here, notes, dry_run)
    if dry_run:
        _rehearse(request, as_json)
        return
    (study,) = ask(request, Studies).studies
    with waiting.detachable(study, as_json):
        for note in study.notes:
            remark(f"note: {note}")
        if not wait and as_json:
            print_json(study)
        elif not wait:
            say(f"Submitted {phrases.title(study)}. Follow it with: hpctl wait {study.id}")
        elif command:
            if study.reason:
                remark(f"{phrases.title(study)} waits: {study.reason}")
            relay(GetLog(str(study.id), follow=True), sys.stderr if as_json else sys.stdout)
            waiting.conclude(waiting.follow(study), as_json, output_shown=True)
        else:
            remark(f"Submitted {phrases.title(study)}.")
            waiting.conclude(waiting.follow(study, len(study.notes)), as_json)


def _read(files: tuple[str, ...], command: list[str] | None) -> tuple[StudySpec, list[str]]:
    if command and not files:
        python = parse_python(command)
        name = (
            python.target
            if python and python.is_module
            else Path(python.target if python else command[0]).stem
        )
        return StudySpec(name or "job", [escape(word) for word in command]), []
    if len(files) != 1 or command or files[0].endswith((".py", ".sh")):
        raise Refusal(
            "Give one study file, or a command after two dashes:\n"
            "  hpctl submit study.yaml\n"
            "  hpctl submit -- python train.py"
        )
    from hpctl import studyfile

    loaded = studyfile.load(Path(files[0]))
    return loaded.spec, loaded.notes


def _overrule(spec: StudySpec, options: dict[str, Any]) -> StudySpec:
    if options.get("stall_timeout") == math.inf:
        options["stall_timeout"] = None
    asked = {name: options.pop(name) for name in Resources.__struct_fields__ if name in options}
    spec = replace(spec, resources=replace(spec.resources, **asked), **options)
    if not 0 < len(spec.name.strip()) <= 200:
        raise Refusal("A study's name must have from 1 to 200 characters.")
    return spec


def _rehearse(request: Submit, as_json: bool) -> None:
    spec, notes = request.spec, list(request.notes)
    try:
        ask(request, Studies)
    except NoDaemon:
        notes.append("No daemon is running, so this was not checked against a pool.")
    chance = random.Random(spec.seed)
    is_grid = spec.method == "grid" or not spec.parameters
    count = min(
        _SAMPLES,
        spec.run_cap or _SAMPLES,
        space.grid_size(spec.parameters) if is_grid else _SAMPLES,
    )
    names = [x.removeprefix(ENVVAR) for x in macros_in(spec.command) if x.startswith(ENVVAR)]
    samples = []
    for number in range(count):
        if is_grid:
            params = space.grid_point(spec.parameters, number)
        else:
            values = [space.value_at(x.domain, chance.random()) for x in spec.parameters]
            params = space.nest(spec.parameters, values)
        words = render(
            spec.command,
            params,
            trial_dir="TRIAL_DIR",
            params_file="PARAMS_FILE",
            env={name: f"${{{name}}}" for name in names},  # they may be secrets
        )
        samples.append({"params": params, "command": words})
    for note in notes:
        remark(f"note: {note}")
    if as_json:
        print_json({"name": spec.name, "method": spec.method, "notes": notes, "samples": samples})
        return
    say(f"{phrases.value(spec.name)} is ready to submit. Its trials would run commands like:")
    for sample in samples:
        say(f"  {phrases.value(shlex.join(sample['command']))}")
