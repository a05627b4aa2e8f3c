"""`hpctl ls`."""

import time

import click

from hpctl.terminal.output import json_option, print_json, print_table, say
from hpd.protocol.connection import collect
from hpd.protocol.messages import ListStudies, Studies


@click.command()
@json_option
def ls(as_json: bool) -> None:
    """List the studies.

    \b
    Examples:
      hpctl ls
      hpctl ls --json | jq -r '.[].name'
    """
    studies = [study for page in collect(ListStudies(), Studies) for study in page.studies]
    if as_json:
        print_json(studies)
    elif not studies:
        say("No studies yet. Draft one with `hpctl init train.py`, then: hpctl submit study.yaml")
    else:
        from hpctl.terminal import phrases

        print_table(
            ["ID", "NAME", "STATE", "TRIALS", "SUBMITTED", "BEST", "REASON"],
            (
                [
                    study.id,
                    study.name,
                    study.state,
                    phrases.progress(study),
                    time.strftime("%b %d %H:%M", time.localtime(study.submitted)),
                    phrases.best(study),
                    phrases.first_line(study.reason, 60),
                ]
                for study in studies
            ),
        )
