"""`hpctl schema` prints the JSON Schema of study files."""

import click

from hpctl.terminal.output import print_json


@click.command()
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
def schema() -> None:
    """Print the JSON Schema of study files, for editors.

    With it, an editor completes keys, explains them and marks mistakes. Point to it from a YAML
    file's first line, as `hpctl init` does:

    \b
      # yaml-language-server: $schema=.hpd-schema.json

    \b
    Examples:
      hpctl schema > .hpd-schema.json
    """
    from hpctl.studyfile.schema import study_schema

    print_json(study_schema())
