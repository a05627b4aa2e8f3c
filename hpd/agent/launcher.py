"""Starts, stops and adopts the attempts on this machine."""

import contextlib
import errno
import os
import re
import socket
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from hpd import failpoints
from hpd.agent import job as jobs
from hpd.agent import stale_checkpoints
from hpd.agent.input_changes import WatchedInputs
from hpd.agent.job import Env, Job
from hpd.agent.preflight import SHORTAGES, Readiness
from hpd.agent.preflight import Unfit as Unfit
from hpd.agent.runtime_copy import Runtimes
from hpd.agent.shim_connection import Observer, Shim, is_woken, remove
from hpd.agent.snapshot import create, shell_scripts
from hpd.agent.template_pool import Templates
from hpd.agent.template_process import Template
from hpd.model.events import Event, InputsChanged, Journaled, Lost, Noted
from hpd.protocol import framing
from hpd.protocol.attempts import Exit, News, Note, Order, Ready, Stop, Unsafe, Verdict
from hpd.protocol.home import Home
from hpd.protocol.launchers import with_port_option
from hpd.protocol.machine import AttemptId
from hpd.protocol.python_command import parse_python
from hpd.trial import sockets

_OURS = re.compile(r"\d+\.(\d+|job)\.\d+\.(sock|journal|group|pause|driver|processes)")
_STRAY_TIME = 15.0  # for one to end, which is well over a shim's grace


class Frozen(NamedTuple):
    """Where a study's frozen code belongs, and how to get it if it is not there yet."""

    place: str
    fetch: Callable[[], bytes]


class _Witness:
    """Passes on an attempt's events. A failure that any trial would have met is not its own."""

    def __init__(self, job: Job, observer: Observer, readiness: Readiness) -> None:
        self._job, self._observer, self._readiness = job, observer, readiness
        self.on_output, self.provide = observer.on_output, observer.provide
        self.inputs: WatchedInputs | None = None
        self.never_began: Lost | None = None
        self._lack: str | None = None

    async def before_failure(self) -> None:
        await self._observer.before_failure()
        try:
            await self._readiness.check(self._job, self.inputs)
        except Unfit as why:
            self._lack = str(why)
        except OSError:
            pass  # the next attempt will meet it

    def emit(self, event: Event) -> None:
        if isinstance(event, Lost) and event.why == "its shim could not be started":
            self.never_began = event
            return
        if isinstance(event, Journaled) and isinstance(exit := event.entry, Exit):
            self._readiness.on_start(event.attempt.study)
            if self._lack:
                event = Lost(event.attempt, self._lack, blameless=True)
            elif exit.tail.startswith(b"hpd: cannot enter"):  # and it is back already
                event = Lost(event.attempt, "its folder was away", blameless=False)
        self._observer.emit(event)


class Launcher:
    def __init__(
        self,
        home: Home,
        runtimes: Runtimes,
        tasks: TaskGroup,
        observer: Observer,
        node: str,
        look_again: Callable[[], Awaitable[None]],
    ) -> None:
        self.readiness = Readiness(home, node, tasks, look_again)
        self._strays: list[tuple[int, anyio.Event]] = []  # with their studies
        self._home, self._runtimes, self._tasks = home, runtimes, tasks
        self._observer, self._emit = observer, observer.emit
        self._templates = Templates(tasks)
        self._shims: dict[AttemptId, Shim] = {}

    def start(self, job: Job, code: Frozen | None) -> None:
        witness = _Witness(job, self._observer, self.readiness)
        shim = self._shims[job.attempt] = Shim(job.attempt, self._home, witness)
        self._tasks.start_soon(self._run, job, code, shim, witness)

    def adopt(self, attempts: Iterable[AttemptId]) -> None:
        """Takes up what an earlier daemon left running, and clears away what it had finished."""
        os.makedirs(self._home.running, exist_ok=True)
        litter = {
            entry.path for entry in os.scandir(self._home.running) if _OURS.fullmatch(entry.name)
        }
        for attempt in attempts:
            shim = self._shims[attempt] = Shim(attempt, self._home, self._observer)
            litter -= {
                shim.socket,
                shim.journal,
                shim.group,
                f"{self._home.running}/{attempt}.processes",
            }
            shim.connect()
            self._tasks.start_soon(shim.follow, True)
        for path in litter:
            # A shim that no record knows would hold its card for nothing.
            if path.endswith(".sock"):
                with contextlib.suppress(OSError):
                    line, study = sockets.connect(path, 1), os.path.basename(path).partition(".")[0]
                    self._strays.append((int(study), gone := anyio.Event()))
                    self._tasks.start_soon(_end_stray, line, gone)
            remove(path)

    async def strays_gone(self, study: int) -> None:
        """Until then they may write to its folder."""
        for gone in [gone for id, gone in self._strays if id == study and not gone.is_set()]:
            await gone.wait()

    def stop(self, attempt: AttemptId) -> None:
        if shim := self._shims.get(attempt):
            shim.stop()

    def ask_to_pause(self, attempt: AttemptId, is_asked: bool) -> None:
        """By a file, which a trial can look for at every step at next to no cost."""
        if (shim := self._shims.get(attempt)) and is_asked:
            with contextlib.suppress(OSError), open(shim.pause, "w"):
                pass
        elif shim:
            remove(shim.pause)

    def judge(self, attempt: AttemptId, is_pruned: bool) -> None:
        if shim := self._shims.get(attempt):
            shim.say(Verdict(is_pruned))

    def vouch(self, attempt: AttemptId) -> None:
        if shim := self._shims.get(attempt):
            shim.vouch()

    def inform(self, attempt: AttemptId, news: News) -> None:
        if shim := self._shims.get(attempt):
            shim.say(news)

    def release(self, attempt: AttemptId) -> None:
        if shim := self._shims.pop(attempt, None):  # a station may never have heard of it
            shim.remove_files()

    def shim_pids(self) -> dict[int, AttemptId]:
        return {shim.pid: attempt for attempt, shim in self._shims.items() if shim.pid}

    async def _run(self, job: Job, code: Frozen | None, shim: Shim, witness: _Witness) -> None:
        # The template is kept for as long as the attempt runs, since another is likely to follow.
        async with contextlib.AsyncExitStack() as kept:
            try:
                changes = []
                with shim.preparing():
                    await self.strays_gone(job.attempt.study)
                    await self._observer.provide(job)
                    if code:
                        create.provide(code.place, code.fetch)
                        witness.inputs = self.readiness.inputs(job, code.place)
                    changes = await self.readiness.check(job, witness.inputs)
                if changes and witness.inputs:
                    self.readiness.await_undoing(job, witness.inputs, changes)
                    self._emit(InputsChanged(job.attempt, changes))
                    return
                if not shim.is_stopping:
                    await self._begin(job, witness.inputs, shim, kept)
            except Unfit as why:
                self._emit(Lost(job.attempt, str(why), blameless=True))
                return
            except (OSError, ValueError) as error:
                if isinstance(error, OSError) and error.errno in SHORTAGES:
                    await self._try_later(job, shim, str(error))
                    return
                await anyio.sleep(1)
                why_not = f"it could not be started: {error}"
                self._emit(Lost(job.attempt, why_not, blameless=False))
                return
            if witness.inputs:
                self.readiness.count_attempt(witness.inputs, 1)
                kept.callback(self.readiness.count_attempt, witness.inputs, -1)
            await shim.follow()
        if witness.never_began:
            await self._try_later(job, shim, witness.never_began.why)

    async def _try_later(self, job: Job, shim: Shim, why: str) -> None:
        if not shim.is_stopping:
            await self.readiness.back_off(job.attempt.study, why)
        self._emit(Lost(job.attempt, why, blameless=True))

    async def _begin(
        self, job: Job, inputs: WatchedInputs | None, shim: Shim, kept: contextlib.AsyncExitStack
    ) -> None:
        runtime = self._runtimes.path(job.runtime)
        shared = jobs.shared_variables(job, self._home, runtime)
        group = shim.group if jobs.is_group(job) else None
        own = jobs.own_variables(job, shim.socket, group or "")
        given = jobs.arguments(job, shared | own, runtime)
        argv, port_at = with_port_option(
            shell_scripts.redirect(given, inputs.scripts if inputs else {})
        )
        command = parse_python(argv)
        jobs.prepare_folders(job)
        if inputs and job.is_fresh and not job.one_of_several:
            written = f"{os.path.dirname(inputs.file)}/written"
            stale_checkpoints.set_aside(written, job.submitter.cwd, job.attempt.number)
        for name in (b"HPD_CODE", b"HPD_INPUTS"):
            shared.pop(name, None)  # it may have been submitted from inside a trial
        shared[b"HPD_RUNTIME"] = os.fsencode(runtime)
        if inputs:  # a template serves one state of them
            shared[b"HPD_CODE"], shared[b"HPD_INPUTS"] = map(
                os.fsencode, (inputs.place, inputs.file)
            )

        template: Template | None = None
        answer: Ready | Unsafe
        with shim.preparing():
            if not job.spec.warm_start:
                answer = Unsafe("warm_start is off")
            elif command is None:
                answer = Unsafe("the command is not `python SCRIPT` or `python -m MODULE`")
            else:
                wanted = self._templates.warm(job, command, shared, own)
                template, answer = await kept.enter_async_context(wanted)
                self._note(job, answer)
            cold = answer.reason if isinstance(answer, Unsafe) else None
            if cold:
                template, answer = await kept.enter_async_context(self._templates.cold(runtime))
                if isinstance(answer, Unsafe):
                    raise OSError(errno.EAGAIN, answer.reason)
        if template is None or shim.is_stopping:
            return
        env: Env = shared if cold else {}
        order = Order(
            title=str(job.attempt),
            argv=argv,
            arguments=command.arguments if command else 0,
            env=env,
            overlay=own,
            cwd=job.submitter.cwd,
            umask=job.submitter.umask,
            limits=job.submitter.limits,
            timeout=job.spec.timeout,
            metrics=[x.name for x in (*job.spec.objectives, job.spec.judged_by) if x],
            log=job.log,
            journal=shim.journal,
            cold=cold,
            ranks=job.ranks,
            group=group,
            port_at=port_at,
            stall_timeout=job.spec.stall_timeout,
            stacks=f"{job.trial_dir}/stacks-{job.attempt.number}.txt",
            has_cards=bool(job.devices),
            folder=job.trial_dir,
            program=job.spec.command[0],
            command=given if given != argv else [],
            is_fresh=job.is_fresh,
        )
        with shim.listen() as listener:
            failpoints.reach("sending", order)
            await template.send(order, listener)
        failpoints.reach("sent", order)

    def _note(self, job: Job, answer: Ready | Unsafe) -> None:
        if isinstance(answer, Unsafe):
            note = Note("cold", f"Trials start cold, because {answer.reason}.")
        elif answer.advice:
            note = Note("warm", answer.advice)
        else:
            return
        if job.one_of_several:
            self._emit(Noted(job.attempt.study, note))


async def _end_stray(line: socket.socket, gone: anyio.Event) -> None:
    with line, anyio.move_on_after(_STRAY_TIME), contextlib.suppress(OSError):
        line.sendall(framing.encode(Stop()))
        await is_woken(line)
    gone.set()
