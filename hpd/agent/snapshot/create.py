"""Takes a copy of a study's code: Python files, shell scripts and small configuration files.

hpd.trial.snapshot.reader describes the copy. Beside it, `watched` lists what the command names and
trials get as it is, for hpd.agent.input_changes.
"""

import glob
import hashlib
import json
import marshal
import os
import re
import sys
import tempfile
import zlib
from pathlib import Path

from msgspec import msgpack
from msgspec.structs import replace

import hpd
from hpd.agent import input_changes
from hpd.agent.snapshot import source_files
from hpd.agent.snapshot.command_files import SCRIPT, Mentions
from hpd.agent.snapshot.interpreter_probe import Interpreter, ancestor_with, git_state
from hpd.agent.snapshot.notebooks import Notebook
from hpd.agent.snapshot.shell_scripts import ShellScripts
from hpd.agent.snapshot.source_files import CONFIG, SourceFiles, located
from hpd.protocol.errors import Refusal
from hpd.protocol.python_command import is_python
from hpd.protocol.snapshot import Code, Origin
from hpd.protocol.spec import StudySpec, Submitter
from hpd.trial import fsync
from hpd.trial.snapshot.input_ledger import Reader, is_scratch, is_system, may_hold_data, printable
from hpd.trial.snapshot.reader import Snapshot

_PROJECT_MARKERS = (".git", "pyproject.toml", "setup.py")
#: Later versions record which objects are shared, and so may give equal data different bytes.
_MARSHAL_VERSION = 2

Cells = dict[str, dict[str, str]]


def freeze(spec: StudySpec, submitter: Submitter) -> Code | None:
    """Blocks. Raises Refusal."""
    if any("\0" in word for word in spec.command):
        return None  # it can't be run, as its first attempt will say
    cwd = os.path.realpath(submitter.cwd)
    named = Mentions(spec, submitter)
    shell = _freeze_scripts(named, cwd)
    named.hides_hook |= not named.sets_pythonpath <= shell.files.keys()
    notes = []
    python = named.runners_python
    if named.interpreter and not named.runner:
        python = Interpreter.ask(named.interpreter, cwd, named.env)
    if not python:
        python = Interpreter()
        asked = named.program if named.runner else named.interpreter
        if asked and (named.scripts or named.modules or named.notebooks):
            notes.append(
                f"Editable installs are not frozen, as {asked} did not say where it imports from."
            )
    cells: Cells = {}
    for path, name in named.notebooks.items():
        if named.hides_hook:
            raise Refusal(
                f"{name} can run only if Python loads hpd's start-up hook. "
                "Leave out -I, -E and -S, and add to PYTHONPATH rather than replace it."
            )
        knows_syntax = python.version <= sys.version_info[:2]
        notebook = Notebook(path, name, python.has("IPython"), knows_syntax)
        cells[path] = notebook.cells
        notes += notebook.notes

    found, shallow = _collect(cwd, named, python, cells)
    if generated := sorted(named.generated & found.files.keys()):
        notes.append(f"The command seems to write {_some(generated)}, so that is not frozen.")
    for files in (found.files, found.configs):
        for path in named.generated:
            files.pop(path, None)
    notes += _notes_on_limits(found, shallow, named.hides_hook and bool(found.reached))
    if spec.config:  # each trial's copy is made from this, whatever the limits have left out
        from hpd.protocol.config_file import ConfigFile  # it loads yaml

        path = located(os.path.join(cwd, spec.config.path))
        found.configs[path] = ConfigFile.read(path).content
        found.reached.append(path)

    watched = marshal.dumps(_to_watch(named, found, shell, cwd), _MARSHAL_VERSION)
    parts = _lay_out(found, cells, python, shell, cwd) | shell.parts()
    packed = msgpack.encode(parts | {"watched": watched})
    first = [*cells, *named.scripts]
    is_in_git = first and ancestor_with(os.path.dirname(first[0]), ".git")
    folder = os.path.dirname(first[0]) if is_in_git else cwd
    commit, dirty = git_state(folder, found.reached, named.env)
    origin = Origin(hashlib.sha256(packed).hexdigest()[:16], commit, dirty)
    return Code(origin, zlib.compress(packed, 1), list(map(printable, notes)))


def refreeze(spec: StudySpec, submitter: Submitter, archive: bytes, study: str) -> Code | None:
    """Takes a new copy for a retry of that study, or None if all is as in `archive`. Blocks."""
    code = freeze(spec, submitter)
    if code is None or code.archive == archive:
        return None
    (before, named), (now, _) = _contents(archive), _contents(code.archive)
    differing = {x for x in before.keys() | now.keys() if before.get(x) != now.get(x)}
    if named is None:
        differing &= before.keys()
    else:  # trials leave files that look like configuration, so of those only the used ones count
        has_record = glob.glob(f"{glob.escape(study)}/inputs/*")  # none from a node's own disk
        used = {*named, *(_recorded(study, "used") if has_record else before)}
        differing -= {x for x in differing - used if x.endswith(".py") or CONFIG.fullmatch(x)}
    return replace(code, is_mended=bool(differing - _recorded(study, "written")))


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
            fsync.sync(str(root / name))
        fsync.sync(str(root))
        try:
            root.rename(place)  # if a power cut undoes this, it is made again
        except OSError:
            if not os.path.isdir(place):  # else another node that shares the disk was quicker
                raise


def watched(place: str) -> list[str]:
    """The files that trials need, and that are not in the copy."""
    return [path for path, text in input_changes.watched(place).items() if text != "written"]


def edited_since(place: str) -> list[str]:
    """The files of that copy that trials have used, and that now differ from it. Blocks."""
    try:
        snapshot = Snapshot(place)
    except (OSError, EOFError, ValueError):
        return []
    study = os.path.dirname(place)
    files = filter(None, map(snapshot.find, sorted({*snapshot.reached, *_recorded(study, "used")})))
    edited = {x.path for x in files if not x.cells and not x.is_at(x.path)}
    edited |= {x for x, content in snapshot.notebooks.items() if _cells_of(x) != content}
    return list(map(printable, sorted(edited - _recorded(study, "written"))))


def _cells_of(path: str) -> str | None:
    """Digests only a notebook's code, as its outputs change whenever it is run."""
    try:
        cells = json.loads(Path(path).read_bytes())["cells"]
        code = [x["source"] for x in cells if x["cell_type"] == "code"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return hashlib.sha256(json.dumps(code).encode()).hexdigest()


def _recorded(study: str, name: str) -> set[str]:
    files = glob.glob(f"{glob.escape(study)}/inputs/*/{name}")
    return {path for file in files for path in Reader(file).news()}


def _contents(archive: bytes) -> tuple[dict[str, bytes | str], list[str] | None]:
    """Returns each frozen file and each watched file of code, by path. With them come the files
    that the command is seen to use, which the first release did not record."""
    parts = msgpack.decode(zlib.decompress(archive))
    index, watched = marshal.loads(parts["index"]), input_changes.decode_watched(parts["watched"])
    code = {x: y for x, y in watched.items() if y.startswith(("code ", input_changes.CHANGED))}
    return code | {
        os.path.join(folder, name): parts["sources"][offset : offset + size]
        for folder, names in index["folders"].items()
        for name, (offset, size) in names.items()
    }, [*index["reached"], *watched] if "reached" in index else None


def _freeze_scripts(named: Mentions, cwd: str) -> ShellScripts:
    """Freezes the project's scripts, and those that the command itself names, wherever they lie."""
    project = ancestor_with(cwd, *_PROJECT_MARKERS) or cwd
    given = {located(os.path.join(cwd, word)) for word in named.argv}
    homes = tuple(f"{x}/" for x in (project, *map(os.path.dirname, given & {*named.others})))
    own = [x for x in named.others if x.startswith(homes) and _is_input(x, cwd, named)]
    return ShellScripts(named.argv, own)


def _is_input(path: str, cwd: str, named: Mentions) -> bool:
    folder, name = os.path.split(path)
    return may_hold_data(folder, cwd) and not is_scratch(name) and path not in named.generated


def _to_watch(named: Mentions, found: SourceFiles, shell: ShellScripts, cwd: str) -> dict[str, str]:
    """What the command names and is not frozen for whoever reads it. Trials record the rest."""
    runs_python = bool(named.scripts or named.modules or named.notebooks or is_python(named.argv))
    is_hooked = runs_python and not named.hides_hook
    kinds = dict.fromkeys(found.uncopied, "needed" if is_hooked else "code")
    if named.hides_hook:
        kinds |= {path: "code" for path in found.reached if path in found.files}
    for path in [*named.others, *named.values, *found.called]:
        if path in shell.files or not _is_input(path, cwd, named):
            continue
        if SCRIPT.fullmatch(path) or (path in found.configs and not is_hooked):
            kinds[path] = "code"
        elif path not in found.configs or os.path.basename(path) in shell.handled:
            kinds[path] = "data"
    for path, kind in named.read_by_shell().items():
        if path not in shell.files and not path.endswith(".py") and _is_input(path, cwd, named):
            kinds[path] = "code" if CONFIG.fullmatch(path) else kind
    kinds |= dict.fromkeys(sorted(named.generated), "written")
    has_script = any(SCRIPT.fullmatch(x) and not x.endswith("sh") for x in named.others)
    programs = {x: "program" for x in named.pythons if x}
    if (program := named.program) and not named.runner:
        is_frozen = located(program) in (*shell.files, *found.files)
        if not is_frozen and (is_python([program]) or has_script or not is_system(program)):
            programs[program] = "program"
    for path in programs:
        is_on_path = not named.runner and named.which(os.path.basename(path)) == path
        if is_on_path and path not in named.argv:
            programs[path] = "command"
        kinds.pop(located(path), None)
    return {path: input_changes.entry(kind, path) for path, kind in (programs | kinds).items()}


def _collect(
    cwd: str, named: Mentions, python: Interpreter, cells: Cells
) -> tuple[SourceFiles, list[str]]:
    """Also returns the folders that are too general to be searched below their top."""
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

    found = SourceFiles(cwd, [*search, *map(os.path.dirname, editable)])
    for path, codes in cells.items():
        found.add(path, "".join(codes.values()).encode())
    modules = [x if x.endswith(".py") else f"{x}.py" for x in editable]
    found.follow_imports(scripts + modules, named.modules)
    for path in (*named.others, *named.values):
        if CONFIG.fullmatch(path) and _is_input(path, cwd, named):
            found.take_config(path)

    projects = [ancestor_with(folder, *_PROJECT_MARKERS) for folder in near]
    packages = [os.path.dirname(x) for x in found.reached if x.endswith("/__init__.py")]
    editable = [os.path.dirname(x) if x.endswith("/__init__.py") else x for x in editable]
    general = {"/", "/home", "/tmp", os.path.realpath(named.env.get("HOME", "/"))}
    roots = [*packages, *search, *editable, *(x for x in projects if x and x not in general)]
    for root in dict.fromkeys(roots):
        found.search(root, deep=root not in general)
    return found, sorted(general.intersection(search)) if found.reached else []


def _holds_hpd(folder: str, ours: str) -> bool:
    """Whether it is hpd's own editable install, or the copy of it that trials import."""
    is_copy = os.path.exists(f"{folder}/hpd/trial/__init__.py")
    return is_copy or os.path.realpath(folder) == f"{ours}/client"


def _notes_on_limits(found: SourceFiles, shallow: list[str], is_unhooked: bool) -> list[str]:
    notes = []
    if shallow:
        notes.append(
            f"Below the top of {shallow[0]}, only what the script's `import` lines name is frozen. "
            "Give the project a folder of its own to freeze all of it."
        )
    if left := list(dict.fromkeys(found.left_out)):
        notes.append(
            f"Not all code is frozen: {_some(left)} lay beyond the limits of "
            f"{source_files.MOST_FILES:,} files, {source_files.MOST_BYTES >> 20} MiB "
            f"({source_files.LARGEST_FILE >> 20} MiB a file), "
            f"{source_files.MOST_ENTRIES:,} names and {source_files.MOST_SECONDS:g} s. "
            "What the script's `import` lines name was taken first."
        )
    if is_unhooked:
        notes.append(
            "The code is not frozen for a Python that is started with -I, -E or -S, or without "
            "hpd's PYTHONPATH. An edit to the script or its imports pauses the study."
        )
    return notes


def _some(paths: list[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1:,} more" if paths[1:] else "")


def _lay_out(
    found: SourceFiles, cells: Cells, python: Interpreter, shell: ShellScripts, cwd: str
) -> dict[str, bytes]:
    files = found.configs | shell.files | found.files
    files |= {path + cell: code.encode() for path in cells for cell, code in cells[path].items()}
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
        "cwd": cwd,
        "numba": any(b"numba" in x and re.search(rb"cache\s*=", x) for x in found.files.values()),
        "roots": [x for x in found.roots if x in folders],
        "links": found.links,
        "reached": [*found.reached, *shell.files],
        "notebooks": {path: _cells_of(path) for path in cells},
        "handled": sorted(x for x in shell.handled if CONFIG.fullmatch(x)),
    }
    return {"index": marshal.dumps(index, _MARSHAL_VERSION), "sources": bytes(sources)}
