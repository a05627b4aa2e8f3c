"""`hpctl ancestry`."""

import click

from hpctl import lineage, phrases
from hpctl.output import json_option, print_json, print_table, say
from hpd.protocol.errors import Refusal
from hpd.protocol.units import counted


@click.command()
@click.argument("study")
@click.argument("trial", type=int, required=False)
@click.option("-o", "--output", metavar="FILE.csv", help="Write the schedule to this file.")
@json_option
def ancestry(study: str, trial: int | None, output: str | None, as_json: bool) -> None:
    """Show the trials that a PBT trial descends from.

    Their steps and parameters are its schedule. The default is the best trial, or the leader so
    far while none has completed.
    """
    if output is not None and not output.lower().endswith(".csv"):
        raise Refusal(
            f"-o writes CSV. Give a name that ends in .csv, not {output!r}, or use --json."
        )
    view, stages = lineage.trace(study, trial)
    if output:
        _write(stages, output)
    which = f"trial {stages[-1].trial} of {phrases.title(view)}"
    if trial is None:
        which += ", the best" if view.best else ", the leader so far"
    if as_json:
        print_json(stages)
    elif output:
        say(f"Wrote {counted(len(stages), 'row')} to {output}: the schedule of {which}.")
    else:
        say(f"The schedule of {which}:")
        print_table(
            ["TRIAL", "MEMBER", "FROM STEP", "TO STEP", "PARAMS"],
            ([x.trial, x.member, x.from_step, x.to_step, phrases.pairs(x.params)] for x in stages),
        )


def _write(stages: list[lineage.Stage], path: str) -> None:
    try:
        with open(path, "w", encoding="utf-8", newline="") as file:
            lineage.write_csv(stages, file)
    except OSError as error:
        raise Refusal(f"Cannot write {path}: {error.strerror}. Name another file.") from None
