"""Keeps a template for each script and environment in use, and lets idle ones go."""

import contextlib
import os
import sys
import time
from collections.abc import AsyncIterator, Hashable, Iterator

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct, field
from msgspec.structs import replace

from hpd.agent.job import RANK_VARIABLES, Env, Job, is_group
from hpd.agent.template_process import Template
from hpd.protocol.attempts import Ready, Unsafe
from hpd.protocol.python_command import PythonCommand

IDLE_TIME = 30.0
MOST_IDLE = 4
#: Seconds that imports may take. A trial's own timeout lowers it, to no less than the first.
_LEAST_PATIENCE, _MOST_PATIENCE = 30.0, 300.0
_DEVICES = b"CUDA_VISIBLE_DEVICES"
_COLD = """import sys
sys.path.insert(0, sys.argv[1])
from hpd.trial.shim.server import serve_cold
serve_cold(int(sys.argv[2]))"""


class _Entry(Struct, eq=False):
    key: Hashable
    template: Template
    started: float = field(default_factory=time.time)
    devices: bytes | None = None
    stopped_by: str | None = None  # what was wrong with the import that it stops short of
    users: int = 0
    idle_since: float = 0.0


class Templates:
    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._entries: list[_Entry] = []
        self._sweeping = False

    @contextlib.asynccontextmanager
    async def warm(
        self, job: Job, command: PythonCommand, shared: Env, own: Env
    ) -> AsyncIterator[tuple[Template, Ready | Unsafe]]:
        cwd, umask = job.submitter.cwd, job.submitter.umask
        key = (replace(command, arguments=0), cwd, umask, frozenset(shared.items()))

        devices, asked = own[_DEVICES], time.time()

        def start(limit: int = -1, stopped_by: str | None = None) -> _Entry:
            def recipe(control: int) -> tuple[list[str], Env]:
                target = f"-m {command.target}" if command.is_module else command.target
                order = {b"HPD_TEMPLATE": os.fsencode(f"probe:{control}:{limit}:{target}")}
                # With the lease's cards, in case an import does reach for one.
                return [*command.interpreter, "-c", "pass"], shared | order | {_DEVICES: devices}

            patience = min(max(job.spec.timeout or 1e9, _LEAST_PATIENCE), _MOST_PATIENCE)
            entry = self._start(key, Template(recipe, cwd, umask, patience))
            entry.devices, entry.stopped_by = devices, stopped_by
            return entry

        tried: set[_Entry] = set()
        while True:
            # Nothing can track all that imports depend on, so a study gets none that were done
            # before it was submitted, retried or extended.
            opened = min(job.opened, asked)  # in case the clock has been set back
            fresh = [x for x in self._current(key) if x.started >= opened and x not in tried]
            entry = min(fresh, key=lambda x: x.devices != devices) if fresh else start()
            tried.add(entry)
            with self._using(entry):
                answer = await entry.template.answer()
                if isinstance(answer, Unsafe) and answer.safe and not entry.stopped_by:
                    if entry.key is not None:  # the first to hear of it
                        entry.key = None
                        start(answer.safe, answer.reason)
                    continue
                varying = own.keys() | (RANK_VARIABLES if is_group(job) else set())
                personal = sorted(varying & set(answer.read) - {_DEVICES})
                if personal and isinstance(answer, Ready):
                    answer = Unsafe(f"an import reads {personal[0].decode()}")
                elif isinstance(answer, Ready) and entry.stopped_by:
                    advice = f"Each trial does the later imports by itself, as {entry.stopped_by}."
                    answer = replace(answer, advice=advice)
                if entry.devices == devices or _DEVICES not in answer.read:
                    yield entry.template, answer
                    return

    @contextlib.asynccontextmanager
    async def cold(self, runtime: str) -> AsyncIterator[tuple[Template, Ready | Unsafe]]:
        def recipe(control: int) -> tuple[list[str], Env]:
            return [sys.executable, "-I", "-S", "-c", _COLD, runtime, str(control)], dict(
                os.environb
            )

        entry = next(iter(self._current(runtime)), None)
        entry = entry or self._start(runtime, Template(recipe, "/", 0o077, _MOST_PATIENCE))
        with self._using(entry):
            answer = await entry.template.answer()
            if isinstance(answer, Unsafe):
                entry.key = None  # so that the next attempt tries again
            yield entry.template, answer

    def _current(self, key: Hashable) -> list[_Entry]:
        for entry in [entry for entry in self._entries if entry.key == key]:
            if not entry.template.is_current():
                entry.key = None
                if not entry.users:
                    self._drop(entry)
        return [entry for entry in self._entries if entry.key == key]

    def _start(self, key: Hashable, template: Template) -> _Entry:
        self._entries.append(_Entry(key, template))
        self._tasks.start_soon(template.run)
        return self._entries[-1]

    @contextlib.contextmanager
    def _using(self, entry: _Entry) -> Iterator[None]:
        entry.users += 1
        try:
            yield
        finally:
            entry.users -= 1
            entry.idle_since = anyio.current_time()
            if not entry.users and (entry.key is None or not entry.template.has_answered):
                self._drop(entry)  # outdated, or its trials were cancelled while an import hung
            for surplus in self._idle()[:-MOST_IDLE]:
                self._drop(surplus)
            if not self._sweeping and not self._tasks.cancel_scope.cancel_called:
                self._sweeping = True
                self._tasks.start_soon(self._sweep)

    async def _sweep(self) -> None:
        while idle := self._idle():
            if anyio.current_time() >= idle[0].idle_since + IDLE_TIME:
                self._drop(idle[0])
            else:
                await anyio.sleep_until(idle[0].idle_since + IDLE_TIME)
        self._sweeping = False

    def _idle(self) -> list[_Entry]:
        idle = (x for x in self._entries if not x.users and x.template.has_answered)
        return sorted(idle, key=lambda entry: entry.idle_since)

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        entry.template.close()
