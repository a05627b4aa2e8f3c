"""Takes out of a command what would pass a parameter that one trial does not have."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hpd.protocol.command import macros_in
from hpd.protocol.dependencies import flatten
from hpd.protocol.spec import Parameter, StudySpec

_OPTION = r"--?[A-Za-z][\w.-]*"
_KEY = r"[+~]*\w[\w.@-]*="


def without_absent(spec: StudySpec, params: Mapping[str, Any]) -> list[str]:
    """The study's command, with its macros still to be filled."""
    present = flatten(spec.parameters, params)
    owners = {name: _owners(name, spec.parameters) for name in macros_in(spec.command)}
    absent = [name for name, x in owners.items() if x and present.keys().isdisjoint(x)]
    if not absent:
        return spec.command
    macro = rf"(?<!\$)\$\{{(?:{'|'.join(map(re.escape, absent))})\}}"
    # No word holds a NUL. Within one, as in the script of `bash -c`, spaces part the arguments.
    line = _drop("\0".join(spec.command), macro, r"\0", r"\0|\Z")
    line = _drop(line, rf"""(?:{macro}|"{macro}"|'{macro}')""", r"[ \t]+", r"[\0\s;|&)]|\Z")
    return re.sub(macro, "", line).split("\0")  # what is left is part of a name, as in runs/${lr}


def _owners(macro: str, parameters: Sequence[Parameter]) -> list[str]:
    """The parameter of that name, the members of that group, or the one that has it as a key."""
    named = (x for x in parameters if macro in (".".join(x.path[:n]) for n in _depths(x)))
    return [x.name for x in named] or [x.name for x in parameters if macro.startswith(f"{x.name}.")]


def _depths(parameter: Parameter) -> range:
    return range(1, len(parameter.path) + 1)


def _drop(line: str, value: str, gap: str, end: str) -> str:
    forms = (
        rf"{_OPTION}(?:{gap}{value}(?={end}))+",  # --momentum ${momentum}
        rf"{_OPTION}(?:{gap}{_KEY}{value})+(?!{gap}(?:{_KEY}|\$\{{args))",  # --set m=${momentum}
        rf"(?:{_OPTION}=|{_KEY}|-[A-Za-z])?{value}",
    )
    return re.sub(rf"(?<![ \t]){gap}(?:{'|'.join(forms)})(?={end})", "", line)
