"""Does an import of a study's plan in the template, and hands its effects to a trial when due."""

from __future__ import annotations

import contextlib
import importlib
import os
import random
import sys
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from hpd.trial.files import wrappers
from hpd.trial.files.path_classification import is_installed, is_users, is_within
from hpd.trial.forkserver import Unsafe, import_effects, module_origins, reseeding
from hpd.trial.forkserver.import_effects import ABSENT, Change, LibraryGlobals, changes_in, names_of
from hpd.trial.forkserver.import_plan import Step
from hpd.trial.randomness import seeding


class LearntImport:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.modules: dict[str, Any] = {}
        self.output = bytearray()
        #: The variables that it asked for, with their values then.
        self.read: dict[bytes, bytes | None] = {}
        #: It may have looked at any variable.
        self.reads_all = False
        #: Its warnings and log records, each with how much of the output came before it.
        self._messages: list[tuple[int, Any]] = []

    def run(self, libraries: LibraryGlobals) -> None:
        """In the template, which has the step's variables. Raises Unsafe."""
        sys.path[:] = [entry.replace("\0", sys.prefix) for entry in self.step.path]
        modules, loggers = dict(sys.modules), dict(import_effects.loggers())
        variables, filters, mapped = import_effects.variables(), list(warnings.filters), _mapped()
        path, generators = list(sys.path), reseeding.SharedGenerators()
        classes = import_effects.class_members()
        try:
            with self._holding_messages(), module_origins.libraries_only():
                importlib.import_module(self.step.name)
        except (Exception, SystemExit) as error:
            is_optional = isinstance(error, ModuleNotFoundError) and error.name == self.step.name
            if not is_optional:
                raise Unsafe(f"importing {self.step.name} raises {type(error).__name__}") from error
        _check_no_project_files()
        #: Hiding it doesn't undo this, so it would show in a trial that never imports it.
        self.patches_classes = import_effects.has_patched(classes)
        self._draws = generators.take_back_draws()
        self.reads_all = _mapped() != mapped  # C code asks unseen
        self._variables = import_effects.variables_since(variables)
        self._path = None if sys.path == path else list(sys.path)
        self._filters = [x for x in warnings.filters if x not in filters]
        _set_filters(filters)
        new = {x: y for x, y in sys.modules.items() if x not in modules}
        self.modules = {x: y for x, y in new.items() if not _is_always_there(x)}
        # Private names hold a library's own records, which must stay in step with each other.
        rebound = [x for x in libraries.changes() if x.name[:1] != "_" or _is_module(x.after)]
        named = changes_in(import_effects.loggers(), loggers)
        named = [x for x in named if not _is_always_there(x.name)]
        self._changes: list[Change] = rebound + named

    def hide(self) -> None:
        for name in self.modules:
            sys.modules.pop(name, None)
        for change in self._changes:
            if change.names.get(change.name, ABSENT) is change.after:
                change.put(change.before)

    def objection(self, now: Step) -> str | None:
        """Why the trial's own import could go otherwise."""
        given, had = import_effects.variables(), self.step.variables
        names = [name for name, value in self.read.items() if given.get(name) != value]
        if self.reads_all:
            names += [x for x in had | now.variables if had.get(x, 0) != now.variables.get(x, 0)]
        if names:
            return f"{os.fsdecode(min(names))} differs between trials"
        if (now.path, now.is_logging) != (self.step.path, self.step.is_logging):
            return "sys.path or the logging set-up differs between trials"
        taken = [name for name in self.modules if name in sys.modules]
        taken += [x.name for x in self._changes if _is_taken(x)]
        return f"the script first sets up {taken[0]}" if taken else None

    def show_modules(self) -> None:
        sys.modules.update(self.modules)
        for change in self._changes:
            if not _is_taken(change):
                change.put(change.after)

    def reveal(self) -> None:
        self.show_modules()
        import_effects.set_variables(self._variables)
        sys.path[:] = self._path or sys.path
        for name in seeding.SIGNS.keys() & self.modules.keys() if seeding.is_fixed else ():
            seeding.seed_shared(self.modules[name])
        for _ in range(self._draws):
            random.getrandbits(32)
        self._repeat_messages()
        _set_filters(self._filters + [x for x in warnings.filters if x not in self._filters])

    def _repeat_messages(self) -> None:
        written = 0
        for position, message in self._messages:
            write_out(self.output[written:position])
            written = position
            if isinstance(message, warnings.WarningMessage):
                files = {names_of(y).get("__file__"): x for x, y in self.modules.items()}
                place = message.filename, message.lineno, files.get(message.filename, "__main__")
                warnings.warn_explicit(message.message, message.category, *place)
            else:
                sys.modules["logging"].root.callHandlers(message)
        write_out(self.output[written:])

    def _hold(self, message: object) -> None:
        self._messages.append((os.lseek(2, 0, os.SEEK_CUR), message))

    @contextlib.contextmanager
    def _holding_messages(self) -> Iterator[None]:
        """Only the trial's own filters and handlers can say what becomes of them."""
        hooks, handler, had_handlers = vars(warnings), None, import_effects.is_logging()
        show, hooks["_showwarnmsg_impl"] = hooks["_showwarnmsg_impl"], self._hold
        if self.step.is_logging:
            logging = importlib.import_module("logging")
            handler = logging.Handler()
            handler.emit = self._hold
            logging.root.addHandler(handler)
        try:
            yield
        finally:
            hooks["_showwarnmsg_impl"] = show
            if handler:
                logging.root.removeHandler(handler)
        if import_effects.is_logging() and not had_handlers:
            raise Unsafe("an import sets up logging")


def write_out(output: bytearray) -> None:
    while output:
        output = output[os.write(2, output) :]


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _is_taken(change: Change) -> bool:
    """Whether the name has been given a third value. A logger's placeholder is none."""
    now = change.names.get(change.name, ABSENT)
    is_known = now is change.before or now is change.after
    return not is_known and type(now).__name__ != "PlaceHolder"


def _is_always_there(name: str) -> bool:
    """The standard library and hpd stay loaded, as hpd's own code imports them at any time."""
    top = name.partition(".")[0]
    spec = names_of(sys.modules.get(top)).get("__spec__")
    return top == "hpd" or (spec is not None and module_origins.is_standard(spec))


def _set_filters(filters: list[Any]) -> None:
    vars(warnings)["filters"][:] = filters
    vars(warnings)["_filters_mutated"]()


def _mapped() -> set[str]:
    with open("/proc/self/maps", errors="replace") as file:
        return {line.partition("/")[2] for line in file if ".so" in line and is_installed(line)}


def _check_no_project_files() -> None:
    """The script may write such a file, with its parameters in it, before the import."""
    project = os.getcwd()
    for path in wrappers.opened_early or ():
        if path.endswith("/sitecustomize.py"):
            continue  # an import that inspects its stack reads hpd's, whose home may lie there
        if is_within(path, project) and is_users(path) and "/." not in path[len(project) :]:
            raise Unsafe(f"an import opens {path}")
