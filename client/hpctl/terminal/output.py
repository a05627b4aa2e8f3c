"""Gives commands `--json`, and prints JSON and tables with control characters escaped."""

import sys
from collections.abc import Callable, Iterable, Sequence

import click
import msgspec

from hpd.protocol.terminal_text import lines, one_line

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")


def study_command(function: Callable[..., None]) -> click.Command:
    """Makes a subcommand that takes STUDY before its own arguments, and `--json` after them."""
    return json_option(click.command()(click.argument("study")(function)))


def in_jupyter_kernel() -> bool:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_shell is not None and getattr(get_shell(), "kernel", None) is not None


def print_json(value: object) -> None:
    import json

    plain = msgspec.to_builtins(value)
    try:  # The standard library escapes all but ASCII, so no control character reaches a terminal.
        text = json.dumps(plain, allow_nan=False)
    except ValueError:  # JSON has no NaN or infinity, so they become strings that `float` reads.
        text = json.dumps(json.loads(json.dumps(plain), parse_constant=str))
    try:  # msgspec indents several times faster than json.
        click.echo(msgspec.json.format(text, indent=2))
    except msgspec.DecodeError:  # It refuses a lone surrogate, as in a name that is not UTF-8.
        click.echo(json.dumps(json.loads(text), indent=2))


def print_result(value: object, as_json: bool, text: str, notes: Iterable[str] = ()) -> None:
    """Prints the value as JSON, or else the notes and the text."""
    if as_json:
        print_json(value)
    else:
        print_notes(notes)
        say(text)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        remark(f"note: {note}")


def say(text: str) -> None:
    click.echo(lines(text))


def remark(text: str) -> None:
    """Prints to stderr, for notes and progress that are not the command's result."""
    click.echo(lines(text), file=sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns that are empty throughout are left out."""
    body = [["" if cell is None else one_line(str(cell)) for cell in row] for row in rows]
    columns = [_padded(x) for x in zip(map(one_line, header), *body, strict=True) if any(x[1:])]
    click.echo("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)))


def print_fields(*fields: tuple[str, object]) -> None:
    shown = [(name, str(value)) for name, value in fields if value not in (None, "")]
    indent = max(len(name) for name, _ in shown) + 2
    for name, value in shown:
        say(name.ljust(indent) + value.replace("\n", "\n" + " " * indent))


def _padded(column: Sequence[str]) -> list[str]:
    width = max(map(_width, column))
    return [cell + " " * (width - _width(cell)) for cell in column]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
