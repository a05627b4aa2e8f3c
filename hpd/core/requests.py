"""What people ask of a study. Each request is checked in full before anything changes."""

from hpd.core.actions import Action, SaveStudy, SaveTrial, Stop, Tell
from hpd.core.admission import MOST_TRIALS, budget_of
from hpd.core.events import CancelAsked, ExtendAsked, RetryAsked, Submitted
from hpd.core.notes import add_note
from hpd.core.records import Cancelled, Failed, Failures, Halt, Progress, Running, Setbacks, Waiting
from hpd.core.state import State, Study
from hpd.protocol.attempts import Note
from hpd.protocol.errors import Refusal
from hpd.protocol.space import grid_size
from hpd.protocol.units import counted


def submit(state: State, event: Submitted, now: float) -> list[Action]:
    notes = {f"file {number}": text for number, text in enumerate(event.notes)}
    study = Study(event.id, event.spec, Progress(now, budget_of(event.spec), notes=notes))
    study.progress.code = event.code
    return _reopen(state, study, now)


def cancel(state: State, event: CancelAsked) -> list[Action]:
    study = state.studies.get(event.study)
    if study is None:
        return []
    live = study.waiting | study.running
    if event.trial is None:
        study.progress.halt = Halt("cancelled", None)
    actions: list[Action] = [SaveStudy(study)]
    for trial in live.values():
        if event.trial not in (None, trial.number):
            continue
        if isinstance(trial.phase, Running):
            trial.phase = Running("cancel")
            actions.append(Stop(trial.attempt_id, trial.attempts[-1].lease.node))
        else:
            study.move(trial, Cancelled())
            actions.append(Tell(trial))
        actions.append(SaveTrial(trial))
    return actions


def retry(state: State, event: RetryAsked, now: float) -> list[Action]:
    study, progress = event.study, event.study.progress
    for trial in event.trials:
        if not isinstance(trial.phase, Failed | Cancelled):
            raise Refusal(
                f"Trial {trial.number} is {trial.state}. "
                "Only a failed or cancelled trial can be retried."
            )
    was_cut_short = progress.halt is not None and progress.halt.state != "completed"
    if not event.trials and not (was_cut_short and study.has_budget):
        raise Refusal(
            f"{study.spec.name} has no failed or cancelled trial to retry. "
            f"For more trials: hpctl extend {study.id} --trials N"
        )
    # Retrying one trial of a stopped study doesn't bring back the rest of its search.
    if was_cut_short and (event.whole or not study.has_budget):
        progress.halt = None
    actions = _reopen(state, study, now)
    if event.code:
        progress.code = event.code
        text = "The code has changed, and from this retry on trials run it as it is now."
        add_note(study, Note(f"code {event.code.digest}", text))
    for trial in event.trials:
        trial.setbacks = Setbacks()
        study.move(trial, Waiting())
        actions += [SaveTrial(trial), Tell(trial)]
    return actions


def extend(state: State, event: ExtendAsked, now: float) -> list[Action]:
    study, progress = event.study, event.study.progress
    if not 0 < event.trials < MOST_TRIALS:
        raise Refusal("The number of trials to add must be a whole number from 1 up.")
    if progress.end or progress.halt:
        planned = progress.made
    elif progress.budget is None:
        raise Refusal(f"{study.spec.name} has no run_cap, so it goes on until it is cancelled.")
    else:
        planned = progress.budget
    if study.spec.method == "grid":
        size = grid_size(study.spec.parameters)
        if planned + event.trials > size:
            remedy = f"Add at most {size - planned}" if planned < size else "Submit a wider grid"
            raise Refusal(
                f"The grid has {counted(size, 'point')}, of which {planned} are already covered, "
                f"and each runs once. {remedy}."
            )
    progress.budget, progress.halt = min(planned + event.trials, MOST_TRIALS), None
    return _reopen(state, study, now)


def _reopen(state: State, study: Study, now: float) -> list[Action]:
    study.progress.end, study.progress.opened = None, now
    if study.id not in state.studies:
        study.turn = state.next_turn()
    study.progress.failures = Failures(latest=study.progress.failures.latest)
    state.studies[study.id] = study
    return [SaveStudy(study)]
