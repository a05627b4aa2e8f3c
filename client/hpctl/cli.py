"""The `hpctl` command. Each subcommand's module loads only when it is used, for a quick start."""

import importlib
import io
import os
import signal
import sys

import click

import hpd
from hpd.protocol.errors import HpdError
from hpd.protocol.text import lines

COMMANDS = (
    *("init", "submit", "top", "ls", "status", "trials", "best", "ancestry", "logs", "why", "gpus"),
    *("wait", "pause", "resume", "priority", "cancel", "retry", "extend", "rm", "report", "export"),
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        found: click.Command = getattr(
            importlib.import_module(f"hpctl.commands.{cmd_name}"), cmd_name
        )
        return found

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except HpdError as error:
            click.echo(f"hpctl: {lines(str(error))}", err=True)
            sys.exit(error.exit_status)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except BrokenPipeError:  # as with `| head`
            os._exit(128 + signal.SIGPIPE)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(hpd.__version__, prog_name="hpctl")
def cli() -> None:
    """Submit and follow hyperparameter searches. Start the daemon first, with `hpd start`.

    STUDY is an id, or a name, which means the newest study that has it.

    Exit status: 0 done, 1 the awaited study failed or was cancelled, 2 refused, 3 no daemon.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    cli(prog_name="hpctl")
