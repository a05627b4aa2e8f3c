"""`hpctl init` drafts a study file from a script or a command."""

import contextlib
import json
import shlex
from pathlib import Path

import click

from hpctl.terminal.output import json_option, print_json, print_notes, say
from hpd.protocol.errors import Refusal

SCHEMA_FILE = ".hpd-schema.json"


@click.command()
@click.argument("words", nargs=-1, metavar="SCRIPT [-- ARGUMENT...] | -- COMMAND...")
@click.option("-m", "module", metavar="MODULE", help="Instead of a script, as in python -m.")
@click.option(
    "-o", "--output", default="study.yaml", metavar="FILE", help="Instead of study.yaml; - prints."
)
@json_option
def init(words: tuple[str, ...], module: str | None, output: str, as_json: bool) -> None:
    """Draft a study file from a script's options or config.

    Arguments after two dashes go to every trial, and are not searched. A Hydra script runs until
    its config is composed; any other is only read. No file is overwritten.

    \b
    Examples:
      hpctl init train.py
      hpctl init train.py -- --data messages.tsv --epochs 3
      hpctl init -m package.train -o wide.yaml
      hpctl init -- python sft.py --config sft.yaml
      hpctl init -- axolotl train sft.yaml
    """
    from hpctl.init.study_yaml import draft

    if output.lower().endswith((".py", ".json", ".toml")):
        raise Refusal(f"The draft is YAML. Give a name that ends in .yaml, not {output!r}.")
    if not words and not module:
        raise click.UsageError("Name a script, as in: hpctl init train.py")
    drafted = draft(["-m", module, *words] if module else list(words))
    if output != "-":
        _write(Path(output), drafted.text)
    print_notes(drafted.notes)
    if as_json:
        print_json({"file": None if output == "-" else output, "text": drafted.text})
    elif output == "-":
        say(drafted.text.rstrip())
    else:
        say(drafted.text)
        say(f"Wrote this to {output}. Check the metric and the ranges, then:")
        say(f"  hpctl submit {shlex.quote(output)} --wait")


def _write(path: Path, text: str) -> None:
    from hpctl.studyfile.schema import study_schema

    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(f"# yaml-language-server: $schema={SCHEMA_FILE}\n{text}")
    except FileExistsError:
        raise Refusal(f"{path} exists, and is left as it is. Name another file with -o.") from None
    except OSError as error:
        raise Refusal(f"Cannot write {path}: {error.strerror}. Name another with -o.") from None
    with contextlib.suppress(OSError), path.with_name(SCHEMA_FILE).open("x") as schema:
        json.dump(study_schema(), schema, indent=2)
