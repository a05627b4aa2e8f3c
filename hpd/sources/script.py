"""Follows a job whose script runs its own search.

At its first search the job becomes the study's driver and leaves the trial list. It then waits
without a lease while each trial runs the script again, and takes a lease again before it goes on.
"""

import re

import msgspec
from msgspec.structs import asdict, replace

from hpd.model.actions import Action, DropRungs, Inform, SaveSpec, SaveStudy, SaveTrial, Stop
from hpd.model.records import (
    JOB,
    Cancelled,
    Completed,
    Driver,
    Failed,
    Failures,
    Footprint,
    Halt,
    Lease,
    Program,
    Running,
    Trial,
    Waiting,
)
from hpd.protocol.attempts import News, Policy, Returning, Searching, Wanted
from hpd.protocol.command import ENVVAR, escape, macros_in
from hpd.protocol.launchers import launcher_of
from hpd.protocol.python_command import is_python
from hpd.protocol.spec import StudySpec
from hpd.scheduler import commands, results
from hpd.scheduler.admission import objection
from hpd.scheduler.state import Clearing, State, Study

_SECRET = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)(_|$)")
_SHORTEST_SECRET = 8


def apply(
    state: State, study: Study, job: Trial, entry: Searching | Wanted | Returning, now: float
) -> list[Action]:
    if job.number != JOB or job.phase != Running():
        return []
    if isinstance(entry, Searching):
        return _begin(state, study, job, entry, now)
    progress, driver = study.progress, study.progress.driver
    if driver is None or driver.stage != "searching":
        return []
    if isinstance(entry, Returning):
        driver.stage, progress.budget = "returning", progress.made
        return [SaveStudy(study), *_cancel_trials(study)]
    driver.serial = entry.serial
    for number in entry.heard:
        driver.unheard.pop(number, None)
    _set_limit(study, driver, entry.limit)
    return [SaveStudy(study)]


def after_attempt(study: Study, job: Trial) -> list[Action]:
    """The driver's process has gone, and its trials cannot go on without it."""
    progress, driver = study.progress, study.progress.driver
    assert driver is not None
    driver.stage, progress.budget = "outside", progress.made
    if isinstance(job.phase, Waiting):
        actions: list[Action] = []
        for trial in study.running.values():
            if trial.phase == Running():
                trial.phase = Running("script restarts")
                actions += [SaveTrial(trial), Stop(trial.attempt_id, trial.attempts[-1].lease.node)]
        return actions
    if isinstance(job.phase, Failed):
        why = f"the script failed: {job.phase.reason}\n{job.phase.output}".rstrip()
        progress.halt = Halt("failed", why)
    else:
        progress.halt = Halt("completed" if isinstance(job.phase, Completed) else "cancelled", None)
    return _cancel_trials(study)


def inform(studies: list[Study]) -> list[Action]:
    """Each driver is told how its search stands whenever that changes, and after a restart."""
    actions: list[Action] = []
    for study in studies:
        driver, job = study.progress.driver, study.running.get(JOB)
        if driver is None or job is None or driver.attempt != job.attempt_id.number:
            continue
        news = News(
            search=driver.search,
            serial=driver.serial,
            first=driver.first,
            made=study.progress.made,
            is_open=study.has_budget,
            ended=list(driver.unheard.values()),
            fault=driver.fault or _hopelessness(study),
            may_return=driver.stage == "outside",
        )
        if study.told != (job.attempt_id, news):
            study.told = job.attempt_id, news
            actions.append(Inform(job.attempt_id, job.attempts[-1].lease.node, news))
    return actions


def give_up(study: Study, why: str) -> list[Action]:
    """The script hears of it as an exception from its call."""
    assert study.progress.driver is not None
    study.progress.driver.fault, study.progress.budget = why, study.progress.made
    return [SaveStudy(study), *_cancel_trials(study)]


def _begin(state: State, study: Study, job: Trial, entry: Searching, now: float) -> list[Action]:
    progress, attempt = study.progress, job.attempts[-1]
    if progress.driver is None:
        progress.driver = Driver(study.spec, attempt.lease)
        progress.made, progress.counts = 0, {}
    elif progress.driver.stage != "outside":
        return []
    driver = progress.driver
    actions: list[Action] = [SaveSpec(study), SaveStudy(study)]
    if entry.search != driver.search:
        driver.search, driver.first, driver.unheard = entry.search, progress.made, {}
        study.rungs, progress.round, progress.vacant = {}, 0, []
        actions.append(DropRungs(study.id))
        if not entry.continues:
            progress.front, progress.footprint, study.estimators = [], Footprint(), {}
    driver.stage, driver.attempt, driver.serial, driver.fault = "searching", attempt.number, 0, None
    driver.lease, driver.held, driver.method = attempt.lease, entry.held, entry.method
    progress.failures = Failures()
    try:
        policy = msgspec.json.decode(entry.policy, type=Policy)
    except msgspec.DecodeError as error:
        policy, driver.fault = Policy(), f"its scheduler cannot be carried over: {error}"
    study.spec = _trials_spec(driver, entry, policy)
    _set_limit(study, driver, entry.limit)

    # What it keeps on its cards is known only once they have been read again.
    state.clearing += [
        Clearing(attempt.lease.node, job.attempt_id, study.label(job), share, now)
        for share in (replace(share, unexplained=2**62) for share in attempt.lease.cards)
    ]
    attempt.lease = Lease(attempt.lease.node, (), 0.0, 0)
    attempt.use.gpu = None
    state.hold(study, job)
    if why := objection(state, study.spec.resources):
        actions += give_up(study, f"its resources_per_trial can never be met: {why}")
    return actions


def _trials_spec(driver: Driver, entry: Searching, policy: Policy) -> StudySpec:
    """The job's options now apply to each trial."""
    spec, ask = driver.spec, driver.spec.resources
    if not is_python(spec.command) or launcher_of(spec.command) or not entry.is_command:
        # Only the process that searches runs again, and not whatever started it.
        spec = replace(spec, command=_without_secrets(entry, spec))
        driver.program, ask = Program(entry.cwd, entry.env), replace(ask, ranks=entry.ranks)
    if entry.gpus is not None:
        ask = replace(ask, gpus=entry.gpus, ranks=entry.gpus or ask.ranks)
    at_once = min(filter(None, [spec.max_concurrent, entry.at_once]), default=None)
    ask = replace(ask, cpus=entry.cpus or ask.cpus)
    spec = replace(spec, **asdict(policy))
    return replace(spec, objectives=entry.objectives, resources=ask, max_concurrent=at_once)


def _without_secrets(entry: Searching, job: StudySpec) -> list[str]:
    """A study's command is shown, so variables that a wrapper has filled in are named again."""
    words, cited = [escape(word) for word in entry.argv], macros_in(job.command)
    variables = {
        x.decode(errors="replace"): y.decode(errors="replace") for x, y in entry.env.items()
    }
    for name, value in sorted(variables.items(), key=lambda pair: -len(pair[1])):
        is_secret = _SECRET.search(name) or (ENVVAR + name in cited and not name.startswith("HPD_"))
        if is_secret and name.isidentifier() and len(value) >= _SHORTEST_SECRET:
            words[1:] = [x.replace(escape(value), f"${{{ENVVAR}{name}}}") for x in words[1:]]
    return words


def _set_limit(study: Study, driver: Driver, limit: int | None) -> None:
    made = study.progress.made
    wanted = None if limit is None else max(driver.first + limit, made)
    study.progress.budget = made if driver.fault else wanted


def _hopelessness(study: Study) -> str | None:
    if study.has_budget and results.is_hopeless(study) and not study.running.keys() - {JOB}:
        return None if study.waiting else results.why_hopeless(study)
    return None


def _cancel_trials(study: Study) -> list[Action]:
    live = list(study.live.values())
    return [
        action
        for trial in live
        if trial.number != JOB and not isinstance(trial.phase, Cancelled)
        for action in commands.cancel_trial(study, trial)
    ]
