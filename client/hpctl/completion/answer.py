"""Answers a shell's Tab. The scripts beside this file ask with `hpctl __complete SHELL LINE`.

The answer is `files`, or `words` and then a line for each. Click's own scripts are not used, as
they put a name on the command line unquoted, where `$(...)` in it would run.
"""

import os
import re
import signal
import sys
from itertools import dropwhile

import click
from click.shell_completion import CompletionItem, ShellComplete

from hpctl.completion import quoting
from hpctl.completion.arguments import add_completions
from hpd.protocol.terminal_text import one_line

#: Seconds after which a Tab gives nothing, rather than hold up the shell for a stuck daemon.
_TIMEOUT = 2


def answer(cli: click.Group, shell: str, line: str, replaced: str = "") -> None:
    """`line` ends at the cursor. Bash replaces only its end, which may be less than a word."""
    signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
    signal.alarm(_TIMEOUT)
    *words, partial = quoting.split(line)[0]
    words = list(dropwhile(lambda word: "=" in word, words))  # Fish passes on `NAME=value`.
    items = _candidates(cli, words[1:], partial)
    if any(item.type != "plain" for item in items):
        lines = ["files"]
    elif shell == "bash":
        before, quote = quoting.split(line.removesuffix(replaced))
        lines = ["words", *(quoting.escape(x.value[len(before[-1]) :], quote) for x in items)]
    else:
        lines = ["words", *(_described(item, shell) for item in items)]
    sys.stdout.buffer.write(os.fsencode("\n".join(lines) + "\n"))


def _candidates(cli: click.Group, words: list[str], partial: str) -> list[CompletionItem]:
    if "--" in words and words[0] in ("submit", "init"):
        return [CompletionItem(partial, "file")]
    if words and (command := cli.get_command(click.Context(cli, resilient_parsing=True), words[0])):
        add_completions(command)
    items = ShellComplete(cli, {}, "hpctl", "").get_completions(words, partial)
    option = found[0] if (found := re.match(r"-[\w-]+=", partial)) else ""
    return [CompletionItem(option + x.value, x.type, x.help) for x in items]


def _described(item: CompletionItem, shell: str) -> str:
    about = one_line(item.help or "")
    if shell == "fish":
        return f"{item.value}\t{about}"
    return re.sub(r"[\\:]", r"\\\g<0>", item.value) + (about and f":{about}")
