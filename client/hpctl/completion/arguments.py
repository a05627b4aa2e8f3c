"""Completes studies, trials and files. It goes by an argument's name, so any command has it."""

from collections import Counter

import click
from click.shell_completion import CompletionItem

from hpctl import queries
from hpctl.terminal import phrases
from hpd.protocol.errors import HpdError

_FILE_ARGUMENTS = ("files", "script", "output")


def add_completions(command: click.Command) -> None:
    for parameter in command.params:
        if parameter.name in ("study", "trial"):
            parameter.type = _FromDaemon(parameter.name)
        elif parameter.name in _FILE_ARGUMENTS:
            parameter.type = click.Path()


class _FromDaemon(click.types.StringParamType):
    def __init__(self, name: str) -> None:
        self.name = name

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        try:
            found = _studies(incomplete) if self.name == "study" else _trials(ctx.params["study"])
        except HpdError:
            return []
        return [CompletionItem(x, help=found[x]) for x in found if x.startswith(incomplete)]


def _studies(typed: str) -> dict[str, str]:
    """Names with descriptions, newest first. A study whose name can't be typed goes by its id."""
    studies = queries.studies()
    ids = {str(study.id) for study in studies}
    counts = Counter(study.name for study in studies)
    found: dict[str, str] = {}
    for study in reversed(studies):
        name = study.name
        is_usable = name.isprintable() and not name.startswith("-") and name not in ids
        if is_usable and name.startswith(typed) and name not in found:
            # Of several studies with one name, only the daemon knows which the name means.
            meant = queries.study(name) if counts[name] > 1 else study
            found[name] = f"{phrases.title(meant)}, {meant.state}"
        if typed.isdigit() or not is_usable:
            found[str(study.id)] = f"{phrases.title(study)}, {study.state}"
    return found


def _trials(study: str) -> dict[str, str]:
    return {str(trial.number): trial.state for trial in queries.trials(study)}
