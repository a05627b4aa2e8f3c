"""Writes what follows from the keys' declarations but must stand in a file: docs and type hints.

In a page, the table after `<!-- keys -->` lists a study's keys, and the one after
`<!-- keys of pbt -->` those under `pbt`.
"""

import re
from pathlib import Path

from hpctl.studyfile.keys import default_text, fields_of
from hpctl.submission import options
from hpd.protocol.spec import StudySpec

ROOT = Path(options.__file__).parents[3]
#: These have a table of their own.
APART = ("early_terminate", "pbt")
PATH = "str | os.PathLike[str]"
HINTS = {
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "duration": "float | str",
    "command": f"{PATH} | Sequence[{PATH}]",
}


def rows(block, prefix=""):
    for name, field in fields_of(block).items():
        if field.syntax != "block" or name in APART:
            cells = f"`{prefix}{name}`", default_text(block, field), field.key.doc
            yield f"| {' | '.join(cells)} |\n".replace("  ", " ")
        if field.block and name not in APART:
            yield from rows(field.block, f"{prefix}{name}.")


def table(marker):
    block = fields_of(StudySpec)[marker[2]].block if marker[2] else StudySpec
    return f"{marker[1]}| key | default | meaning |\n| --- | --- | --- |\n{''.join(rows(block))}"


def hints(marker):
    return marker[1] + "".join(
        f"    {name}: {HINTS.get(field.syntax, 'str')} | None\n"
        for name, field in options.OPTIONS.items()
    )


def outdated():
    """Each file that is out of date, with its new text."""
    for path in [*ROOT.glob("docs/*.md"), Path(options.__file__)]:
        old = path.read_text()
        new = re.sub(r"(?m)(^<!-- keys(?: of (\w+))? -->\n)(?:\|.*\n)*", table, old)
        new = re.sub(r"(scripts/study-keys writes the rest\.\n)(?:    .*\n)*", hints, new)
        if new != old:
            yield path, new


if __name__ == "__main__":
    for path, text in outdated():
        path.write_text(text)
        print(f"Rewrote {path.relative_to(ROOT)}")
