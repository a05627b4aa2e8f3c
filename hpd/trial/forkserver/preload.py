"""Does a script's opening imports in the template, and records what they depended on."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from typing import Any

from hpd.trial import wire
from hpd.trial.files.path_classification import site_folders
from hpd.trial.forkserver import (
    Unsafe,
    fork_hazards,
    import_effects,
    import_plan,
    module_origins,
    stamp,
)
from hpd.trial.forkserver.import_effects import TRACER
from hpd.trial.forkserver.import_plan import Step, Variables
from hpd.trial.forkserver.learnt_imports import LearntImport, write_out
from hpd.trial.forkserver.lines_before_imports import Settings
from hpd.trial.forkserver.reseeding import Reseeder
from hpd.trial.forkserver.script_imports import ScriptImports
from hpd.trial.prctl import libc
from hpd.trial.snapshot.main_script import folder_of


class Preload:
    def __init__(self, words: list[str], at_start: set[str], limit: int) -> None:
        """`words` is `[script]` or `["-m", module]`. `at_start` names what plain Python loads."""
        self._module = words[1] if len(words) == 2 else None
        self._script = os.path.join(os.getcwd(), words[0])
        self._argv = _WatchedArgv(sys.argv)
        self._reseeder = Reseeder()
        self._temp_files = fork_hazards.TempFiles()
        self._settings = Settings(set(sys.modules) - at_start)
        self._script_imports = ScriptImports(self._module, self._settings, self._check, limit)
        self._open_before: dict[int, str] = {}
        self._settings_before = fork_hazards.settings()
        self._config = os.environ.get("HPD_CONFIG_FILE")
        self._output = bytearray()
        self._variables: set[bytes] = set()
        self.named = self._script_imports.named
        self.learnt: list[LearntImport] = []
        self._tracer = int.from_bytes(os.urandom(16), "big")
        self._has_listed_variables = False

    def run(self) -> wire.Ready | wire.Unsafe:
        """Gives the answer for the daemon."""
        files = {path: stamp(path) for path in site_folders()}
        reason = None
        try:
            with _captured_output() as self._output, self._watched():
                first = os.getcwd() if self._module else folder_of(self._script)
                if not getattr(sys.flags, "safe_path", False):
                    self._settings.add_to_path(0, first)
                self._script_imports.run(self._script)
            self._settings.undo()
        except Unsafe as why:
            reason = str(why)
        read = sorted(self._variables)
        files.update(self._script_imports.files)
        self._ready = wire.Ready(read, {os.fsencode(path): at for path, at in files.items()})
        if reason is None:
            return self._ready
        return wire.Unsafe(reason, self._script_imports.safe_imports, read, self._ready.files)

    def extend(self) -> wire.Ready | wire.Unsafe:
        """Does the imports of the study's plan, each as the trial that it is from had set it up."""
        gc.unfreeze()  # the checks search all objects
        plan = import_plan.path(os.environ["HPD_INPUTS"])
        files = {**self._ready.files, os.fsencode(plan): stamp(plan)}
        steps, advice = import_plan.read(plan)
        variables, path = import_effects.variables(), list(sys.path)
        libraries, finders = import_effects.LibraryGlobals(), set(sys.path_importer_cache)
        try:
            with self._watched():
                for step in steps:
                    self._set_variables(variables, step.variables)
                    self.learnt.append(self._do_learnt(step, libraries))
        except Unsafe as why:
            return wire.Unsafe(str(why), min(len(self.learnt), len(steps) - 1))
        self._set_variables(variables, {})
        sys.path[:] = path
        module_origins.forget_finders_since(finders)
        # Trials check the other variables, but other cards are worth a template of their own.
        cards = {name for x in self.learnt for name in x.read if name == b"CUDA_VISIBLE_DEVICES"}
        return wire.Ready([*self._ready.read, *cards], files, advice)

    def _do_learnt(self, step: Step, libraries: import_effects.LibraryGlobals) -> LearntImport:
        learnt, given = LearntImport(step), import_effects.variables()
        self._variables.clear()
        with _captured_output() as learnt.output:
            learnt.run(libraries)
        learnt.read = {name: given.get(name) for name in self._variables}
        learnt.reads_all |= self._has_listed_variables
        self._check()
        return learnt

    def _set_variables(self, base: dict[bytes, bytes], changes: Variables) -> None:
        undone = {name: base.get(name) for name in import_effects.variables_since(base)}
        import_effects.set_variables(undone | changes)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        self._open_before = fork_hazards.open_files()
        script, variables = self._as_the_script_starts(), self._watched_variables()
        generators, temp_files = self._reseeder.watch(), self._temp_files.watch()
        opened = fork_hazards.noting_opened_files()
        with script, _no_full_collections(), variables, generators, temp_files, opened:
            yield

    def _check(self) -> None:
        if self._argv.was_read:
            raise Unsafe("a library reads the command's arguments as it is imported")
        with fork_hazards.checking_opened_files(self._config):
            fork_hazards.check(self._open_before, self._settings_before)
            self._temp_files.check()
        self._reseeder.check()
        if self._has_listed_variables:
            self._has_listed_variables = False
            os.environ.pop(TRACER, None)
            gc.collect()
            if fork_hazards.is_held(f"{self._tracer:x}"):
                raise Unsafe("an import keeps a copy of the environment")
            os.environ[TRACER] = f"{self._tracer:x}"

    def hand_over(self, arguments: list[str]) -> None:
        """Makes a forked process look as if it had done the imports itself."""
        sys.argv[1:] = arguments
        self._argv[:] = sys.argv  # for libraries that did `from sys import argv`
        self._reseeder.refresh()
        self._temp_files.renew()
        module_origins.forget_missing_folders()
        self._settings.skip_filters()
        write_out(self._output)

    @contextlib.contextmanager
    def _as_the_script_starts(self) -> Iterator[None]:
        """Sets up, for a while, what the interpreter will set up just before it runs the script."""
        main, argv = vars(sys.modules["__main__"]), sys.argv
        sys.argv = self._argv
        main["__file__"] = self._script
        yield
        del main["__file__"]
        sys.argv = argv

    @contextlib.contextmanager
    def _watched_variables(self) -> Iterator[None]:
        """Notes variables that are asked for by name. Going through all of them doesn't count:
        tqdm does that to find its own. A copy that is kept would have the template's cards."""
        kind: Any = type(os.environ)
        get, put, walk = kind.__getitem__, kind.__setitem__, kind.__iter__
        listed: dict[int, object] = {}
        names = self._variables

        def getitem(environ: object, name: Any) -> Any:
            if id(name) not in listed and isinstance(name, (str, bytes)):
                names.add(os.fsencode(name))
            self._has_listed_variables |= id(name) in listed and os.fsdecode(name) == TRACER
            return get(environ, name)

        def setitem(environ: object, name: Any, value: Any) -> None:
            put(environ, name, value)
            names.add(os.fsencode(name))

        def iterate(environ: object) -> Iterator[Any]:
            for name in walk(environ):
                listed[id(name)] = name
                yield name

        os.environ[TRACER] = f"{self._tracer:x}"
        kind.__getitem__, kind.__setitem__, kind.__iter__ = getitem, setitem, iterate
        try:
            yield
        finally:
            kind.__getitem__, kind.__setitem__, kind.__iter__ = get, put, walk
            os.environ.pop(TRACER, None)


@contextlib.contextmanager
def _captured_output() -> Iterator[bytearray]:
    """What imports print belongs in each trial's log."""
    saved, output = [os.dup(1), os.dup(2)], bytearray()
    with open(os.memfd_create("output"), "rb") as file:
        for fd in (1, 2):
            os.dup2(file.fileno(), fd)
        try:
            yield output
            sys.stdout.flush()
            sys.stderr.flush()
            libc.fflush(None)
        finally:
            for fd, original in zip((1, 2), saved):
                os.dup2(original, fd)
                os.close(original)
        file.seek(0)
        output += file.read()


@contextlib.contextmanager
def _no_full_collections() -> Iterator[None]:
    """They would take a second of importing Trainer, and free almost nothing. The collector's
    settings are left alone, since imports may read or change them."""

    def put_off(phase: str, info: dict[str, int]) -> None:
        if phase == "stop" and info["generation"] == 1:
            gc.freeze()  # this resets the count that leads to a full collection
            gc.unfreeze()

    gc.callbacks.append(put_off)
    yield
    with contextlib.suppress(ValueError):  # an import may have emptied the list
        gc.callbacks.remove(put_off)


class _WatchedArgv(list):  # type: ignore[type-arg]
    """Notices a look at anything but the program's name."""

    was_read = False

    def __getitem__(self, index: Any) -> Any:
        self.was_read |= index != 0
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.was_read = True
        return super().__iter__()

    def __contains__(self, word: object) -> bool:
        self.was_read = True
        return super().__contains__(word)

    def __len__(self) -> int:
        self.was_read = True
        return super().__len__()

    def __bool__(self) -> bool:
        return True
