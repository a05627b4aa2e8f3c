"""`hpctl logs` prints a trial's output."""

import sys

import click

from hpctl import queries
from hpctl.terminal.log_output import read, relay
from hpctl.terminal.output import print_json, study_command
from hpd.protocol.messages import GetLog


@study_command
@click.argument("trial", type=int, required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on until the trial ends.")
@click.option("--attempt", type=int, metavar="N", help="An earlier attempt, counted from 0.")
def logs(study: str, trial: int | None, follow: bool, attempt: int | None, as_json: bool) -> None:
    """Show a trial's output.

    With no TRIAL, it is the submitted command's own, or else the latest trial's.

    \b
    Examples:
      hpctl logs spam -f
      hpctl logs spam 7
      hpctl logs spam 7 --attempt 0    # before it was retried
    """
    request = GetLog(str(queries.study(study).id), trial, attempt, follow)
    if as_json:
        print_json({"output": b"".join(read(request)).decode(errors="replace")})
    else:
        relay(request, sys.stdout)
