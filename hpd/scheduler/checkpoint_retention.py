"""Knows each trial's checkpoints and `files`, and keeps them inside the study's budget."""

import math
import re
from collections import defaultdict

from msgspec.structs import replace

from hpd.model.actions import Action, Discard, SaveStudy
from hpd.model.events import Allotted
from hpd.model.records import (
    Completed,
    Files,
    Kept,
    Progress,
    Pruned,
    Resumption,
    Running,
    Saved,
    Series,
    Trial,
)
from hpd.policies.pruners import cost
from hpd.protocol.attempts import Checkpoint, Note, Origin, Report
from hpd.protocol.units import format_size
from hpd.scheduler import preemption, series
from hpd.scheduler.notes import add_note
from hpd.scheduler.state import Study

#: A trial's files that take a smaller part of the budget are counted, but not worth a record.
_NEGLIGIBLE = 1e-5
_Worth = tuple[bool, float, int, float]


def take_checkpoint(study: Study, trial: Trial, entry: Checkpoint) -> list[Action]:
    progress = study.progress
    if trial.phase in (Running("oom"), Running("prune")):
        return []  # it was made after the point at which the attempt stopped counting
    trial.checkpoint = entry.path
    known = progress.kept.pop(entry.path, None)  # they stay in the order of their last mention
    if entry.step is None:
        progress.kept |= {entry.path: known} if known else {}
        return [SaveStudy(study)]
    trial.step = max(trial.step or 0, entry.step) if entry.is_ours else trial.step
    if entry.resumable:
        trial.resume = resumption(trial, entry.path, entry.step)
    trial.needed = entry.needed
    saved = _score(study, trial, entry.path, entry.step, entry.origin)
    if not entry.size:  # it lies outside the trial's folder, and so is not ours
        return []
    folder = (entry.twin or entry.path).rpartition("/")[0]
    for path, kept in list(progress.kept.items()):
        parent, _, name = path.rpartition("/")
        if parent == folder and not kept.is_ours and entry.siblings and name not in entry.siblings:
            del progress.kept[path]  # the script has deleted it
    progress.kept[entry.path] = Kept(
        trial.number, entry.step, entry.size, entry.is_ours, entry.twin, saved.value
    )
    progress.kept[entry.path].label = entry.origin.label
    return [SaveStudy(study), *_check_population(study, entry.size), *tidy(study)]


def take_files(study: Study, trial: Trial, size: int) -> None:
    study.progress.files.pop(trial.number, None)
    if size:
        study.progress.files[trial.number] = Files(size)


def start_afresh(study: Study, trial: Trial) -> None:
    """Its folder is set aside, where nothing deletes from it, so what stays counts for good."""
    progress = study.progress
    for path in [path for path, x in progress.kept.items() if x.trial == trial.number]:
        if _is_lent(study, _below(study, path)):
            _keep_for_good(progress, path)
        else:
            _doom(progress, path)
    if trial.number in progress.files:
        progress.for_good += progress.files.pop(trial.number).size


def take_allotment(study: Study, event: Allotted) -> list[Action]:
    study.allowance, study.lent = event.allowance, event.lent
    return tidy(study)


def resumption(trial: Trial, path: str, step: int) -> Resumption:
    metrics = {name: replace(x) for name, x in trial.metrics.items()}
    return Resumption(path, step, metrics, trial.attempts[-1].lease.node)


def take_report(study: Study, trial: Trial, report: Report) -> None:
    """A script may save first, and then report on what it has saved."""
    resume, saved = trial.resume, trial.saved
    if resume and report.step == resume.step and trial.checkpoint == resume.path:
        trial.resume = resumption(trial, resume.path, resume.step)
    if saved is None or not saved.is_current:
        return
    found = _objective(study, trial)
    if report.step not in (None, saved.step):
        saved.is_current = False
    elif found and study.spec.objectives[0].name in report.values and _may_score(saved, found):
        is_awaited = report.step is not None or math.isnan(saved.value)
        if is_awaited:
            saved.value, saved.reports = found.last, found.count
            kept = study.progress.kept.get(saved.path)
            if kept and kept.trial == trial.number:
                kept.value = saved.value


def take_restored(study: Study, trial: Trial, origin: Origin) -> None:
    """The model is that of an earlier checkpoint again, so what is reported now is its score."""
    if trial.checkpoint:
        found = _objective(study, trial)
        value = found.pick if found and isinstance(found.pick, float) else math.nan
        trial.saved = Saved(trial.checkpoint, trial.step, origin, value)


def take_resumption(study: Study, trial: Trial, resume: Resumption) -> None:
    if trial.saved and trial.saved.path == resume.path:
        trial.saved.is_current = True
    else:
        _score(study, trial, resume.path, resume.step, Origin())


def scored_checkpoint(trial: Trial) -> str | None:
    """The checkpoint to show: beside a value, only one whose model scored it."""
    is_scored = trial.is_checkpoint_scored or not isinstance(trial.phase, Completed)
    return trial.checkpoint if is_scored else None


def _score(study: Study, trial: Trial, path: str, step: int, origin: Origin) -> Saved:
    """Gives a new checkpoint the objective's last value, if that was of the same model."""
    found = _objective(study, trial)
    saved = Saved(path, step, origin, reports=trial.saved.reports if trial.saved else 0)
    if found and _may_score(saved, found):
        # Without steps, only the order tells: a report counts for one checkpoint.
        is_new = found.count != saved.reports
        if is_new if found.step is None else found.step >= step:
            saved.value, saved.reports = found.last, found.count
    trial.saved = saved
    return saved


def _may_score(saved: Saved, found: Series) -> bool:
    """Of several trainings, each scores only its own checkpoints."""
    if found.origin.claim < saved.origin.claim:
        return not saved.origin.label
    return found.origin == saved.origin


def _objective(study: Study, trial: Trial) -> Series | None:
    return trial.metrics.get(study.spec.objectives[0].name) if study.spec.objectives else None


def conclude(study: Study, trial: Trial) -> None:
    """Settles which of a trial's checkpoints stand for it, now that its attempt is over."""
    objective = next(iter(study.spec_of(trial).objectives), None)
    own = {path: x for path, x in study.progress.kept.items() if x.trial == trial.number}
    if isinstance(trial.phase, Completed) and objective and trial.checkpoint:
        values = {path: x.value for path, x in own.items()}
        if trial.saved:
            values.pop(trial.saved.path, None)
            values[trial.saved.path] = trial.saved.value
        scored = [path for path, value in values.items() if value == trial.phase.values[0]]
        trial.is_checkpoint_scored = bool(scored)
        trial.checkpoint = scored[-1] if scored else _peak(study, trial, own) or trial.checkpoint
    is_live = trial.number in study.live
    inherited = study.progress.kept.get(trial.resume.path) if trial.resume else None
    if inherited and inherited.trial != trial.number and trial.state in ("failed", "cancelled"):
        inherited.is_for_a_retry = True
    others = _of_other_trainings(study, trial, own)
    for path, kept in own.items():
        kept.ending = None if is_live else trial.state
        latest = trial.resume.path if trial.resume else None
        is_for_resuming = path == latest and not isinstance(trial.phase, Completed | Pruned)
        kept.is_final = trial.checkpoint in (path, kept.twin) or path in others or is_for_resuming
        if isinstance(trial.phase, Completed) and objective:
            kept.cost = cost(objective, trial.phase.values[0])
        # With no metric, or in a script's own search, hpd cannot tell which will be wanted.
        if kept.is_final and kept.ending == "completed" and not _is_ranked(study):
            _keep_for_good(study.progress, path)
    _conclude_files(study, trial)


def _conclude_files(study: Study, trial: Trial) -> None:
    progress = study.progress
    files = progress.files.get(trial.number)
    if files is None or not isinstance(trial.phase, Completed | Pruned):
        return
    if not _is_ranked(study) or files.size < (progress.max_size or 0) * _NEGLIGIBLE:
        progress.for_good += progress.files.pop(trial.number).size
    elif isinstance(trial.phase, Completed):
        files.cost = cost(study.spec.objectives[0], trial.phase.values[0])


def _of_other_trainings(study: Study, trial: Trial, own: dict[str, Kept]) -> set[str | None]:
    """The last and the best checkpoint of each fold or stage, but for that of the trial's own."""
    trainings = defaultdict[tuple[str, str], dict[str, Kept]](dict)
    for path, kept in own.items() if trial.checkpoint else ():
        trainings[(kept.twin or path).rpartition("/")[0], kept.label][path] = kept
    return {
        path
        for saved in trainings.values()
        if not any(trial.checkpoint in (path, x.twin) for path, x in saved.items())
        for path in (next(reversed(saved)), _peak(study, trial, saved))
    }


def _keep_for_good(progress: Progress, path: str) -> None:
    size = progress.kept.pop(path).size
    progress.for_good += size
    progress.largest_for_good = max(progress.largest_for_good, size)


def used(study: Study) -> int:
    progress = study.progress
    sizes = [x.size for x in progress.kept.values()] + [x.size for x in progress.files.values()]
    return progress.for_good + sum(sizes)


def budget_of(study: Study) -> int | None:
    is_limited = study.progress.shares_disk and study.allowance is not None
    return study.allowance if is_limited else study.progress.max_size


def least_budget(study: Study) -> int:
    protected = _protected(study)
    spare = [x.size for path, x in study.progress.kept.items() if path not in protected]
    spare += [study.progress.files[number].size for number in _spare_files(study, protected)]
    return used(study) - sum(spare)


def tidy(study: Study) -> list[Action]:
    progress, total = study.progress, used(study)
    if not total:
        return []
    protected, already = _protected(study), len(progress.doomed)
    for path in _unwanted(study, [path for path in progress.kept if path not in protected]):
        total -= _doom(progress, path)
    budget = budget_of(study)
    if budget is not None:
        # Room is left for the next checkpoint of each running trial.
        largest = max([progress.largest_for_good, *(x.size for x in progress.kept.values())])
        total -= _free(study, protected, total + largest * len(study.running) - budget)
    actions: list[Action] = [SaveStudy(study)] if len(progress.doomed) > already else []
    may_grow = (study.live or study.has_budget) and not (progress.paused or progress.halt)
    if budget is not None and total > budget and may_grow:
        shared = " that other studies leave it" * (budget != progress.max_size)
        why = (
            f"its checkpoints and files reached {format_size(total)}, over the budget of "
            f"{format_size(budget)}{shared}, and none could go: they were the best trial's, or "
            f"still needed. Raise it: hpctl resume {study.id} --max-size SIZE"
        )
        actions += preemption.pause(study, why)
    return actions


def _free(study: Study, protected: set[str], excess: int) -> int:
    """Dooms the least valuable until that much is freed, or nothing is left. Says how much."""
    if excess <= 0:
        return 0
    progress, freed = study.progress, 0
    spare: dict[str | int, _Worth] = {
        path: _worth(x) for path, x in progress.kept.items() if path not in protected
    }
    # A trial's checkpoints go before its files, without which it could not resume from them.
    for number in _spare_files(study, protected):
        spare[number] = True, -progress.files[number].cost, number, math.inf
    for item in sorted(spare, key=spare.__getitem__):
        if freed >= excess:
            break
        if isinstance(item, str):
            freed += _doom(progress, item)
        else:
            progress.doomed.append(_files_of(item))
            freed += progress.files.pop(item).size
    return freed


def _doom(progress: Progress, path: str) -> int:
    kept = progress.kept.pop(path)
    progress.doomed += filter(None, [path, kept.twin])
    return kept.size


def discard(studies: list[Study]) -> list[Action]:
    """They stay on record until they are gone, so a crash leaves none behind."""
    actions: list[Action] = []
    for study in studies:
        if fresh := [path for path in study.progress.doomed if path not in study.discarding]:
            study.discarding.update(fresh)
            actions.append(Discard(study.id, fresh))
    return actions


def _protected(study: Study) -> set[str]:
    kept = study.progress.kept
    paths: set[str | None] = set()
    live, own = study.live, defaultdict[int, dict[str, Kept]](dict)
    for path, x in kept.items():
        own[x.trial][path] = x
    # A clone's is its donor's, until it has one of its own.
    for trial in live.values() if study.spec.pbt else (live[x] for x in own if x in live):
        paths |= {trial.resume.path if trial.resume else None, trial.checkpoint, trial.needed}
        paths.add(_peak(study, trial, own[trial.number]))
        paths |= _of_other_trainings(study, trial, own[trial.number])
    best = {leader.trial for leader in study.progress.front}
    return {
        path
        for path, x in kept.items()
        if {path, x.twin or path} & paths
        or (x.ending == "completed" and x.is_final and (x.trial in best or not _is_ranked(study)))
        or (study.lent and any(_is_lent(study, _below(study, y)) for y in (path, x.twin or path)))
    }


def _spare_files(study: Study, protected: set[str]) -> list[int]:
    """The trials whose files may go. A Trainer's checkpoints may lie among them."""
    progress = study.progress
    wanted = {leader.trial for leader in progress.front} | set(study.live)
    for path in protected:
        kept = progress.kept[path]
        if _below(study, path).startswith(f"{_files_of(kept.trial)}/"):
            wanted.add(kept.trial)
    return [
        number
        for number in (progress.files if _is_ranked(study) else ())
        if number not in wanted and not _is_lent(study, _files_of(number))
    ]


def _files_of(trial: int) -> str:
    return f"trials/{trial}/files"


def _below(study: Study, path: str) -> str:
    """The part of it that follows the study's folder."""
    found = re.search(rf"/{study.id}/((trials/\d+|job)/.*)", path, re.DOTALL)
    return found[1] if found else path


def _is_lent(study: Study, path: str) -> bool:
    """Whether another study names it, something in it, or a folder above it."""
    return any(
        not x or f"{path}/".startswith(f"{x}/") or x.startswith(f"{path}/") for x in study.lent
    )


def _is_ranked(study: Study) -> bool:
    return bool(study.spec.objectives) and study.progress.driver is None


def _unwanted(study: Study, spare: list[str]) -> set[str]:
    """Those that go however much room there is."""
    kept = study.progress.kept
    if not _is_ranked(study):
        return {path for path in spare if kept[path].is_ours and not kept[path].is_final}
    finished = {(x.cost, x.trial) for x in kept.values() if x.ending == "completed" and x.is_final}
    leading = {trial for _, trial in sorted(finished)[: study.spec.checkpoints.keep_best]}

    live = study.live

    def is_wanted(x: Kept) -> bool:
        if x.is_for_a_retry:
            return True
        if x.trial in live:
            return not x.is_ours  # a Trainer has `save_total_limit` for its older ones
        return x.is_final and (x.trial in leading or x.ending in ("failed", "cancelled", None))

    return {path for path in spare if not is_wanted(kept[path])}


def _worth(kept: Kept) -> _Worth:
    return kept.is_final and kept.ending is not None, -kept.cost, kept.trial, kept.step


def _peak(study: Study, trial: Trial, own: dict[str, Kept]) -> str | None:
    """The best checkpoint of a trial whose value is its best report."""
    found = _objective(study, trial)
    if found is None or series.pick_of(study.spec.objectives[0], found) not in ("min", "max"):
        return None
    known = [path for path, kept in own.items() if not math.isnan(kept.value)]
    return min(
        known, key=lambda path: cost(study.spec.objectives[0], own[path].value), default=None
    )


def _check_population(study: Study, size: int) -> list[Action]:
    pbt, budget = study.spec.pbt, budget_of(study)
    if pbt is None or budget is None or size * (pbt.population + 1) <= budget:
        return []
    text = (
        f"A checkpoint takes {format_size(size)}, so a population of {pbt.population} needs "
        f"{format_size(size * (pbt.population + 1))} or more, and the budget is "
        f"{format_size(budget)}. The study will pause when that is used. "
        f"Raise it: hpctl resume {study.id} --max-size SIZE"
    )
    return add_note(study, Note("budget", text))
