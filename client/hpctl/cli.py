"""The `hpctl` command. Each subcommand's module loads only when it is used, for a quick start."""

import atexit
import gc
import importlib
import io
import os
import sys

import click

import hpd
from hpd.protocol.errors import HpdError
from hpd.protocol.terminal_text import lines

COMMANDS = (
    *("init", "submit", "top", "ls", "status", "trials", "best", "ancestry", "logs", "why", "gpus"),
    *("wait", "pause", "resume", "priority", "cancel", "retry", "extend", "rm", "report", "export"),
    *("schema", "completion"),
)
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE
_SYNONYMS = {
    "list": "ls",
    "ps": "ls",
    "run": "submit",
    "show": "status",
    "watch": "top",
    "stop": "cancel",
    "kill": "cancel",
    "remove": "rm",
    "delete": "rm",
    "help": "--help",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if not ctx.resilient_parsing:  # which it is during a shell's completion
                ctx.fail(f"There is no command {cmd_name!r}. {_suggestion(cmd_name)}".rstrip())
            return None
        module = importlib.import_module(f"hpctl.commands.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except HpdError as error:
            click.echo(f"hpctl: {lines(str(error))}", err=True)
            sys.exit(error.exit_status)
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)
        except BrokenPipeError:  # as with `| head`
            os._exit(_PIPE_CLOSED)


def _suggestion(typed: str) -> str:
    from difflib import get_close_matches

    if typed in ("start", "doctor", "service"):
        return f"Did you mean `hpd {typed}`?"
    meant = [_SYNONYMS[typed]] if typed in _SYNONYMS else get_close_matches(typed, COMMANDS, 1)
    return f"Did you mean `hpctl {meant[0]}`?" if meant else ""


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(hpd.__version__, prog_name="hpctl")
def cli() -> None:
    """Submit and follow hyperparameter searches. Start the daemon first, with `hpd start`.

    \b
    From a script to its best checkpoint:
      hpctl init train.py              # drafts study.yaml
      hpctl submit study.yaml --wait
      hpctl best train

    `hpctl COMMAND --help` has examples. STUDY is an id, or a name, which means the newest study
    that has it, of the project that you are in if any does.

    Exit status: 0 done, 1 the awaited study failed or was cancelled, 2 refused, 3 no daemon.
    """


def main() -> None:
    # Searching the imported modules for garbage, during the run and again at the exit, would take
    # up to a third of a command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] == ["__complete"]:
        from hpctl.completion.candidates import answer

        answer(cli, *sys.argv[2:])
    else:
        cli(prog_name="hpctl")
