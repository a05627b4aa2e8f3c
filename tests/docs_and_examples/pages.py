"""Reads the manual's pages: their code blocks, and the command lines in them."""

import re
import shlex

from tests.support.bench import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


def text(page):
    return (ROOT / page).read_text()


def prose(page):
    return _BLOCK.sub("", text(page))


def blocks(page, *languages):
    return [(kind, code) for kind, code in _BLOCK.findall(text(page)) if kind in languages]


def spans(page):
    """What stands between backticks."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def our_commands(script):
    """The words of each `hpd` or `hpctl` command in a piece of shell."""
    found = re.findall(r"(?m)(?:^|[(&|=] *|=\S+ |bin/)((?:hpctl|hpd) .*)", script)
    for line in found:
        rest = r"""(?:'[^']*'|"[^"]*"|[^'"#&|>)])*"""
        first = re.match(rest, line)[0]
        yield shlex.split(first)
        yield from our_commands(line[len(first) :].partition("#")[0])
