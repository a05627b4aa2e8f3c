"""Takes a copy of a study's code, and sees whether what could not be copied has changed.

hpd.trial.frozen.snapshot describes the copy. Beside it, `watched` has a fingerprint for each file
that trials read as it is.
"""

import functools
import hashlib
import marshal
import os
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

from msgspec import msgpack

import hpd
from hpd.launch import gathering, surroundings
from hpd.launch.gathering import Gathering, read_small
from hpd.launch.mentions import Mentions
from hpd.launch.notebooks import Notebook
from hpd.launch.surroundings import Interpreter
from hpd.protocol.code import Code, Origin
from hpd.protocol.errors import Refusal
from hpd.protocol.spec import StudySpec, Submitter
from hpd.trial import durable

MOST_WATCHED = 100
#: A larger file is known by its size and time, as it would be read on the event loop.
_LARGEST_HASHED = 2**18
#: The last that needs no care for which objects are shared, and so gives equal data equal bytes.
_MARSHAL_VERSION = 2

Cells = dict[str, dict[str, str]]


def freeze(spec: StudySpec, submitter: Submitter) -> Code | None:
    """Blocks. Raises Refusal."""
    if any("\0" in word for word in spec.command):
        return None  # it can't be run, as its first attempt will say
    cwd = os.path.realpath(submitter.cwd)
    named = Mentions(spec, submitter)
    notes = []
    python = named.interpreter and surroundings.ask_interpreter(named.interpreter, cwd, named.env)
    if not python:
        python = Interpreter()
        if named.interpreter and (named.scripts or named.modules or named.notebooks):
            notes.append(
                f"Editable installs are not frozen, as {named.interpreter} did not say in time "
                "where it imports from."
            )
    cells: Cells = {}
    for path, name in named.notebooks.items():
        if named.hides_hook:
            raise Refusal(
                f"{name} can run only if Python loads hpd's start-up hook. "
                "Leave out -I, -E and -S, and add to PYTHONPATH rather than replace it."
            )
        is_known = python.version <= sys.version_info[:2]
        notebook = Notebook(path, name, python.has("IPython"), is_known)
        cells[path] = notebook.cells
        notes += notebook.notes

    found, skimmed = _gather(cwd, named, python, cells)
    if generated := sorted(named.generated & found.files.keys()):
        found.files = {x: source for x, source in found.files.items() if x not in generated}
        notes.append(f"The command seems to write {_some(generated)}, so that is not frozen.")
    unhooked = [x for x in found.reached if x in found.files] if named.hides_hook else []
    watched = list(dict.fromkeys([*named.others, *unhooked, *found.uncopied]))
    notes += _shortfalls(found, skimmed, bool(unhooked), watched[MOST_WATCHED:])

    parts = _lay_out(found, cells, python)
    prints = {path: _fingerprint(path) for path in watched[:MOST_WATCHED]}
    packed = msgpack.encode(parts | {"watched": marshal.dumps(prints, _MARSHAL_VERSION)})
    first = [*cells, *named.scripts]
    is_own = first and surroundings.ancestor_with(os.path.dirname(first[0]), ".git")
    folder = os.path.dirname(first[0]) if is_own else cwd
    commit, dirty = surroundings.git_state(folder, found.reached, named.env)
    origin = Origin(hashlib.sha256(packed).hexdigest()[:16], commit, dirty)
    return Code(origin, zlib.compress(packed, 1), [_printable(note) for note in notes])


def provide(place: str, fetch: Callable[[], bytes]) -> None:
    if not os.path.exists(place):
        unpack(fetch(), place)


def unpack(archive: bytes, place: str) -> None:
    """Makes `place`, whole or not at all."""
    parent = os.path.dirname(place)
    os.makedirs(parent, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".code-") as scratch:
        root = Path(scratch, "new")
        for name in ("bytecode", "written"):
            (root / name).mkdir(parents=True)
        for name, content in msgpack.decode(zlib.decompress(archive)).items():
            (root / name).write_bytes(content)
            durable.sync(str(root / name))
        durable.sync(str(root))
        try:
            root.rename(place)  # if a power cut undoes this, it is made again
        except OSError:
            if not os.path.isdir(place):  # else another node that shares the disk was quicker
                raise


def watched(place: str) -> dict[str, str]:
    with open(f"{place}/watched", "rb") as file:
        prints: dict[str, str] = marshal.loads(file.read())
    return prints


def changed(place: str, by_time: bool) -> list[str]:
    """Files that an attempt would now read as they are, and that differ from those at submit.
    Times say nothing of a copy on another machine."""
    parts = 2 if by_time else 1
    return [
        _printable(path)
        for path, before in watched(place).items()
        if _fingerprint(path).split(" ", 1)[:parts] != before.split(" ", 1)[:parts]
    ]


def _gather(
    cwd: str, named: Mentions, python: Interpreter, cells: Cells
) -> tuple[Gathering, list[str]]:
    """Also gives the folders that are too general to be searched below their top."""
    scripts = [*cells, *named.scripts]
    homes = [os.path.dirname(os.path.realpath(path)) for path in scripts]
    given = [os.path.join(cwd, x) for x in named.env.get("PYTHONPATH", "").split(":") if x]
    # A console script's folder is its environment's `bin`.
    near = [x for x in homes if not os.path.exists(f"{x}/python3")] + [cwd, *named.folders]
    ours = os.path.realpath(os.path.dirname(hpd.__path__[0]))
    installed = [x for x in python.own_folders() if not _holds_hpd(x, ours)]
    editable = [x for name, x in python.editable.items() if name not in ("hpd", "hpctl")]
    search = [*near, *(x for x in given if not _holds_hpd(x, ours)), *installed]
    search = [os.path.realpath(folder) for folder in search]

    found = Gathering(cwd, [*search, *map(os.path.dirname, editable)])
    for path, codes in cells.items():
        found.add(path, "".join(codes.values()).encode())
    modules = [x if x.endswith(".py") else f"{x}.py" for x in editable]
    found.follow(scripts + modules, named.modules)

    markers = (".git", "pyproject.toml", "setup.py")
    projects = [surroundings.ancestor_with(folder, *markers) for folder in near]
    packages = [os.path.dirname(x) for x in found.reached if x.endswith("/__init__.py")]
    editable = [os.path.dirname(x) if x.endswith("/__init__.py") else x for x in editable]
    general = {"/", "/home", "/tmp", os.path.realpath(named.env.get("HOME", "/"))}
    roots = [*packages, *search, *editable, *(x for x in projects if x and x not in general)]
    for root in dict.fromkeys(roots):
        found.sweep(root, deep=root not in general)
    return found, sorted(general.intersection(search)) if found.reached else []


def _holds_hpd(folder: str, ours: str) -> bool:
    """This program's own editable install, or the copy of it that trials import."""
    is_copy = os.path.exists(f"{folder}/hpd/trial/frozen/snapshot.py")
    return is_copy or os.path.realpath(folder) == f"{ours}/client"


def _shortfalls(
    found: Gathering, skimmed: list[str], is_unhooked: bool, unwatched: list[str]
) -> list[str]:
    notes = []
    if skimmed:
        notes.append(
            f"Below the top of {skimmed[0]}, only what the script's `import` lines name is frozen. "
            "Give the project a folder of its own to freeze all of it."
        )
    if left := list(dict.fromkeys(found.left)):
        notes.append(
            f"Not all code is frozen: {_some(left)} lay beyond the limits of "
            f"{gathering.MOST_FILES:,} files, {gathering.MOST_BYTES >> 20} MiB "
            f"({gathering.LARGEST_FILE >> 20} MiB a file), {gathering.MOST_ENTRIES:,} names and "
            f"{gathering.MOST_SECONDS:g} s. What the script's `import` lines name was taken first."
        )
    if is_unhooked:
        notes.append(
            "The code is not frozen for a Python that is started with -I, -E or -S, or with its "
            "PYTHONPATH replaced. `hpctl trials` marks trials that start after a change."
        )
    if unwatched:
        notes.append(
            f"Only {MOST_WATCHED} files that can't be frozen are watched, so a change to "
            f"{_some(unwatched)} would not be noticed."
        )
    return notes


def _some(paths: list[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1:,} more" if paths[1:] else "")


def _lay_out(found: Gathering, cells: Cells, python: Interpreter) -> dict[str, bytes]:
    files = found.files | {
        path + suffix: code.encode() for path in cells for suffix, code in cells[path].items()
    }
    folders: dict[str, dict[str, tuple[int, int]]] = {}
    homes, lengths, sources = {}, {}, bytearray()
    for path, source in sorted(files.items()):
        folder, name = os.path.split(path)
        folders.setdefault(folder, {})[name] = (len(sources), len(source))
        while (folder := os.path.dirname(folder)) not in folders:
            folders[folder] = {}
        if os.path.islink(path):
            homes[len(sources)] = os.path.dirname(os.path.realpath(path))
        if path in cells:
            lengths[len(sources)] = [(x, code.count("\n")) for x, code in cells[path].items()]
        sources += source + b"\n"  # so that an empty file has an offset of its own
    editable = {
        name: path.removesuffix(".py").removesuffix("/__init__")
        for name, path in python.editable.items()
    }
    listed = [x for x in python.own_folders() if os.path.realpath(x) in folders]
    index = {
        "folders": folders,
        "homes": homes,
        "cells": lengths,
        "editable": editable,
        "listed": listed,
    }
    return {"index": marshal.dumps(index, _MARSHAL_VERSION), "sources": bytes(sources)}


def _fingerprint(path: str) -> str:
    """By content where that is cheap, so that saving a file unchanged flags nothing."""
    try:
        status = os.stat(path)
    except OSError:
        return "missing"
    if stat.S_ISDIR(status.st_mode):
        return os.path.realpath(path)
    digest = _digest(path, status.st_ino, status.st_ctime_ns, status.st_size)
    return digest or f"{status.st_size} {status.st_mtime_ns}"


@functools.lru_cache(maxsize=4096)
def _digest(path: str, *version: int) -> str | None:
    content = read_small(path, _LARGEST_HASHED)
    return None if content is None else hashlib.sha256(content).hexdigest()


def _printable(text: str) -> str:
    """A path need not be UTF-8, and a message must be."""
    return os.fsencode(text).decode(errors="replace")
