"""`hpctl ancestry` shows or saves the schedule that a PBT trial was trained on."""

import click

from hpctl import pbt_ancestry
from hpctl.export import csv_file
from hpctl.export.output_file import OutputFile
from hpctl.terminal import phrases
from hpctl.terminal.output import print_json, print_table, say, study_command
from hpd.protocol.units import counted


@study_command
@click.argument("trial", type=int, required=False)
@click.option("-o", "--output", metavar="FILE.csv", help="Write the schedule to this file.")
@click.option("-f", "--force", is_flag=True, help="Replace the file even if it is no schedule.")
def ancestry(study: str, trial: int | None, output: str | None, force: bool, as_json: bool) -> None:
    """Show the trials that a PBT trial descends from.

    Their steps and parameters are its schedule. The default is the best trial, or the leader so
    far while none has completed.

    \b
    Examples:
      hpctl ancestry spam
      hpctl ancestry spam 12 -o schedule.csv
    """
    remedy = "Give a name that ends in .csv, or use --json."
    target = None if output is None else OutputFile(output, [".csv"], remedy, force)
    view, stages = pbt_ancestry.trace(study, trial)
    if target:
        csv_file.write_schedule(stages, target)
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
