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
from hpd.trial.forkserver import Unsafe, fork_hazards, module_origins, stamp
from hpd.trial.forkserver.lines_before_imports import Settings
from hpd.trial.forkserver.reseeding import Reseeder
from hpd.trial.forkserver.script_imports import ScriptImports
from hpd.trial.prctl import libc
from hpd.trial.snapshot.main_script import folder_of

#: Set while the imports run. Its value shows where a library keeps a copy of all variables.
_TRACER = "HPD_TRACER"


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
        self._output = b""
        self._variables: list[bytes] = []
        self._tracer = int.from_bytes(os.urandom(16), "big")
        self._has_listed_variables = False

    def run(self) -> wire.Ready | wire.Unsafe:
        """Gives the answer for the daemon."""
        files = {path: stamp(path) for path in site_folders()}
        advice = reason = None
        try:
            with self._captured_output(), self._as_the_script_starts(), _no_full_collections():
                self._open_before = fork_hazards.open_files()
                with self._watched_variables(), self._reseeder.watch(), self._temp_files.watch():
                    self._script_imports.run(self._script)
                advice = self._script_imports.advice()
                self._settings.undo()
        except Unsafe as why:
            reason = str(why)
        files.update(self._script_imports.files)
        stamps = {os.fsencode(path): at for path, at in files.items()}
        if reason is None:
            return wire.Ready(self._variables, stamps, advice)
        return wire.Unsafe(reason, self._script_imports.safe_imports, self._variables, stamps)

    def _check(self) -> None:
        if self._argv.was_read:
            raise Unsafe("a library reads the command's arguments as it is imported")
        fork_hazards.check(self._open_before, self._settings_before)
        self._temp_files.check()
        self._reseeder.check()
        if self._has_listed_variables:
            self._has_listed_variables = False
            os.environ.pop(_TRACER, None)
            gc.collect()
            if fork_hazards.is_held(f"{self._tracer:x}"):
                raise Unsafe("an import keeps a copy of the environment")
            os.environ[_TRACER] = f"{self._tracer:x}"

    def hand_over(self, arguments: list[str]) -> None:
        """Makes a forked process look as if it had done the imports itself."""
        sys.argv[1:] = arguments
        self._argv[:] = sys.argv  # for libraries that did `from sys import argv`
        self._reseeder.refresh()
        self._temp_files.renew()
        module_origins.forget_missing_folders()
        output = self._output
        while output:
            output = output[os.write(2, output) :]

    @contextlib.contextmanager
    def _as_the_script_starts(self) -> Iterator[None]:
        """Sets up, for a while, what the interpreter will set up just before it runs the script."""
        first = os.getcwd() if self._module else folder_of(self._script)
        if not getattr(sys.flags, "safe_path", False):
            self._settings.add_to_path(0, first)
        main, argv = vars(sys.modules["__main__"]), sys.argv
        sys.argv = self._argv
        main["__file__"] = self._script
        yield
        del main["__file__"]
        sys.argv = argv

    @contextlib.contextmanager
    def _captured_output(self) -> Iterator[None]:
        """What imports print belongs in each trial's log."""
        saved = [os.dup(1), os.dup(2)]
        with open(os.memfd_create("output"), "rb") as file:
            for fd in (1, 2):
                os.dup2(file.fileno(), fd)
            try:
                yield
                sys.stdout.flush()
                sys.stderr.flush()
                libc.fflush(None)
            finally:
                for fd, original in zip((1, 2), saved):
                    os.dup2(original, fd)
                    os.close(original)
            file.seek(0)
            self._output = file.read()

    @contextlib.contextmanager
    def _watched_variables(self) -> Iterator[None]:
        """Notes variables that are asked for by name. Going through all of them doesn't count:
        tqdm does that to find its own. A copy that is kept would have the template's cards."""
        kind: Any = type(os.environ)
        get, put, walk = kind.__getitem__, kind.__setitem__, kind.__iter__
        listed: dict[int, object] = {}
        names: set[bytes] = set()

        def getitem(environ: object, name: Any) -> Any:
            if id(name) not in listed and isinstance(name, (str, bytes)):
                names.add(os.fsencode(name))
            self._has_listed_variables |= id(name) in listed and os.fsdecode(name) == _TRACER
            return get(environ, name)

        def setitem(environ: object, name: Any, value: Any) -> None:
            put(environ, name, value)
            names.add(os.fsencode(name))

        def iterate(environ: object) -> Iterator[Any]:
            for name in walk(environ):
                listed[id(name)] = name
                yield name

        os.environ[_TRACER] = f"{self._tracer:x}"
        kind.__getitem__, kind.__setitem__, kind.__iter__ = getitem, setitem, iterate
        try:
            yield
        finally:
            kind.__getitem__, kind.__setitem__, kind.__iter__ = get, put, walk
            self._variables = sorted(names)
            os.environ.pop(_TRACER, None)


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
