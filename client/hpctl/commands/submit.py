"""`hpctl submit` queues a study file, a command or a notebook."""

import shlex
import sys
from collections.abc import Callable
from typing import Any

import click

from hpctl import queries
from hpctl.studyfile.keys import plain_text
from hpctl.submission import submit_request
from hpctl.submission.options import OPTIONS, read_options
from hpctl.terminal import phrases, progress
from hpctl.terminal.log_output import relay
from hpctl.terminal.output import json_option, print_json, print_notes, remark, say
from hpd.protocol.errors import Refusal
from hpd.protocol.messages import GetLog, Submit

#: Any other syntax goes by its own name, as in `--memory SIZE`.
_METAVARS = {"integer": "N", "number": "N", "duration": "TIME"}


class _SplitAtDashes(click.Command):
    """Click drops `--`, but it is what tells a command from a file."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            at = args.index("--")
            args, ctx.meta["command"] = args[:at], args[at + 1 :]
        return super().parse_args(ctx, args)


def _key_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds an option for each study-file key that is declared to have one."""
    for name, field in reversed(OPTIONS.items()):
        flag = name.replace("_", "-")
        flags = f"--{flag}/--no-{flag}" if field.syntax == "boolean" else f"--{flag}"
        summary = plain_text(field.key.doc).replace("`", "").partition(". ")[0].rstrip(".") + "."
        metavar = _METAVARS.get(field.syntax, field.syntax.upper())
        command = click.option(flags, default=None, metavar=metavar, help=summary)(command)
    return command


@click.command(cls=_SplitAtDashes)
@click.argument("files", nargs=-1, metavar="FILE | -- COMMAND...")
@click.option("--wait", is_flag=True, help="Follow it to its end.")
@click.option("--dry-run", is_flag=True, help="Check it and show sample commands.")
@_key_options
@click.option(
    "--no-intercept",
    is_flag=True,
    help="A job's own Optuna or Trainer search runs in place, in one process.",
)
@click.option(
    "--isolate",
    is_flag=True,
    help="A job's own trials stay in processes of their own, even if they change its state.",
)
@click.option(
    "--goal",
    metavar="minimize|maximize",
    help="For what the function of a Hydra multirun returns.",
)
@json_option
def submit(files: tuple[str, ...], wait: bool, dry_run: bool, as_json: bool, **keys: Any) -> None:
    """Submit a study file, a command or a notebook.

    Trials run in the current directory, with the current environment. Options override the file.

    \b
    Examples:
      hpctl submit study.yaml --wait
      hpctl submit study.yaml --dry-run
      hpctl submit study.yaml --on-end 'notify-send "Search over"'
      hpctl submit --gpus 1 --timeout 2h -- python train.py --lr 3e-4
      hpctl submit --wait -- python my_optuna_search.py
      hpctl submit --wait -- python train.py -m lr=0.1,0.01
      hpctl submit search.ipynb
    """
    intercept = not keys.pop("no_intercept")
    settings = read_options(keys | {"intercept": intercept})
    command = click.get_current_context().meta.get("command")
    request = _request(files, command, settings)
    if dry_run:
        _show(submit_request.rehearse(request), as_json)
        return
    study = queries.change(request)
    with progress.detachable(study, as_json):
        print_notes(study.notes)
        if not wait and as_json:
            print_json(study)
        elif not wait:
            say(f"Submitted {phrases.title(study)}. Follow it with: hpctl wait {study.id}")
        elif command or submit_request.is_notebook(files[0]):
            if study.reason:
                remark(f"{phrases.title(study)} waits: {study.reason}")
            progress.announce_pauses(study)
            relay(GetLog(str(study.id), follow=True), sys.stderr if as_json else sys.stdout)
            progress.conclude(progress.follow(study.id, study.notes), as_json, output_shown=True)
        else:
            remark(f"Submitted {phrases.title(study)}.")
            progress.conclude(progress.follow(study.id, study.notes), as_json)


def _request(files: tuple[str, ...], command: list[str] | None, settings: dict[str, Any]) -> Submit:
    if command and not files:
        return submit_request.of_command(command, settings)
    if len(files) != 1 or command or submit_request.is_script(files[0]):
        raise Refusal(
            "Give one study file, or a command after two dashes:\n"
            "  hpctl submit study.yaml\n"
            "  hpctl submit -- python train.py"
        )
    return submit_request.of_file(files[0], settings)


def _show(dry_run: submit_request.DryRun, as_json: bool) -> None:
    print_notes(dry_run.notes)
    if as_json:
        print_json(dry_run)
        return
    say(f"{phrases.value(dry_run.name)} is ready to submit. Its trials would run commands like:")
    for sample in dry_run.samples:
        say(f"  {phrases.value(shlex.join(sample.command))}")
