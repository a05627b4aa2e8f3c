"""Trials that a script asks for, as it runs its own search.

The script is the study's controller. It waits without a lease while trials fork from it, and takes
a lease again before it goes on. Or it keeps its lease, and runs them in place.
"""

from typing import ClassVar

import msgspec
from msgspec.structs import asdict, replace

from hpd.model.actions import Send
from hpd.model.footprint import Footprint
from hpd.model.phase import Completed, Failed, Live, Pruned, Waiting
from hpd.model.search_controller import Controller
from hpd.model.study import Source, Study
from hpd.model.study_record import Failures, Halt
from hpd.model.trial import JOB, Trial
from hpd.policies.registry import policy_for
from hpd.profiling import timed_metrics
from hpd.protocol import wire_structs as entries
from hpd.protocol.errors import Refusal
from hpd.protocol.spec import StudySpec
from hpd.protocol.wire_structs import Ended, Entry, News, Searching
from hpd.scheduler import commands, results, transitions
from hpd.sources import in_place
from hpd.sources.result_goal import ResultGoal

_NO_RESULT = "its process ended before the objective returned"


class Script(Source, tag="script"):
    chooses_params: ClassVar[bool] = False

    process: Controller
    attempt: int = 0  # of the script, that began the search
    search: int = -1  # counts the script's searches
    first: int = 0  # the number of this search's first trial
    serial: int = 0  # of its last request for trials
    method_name: str = ""
    #: Ends of trials that the script has yet to acknowledge.
    unheard: dict[int, Ended] = msgspec.field(default_factory=dict)
    fault: str | None = None  # why the search cannot go on
    in_place: dict[int, Trial] = msgspec.field(default_factory=dict)  # those that the script runs
    last_failure: str = ""
    all_failed: str | None = None  # why, if every trial of one of its searches has
    result_goal: ResultGoal | None = None  # if the script gives its result no goal

    @property
    def controller(self) -> Controller:
        return self.process

    def method(self, study: Study) -> str:
        return self.method_name

    def is_ready(self) -> bool:
        """Until the script has heard of a trial's end, a callback may yet stop the search."""
        return self.process.stage == "searching" and not self.unheard

    def next_trial(self, study: Study) -> Trial:
        return Trial(study.id, study.record.created, {})

    def on_entry(self, study: Study, trial: Trial, entry: Entry) -> None:
        stage = self.process.stage if trial.number == JOB and trial.runs_on else None
        match entry:
            case entries.Chosen(params=params):
                trial.params = params
            case entries.Concluded():
                trial.attempt.concluded = entry
                self._find_goal(study, trial, entry)
            case Searching() if stage == "outside":
                self._begin_search(study, trial, entry)
            case entries.Wanted() if stage == "searching":
                self.serial = entry.serial
                for number in entry.heard:
                    self.unheard.pop(number, None)
                self._set_limit(study, entry.limit)
            case entries.Returning(in_place=True) if stage == "searching":
                self.process.stage = "returning"
                _interrupt_trials(study)
            case entries.Returning() if stage in ("searching", "outside"):
                self.process.stage = "returning" if stage == "searching" else "outside"
                self._end_search(study)
                is_all = 0 < study.record.created - self.first <= study.record.failures.count
                if is_all and not study.record.front:
                    self.all_failed = f"no trial completed; {study.record.failures.latest}"
            case entries.InPlace() if trial.number == JOB:
                number, node = self.first + entry.index, trial.attempt.lease.node
                if entry.concluded and number in self.in_place:
                    self._find_goal(study, self.in_place[number], entry.concluded)
                in_place.take(study, self.in_place, number, node, entry)

    def on_silent_exit(self, study: Study, trial: Trial) -> Failed | None:
        if trial.number == JOB:
            return None
        concluded = trial.attempt.concluded
        return Failed(concluded.reason or "" if concluded else _NO_RESULT)

    def on_moved(self, study: Study, trial: Trial) -> None:
        self.unheard.pop(trial.number, None)
        if trial.number == JOB or isinstance(phase := trial.phase, Live):
            return
        if isinstance(phase, Failed):
            self.last_failure = f"trial {trial.number}: {phase.reason}"
        if not trial.is_in_place:
            reason = phase.reason[:500] if isinstance(phase, Failed | Pruned) else trial.state
            ended = Ended(trial.number, trial.attempt_id.number, trial.state, reason)
            self.unheard[trial.number] = ended

    def after_attempt(self, study: Study, trial: Trial) -> None:
        """Trials cannot go on without the script's process."""
        if trial.number != JOB:
            return
        record, phase = study.record, trial.phase
        self.process.stage, record.planned = "outside", record.created
        in_place.interrupt(study, self.in_place, trial.attempt.ended)
        if isinstance(phase, Waiting):
            _interrupt_trials(study)
            return
        if self.result_goal and record.front:
            self.result_goal.assume(study)
        if isinstance(phase, Failed):
            why = f"the script failed: {phase.reason}\n{phase.output}".rstrip()
            record.halt = Halt("failed", why)
        elif not isinstance(phase, Completed):
            record.halt = Halt("cancelled", None)
        elif self.all_failed:
            record.halt = Halt("failed", self.all_failed)
        else:
            failed = record.counts.get("failed")
            why = f"{failed} of {record.created} trials failed; the last was {self.last_failure}"
            record.halt = Halt("completed", why if failed else None)
        self._end_search(study)

    def send_news(self, study: Study, again: bool = False) -> None:
        job = study.running.get(JOB)
        if job is None or self.attempt != job.attempt_id.number:
            return
        news = News(
            search=self.search,
            serial=self.serial,
            first=self.first,
            made=study.record.created,
            is_open=study.has_trials_left,
            ended=list(self.unheard.values()),
            fault=self.fault or _why_hopeless(study),
            may_return=self.process.stage == "outside",
        )
        message = Send(job.attempt_id, job.attempt.lease.node, news)
        # The last one is no field, so it is not stored, and a restarted daemon sends it again.
        if again or message != self.__dict__.get("sent"):
            self.__dict__["sent"] = message
            transitions.emit(study, message)

    def abort(self, study: Study, why: str) -> None:
        """The script hears of it as an exception from its call."""
        self.fault = why
        self._end_search(study)

    def trials_to_retry(self, study: Study, asked: list[Trial], whole: bool) -> list[Trial]:
        """What the script has been told is final."""
        if not whole or not study.record.end or not any(map(study.is_controller, asked)):
            raise Refusal(
                f"The script of {study.spec.name} runs its own search, whose trials are final. To "
                "try a trial's parameters again, submit the script with those. Only if the script "
                f"itself fails or is cancelled does `hpctl retry {study.id}` take its search up."
            )
        return [x for x in asked if x.number == JOB or x.number in self.unheard]

    def check_extension(self, study: Study, planned: int, more: int) -> None:
        raise Refusal(
            f"The script of {study.spec.name} decides how many trials it runs. "
            "Raise its n_trials, and submit it again."
        )

    def _begin_search(self, study: Study, job: Trial, entry: Searching) -> None:
        record, process = study.record, self.process
        self.attempt, self.serial, self.fault = job.attempt.number, 0, None
        self.method_name, record.failures = entry.method, Failures()
        process.stage = "outside" if entry.runs == "in place" else "searching"
        process.lease, process.held = job.attempt.lease, entry.held
        process.has_fork_point, process.why_local = entry.runs == "forked", entry.why_local
        try:
            schedule = msgspec.json.decode(entry.policy, type=entries.Policy)
        except msgspec.DecodeError as error:
            schedule = entries.Policy()
            self.fault = f"its scheduler cannot be carried over: {error}"
        transitions.set_spec(study, replace(_trials_spec(process, entry), **asdict(schedule)))
        if entry.returns is None:
            self.result_goal = None
        else:
            self.result_goal = self.result_goal or ResultGoal(entry.returns)
            self.result_goal.apply(study)
        transitions.take_note(study, timed_metrics.note(study.spec))
        policy, is_new = policy_for(study.spec), entry.search != self.search or entry.is_fresh
        if is_new or type(policy) is not type(study.policy):
            transitions.set_policy(study, policy)
        if is_new:
            starts_over = entry.search <= self.search
            is_same = entry.continues or entry.search == self.search
            keeps_best = entry.has_earlier_trials and is_same
            self._end_search(study)  # an earlier attempt's trials may be waiting
            self.search, self.first, self.unheard = entry.search, record.created, {}
            self.all_failed = None if starts_over or entry.continues else self.all_failed
            if (starts_over or not entry.continues) and not keeps_best:
                record.front, record.footprint = [], Footprint()
        self._set_limit(study, entry.limit)

    def _find_goal(self, study: Study, trial: Trial, concluded: entries.Concluded) -> None:
        if self.result_goal and concluded.values:
            self.result_goal.take(study, trial, concluded.values[0])

    def _set_limit(self, study: Study, limit: int | None) -> None:
        created = study.record.created
        wanted = None if limit is None else max(self.first + limit, created)
        study.record.planned = created if self.fault else wanted

    def _end_search(self, study: Study) -> None:
        study.record.planned = study.record.created
        commands.cancel_trials(study, [x for x in study.live.values() if x.number != JOB])
        in_place.interrupt(study, self.in_place, None)
        transitions.save(study)


def _interrupt_trials(study: Study) -> None:
    for trial in study.running.values():
        if trial.number != JOB and trial.runs_on:
            transitions.stop(study, trial, "script restarts")


def _why_hopeless(study: Study) -> str | None:
    is_idle = not study.waiting and study.running.keys() <= {JOB}
    is_stuck = is_idle and study.has_trials_left and results.is_hopeless(study)
    return results.why_hopeless(study) if is_stuck else None


def _trials_spec(script: Controller, entry: Searching) -> StudySpec:
    """The script's options now apply to each trial."""
    spec, ask = script.spec, script.spec.resources
    ask = replace(ask, ranks=entry.ranks or ask.ranks)
    if entry.gpus is not None:
        ask = replace(ask, gpus=entry.gpus, ranks=entry.gpus or ask.ranks)
    at_once = min(filter(None, [spec.max_concurrent, entry.at_once]), default=None)
    ask = replace(ask, cpus=entry.cpus or ask.cpus)
    return replace(spec, objectives=entry.objectives, resources=ask, max_concurrent=at_once)
