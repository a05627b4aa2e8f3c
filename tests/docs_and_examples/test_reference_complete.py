"""What the docs and the help name exists, and what exists is in the docs."""

import functools
import inspect
import re
import textwrap
from pathlib import Path

import click
import pytest

from hpctl.cli import cli as hpctl
from hpctl.studyfile.schema import study_schema
from hpd.admin.cli import cli as hpd
from tests.docs_and_examples.pages import PAGES, blocks, our_commands, prose, spans, text
from tests.support.bench import ROOT

PROGRAMS = {"hpd": hpd, "hpctl": hpctl}
#: Other programs' options, which the code matches by a pattern.
FOREIGN = {"--num_nodes"}


def commands(command, path):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), (*path, name))


@functools.cache
def all_commands():
    return dict(found for name, cli in PROGRAMS.items() for found in commands(cli, (name,)))


def flags(command):
    return {"--help", *(x for p in command.params for x in p.opts + p.secondary_opts)}


def check(words, is_complete):
    """A command in a sentence may lack its arguments."""
    path = max((x for x in all_commands() if tuple(words[: len(x)]) == x), key=len)
    command, rest = all_commands()[path], words[len(path) :]
    if isinstance(command, click.Group):
        assert all(x.startswith("-") or x.isupper() for x in rest[:1]), words
    own = rest[: rest.index("--")] if "--" in rest else rest
    assert {x.partition("=")[0] for x in own if re.match(r"--?[a-z]", x)} <= flags(command), words
    if is_complete and not {"--help", "--version"} & set(own):
        command.make_context(path[-1], rest)


@functools.cache
def source():
    folders = ("hpd", "client", "benchmarks", "examples", "tests")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return "\n".join(path.read_text() for path in paths if path.name != Path(__file__).name)


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_commands_options_and_variables_exist(page):
    for _, script in blocks(page, "sh"):
        for words in our_commands(script):
            check(words, is_complete=True)
    ours = set().union(*map(flags, all_commands().values()))
    for span in spans(page):
        for words in our_commands(span.replace("\\|", "|")):
            check(words, is_complete=False)
        # Other programs' options are named where the code deals with them.
        if (flag := re.match(r"--[\w-]{2,}", span)) and flag[0] not in ours:
            is_known = flag[0] in FOREIGN or flag[0] in source()
            assert is_known, span
    assert [name for name in re.findall(r"HPD_[A-Z_]+", text(page)) if name not in source()] == []


@pytest.mark.parametrize(
    "mistake", ["hpctl stauts a", "hpctl ls --jsno", "hpd service add", "x && hpctl extend a"]
)
def test_a_mistake_in_a_page_would_be_noticed(mistake):
    (words,) = our_commands(mistake)
    with pytest.raises((AssertionError, click.UsageError)):
        check(words, is_complete=True)


def test_the_table_of_commands_is_correct_and_complete():
    rows = re.findall(r"(?m)^\| (`.*?) \|", text("docs/commands.md").partition("## Completion")[0])
    listed = set()
    for row in rows:
        words = row.replace("`", "").replace(",", "").split()
        if row.startswith("`  "):
            check([*max(listed)[1], *words], is_complete=False)
        else:
            words = words if words[0] == "hpd" else ["hpctl", *words]
            check(words, is_complete=False)
            listed.add((len(listed), tuple(words[:2])))
    assert {path for _, path in listed} | {("hpctl", "completion")} == {
        path for path in all_commands() if len(path) == 2
    }
    manual = "\n".join(map(text, PAGES))
    for path, command in all_commands().items():
        for option in command.params:
            if isinstance(option, click.Option) and not option.hidden:
                assert any(x in manual for x in option.opts), (path, option.opts)


def test_every_key_of_a_study_file_is_described():
    def keys(schema):
        for name, inner in schema.items() if isinstance(schema, dict) else enumerate(schema):
            if name == "properties":
                yield from inner.keys() - {"$schema"}
            if isinstance(inner, dict | list):
                yield from keys(inner)

    page = " ".join([*spans("docs/study-files.md"), *spans("docs/early-stopping.md")])
    assert [key for key in keys(study_schema()) if not re.search(rf"\b{key}\b", page)] == []


def test_each_help_has_examples_that_the_command_takes():
    for path, command in all_commands().items():
        lines = textwrap.indent(inspect.cleandoc(command.help), "|").replace("|  ", "")
        examples = list(our_commands(re.sub(r"(?m)^\|.*", "", lines)))
        for words in examples:
            check(words, is_complete=True)
        assert any(tuple(words[: len(path)]) == path for words in examples), path


def test_the_version_and_a_mistyped_command(bench):
    assert re.fullmatch(r"hpctl, version \d.*\n", bench.ctl("--version").stdout)
    assert "`hpctl status`" in bench.refusal("stauts")
    assert "`hpd start`" in bench.refusal("start")
