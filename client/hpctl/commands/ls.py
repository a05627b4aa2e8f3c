"""`hpctl ls` lists the studies."""

import time

import click

from hpctl import queries
from hpctl.terminal.output import json_option, print_json, print_table, say


@click.command()
@json_option
def ls(as_json: bool) -> None:
    """List the studies.

    \b
    Examples:
      hpctl ls
      hpctl ls --json | jq -r '.[].name'
    """
    studies = queries.studies()
    if as_json:
        print_json(studies)
    elif not studies:
        say("No studies yet. Draft one with `hpctl init train.py`, then: hpctl submit study.yaml")
    else:
        from hpctl.terminal import phrases

        rows = []
        for study in studies:
            submitted = time.strftime("%b %d %H:%M", time.localtime(study.submitted))
            row = [study.id, study.name, study.state, phrases.progress(study), submitted]
            rows.append([*row, phrases.best(study), phrases.first_line(study.reason, 60)])
        print_table(["ID", "NAME", "STATE", "TRIALS", "SUBMITTED", "BEST", "REASON"], rows)
