"""Finds the study or trial that a request names."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from hpd.daemon.engine import Engine
from hpd.model.study import Study
from hpd.model.trial import JOB, Trial
from hpd.protocol.errors import Refusal
from hpd.protocol.messages import AboutStudy, Cancel, Remove
from hpd.sources.job import Job

_MOST_LISTED = 20


def find_study(engine: Engine, request: AboutStudy) -> Study:
    engine.settle()
    reference = request.study
    is_id = reference.isdecimal() and len(reference) < 19
    study = by_id(engine, int(reference)) if is_id else None
    if isinstance(request, Remove) and (name := request.found_by if study else reference):
        _check_unambiguous(engine, name, request.cwd, study)
    if study is None and (ids := _nearest(engine, reference, request.cwd, most=1)[1]):
        if isinstance(request, Cancel) and (note := other_project_note(engine, request)):
            raise Refusal(f"{note[0]} Nothing was cancelled. If you mean it, give its id.")
        study = by_id(engine, ids[0])
    if study is None:
        from difflib import get_close_matches  # which would slow the daemon's start

        close = get_close_matches(reference[:200], engine.db.names(), 1)
        hint = f"Did you mean {close[0]!r}?" if close else "`hpctl ls` lists them."
        raise Refusal(f"There is no study {reference!r}. {hint}")
    return study


def other_project_note(engine: Engine, request: AboutStudy) -> list[str]:
    """One note if the request's name means a study of another project, and otherwise none."""
    name = request.study
    if not request.cwd or name.isdecimal():
        return []
    is_ours, ids = _nearest(engine, name, request.cwd, most=1)
    if is_ours or not ids:
        return []
    folder = engine.db.submitter(ids[0]).cwd
    return [f"This project has no study {name!r}. Study {ids[0]} was submitted from {folder}."]


def _nearest(engine: Engine, name: str, cwd: str | None, most: int = -1) -> tuple[bool, list[int]]:
    """Whether the nearest studies of that name are this project's, and their ids, newest first.

    Nearest are those submitted from `cwd`, then from each folder above it in the same repository,
    and then from any below it.
    """
    above = list(_folders_up_to_repository(cwd)) if cwd else []
    below, elsewhere = len(above), len(above) + 1

    @functools.cache
    def distance(folder: str) -> int:
        folder = os.path.realpath(folder)  # a project may have moved, and left a link
        if folder in above:
            return above.index(folder)
        return below if cwd and folder.startswith(os.path.join(cwd, "")) else elsewhere

    found = defaultdict[int, list[int]](list)
    for id, folder in engine.db.named(name):
        found[distance(folder)].append(id)
        if len(found.get(0, ())) == most:
            break
    least = min(found, default=elsewhere)
    return least < elsewhere, found[least]


def _folders_up_to_repository(folder: str) -> Iterator[str]:
    yield folder
    if (parent := os.path.dirname(folder)) != folder and not os.path.exists(f"{folder}/.git"):
        yield from _folders_up_to_repository(parent)


def _check_unambiguous(engine: Engine, name: str, cwd: str | None, meant: Study | None) -> None:
    """A removal cannot be undone, so its name must mean exactly one study of this project."""
    is_ours, ids = _nearest(engine, name, cwd)
    is_unique = is_ours and len(ids) == 1
    if not ids or (is_unique and (meant is None or meant.id == ids[0])):
        return
    doubt = "means more than one study" if is_ours else "is no study of this folder's project"
    everywhere = list(engine.db.named(name))
    listed = [f"  {id}, submitted from {folder}" for id, folder in everywhere[:_MOST_LISTED]]
    listed += ["  and more: see `hpctl ls`"] * (len(everywhere) > _MOST_LISTED)
    raise Refusal(
        "\n".join([f"{name!r} {doubt}, so nothing was removed. Give one of these ids:", *listed])
    )


def by_id(engine: Engine, id: int) -> Study | None:
    return engine.state.studies.get(id) or engine.db.study(id)


def refresh(engine: Engine, study: Study) -> Study:
    """Looks a study up again after an await, in which it may have ended or been removed."""
    engine.settle()
    if (found := by_id(engine, study.id)) is None:
        raise Refusal(f"Study {study.id} has been removed.")
    return found


def trial_pages(engine: Engine, study: Study) -> Iterator[list[Trial]]:
    first = 0 if study.controller else JOB  # a job is shown as trial 0
    while trials := engine.db.trials_from(study.id, first):
        first = trials[-1].number + 1
        yield trials


def find_trials(engine: Engine, study: Study, numbers: list[int] | None) -> Iterator[Trial]:
    """Those of these numbers that exist, or else all."""
    if numbers is None:
        return chain.from_iterable(trial_pages(engine, study))
    wanted = {x for x in numbers if 0 <= x < study.record.created}
    if 0 in wanted and not study.controller:
        wanted.add(JOB)  # which is shown as trial 0
    return filter(None, (engine.db.trial(study.id, x) for x in sorted(wanted)))


def find_trial(engine: Engine, study: Study, number: int) -> Trial:
    made = study.record.created
    is_job = isinstance(study.source, Job) and number == 0
    trial = engine.db.trial(study.id, JOB if is_job else number) if 0 <= number < made else None
    if trial is None:
        have = f"Its trials go from 0 to {made - 1}." if made else "None has been made yet."
        raise Refusal(f"{study.spec.name} has no trial {number}. {have}")
    return trial
