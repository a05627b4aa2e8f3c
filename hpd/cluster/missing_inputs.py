"""Finds what a study needs that the user has put on the daemon's machine, but not on a node."""

import glob
import os
import re
import time
from typing import NamedTuple

from hpd.agent.attempt_spec import Job
from hpd.agent.snapshot import create
from hpd.agent.snapshot.command_files import Mentions
from hpd.agent.snapshot.interpreter_probe import library_path, module_path
from hpd.protocol.wire_structs import Exit
from hpd.trial.forkserver import stamp

_QUOTED = re.compile(r"""['"`]([^'"`\n]{1,1000})['"`]""")
_WORD = re.compile(r"""[^\s'"`:,()]+""")
#: A missing name, as the shell, C programs and NumPy report it.
_SUBJECT = re.compile(r"(?:^|: )([^:\n]+?)(?:: No such|:? (?:command )?not found)", re.M)
_ABSENCE = re.compile(r"No such|FileNotFoundError|OSError|: (command )?not found")
_CAUSE = re.compile(r"^(.+)\n\n(?:The above exception was|During handling of the above)", re.M)
_MODULE = re.compile(r"No module named '?([A-Za-z_][\w.]*)")
_LIBRARY = re.compile(r"(?<!\S)([\w.+-]+\.so[\d.]*): cannot open shared object")
_TORCH_FOLDER = re.compile(r"Parent directory (.+) does not exist")
_FRAME = re.compile(r'^\s*File ".*", line \d+.*', re.M)
_MOST_PATHS = 50
#: Seconds after which a node is tried again, as what it lacked may have been put somewhere else.
_RETRY_AFTER = 600.0


def named_by_command(job: Job) -> tuple[list[bytes], list[bytes]]:
    """Returns the program and files that the command names, and the folders that a node may make
    empty because they hold only frozen code. Blocks."""
    named = Mentions(job.spec, job.submitter)
    paths = [named.program, *named.pythons, *named.others, *named.data]
    paths += create.watched(job.code_folder) if job.code_folder else ()
    folders = [job.submitter.cwd, *filter(_holds_code, named.folders)]
    return _existing([path for path in paths if path]), list(map(os.fsencode, folders))


def link_targets(checkpoint: str, trial_dir: str) -> list[bytes]:
    """Returns what a checkpoint links to that doesn't travel with it to the trial. Blocks."""
    travelling = tuple(os.path.realpath(x) + "/" for x in (checkpoint, trial_dir))
    names = (f"{at}/{x}" for at, folders, files in os.walk(checkpoint) for x in (*folders, *files))
    links = [x for x in names if os.path.islink(x)]
    targets = [os.path.normpath(os.path.join(os.path.dirname(x), os.readlink(x))) for x in links]
    # One link may lead to another, which travels too.
    inside = tuple(x + "/" for x in (checkpoint, trial_dir)) + travelling
    targets = [os.path.realpath(x) if f"{x}/".startswith(inside) else x for x in targets]
    return _existing([x for x in targets if not (os.path.realpath(x) + "/").startswith(travelling)])


def named_by_error(job: Job, exit: Exit) -> list[bytes]:
    """Returns the files on this machine that a failed attempt's error names. Blocks."""
    tail = exit.tail.decode(errors="replace")
    last = exit.exceptions[:1] or tail.strip().splitlines()[-3:]
    text = _FRAME.sub("", "\n".join([*last, *_CAUSE.findall(tail)]))
    modules, libraries = _MODULE.findall(text), _LIBRARY.findall(text)
    programs = _SUBJECT.findall(text) if exit.status == 127 else []  # the shell's status for that
    names = _file_names(text)
    if not (modules or libraries or programs or names):
        return []

    named, cwd = Mentions(job.spec, job.submitter), job.submitter.cwd
    bases = cwd, *named.folders  # a shell script may have changed folder
    paths = [os.path.normpath(os.path.join(base, name)) for base in bases for name in names]
    if "No such file" in text:  # it may have been about to write there
        paths += [x for x in map(os.path.dirname, paths) if not (x in bases or _holds_code(x))]
    else:  # frozen code keeps its path, but need not be there
        paths = [x for x in paths if not (x.endswith((".py", ".ipynb")) or _holds_code(x))]
    found = [module_path(named.interpreter, x, cwd, named.env) for x in modules[:3]]
    found += [library_path(x, cwd, named.env) for x in libraries[:3]]
    paths += filter(None, [*found, *map(named.which, programs)])
    studies = os.path.dirname(os.path.dirname(os.path.dirname(job.log)))
    ignored = f"{studies}/", "/proc/", "/dev/"
    return _existing([x for x in paths if not f"{x}/".startswith(ignored)])


def _file_names(text: str) -> list[str]:
    quoted = _QUOTED.findall(text)
    names = quoted + _SUBJECT.findall(text) if _ABSENCE.search(text) else []
    names += _TORCH_FOLDER.findall(text)
    # Anywhere else, a plain word is more likely a key or a column that is named like a folder.
    loose = [*quoted, *(x.rstrip(".") for x in _WORD.findall(text))]
    loose = [x for x in loose if not x.endswith((".md", ".rst"))]  # as in "see README.md"
    names += [x for x in loose if "/" in x or os.path.splitext(x)[1]]
    return [name for name in names if name.strip("./")][:_MOST_PATHS]


def _holds_code(folder: str) -> bool:
    return "\0" not in folder and any(glob.iglob("*.py", root_dir=folder))


def _existing(paths: list[str]) -> list[bytes]:
    return [os.fsencode(path) for path in dict.fromkeys(paths) if os.path.exists(path)]


class _Missing(NamedTuple):
    path: str
    stamp: list[int]
    why: str
    until: float


class MissingInputs:
    """Remembers, for each study, what this node has been found to lack."""

    def __init__(self) -> None:
        self._missing: dict[int, _Missing] = {}

    def check(self, study: int, paths: list[bytes], error: str | None = None) -> str | None:
        """`error` named these paths. It is shown, as it may be the script's own mistake."""
        for path in paths:
            if not os.path.exists(path):
                name = path.decode(errors="replace")
                evidence = f", going by a trial's error ({error})" if error else ""
                why = f"lacks {name}{evidence}. Put it there, and the node will take trials"
                return self._note(study, path, why)
        return None

    def on_full_disk(self, study: int) -> str:
        why = "lacks the disk space for a trial's files. Make room: it is tried every 10 minutes"
        return self._note(study, b"", why)

    def on_other_data(self, study: int, path: bytes) -> str:
        name = path.decode(errors="replace")
        why = f"has another {name} than the daemon's machine. Make the two alike"
        return self._note(study, path, why)

    def _note(self, study: int, path: bytes, why: str) -> str:
        """The reason holds until the path changes."""
        name = os.fsdecode(path)
        self._missing[study] = _Missing(name, stamp(name), why, time.monotonic() + _RETRY_AFTER)
        return why

    def reasons(self) -> dict[int, str]:
        for study, missing in list(self._missing.items()):
            if stamp(missing.path) != missing.stamp or time.monotonic() >= missing.until:
                del self._missing[study]
        return {study: missing.why for study, missing in self._missing.items()}

    def forget(self, study: int) -> None:
        self._missing.pop(study, None)
