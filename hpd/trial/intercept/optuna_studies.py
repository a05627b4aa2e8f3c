"""Optuna's studies as plain data, and the copies for a script that is run again."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from hpd.trial import intercept
from hpd.trial.files import wrappers
from hpd.trial.intercept import search_calls, search_record, serialization, trial_files
from hpd.trial.intercept.fork_safety import has_process_group

_FIELDS = (
    *("number", "values", "datetime_start", "datetime_complete", "params"),
    *("user_attrs", "system_attrs", "intermediate_values"),
)
_opened = 0
#: While a Trainer opens a study of its own, which its trials never do.
inside: str | None = None


def save_trial(frozen: Any) -> dict[str, Any]:
    shapes = {name: (type(x).__name__, vars(x)) for name, x in frozen.distributions.items()}
    saved = {name: serialization.encode(getattr(frozen, name)) for name in _FIELDS}
    # By position, so that a choice that is only a stand-in is still found among the others.
    places = {
        name: x.to_internal_repr(frozen.params[name]) for name, x in frozen.distributions.items()
    }
    saved["params"] = serialization.encode(places)
    return {**saved, "state": frozen.state.name, "distributions": serialization.encode(shapes)}


def load_trial(saved: dict[str, Any]) -> Any:
    optuna = sys.modules["optuna"]
    fields = {name: serialization.decode(saved[name]) for name in _FIELDS}
    distributions = {}
    for name, (kind, attributes) in serialization.decode(saved["distributions"]).items():
        shape = distributions[name] = object.__new__(getattr(optuna.distributions, kind))
        vars(shape).update(attributes)
        fields["params"][name] = shape.to_external_repr(fields["params"][name])
    state = optuna.trial.TrialState[saved["state"]]
    return optuna.trial.FrozenTrial(
        **fields, state=state, distributions=distributions, value=None, trial_id=-1
    )


def snapshot(study: Any) -> Callable[[], dict[str, Any]]:
    """The study as it is now, put into plain data only if that is asked for."""
    storage, id = study._storage, study._study_id
    trials = list(storage.get_all_trials(id, deepcopy=False))
    attributes = dict(storage.get_study_user_attrs(id)), dict(storage.get_study_system_attrs(id))
    return lambda: {
        "name": study.study_name,
        "directions": [direction.name.lower() for direction in study.directions],
        "attributes": serialization.encode(attributes),
        "trials": [save_trial(frozen) for frozen in trials],
    }


def save_attributes(storage: Any, id: int) -> Any:
    attributes = storage.get_study_user_attrs(id), storage.get_study_system_attrs(id)
    return serialization.encode(attributes)


def call_back_again(study: Any, callbacks: Iterable[Any] | None) -> None:
    """Brings back what they had kept in memory, unless more than that would happen twice. They see
    the study as it stood after each trial."""
    start, *entries = search_record.read(f"log-{search_calls.count}")
    if not callbacks or any(entry.get("effect") for entry in entries):
        return
    move(study, in_memory(start))
    storage, id, ledger = study._storage, study._study_id, trial_files.study_ledger()
    ids = {frozen.number: frozen._trial_id for frozen in study.get_trials(deepcopy=False)}
    study.stop = lambda: None  # the record knows of it
    for entry in entries:
        frozen = load_trial(entry["saved"]["trial"])
        if frozen.number not in ids:
            ids[frozen.number] = storage.create_new_trial(id)
        frozen._trial_id = ids[frozen.number]
        storage._set_trial(frozen._trial_id, frozen)
        if entry.get("number") is not None:
            storage._update_cache(frozen._trial_id, id)
            with wrappers.reading_as(ledger, entry["number"]):
                for callback in callbacks:
                    callback(study, frozen)
    del study.stop


def fill(storage: Any, id: int, saved: dict[str, Any]) -> None:
    users, systems = serialization.decode(saved["attributes"])
    for key, value in users.items():
        storage.set_study_user_attr(id, key, value)
    for key, value in systems.items():
        storage.set_study_system_attr(id, key, value)
    for trial in saved["trials"]:
        storage.create_new_trial(id, load_trial(trial))


def in_memory(saved: dict[str, Any], **options: Any) -> Any:
    study = _create(study_name=saved["name"], directions=saved["directions"], **options)
    fill(study._storage, study._study_id, saved)
    return study


def copy_of(storage: Any, id: int, name: str) -> Any:
    """A storage in memory that holds one study of this one."""
    copy = sys.modules["optuna"].storages.InMemoryStorage()
    copy._max_study_id = id - 1  # so that it keeps its id
    made = _create(storage=copy, study_name=name, directions=storage.get_study_directions(id))
    trials = list(map(save_trial, storage.get_all_trials(id)))
    fill(copy, made._study_id, {"attributes": save_attributes(storage, id), "trials": trials})
    return copy


def move(study: Any, to: Any) -> None:
    """The script keeps its own object, with its sampler and pruner."""
    study._storage, study._study_id = to._storage, to._study_id


def open_study(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Stands for `create_study` and `load_study`. Only the live driver reaches the storage."""
    global _opened
    role = "job" if inside else intercept.current_role()
    if role is None or arguments or not search_calls.is_ours():
        return original(*arguments, **options)
    name = f"opened-{inside or _opened}"
    _opened += not inside
    policies = {key: options.get(key) for key in ("sampler", "pruner")}
    if search_calls.is_replaying() and search_record.has(name):
        (saved,) = search_record.read(name)
        if "error" in saved:
            raise serialization.decode_error(saved["error"])
        study = in_memory(saved, **policies)
        if role == "job" and options.get("storage") is not None:
            search_calls.on_caught_up.append(functools.partial(_go_live, study, options["storage"]))
        return study
    if role != "job" or (intercept.rank() and not has_process_group()):
        given = {key: options[key] for key in ("direction", "directions") if key in options}
        return _create(study_name=options.get("study_name"), **given, **policies)
    # An earlier run may have made it.
    if search_record.has(name) and (inside or intercept.is_the_command()):
        made = search_record.read(name)[0].get("name")
        wants_new = original.__name__ == "create_study" and not options.get("load_if_exists")
        if wants_new and made and made == options.get("study_name"):
            _set_aside(made, options.get("storage"))
    try:
        study = original(**options)
    except Exception as error:
        search_record.pending[name] = {"error": serialization.encode_error(error)}
        raise
    search_record.pending[name] = snapshot(study)
    is_new = options.get("storage") is not None and not study.get_trials(deepcopy=False)
    if (inside or (is_new and intercept.is_the_command())) and not intercept.rank():
        search_record.write(name, search_record.pending.pop(name)())
    return study


def _set_aside(name: str, storage: Any) -> None:
    """The search starts over. Its trials so far stay in the storage, under another name."""
    optuna = sys.modules["optuna"]
    with contextlib.suppress(KeyError):  # it has gone
        id = (storage := optuna.storages.get_storage(storage)).get_study_id_from_name(name)
        if storage.get_all_trials(id, deepcopy=False):
            aside = f"{name}.before-attempt-{os.environ.get('HPD_ATTEMPT')}"
            saved = snapshot(optuna.Study(name, storage))()
            copy = _create(storage=storage, study_name=aside, directions=saved["directions"])
            fill(storage, copy._study_id, saved)
        storage.delete_study(id)


def _go_live(study: Any, storage: Any) -> None:
    replayed = snapshot(study)
    name, directions = study.study_name, study.directions
    real = _create(study_name=name, storage=storage, directions=directions, load_if_exists=True)
    if not real.get_trials(deepcopy=False):  # it lived in memory, or has been deleted
        fill(real._storage, real._study_id, replayed())
    move(study, real)


def _create(**options: Any) -> Any:
    """Quietly, as the script has not asked for this one."""
    optuna = sys.modules["optuna"]
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, optuna.logging.WARNING))
    try:
        return sys.modules["optuna.study.study"].create_study.__wrapped__(**options)
    finally:
        optuna.logging.set_verbosity(level)
