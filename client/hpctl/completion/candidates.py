"""Answers a shell's Tab. The scripts beside this file ask with `hpctl __complete SHELL LINE`.

The answer is `files`, or `words` and then a line for each. Click's own scripts are not used, as
they put a name on the command line unquoted, where `$(...)` in it would run.
"""

import os
import re
import shlex
import signal
import sys
from collections import Counter
from itertools import dropwhile

import click
from click.shell_completion import CompletionItem, ShellComplete

from hpctl import queries
from hpctl.terminal import phrases
from hpd.protocol.errors import HpdError
from hpd.protocol.terminal_text import one_line

#: Seconds after which a Tab gives nothing, rather than hold up the shell for a stuck daemon.
_TIMEOUT = 2
_FILE_ARGUMENTS = ("files", "script", "output")


def answer(cli: click.Group, shell: str, line: str, replaced: str = "") -> None:
    """`line` ends at the cursor. Bash replaces only its end, which may be less than a word."""
    signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
    signal.alarm(_TIMEOUT)
    *words, partial = _split(line)[0]
    words = list(dropwhile(lambda word: "=" in word, words))  # Fish passes on `NAME=value`.
    items = _candidates(cli, words[1:], partial)
    if any(item.type != "plain" for item in items):
        lines = ["files"]
    elif shell == "bash":
        before, quote = _split(line.removesuffix(replaced))
        lines = ["words", *(_escape(x.value[len(before[-1]) :], quote) for x in items)]
    else:
        lines = ["words", *(_described(item, shell) for item in items)]
    sys.stdout.buffer.write(os.fsencode("\n".join(lines) + "\n"))


def _candidates(cli: click.Group, words: list[str], partial: str) -> list[CompletionItem]:
    if "--" in words and words[0] in ("submit", "init"):
        return [CompletionItem(partial, "file")]
    if words and (command := cli.get_command(click.Context(cli, resilient_parsing=True), words[0])):
        _add_completions(command)
    items = ShellComplete(cli, {}, "hpctl", "").get_completions(words, partial)
    option = found[0] if (found := re.match(r"-[\w-]+=", partial)) else ""
    return [CompletionItem(option + x.value, x.type, x.help) for x in items]


def _add_completions(command: click.Command) -> None:
    """Completes studies, trials and files by an argument's name, so any command has it."""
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


def _split(line: str) -> tuple[list[str], str]:
    """The line's words, the last unfinished and perhaps empty, and the quote that is open."""
    for quote in ("", "'", '"'):
        try:
            # The letter joins the last word, or starts one after a space.
            *words, last = shlex.split(f"{line}x{quote}")
        except ValueError:
            continue
        return [*words, last[:-1]], quote
    return [""], ""


def _escape(text: str, quote: str) -> str:
    """What to type inside `quote`, so that bash reads `text`."""
    if quote == "'":
        escaped = text.replace("'", r"'\''")
    elif quote == '"':
        escaped = re.sub(r'[$`"\\]', r"\\\g<0>", text).replace("!", r'"\!"')
    else:
        return re.sub(r"[^\w./+,%:=@\x80-\U0010ffff-]", r"\\\g<0>", text)
    # Readline closes the quote, unless the word already seems to end with one.
    return escaped + quote if escaped.endswith(quote) else escaped


def _described(item: CompletionItem, shell: str) -> str:
    about = one_line(item.help or "")
    if shell == "fish":
        return f"{item.value}\t{about}"
    return re.sub(r"[\\:]", r"\\\g<0>", item.value) + (about and f":{about}")
