"""Decides which checkpoints and `files` of trials are deleted, and keeps them within the budget.

A checkpoint is protected while a live trial needs it, it is the best trial's, or another study
names it. Of the rest, the unwanted go at once, and the others when room is short.
"""

import contextlib
import math
import re
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from posixpath import basename, dirname

from hpd.model.actions import Discard
from hpd.model.checkpoint import Outputs, StoredCheckpoint
from hpd.model.events import Allotted
from hpd.model.phase import Completed, Live, Pruned
from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.protocol.units import format_size
from hpd.protocol.wire_structs import Checkpoint
from hpd.scheduler import checkpoint_scores, metric_series, preemption, transitions
from hpd.scheduler.state import State

#: A trial's files that take a smaller part of the budget are counted, but not worth a record.
_NEGLIGIBLE = 1e-5


def take_checkpoint(study: Study, trial: Trial, entry: Checkpoint) -> None:
    disk = study.record.disk
    with _changing(study, trial.number) as outputs:
        own = outputs.checkpoints
        known = own.pop(entry.path, None)
        if entry.step is None:
            own |= {entry.path: known} if known else {}  # it is now the last to be mentioned
            return
        disk.used -= known.size if known else 0
        if not entry.size:  # it lies outside the trial's folder, and so is not ours to delete
            return
        for path in _deleted_by_the_script(own, entry):
            disk.used -= own.pop(path).size
        assert trial.latest is not None
        own[entry.path] = StoredCheckpoint(
            entry.step,
            entry.size,
            entry.is_ours,
            entry.twin,
            trial.latest.value,
            entry.origin.label,
        )
        for path, stored in own.items():
            stored.is_needed = path in entry.needs
        disk.used += entry.size
        disk.largest_checkpoint = max(disk.largest_checkpoint, entry.size)
    study.policy.on_checkpoint(study, entry.size)
    enforce_budget(study)


def _deleted_by_the_script(own: dict[str, StoredCheckpoint], new: Checkpoint) -> list[str]:
    folder = dirname(new.twin or new.path)
    beside = [path for path, x in own.items() if dirname(path) == folder and not x.is_ours]
    return [x for x in beside if new.siblings and basename(x) not in new.siblings]


def take_files(study: Study, trial: Trial, size: int) -> None:
    if size or trial.number in study.outputs.by_trial:
        with _changing(study, trial.number) as outputs:
            study.record.disk.used += size - outputs.files_size
            outputs.files_size = size


def take_allotments(state: State, event: Allotted) -> None:
    for id, allotment in event.by_study.items():
        study = state.studies[id]
        study.outputs.allowance, study.outputs.lent = allotment
        if not event.is_loading:
            enforce_budget(study)
            transitions.save(study)


def take_discarded(study: Study, paths: list[str]) -> None:
    disk, gone = study.record.disk, set(paths)
    disk.to_delete = [path for path in disk.to_delete if path not in gone]
    study.outputs.being_deleted -= gone


def drop_progress(study: Study, trial: Trial) -> None:
    """For a trial that must not go on from its earlier attempts. Its folder is set aside, where
    nothing is deleted, so what stays there counts for good."""
    study.policy.forget(study, trial)
    trial.is_fresh = True
    trial.resume = trial.checkpoint = trial.latest = trial.needed_checkpoint = None
    transitions.save(study, trial)
    with _changing(study, trial.number) as outputs:
        for path in list(outputs.checkpoints):
            if not _is_lent(study, path):
                _delete(study, outputs, path)
        outputs.checkpoints, outputs.files_size = {}, 0


def reopen(study: Study, trial: Trial) -> None:
    with _changing(study, trial.number) as outputs:
        outputs.ending = None


def conclude(study: Study, trial: Trial) -> None:
    """Settles which of a trial's checkpoints stand for it, now that its attempt is over."""
    checkpoint_scores.choose_final(study, trial)
    phase, resumes_from = trial.phase, trial.resume.path if trial.resume else None
    owner = study.outputs.owners.get(resumes_from or "", trial.number)
    if resumes_from and owner != trial.number and trial.state in ("failed", "cancelled"):
        with _changing(study, owner) as donated:
            donated.checkpoints[resumes_from].is_for_a_retry = True
    if trial.number not in study.outputs.by_trial:
        return

    is_finished = isinstance(phase, Completed | Pruned)
    with _changing(study, trial.number) as outputs:
        outputs.ending = None if isinstance(phase, Live) else trial.state
        if isinstance(phase, Completed) and phase.values:
            outputs.cost = metric_series.cost(study.spec.objectives[0], phase.values[0])
        final = _of_other_trainings(study, trial) | {None if is_finished else resumes_from}
        for path, stored in list(outputs.checkpoints.items()):
            stored.is_needed &= not is_finished
            stored.is_final = trial.checkpoint in (path, stored.twin) or path in final
            # What is taken off the record stays on the disk, and counted, for good.
            if stored.is_final and isinstance(phase, Completed) and not _is_ranked(study):
                del outputs.checkpoints[path]
        is_negligible = outputs.files_size < (study.record.disk.budget or 0) * _NEGLIGIBLE
        if is_finished and (is_negligible or not _is_ranked(study)):
            outputs.files_size = 0


def budget_of(study: Study) -> int | None:
    disk, allowance = study.record.disk, study.outputs.allowance
    return allowance if disk.is_shared and allowance is not None else disk.budget


def least_budget(study: Study) -> int:
    return study.record.disk.used - sum(size for *_, size in _expendable(study))


def enforce_budget(study: Study) -> None:
    record, disk = study.record, study.record.disk
    if not disk.used:
        return
    _delete_unwanted(study)
    if (budget := budget_of(study)) is None:
        return
    # Room is left for the next checkpoint of each running trial. The largest may have gone, which
    # is worth finding out only when room seems short.
    if _is_ranked(study) and disk.used > budget - disk.largest_checkpoint * len(study.running):
        stored = (x for each in study.outputs.by_trial.values() for x in each.checkpoints.values())
        disk.largest_checkpoint = max((x.size for x in stored), default=0)
    most = budget - disk.largest_checkpoint * len(study.running)
    for trial, path, size in _expendable(study) if disk.used > most else ():
        with _changing(study, trial) as outputs:
            if path:
                _delete(study, outputs, path)
            else:
                disk.to_delete.append(_files_of(trial))
                disk.used, outputs.files_size = disk.used - size, 0
        if disk.used <= most:
            break
    may_grow = (study.live or study.has_trials_left) and not (record.paused or record.halt)
    if disk.used > budget and may_grow:
        shared = " that other studies leave it" * (budget != disk.budget)
        why = (
            f"its checkpoints and files reached {format_size(disk.used)}, over the budget of "
            f"{format_size(budget)}{shared}, and none could go: they were the best trial's, or "
            f"still needed. Raise it: hpctl resume {study.id} --max-size SIZE"
        )
        preemption.pause(study, why)


def discard(study: Study) -> None:
    """Asks for the deletion of all that has been given up since the last call."""
    asked = study.outputs.being_deleted
    if paths := [path for path in study.record.disk.to_delete if path not in asked]:
        asked.update(paths)
        transitions.emit(study, Discard(study.id, paths))


@contextlib.contextmanager
def _changing(study: Study, trial: int) -> Iterator[Outputs]:
    """Afterwards the index is brought up to date, and the outputs are saved."""
    index = study.outputs
    outputs = index.by_trial.get(trial) or Outputs()
    paths, place = set(outputs.checkpoints), (outputs.cost, trial) if outputs.is_ranked else None
    yield outputs
    for path in paths - outputs.checkpoints.keys():
        index.owners.pop(path, None)
    index.owners |= dict.fromkeys(outputs.checkpoints, trial)
    if place:
        del index.ranking[bisect_left(index.ranking, place)]
    if outputs.is_ranked:
        insort(index.ranking, (outputs.cost, trial))
    if outputs.checkpoints or outputs.files_size:
        index.by_trial[trial] = outputs
        index.unsettled.add(trial)
    elif index.by_trial.pop(trial, None):
        index.unsettled.discard(trial)
    else:
        return  # it has never had any
    transitions.save_outputs(study, trial)


def _delete(study: Study, outputs: Outputs, path: str) -> None:
    stored, disk = outputs.checkpoints.pop(path), study.record.disk
    disk.to_delete += filter(None, [path, stored.twin])
    disk.used -= stored.size


def _delete_unwanted(study: Study) -> None:
    index, needed = study.outputs, _needed_by_live_trials(study)
    outranked = {trial for _, trial in index.ranking[study.spec.checkpoints.keep_best :]}
    for trial in sorted(index.unsettled | outranked):
        outputs = index.by_trial[trial]
        is_leading = outputs.is_ranked and trial not in outranked
        unwanted = [
            path
            for path, stored in outputs.checkpoints.items()
            if not _is_wanted(study, outputs, stored, is_leading)
        ]
        if spare := [x for x in unwanted if not _is_protected(study, trial, x, needed)]:
            with _changing(study, trial):
                for path in spare:
                    _delete(study, outputs, path)
        if spare == unwanted and outputs.ending:
            index.unsettled.discard(trial)


def _is_wanted(study: Study, outputs: Outputs, stored: StoredCheckpoint, is_leading: bool) -> bool:
    """Whether it stays for as long as there is room."""
    if not _is_ranked(study):
        return stored.is_final or not stored.is_ours
    if stored.is_for_a_retry or stored.is_needed:
        return True
    if outputs.ending is None:
        return not stored.is_ours  # a Trainer has `save_total_limit` for its older ones
    return stored.is_final and (is_leading or outputs.ending in ("failed", "cancelled"))


def _is_protected(study: Study, trial: int, path: str, needed: set[str | None]) -> bool:
    outputs = study.outputs.by_trial[trial]
    stored = outputs.checkpoints[path]
    paths = path, stored.twin or path
    is_result = outputs.ending == "completed" and stored.is_final
    is_winners = is_result and (not _is_ranked(study) or _is_on_the_front(study, trial))
    return is_winners or any(x in needed or _is_lent(study, x) for x in paths)


def _needed_by_live_trials(study: Study) -> set[str | None]:
    live, paths = study.live, set[str | None]()
    # A clone goes on from its donor's checkpoint, until it has one of its own.
    for number in live if study.policy.makes_clones else study.outputs.unsettled:
        if trial := live.get(number):
            own = study.outputs.checkpoints_of(number)
            paths |= {trial.resume.path if trial.resume else None, trial.checkpoint}
            paths |= {trial.needed_checkpoint, checkpoint_scores.best_of(study, trial, own)}
            paths |= _of_other_trainings(study, trial)
            paths |= {path for path, stored in own.items() if stored.is_needed}
    return paths


def _expendable(study: Study) -> list[tuple[int, str, int]]:
    """The trial, path and size of all that could go, least valuable first. No path is `files`."""
    needed, found = _needed_by_live_trials(study), []
    for trial, outputs in study.outputs.by_trial.items():
        files = _files_of(trial)
        are_files_needed = trial in study.live or _is_on_the_front(study, trial)
        for path, stored in outputs.checkpoints.items():
            if _is_protected(study, trial, path, needed):
                are_files_needed |= _below_study(study, path).startswith(f"{files}/")
            else:
                # What a retry would read goes after the checkpoint that it would resume from.
                is_result = (stored.is_final or stored.is_needed) and outputs.ending is not None
                worth = (
                    is_result,
                    -outputs.cost,
                    trial,
                    math.inf if stored.is_needed else stored.step,
                )
                found.append((worth, (trial, path, stored.size)))
        may_go = _is_ranked(study) and not are_files_needed and not _is_lent(study, files)
        if outputs.files_size and may_go:
            # They go after its checkpoints, which could not be resumed from without them.
            worth = True, -outputs.cost, trial, math.inf
            found.append((worth, (trial, "", outputs.files_size)))
    return [item for _, item in sorted(found, key=lambda pair: pair[0])]


def _of_other_trainings(study: Study, trial: Trial) -> set[str | None]:
    """The last and the best checkpoint of each fold or stage, but for that of the trial's own."""
    trainings = defaultdict[tuple[str, str], dict[str, StoredCheckpoint]](dict)
    for path, x in study.outputs.checkpoints_of(trial.number).items() if trial.checkpoint else ():
        if not checkpoint_scores.is_for_resuming(path):
            trainings[dirname(x.twin or path), x.label][path] = x
    return {
        path
        for saved in trainings.values()
        if not any(trial.checkpoint in (path, x.twin) for path, x in saved.items())
        for path in (next(reversed(saved)), checkpoint_scores.best_of(study, trial, saved))
    }


def _is_ranked(study: Study) -> bool:
    """With no metric, or where trials state their own results, any checkpoint may be wanted."""
    return bool(study.spec.objectives) and study.source.chooses_params


def _is_on_the_front(study: Study, trial: int) -> bool:
    return any(leader.trial == trial for leader in study.record.front)


def _is_lent(study: Study, path: str) -> bool:
    """Whether another study names it, something in it, or a folder above it."""
    if not study.outputs.lent:
        return False
    own = f"{_below_study(study, path)}/"
    return any(not x or own.startswith(f"{x}/") or x.startswith(own) for x in study.outputs.lent)


def _below_study(study: Study, path: str) -> str:
    found = re.search(rf"/{study.id}/((trials/\d+|job)/.*)", path, re.DOTALL)
    return found[1] if found else path


def _files_of(trial: int) -> str:
    return f"trials/{trial}/files"
