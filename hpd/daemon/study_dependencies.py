"""Finds what a study names in the folders of other studies, such as a checkpoint to start from."""

import contextlib
import os
import re
import zlib
from collections.abc import Iterable, Iterator

from hpd.model.study_record import Borrowed
from hpd.protocol.spec import Choice, Constant, StudySpec, Submitter

_BETWEEN_PATHS = re.compile(r"""[\s=,:;'"`()\[\]<>|&]+""")
#: The rest of a path, from its first part that has a macro, a variable or a wildcard.
_UNKNOWN_TAIL = re.compile(r"(?<![^/])[^/]*[$*?{%].*", re.DOTALL)
#: Variables that a study merely inherits, unless its command names them.
_INHERITED = re.compile(rb"OLDPWD|PYTHONPATH|WANDB_SWEEP_PARAM_PATH|HPD_(?!BEST_).*")


def find(root: str, spec: StudySpec, submitter: Submitter, archive: bytes) -> Borrowed | None:
    """Searches its command, parameters, directory, environment and frozen code. Blocks."""
    command = os.fsencode(" ".join(spec.command))
    variables = [
        value
        for name, value in submitter.env.items()
        if b"/" in value and (name in command or not _INHERITED.fullmatch(name))
    ]
    others = [submitter.cwd, *map(os.fsdecode, variables)]
    paths = named(root, spec, submitter.cwd) | _resolved(root, others, submitter.cwd)
    # Code may build a path on $HOME, so only the end of the root is looked for.
    ending = re.escape(os.fsencode("/".join(root.split("/")[-2:])))
    mention = re.compile(ending + rb"/(\d+(?:/[^\0-\x20'\"`,;:()\[\]]*)?)")
    for text in (command, zlib.decompress(archive) if archive else b""):
        mentioned = (x.decode(errors="replace") for x in mention.findall(text))
        paths |= {os.path.normpath(_UNKNOWN_TAIL.sub("", x)) for x in mentioned}
    return Borrowed(root, sorted(paths)) if paths else None


def named(root: str, spec: StudySpec, cwd: str) -> set[str]:
    """The paths below `root` in its command and parameters, also by way of links."""
    domains = [x.domain for x in spec.parameters if isinstance(x.domain, Choice | Constant)]
    listed = [x.values if isinstance(x, Choice) else x.value for x in domains]
    return _resolved(root, _texts([spec.command, listed, spec.pbt and spec.pbt.initial]), cwd)


def _resolved(root: str, texts: Iterable[str], cwd: str) -> set[str]:
    words = {
        _UNKNOWN_TAIL.sub("", word)
        for text in texts
        for word in (text, text.partition("=")[2], *_BETWEEN_PATHS.split(text))
    }
    found, inside = set(), re.compile(re.escape(os.path.realpath(root)) + r"/(\d+(/.*)?)")
    for word in filter(None, words):
        with contextlib.suppress(ValueError):
            path = os.path.join(cwd, os.path.expanduser(word))
            is_a_path = "/" in word or os.path.islink(path)
            if is_a_path and (below := inside.fullmatch(os.path.realpath(path))):
                found.add(below[1].encode(errors="replace").decode())
    return found


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
