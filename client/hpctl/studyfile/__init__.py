"""Reads a study, from YAML, TOML, JSON or a dict, into the spec that the daemon takes.

The readers are imported on first use, because submitting a plain command needs none of them.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from hpctl.studyfile.node import Place, Source
from hpctl.studyfile.python_values import read_python_value
from hpd.protocol.spec import StudySpec


class Loaded(Struct, frozen=True):
    spec: StudySpec
    notes: list[str]  # for the user, in the order of the file's lines


def load(path: Path) -> Loaded:
    """The study in the file at `path`. Raises `Refusal` for anything wrong with the file."""
    from hpctl.studyfile.document import read_document
    from hpctl.studyfile.study import read_study

    source = Source(_printable(str(path)))
    spec = read_study(read_document(path, source), _printable(path.stem))
    return Loaded(spec, sorted(source.notes, key=source.notes.__getitem__))


def load_mapping(keys: Mapping[str, Any]) -> Loaded:
    """The study in a dict. Its name is empty unless the dict gives one."""
    from hpctl.studyfile.study import read_study

    source = Source("study")
    return Loaded(read_study(read_python_value(keys, Place(source)), ""), list(source.notes))


def load_on_end(command: object) -> tuple[list[str], list[str]]:
    """The words of an `on_end` that is given as an option, and the notes on them."""
    from hpctl.studyfile.command import read_on_end

    source = Source("on_end")
    return read_on_end(read_python_value(command, Place(source))), list(source.notes)


def _printable(text: str) -> str:
    """A file's name may hold bytes that are not text."""
    return "".join(character if character.isprintable() else "?" for character in text)
