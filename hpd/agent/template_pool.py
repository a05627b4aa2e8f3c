"""Keeps a template for each script and environment in use, and lets idle ones go."""

import contextlib
import os
import sys
import time
from collections.abc import AsyncIterator, Iterator

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct, field
from msgspec.structs import replace

from hpd.agent.attempt_spec import RANK_VARIABLES, Env, Job, is_group
from hpd.agent.template_command import start_command
from hpd.agent.template_process import Template
from hpd.protocol.python_command import PythonCommand
from hpd.protocol.wire_structs import Ready, Unsafe
from hpd.trial.forkserver import import_plan

IDLE_TIME = 30.0
MOST_IDLE = 4
#: Imports may take as many seconds as a trial's own timeout, within these bounds.
_SHORTEST_TIMEOUT, _LONGEST_TIMEOUT = 30.0, 300.0
_DEVICES = b"CUDA_VISIBLE_DEVICES"
_OF_ONE_ATTEMPT = b"HPD_CHANNEL", b"HPD_GROUP", b"HPD_REDIRECT_OUTPUT", b"WANDB_RUN_ID"
_COLD = """import sys
sys.path.insert(0, sys.argv[1])
from hpd.trial.shim.spare_shims import serve_cold
serve_cold(int(sys.argv[2]))"""


class _Entry(Struct, eq=False):
    key: object  # what it was started for, or None once it is out of date
    template: Template
    started: float = field(default_factory=time.time)
    devices: bytes | None = None
    stopped_by: str | None = None  # why it stops short of one of the script's imports
    has_learnt: bool = False  # it has been asked for the imports that a trial went on to do
    users: int = 0
    idle_since: float = 0.0


class TemplatePool:
    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._entries: list[_Entry] = []
        self._sweeping = False

    @contextlib.asynccontextmanager
    async def warm(
        self, job: Job, command: PythonCommand, shared: Env, own: Env
    ) -> AsyncIterator[tuple[Template, Ready | Unsafe]]:
        cwd, umask = job.submitter.cwd, job.submitter.umask
        key = (replace(command, arguments=0), cwd, umask, shared)
        devices, asked = own[_DEVICES], time.time()
        plan = import_plan.path(os.fsdecode(shared.get(b"HPD_INPUTS", b"")))

        def start(limit: int = -1, stopped_by: str | None = None) -> _Entry:
            def command_for(control: int) -> tuple[list[str], Env]:
                argv, order = start_command(command, control, limit)
                # It gets the lease's cards, in case an import uses one.
                return argv, shared | order | {_DEVICES: devices}

            timeout = min(max(job.spec.timeout or 1e9, _SHORTEST_TIMEOUT), _LONGEST_TIMEOUT)
            entry = self._start(key, Template(command_for, cwd, umask, timeout))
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
                if isinstance(answer, Ready) and _should_learn(entry, plan, devices):
                    entry.has_learnt = True
                    await entry.template.extend()
                if entry.has_learnt and isinstance(answer := await entry.template.answer(), Unsafe):
                    if entry.key is not None:  # the next one stops short of that import
                        entry.key = None
                        import_plan.cut(plan, answer.safe, answer.reason)
                    continue
                if isinstance(answer, Unsafe) and answer.safe and not entry.stopped_by:
                    # The imports before the unsafe one are still worth a template.
                    if entry.key is not None:  # no other attempt has started the shorter one yet
                        entry.key = None
                        start(answer.safe, answer.reason)
                    continue
                answer = _for_attempt(answer, job, own, entry.stopped_by)
                if entry.devices == devices or _DEVICES not in answer.read:
                    yield entry.template, answer
                    return

    @contextlib.asynccontextmanager
    async def cold(self, runtime: str) -> AsyncIterator[tuple[Template, Ready | Unsafe]]:
        def command_for(control: int) -> tuple[list[str], Env]:
            argv = [sys.executable, "-I", "-S", "-c", _COLD, runtime, str(control)]
            return argv, dict(os.environb)

        entry = next(iter(self._current(runtime)), None)
        entry = entry or self._start(runtime, Template(command_for, "/", 0o077, _LONGEST_TIMEOUT))
        with self._using(entry):
            answer = await entry.template.answer()
            if isinstance(answer, Unsafe):
                entry.key = None  # so that the next attempt tries again
            yield entry.template, answer

    @contextlib.asynccontextmanager
    async def of_script(self, job: Job, argv: list[str], env: Env) -> AsyncIterator[Template]:
        """The script of a search, run as far as its trials fork from. `env` is one trial's."""

        def command_for(control: int) -> tuple[list[str], Env]:
            kept = {name: value for name, value in env.items() if name not in _OF_ONE_ATTEMPT}
            return argv, kept | {b"HPD_SEARCH": os.fsencode(f"node {control}:{job.search}")}

        key, by = (job.search, env.get(b"HPD_CODE"), env.get(b"HPD_INPUTS")), job.submitter
        entry = next(iter(self._current(key)), None)
        entry = entry or self._start(key, Template(command_for, by.cwd, by.umask, None))
        with self._using(entry):
            yield entry.template

    def _current(self, key: object) -> list[_Entry]:
        for entry in [entry for entry in self._entries if entry.key == key]:
            if not entry.template.is_current():
                entry.key = None
                if not entry.users:
                    self._drop(entry)
        return [entry for entry in self._entries if entry.key == key]

    def _start(self, key: object, template: Template) -> _Entry:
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
            is_useless = entry.key is None or not entry.template.has_answered
            if is_useless and not entry.users:
                self._drop(entry)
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


def _should_learn(entry: _Entry, plan: str, devices: bytes) -> bool:
    """Only for an attempt that has leased the template's cards, in case an import uses one."""
    may_learn = entry.devices == devices and not (entry.has_learnt or entry.stopped_by)
    return may_learn and import_plan.size(plan) > 0


def _for_attempt(
    answer: Ready | Unsafe, job: Job, own: Env, stopped_by: str | None
) -> Ready | Unsafe:
    """A template is unsafe if its imports have read a variable that differs between attempts."""
    if isinstance(answer, Unsafe):
        return answer
    read = set(answer.read) - {_DEVICES}
    varying = read & own.keys()
    if read & RANK_VARIABLES and is_group(job):  # a single process is given only the port
        varying |= {x for x in read & RANK_VARIABLES if job.ranks > 1 or x.endswith(b"_PORT")}
    if varying:
        return Unsafe(f"an import reads {min(varying).decode()}")
    advice = f"Each trial does the later imports by itself, as {stopped_by}."
    return replace(answer, advice=advice) if stopped_by else answer
