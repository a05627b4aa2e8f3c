"""Stands in for `Study.optimize`."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

from hpd.trial.intercept import driver, search_calls
from hpd.trial.intercept import optuna_studies as studies
from hpd.trial.intercept.optuna_driver import OptunaConductor, objective_names
from hpd.trial.intercept.optuna_trial import remote_trial
from hpd.trial.intercept.trial_run import Run

#: Set by a Trainer, whose own search is under way, to be given the conductor.
adopt: Callable[[OptunaConductor], None] | None = None
names: list[str] | None = None


def unfit(study: Any = None) -> str | None:
    optuna = sys.modules["optuna"]
    needed = ("_storage", "_study_id", "_stop_flag", "ask") if study else ()
    if int(optuna.__version__.split(".")[0]) < 3 or not all(hasattr(study, x) for x in needed):
        return f"hpd does not fit Optuna {optuna.__version__}"
    return None


def optimize(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    global adopt
    given = inspect.signature(original).bind(*arguments, **options).arguments
    study, objective = given.pop("self"), given.pop("func")
    if adopt is not None:
        taker, adopt = adopt, None
        conductor = _conductor(original, study, None, given)
        taker(conductor)
        driver.drive(conductor, given.get("timeout"))
        return
    obstacle = unfit(study)
    # SetFit has a Trainer of its own, which forms a group but whose ranks all come here.
    is_setfit = str(getattr(objective, "__module__", "")).startswith("setfit.")
    if studies.has_process_group() and not is_setfit:
        obstacle = "it has formed a process group, and so leads its ranks through the search itself"
    meaning = search_calls.meaning(obstacle)
    if meaning == "in place":
        original(*arguments, **options)
    elif meaning == "follow" and not studies.has_process_group():
        search_calls.leave(0)  # one rank is enough to drive
    elif meaning in ("replay", "follow"):
        search_calls.replay(objective, functools.partial(_take_result, study))
    elif meaning == "trial":
        run = Run(objective, objective_names(study))
        trial, pruned = remote_trial(run, study), sys.modules["optuna"].TrialPruned
        run.complete(lambda: objective(trial), (pruned,), classes(given.get("catch", ())))
    else:
        with search_calls.driving(objective, lambda: studies.snapshot(study)()):
            driver.drive(_conductor(original, study, objective, given), given.get("timeout"))


def classes(catch: Any) -> tuple[Any, ...]:
    return tuple(catch) if isinstance(catch, Iterable) else (catch,)


def _conductor(
    original: Any, study: Any, objective: object, given: dict[str, Any]
) -> OptunaConductor:
    callbacks = list(given.get("callbacks") or ())
    shown = names if objective is None and names else objective_names(study)
    return OptunaConductor(study, objective, given.get("n_trials"), original, shown, callbacks)


def _take_result(study: Any, saved: dict[str, Any]) -> None:
    unread = [saved]
    studies.Mirror(lambda: unread.pop() if unread else None).show_in(study)
