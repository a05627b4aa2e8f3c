"""Starts an attempt: checks what it needs, gets a template, and has that fork the shim."""

import errno
import os
from contextlib import AsyncExitStack

import anyio
from anyio.abc import TaskGroup

from hpd import failpoints
from hpd.agent import attempt_folders, attempt_spec
from hpd.agent.attempt_spec import Env, Job
from hpd.agent.input_changes import WatchedInputs
from hpd.agent.interface import AgentEvent, Prepare
from hpd.agent.preflight import Preflight, Unfit
from hpd.agent.runtime_copy import Runtimes
from hpd.agent.shim_connection import NEVER_STARTED, Observer, Shim
from hpd.agent.snapshot import shell_scripts
from hpd.agent.template_command import for_template
from hpd.agent.template_pool import TemplatePool
from hpd.agent.template_process import ScriptTemplate, Template
from hpd.model.events import InputsChanged, Journaled, Lost, Noted
from hpd.protocol.dependencies import check_formulas
from hpd.protocol.formula import FormulaError
from hpd.protocol.hardware import AttemptId
from hpd.protocol.home import Home
from hpd.protocol.launchers import launcher_of, with_port_option
from hpd.protocol.python_command import is_python
from hpd.protocol.wire_structs import Exit, Note, Order, Ready, Unsafe

#: Errors for which the machine is to blame, and not the trial.
_SHORTAGES = {
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT),
    *(errno.EROFS, errno.EIO, errno.ESTALE, errno.EACCES),
}


class _BlameFilter:
    """Passes on an attempt's events, but clears it of a failure that any trial would have met."""

    def __init__(self, job: Job, observer: Observer, preflight: Preflight) -> None:
        self._job, self._observer, self._preflight = job, observer, preflight
        self.inputs: WatchedInputs | None = None
        self.never_started = False
        self._unfit: str | None = None

    def on_output(self, attempt: AttemptId) -> None:
        self._observer.on_output(attempt)

    async def before_failure(self) -> None:
        await self._observer.before_failure()
        try:
            await self._preflight.check(self._job, self.inputs)
        except Unfit as why:
            self._unfit = str(why)
        except OSError:
            pass  # the next attempt will meet it

    def post(self, event: AgentEvent) -> None:
        if isinstance(event, Lost) and event.why == NEVER_STARTED:
            self.never_started = True
            return
        if isinstance(event, Journaled) and isinstance(exit := event.entry, Exit):
            self._preflight.reset_backoff(event.attempt.study)
            if self._unfit:
                event = Lost(event.attempt, self._unfit, blameless=True)
            elif exit.tail.startswith(b"hpd: cannot enter"):  # the folder is back already
                event = Lost(event.attempt, "its folder was away", blameless=False)
        self._observer.post(event)


class Launcher:
    def __init__(
        self,
        home: Home,
        runtimes: Runtimes,
        preflight: Preflight,
        tasks: TaskGroup,
        observer: Observer,
    ) -> None:
        self._home, self._runtimes, self._preflight = home, runtimes, preflight
        self._tasks, self._observer, self._post = tasks, observer, observer.post
        self._templates = TemplatePool(tasks)
        #: By study, its latest shared variables, with all that they were made from.
        self._shared: dict[int, tuple[object, Env]] = {}

    def start(self, job: Job, prepare: Prepare) -> Shim:
        blame = _BlameFilter(job, self._observer, self._preflight)
        shim = Shim(job.attempt, self._home, blame)
        self._tasks.start_soon(self._run, job, prepare, shim, blame)
        return shim

    def forget(self, study: int) -> None:
        self._shared.pop(study, None)
        self._preflight.forget(study)

    async def _run(self, job: Job, prepare: Prepare, shim: Shim, blame: _BlameFilter) -> None:
        # The template is held for as long as the attempt runs, since another is likely to follow.
        async with AsyncExitStack() as held:
            try:
                check_formulas(job.spec.parameters, job.params)
                changes = []
                with shim.preparing():
                    await prepare()
                    if job.code_folder:
                        blame.inputs = self._preflight.inputs(job, job.code_folder)
                    changes = await self._preflight.check(job, blame.inputs)
                if changes and blame.inputs:
                    self._preflight.watch_until_undone(job, blame.inputs, changes)
                    self._post(InputsChanged(job.attempt, changes))
                    return
                if not shim.is_stopping:
                    await self._fork(job, blame.inputs, shim, held)
            except Unfit as why:
                self._post(Lost(job.attempt, str(why), blameless=True))
                return
            except FormulaError as why:
                self._post(Lost(job.attempt, str(why), blameless=False, is_final=True))
                return
            except (OSError, ValueError) as error:
                if isinstance(error, OSError) and error.errno in _SHORTAGES:
                    await self._try_later(job, shim, str(error))
                else:
                    self._post(await could_not_start(job.attempt, error))
                return
            if blame.inputs:
                held.enter_context(self._preflight.in_use(blame.inputs))
            await shim.follow()
        if blame.never_started:
            await self._try_later(job, shim, NEVER_STARTED)

    async def _try_later(self, job: Job, shim: Shim, why: str) -> None:
        if not shim.is_stopping:
            await self._preflight.back_off(job.attempt.study, why)
        self._post(Lost(job.attempt, why, blameless=True))

    async def _fork(
        self, job: Job, inputs: WatchedInputs | None, shim: Shim, held: AsyncExitStack
    ) -> None:
        runtime = self._runtimes.path()
        shared = self._shared_variables(job, runtime, inputs)
        group = shim.group if attempt_spec.is_group(job) else None
        own = attempt_spec.own_variables(job, shim.socket, group or "")
        given = attempt_spec.arguments(job, shared | own, runtime)
        argv, port_at = with_port_option(
            shell_scripts.redirect(given, inputs.scripts if inputs else {})
        )
        command = for_template(argv if port_at else given, job.submitter.cwd, shared)
        attempt_folders.prepare_folders(job)
        if inputs and job.is_fresh and not job.is_one_of_several:
            attempt_folders.hide_checkpoints(job, f"{os.path.dirname(inputs.file)}/written")

        template: Template | ScriptTemplate | None = None
        answer: Ready | Unsafe = Ready()
        with shim.preparing():
            if job.forks_from_script and job.relay:
                template = await self._stand_in_for_script(job, argv, shared | own, held)
            elif job.forks_from_script:
                template = ScriptTemplate(f"{job.search}/fork.sock")
            elif not job.spec.warm_start:
                answer = Unsafe("warm_start is off")
            elif isinstance(command, Unsafe):
                answer = command
                if is_python(given) or launcher_of(given) or (inputs and inputs.names_python):
                    self._note(job, answer)
            else:
                wanted = self._templates.warm(job, command, shared, own)
                template, answer = await held.enter_async_context(wanted)
                self._note(job, answer)
            why_cold = answer.reason if isinstance(answer, Unsafe) else None
            if why_cold:
                template, answer = await held.enter_async_context(self._templates.cold(runtime))
                if isinstance(answer, Unsafe):
                    raise OSError(errno.EAGAIN, answer.reason)
        if template is None or shim.is_stopping:
            return
        env = shared if why_cold else {}
        if job.forks_from_script:  # whatever started the script does not run again
            env, port_at = attempt_spec.fork_variables(job), None
            given = argv = ["python"]
        order = Order(
            title=str(job.attempt),
            argv=argv,
            arguments=0 if isinstance(command, Unsafe) else command.arguments,
            env=env,
            overlay=own,
            cwd=job.submitter.cwd,
            umask=job.submitter.umask,
            limits=job.submitter.limits,
            timeout=job.spec.timeout,
            metrics=[x.name for x in (*job.spec.objectives, job.spec.judged_by) if x],
            log=job.log,
            journal=shim.journal,
            cold=why_cold,
            ranks=job.ranks,
            group=group,
            port_at=port_at,
            stall_timeout=job.spec.stall_timeout,
            stacks=f"{job.trial_dir}/stacks-{job.attempt.number}.txt",
            has_cards=bool(job.devices),
            folder=job.trial_dir,
            program=job.spec.command[0],
            command=given if given != argv else [],
            shares_ram=job.forks_from_script and not job.relay,
            is_fresh=job.is_fresh,
        )
        with shim.listen() as listener:
            failpoints.reach("sending", order)
            await template.send(order, listener)
        failpoints.reach("sent", order)

    async def _stand_in_for_script(
        self, job: Job, argv: list[str], env: Env, held: AsyncExitStack
    ) -> Template:
        """On another node than the script's, a template runs it up to its search. Raises Unfit."""
        template = await held.enter_async_context(self._templates.of_script(job, argv, env))
        if isinstance(answer := await template.answer(), Unsafe):
            why = f"cannot run the script up to its search, as {answer.reason}"
            await self._preflight.hold(job.attempt.study, why, lambda: True)
            raise Unfit(why)
        return template

    def _shared_variables(self, job: Job, runtime: str, inputs: WatchedInputs | None) -> Env:
        study, key = job.attempt.study, (attempt_spec.shared_key(job), runtime, inputs)
        if study not in self._shared or self._shared[study][0] != key:
            env = attempt_spec.shared_variables(job, self._home, runtime)
            if inputs:  # so a template serves only one state of the inputs
                env[b"HPD_CODE"], env[b"HPD_INPUTS"] = map(os.fsencode, (inputs.place, inputs.file))
            self._shared[study] = key, env
        return self._shared[study][1]

    def _note(self, job: Job, answer: Ready | Unsafe) -> None:
        if isinstance(answer, Unsafe):
            note = Note("cold", f"Trials start cold, because {answer.reason}.")
        elif answer.advice:
            note = Note("warm", answer.advice)
        else:
            return
        if job.is_one_of_several:
            self._post(Noted(job.attempt.study, note))


async def could_not_start(attempt: AttemptId, error: Exception) -> Lost:
    await anyio.sleep(1)  # the cause may pass before the trial's next attempt
    return Lost(attempt, f"it could not be started: {error}", blameless=False)
