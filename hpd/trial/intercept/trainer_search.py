"""Stands in for the backends of `Trainer.hyperparameter_search`.

Every rank of a trial is handed the same parameters as plain data, so nothing is broadcast. Every
rank of the script itself waits for the result, so that it can go on to train with all of them.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from hpd.trial import channel, wire
from hpd.trial.files import wrappers
from hpd.trial.integrations.transformers import arguments as trainer_arguments
from hpd.trial.integrations.transformers import resume as trainer_resume
from hpd.trial.intercept import (
    driver,
    fork_or_in_place,
    optuna_search,
    optuna_studies,
    search_calls,
    serialization,
)
from hpd.trial.intercept.optuna_driver import classes
from hpd.trial.intercept.optuna_trial import remote_trial
from hpd.trial.intercept.ray_search import RaySearch
from hpd.trial.intercept.trial_run import Run, numbered

_NEEDED = ("_hp_search_setup", "_report_to_hp_search", "_get_output_dir", "hp_space")


def search_with(
    backend: str,
    original: Callable[..., Any],
    trainer: Any,
    n_trials: int,
    direction: Any,
    options: dict[str, Any],
) -> Any:
    meaning = search_calls.meaning(_obstacle(backend, trainer))
    if meaning == "plain":
        return original(trainer, n_trials, direction, **options)
    ray = None
    if backend == "ray":
        # Transformers 4 has an argument for it.
        scope = getattr(trainer.args, "ray_scope", None) or os.environ.get("RAY_SCOPE", "last")
        ray = RaySearch(_ray_space(trainer), n_trials, direction, options, scope)
    names = numbered("objective", len(direction) if isinstance(direction, list) else 1)
    run_trial = functools.partial(_run_trial, trainer, ray, names, direction, options)
    if meaning == "trial":
        run_trial()
    place = {"output_dir": trainer.args.output_dir}
    replay = functools.partial(search_calls.replay, place, lambda saved: _load_best(saved, ray))
    if meaning == "replay":
        return _without_model(trainer, replay())
    if meaning == "follow":
        with _model_set_aside(trainer):
            driver.give_back_memory()
            is_in_place, left = search_calls.wait_for_driver()
        if is_in_place:
            return original(trainer, n_trials if ray else left, direction, **options)
        return _without_model(trainer, replay())
    best: list[Any] = []

    def on_ray(*_: object) -> None:
        best.append(original(trainer, n_trials, direction, **options))

    recording = search_calls.driving(place, lambda: _save_best(best[0], ray) if best else None)
    with _model_set_aside(trainer), recording:
        if ray:
            ray.objective, ray.run_trial = _own_code(trainer), run_trial
            ray.finish_in_place = on_ray
            fork_or_in_place.drive(ray, ray.timeout)
            best += [] if best else [_best_run(*ray.best())]
        else:
            with _as_the_trainers_study(trainer, names, run_trial):
                best.append(original(trainer, n_trials, direction, **options))
    return _without_model(trainer, best[0])


def _without_model(trainer: Any, best: Any) -> Any:
    """As Transformers leaves it. The script could else save or score a model that is untrained."""
    trainer.model = trainer.model_wrapped = None
    return best


def _own_code(trainer: Any) -> dict[str, Any]:
    """What a Trainer calls of the script's, and so stands for its objective."""
    hooks = ("model_init", "hp_space", "compute_objective", "compute_metrics", "data_collator")
    found = {x: getattr(trainer, x) for x in hooks}
    found["callbacks"] = list(trainer.callback_handler.callbacks)
    return {"trainer": trainer, "output_dir": trainer.args.output_dir, **found}


def _obstacle(backend: str, trainer: Any) -> str | None:
    if backend not in ("optuna", "ray"):
        return f"its backend is {backend}. For a sweep, submit the sweep file instead"
    if not all(hasattr(trainer, name) for name in _NEEDED):
        return f"hpd does not fit Transformers {sys.modules['transformers'].__version__}"
    if backend == "optuna":
        __import__("optuna")  # as the backend is about to
        return optuna_search.unfit()
    return None


def _ray_space(trainer: Any) -> Any:
    space = trainer.hp_space(None)
    if getattr(trainer.hp_space, "__name__", "") == "default_hp_space":  # which draws a float
        space["seed"] = sys.modules["ray.tune"].randint(1, 40)
    return space


@contextlib.contextmanager
def _as_the_trainers_study(trainer: Any, names: list[str], run_trial: Any) -> Iterator[None]:
    def adopt(conductor: Any) -> None:
        optuna_studies.inside = None
        conductor.objective, conductor.names = _own_code(trainer), names
        conductor.run_trial = run_trial

    optuna_studies.inside, optuna_search.adopt = f"for-{search_calls.count}", adopt
    try:
        yield
        if optuna_search.adopt is not None:
            raise RuntimeError("hpd does not fit this Transformers. Submit with --no-intercept.")
    finally:
        optuna_studies.inside = optuna_search.adopt = None


@contextlib.contextmanager
def _model_set_aside(trainer: Any) -> Iterator[None]:
    model, home = trainer.model, None
    with contextlib.suppress(Exception):  # a quantised model cannot move
        places = {parameter.device for parameter in model.parameters()}
        if len(places) == 1 and next(iter(places)).type == "cuda":
            model.to("cpu")
            (home,) = places
    try:
        yield
    finally:
        if home is not None and trainer.model is model:
            model.to(home)


def _run_trial(
    trainer: Any, ray: RaySearch | None, names: list[str], direction: Any, options: dict[str, Any]
) -> NoReturn:
    run, pruned = Run(_own_code(trainer), names, is_isolated=bool(ray)), ()
    channel.tell(wire.Stage("training"))
    if ray:
        trial = _as_rays_trial(run, ray, trainer)
    else:
        optuna = sys.modules["optuna"]
        directions = direction if isinstance(direction, list) else [direction]
        blank = {"name": options.get("study_name"), "directions": directions, "trials": []}
        study = optuna_studies.in_memory({**blank, "attributes": serialization.encode(({}, {}))})
        trial, pruned = remote_trial(run, study), (optuna.TrialPruned,)  # type: ignore[assignment]

    def work() -> Any:
        params = trial if ray else trainer.hp_space(trial)
        _make_way_for(params, trainer.args)
        _watch_arguments(trainer, params, ray.searched() if ray else _drawn(params, trial))
        trainer.hp_space = lambda _: params
        id = str(run.index if ray else trial.number)
        name = f"run-{id}" if trainer.hp_name is None else trainer.hp_name(trial)
        folder = wrappers.move_folder(os.path.join(trainer.args.output_dir, name))
        os.makedirs(folder := os.path.abspath(folder), exist_ok=True)
        trainer._get_output_dir = lambda trial=None: folder
        if ray and run.is_spokesman:
            run.call("folder", folder)
        trainer.objective = None
        trainer.train(resume_from_checkpoint=None, trial=trial)
        if ray:
            return _rays_value(run, ray, trainer)
        if trainer.objective is None:
            trainer.objective = trainer.compute_objective(trainer.evaluate())
        return trainer.objective

    run.complete(work, pruned, classes(options.get("catch", ())))


def _as_rays_trial(run: Run, ray: RaySearch, trainer: Any) -> Any:
    """Gives its configuration."""
    founder = run.index - int(os.environ["HPD_TRIAL"]) + int(os.environ["HPD_FOUNDER"])
    ray.learn(run.index, founder, json.loads(os.environ["HPD_PARAMS"]))
    run.call("origin", *ray.origin(run.index))
    run.show(ray.config(run.index))
    results = trainer_resume.evaluations = []
    sent = 0

    def report(_: object, step: int, metrics: dict[str, float]) -> None:
        nonlocal sent
        _add_result(trainer, results, metrics)
        if run.is_spokesman:
            run.call("results", sent, results[sent:])
        sent = len(results)
        run.report(step, trainer.objective)
        if len(results) >= ray.schedule.most_evaluations:
            trainer.control.should_training_stop = True
        elif trainer_resume.current:
            trainer_resume.current.on_evaluated()

    trainer._report_to_hp_search = report
    return ray.config(run.index)


def _add_result(trainer: Any, results: list[dict[str, Any]], metrics: dict[str, float]) -> None:
    trainer.objective = trainer.compute_objective(metrics.copy())
    result = channel.numbers_in(metrics)
    results.append({**result, "objective": float(trainer.objective)})
    results[-1].update(training_iteration=len(results), step=trainer.state.global_step)


def _rays_value(run: Run, ray: RaySearch, trainer: Any) -> float:
    results = trainer_resume.evaluations
    assert results is not None
    if not results:
        _add_result(trainer, results, trainer.evaluate())
    if run.is_spokesman:
        run.call("results", 0, results)
    return ray.value_of(results)


def _make_way_for(params: Any, args: Any) -> None:
    """Trainer casts each value to the type of the one that it replaces, and sets the seed late."""
    if not isinstance(params, dict):
        raise TypeError(
            f"hp_space must return a dict of arguments, not {serialization.text_of(params)}"
        )
    fields = getattr(args, "__dataclass_fields__", {})
    for name, value in params.items():
        old = getattr(args, name, None)
        if isinstance(old, bool) and isinstance(value, str):
            raise ValueError(
                f"{name} is a switch, and the text {value!r} would turn it on. "
                "Suggest True or False, without quotes."
            )
        if type(old) is int and isinstance(value, float) and not value.is_integer():
            if name in fields and "float" not in str(fields[name].type):
                raise ValueError(
                    f"{name} must be a whole number, and {value:.4g} was suggested. "
                    "Draw it with suggest_int or tune.randint."
                )
            setattr(args, name, value)
    if "seed" in params:
        args.seed = int(params["seed"])


def _drawn(params: dict[str, Any], trial: Any) -> list[str]:
    """The arguments that come from Optuna, under whatever name it was asked for them."""
    return [name for name, x in params.items() if any(x is y for y in trial.params.values())]


def _watch_arguments(trainer: Any, params: dict[str, Any], searched: list[str]) -> None:
    drawn = {name: params[name] for name in searched}
    is_default = getattr(trainer.hp_space, "__name__", "") == "default_hp_space"
    if is_default and trainer.args.max_steps > 0:  # the user never asked for epochs
        drawn.pop("num_train_epochs", None)
        text = "max_steps overrules num_train_epochs, so ignore that in the default space's result."
        channel.note("epochs", text)
    trainer_arguments.drawn, trainer_arguments.is_only_training = drawn, True


def _best_run(*fields: Any) -> Any:
    return sys.modules["transformers.trainer_utils"].BestRun(*fields)


def _save_best(best: Any, ray: RaySearch | None) -> Any:
    if ray:
        return {"trials": ray.save_all()}
    is_list = isinstance(best, list)
    runs = best if is_list else [best]
    return {"is_list": is_list, "runs": [serialization.encode(run[:3]) for run in runs]}


def _load_best(saved: Any, ray: RaySearch | None) -> Any:
    if saved is None:
        return None
    if ray:
        ray.resume(None, dict(saved["trials"]), set())
        return _best_run(*ray.best())
    runs = [_best_run(*serialization.decode(run)) for run in saved["runs"]]
    return runs if saved["is_list"] else runs[0]
