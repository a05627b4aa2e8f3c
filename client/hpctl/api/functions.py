"""The Python client's top-level functions, which submit studies and look them up."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, Unpack

from hpctl import queries
from hpctl.api.results import Card, recast
from hpctl.api.study import Study
from hpctl.submission import submit_request
from hpctl.submission.options import Options, read_options
from hpctl.submission.submit_request import DryRun
from hpctl.terminal.output import print_notes
from hpd.protocol.errors import Refusal
from hpd.protocol.messages import Submit

_Path: TypeAlias = str | os.PathLike[str]
_Work: TypeAlias = _Path | Mapping[str, Any] | Sequence[_Path | float]


def submit(work: _Work, /, **options: Unpack[Options]) -> Study:
    """Queues a study file, a dict with a study file's keys, or a command as a list of words.

    Trials run in the current directory, with the current environment. Notes go to stderr.

    The options are those of `hpctl submit`, and overrule the file or dict: name, gpus, ranks,
    gpu_memory, cpus, memory, max_concurrent, priority, timeout, stall_timeout, warm_start,
    intercept and on_end.
    """
    view = queries.change(_request(work, options))
    print_notes(view.notes)
    return Study(view.id, view.name, _notes_shown=view.notes)


def dry_run(work: _Work, /, **options: Unpack[Options]) -> DryRun:
    """Checks what `submit` would queue, and gives sample commands. It needs no daemon."""
    return submit_request.rehearse(_request(work, options))


def study(id_or_name: int | str, /) -> Study:
    """A name means the newest study that has it, of the project that you are in if any does."""
    view = queries.study(id_or_name)
    found_by = None if str(id_or_name) == str(view.id) else str(id_or_name)
    return Study(view.id, view.name, _found_by=found_by)


def studies() -> list[Study]:
    """All studies, oldest first."""
    return [Study(view.id, view.name) for view in queries.studies()]


def gpus() -> list[Card]:
    """The pool's cards, and who holds them."""
    return [recast(card, Card) for card in queries.pool().cards]


def _request(work: _Work, options: Options) -> Submit:
    settings = read_options(options)
    if isinstance(work, Mapping):
        return submit_request.of_mapping(work, settings)
    if isinstance(work, str | os.PathLike):
        path = os.fsdecode(work)
        if submit_request.is_script(path) or _looks_like_a_command_line(path):
            raise Refusal(
                f"{path!r} is not a study file. Give a command as a list of words: "
                'hpctl.submit(["python", "train.py"])'
            )
        return submit_request.of_file(path, settings)
    if isinstance(work, Sequence) and work and not isinstance(work, bytes | bytearray):
        return submit_request.of_command([_word(item) for item in work], settings)
    raise Refusal(
        f"Cannot submit {work!r:.80}. Give a study file's path, a dict with its keys, "
        "or a command as a list of words."
    )


def _looks_like_a_command_line(text: str) -> bool:
    has_file_suffix = text.endswith((".yaml", ".yml", ".toml", ".json", ".ipynb"))
    may_be_a_file = os.path.exists(text) or (has_file_suffix and not text.startswith("python"))
    return " " in text and not may_be_a_file


def _word(item: object) -> str:
    if not isinstance(item, str | os.PathLike | int | float):
        raise Refusal(f"{item!r:.80} cannot be a word of a command. Give text, a path or a number.")
    word = os.fsdecode(item) if isinstance(item, os.PathLike) else str(item)
    if "\0" in word:
        raise Refusal(f"{word!r:.80} holds a NUL, which no program can be passed. Remove it.")
    return word
