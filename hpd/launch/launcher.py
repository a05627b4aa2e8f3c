"""Starts, stops and adopts the attempts on this machine."""

import contextlib
import os
import re
import socket
from collections.abc import Callable, Iterable
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from hpd import failpoints
from hpd.core.events import CodeChanged, Lost, Noted
from hpd.launch import freezing
from hpd.launch import job as jobs
from hpd.launch.job import Env, Job
from hpd.launch.runtime import Runtimes
from hpd.launch.shims import Observer, Shim, is_woken, remove
from hpd.launch.template import Template
from hpd.launch.templates import Templates
from hpd.protocol import framing
from hpd.protocol.attempts import News, Note, Order, Ready, Stop, Unsafe, Verdict
from hpd.protocol.home import Home
from hpd.protocol.launchers import with_port_option
from hpd.protocol.machine import AttemptId
from hpd.protocol.python_command import parse_python
from hpd.trial import sockets

_OURS = re.compile(r"\d+\.(\d+|job)\.\d+\.(sock|journal|group|pause|driver)")
_STRAY_TIME = 15.0  # for one to end, which is well over a shim's grace


class Unfit(Exception):
    """This machine lacks something that the attempt needs."""


class Frozen(NamedTuple):
    """Where a study's frozen code belongs, and how to get it if it is not there yet."""

    place: str
    fetch: Callable[[], bytes]


class Launcher:
    def __init__(
        self,
        home: Home,
        runtimes: Runtimes,
        tasks: TaskGroup,
        observer: Observer,
        is_home: bool,
    ) -> None:
        """`is_home`: studies are submitted on this machine."""
        self._is_home = is_home
        self._strays: list[tuple[int, anyio.Event]] = []  # with their studies
        self._home, self._runtimes, self._tasks = home, runtimes, tasks
        self._observer, self._emit = observer, observer.emit
        self._templates = Templates(tasks)
        self._shims: dict[AttemptId, Shim] = {}

    def start(self, job: Job, code: Frozen | None) -> None:
        shim = self._shims[job.attempt] = Shim(job.attempt, self._home, self._observer)
        self._tasks.start_soon(self._run, job, code, shim)

    def adopt(self, attempts: Iterable[AttemptId]) -> None:
        """Takes up what an earlier daemon left running, and clears away what it had finished."""
        os.makedirs(self._home.running, exist_ok=True)
        litter = {
            entry.path for entry in os.scandir(self._home.running) if _OURS.fullmatch(entry.name)
        }
        for attempt in attempts:
            shim = self._shims[attempt] = Shim(attempt, self._home, self._observer)
            litter -= {shim.socket, shim.journal, shim.group}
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

    async def _run(self, job: Job, code: Frozen | None, shim: Shim) -> None:
        # The template is kept for as long as the attempt runs, since another is likely to follow.
        async with contextlib.AsyncExitStack() as kept:
            try:
                await self._begin(job, code, shim, kept)
            except Unfit as why:
                self._emit(Lost(job.attempt, str(why), blameless=True))
                return
            except (OSError, ValueError) as error:
                await anyio.sleep(1)  # a lack of descriptors or disk may pass
                self._emit(Lost(job.attempt, f"it could not be started: {error}", blameless=False))
                return
            await shim.follow()

    async def _begin(
        self, job: Job, code: Frozen | None, shim: Shim, kept: contextlib.AsyncExitStack
    ) -> None:
        with shim.preparing():
            await self.strays_gone(job.attempt.study)
            await self._observer.provide(job)
        if shim.is_stopping:
            return
        runtime = self._runtimes.path(job.runtime)
        shared = jobs.shared_variables(job, self._home, runtime)
        group = shim.group if jobs.is_group(job) else None
        own = jobs.own_variables(job, shim.socket, group or "")
        argv, port_at = with_port_option(jobs.arguments(job, shared | own, runtime))
        command = parse_python(argv)
        jobs.prepare_folders(job)
        shared.pop(b"HPD_CODE", None)  # it may have been submitted from inside a trial
        if code:
            freezing.provide(code.place, code.fetch)
            shared[b"HPD_CODE"] = os.fsencode(code.place)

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
                    raise OSError(answer.reason)
        if template is None or shim.is_stopping:
            return
        if code and (files := freezing.changed(code.place, by_time=self._is_home)):
            self._emit(CodeChanged(job.attempt, files))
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
