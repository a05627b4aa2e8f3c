"""`hpctl logs`."""

import sys

import click

from hpctl.output import json_option, print_json
from hpctl.relay import relay
from hpd.protocol.connection import answers
from hpd.protocol.messages import GetLog, Output


@click.command()
@click.argument("study")
@click.argument("trial", type=int, required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on until the trial ends.")
@click.option("--attempt", type=int, metavar="N", help="An earlier attempt, counted from 0.")
@json_option
def logs(study: str, trial: int | None, follow: bool, attempt: int | None, as_json: bool) -> None:
    """Show a trial's output, by default the latest trial's."""
    request = GetLog(study, trial, attempt, follow)
    if as_json:
        data = b"".join(output.data for output in answers(request, Output))
        print_json({"output": data.decode(errors="replace")})
    else:
        relay(request, sys.stdout)
