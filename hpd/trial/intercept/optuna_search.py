"""Stands in for `Study.optimize`."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from hpd.trial import intercept
from hpd.trial.intercept import fork_or_in_place, search_calls
from hpd.trial.intercept import optuna_studies as studies
from hpd.trial.intercept.fork_safety import has_process_group
from hpd.trial.intercept.optuna_driver import OptunaConductor, run_objective

#: Set by a Trainer, whose own search is under way, to be given the conductor.
adopt: Callable[[OptunaConductor], None] | None = None
_LEADS_RANKS = "it has formed a process group, and so leads its ranks through the search itself"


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
        taker(conductor := OptunaConductor(original, study, objective, given))
        return fork_or_in_place.drive(conductor, given.get("timeout"))
    # SetFit has a Trainer of its own, which forms a group but whose ranks all come here.
    is_setfit = str(getattr(objective, "__module__", "")).startswith("setfit.")
    leads_ranks = has_process_group() and not is_setfit
    meaning = search_calls.meaning(unfit(study))
    if meaning == "trial":
        run_objective(study, objective, given.get("catch", ()))
    if meaning == "drive":
        with search_calls.driving(objective, lambda: studies.snapshot(study)()):
            conductor = OptunaConductor(original, study, objective, given)
            return fork_or_in_place.drive(
                conductor, given.get("timeout"), _LEADS_RANKS * leads_ranks
            )
    if meaning == "follow" and not has_process_group():
        search_calls.leave(0)  # one rank is enough to drive
    if meaning == "follow" and not leads_ranks:
        is_in_place, left = search_calls.wait_for_driver()
        meaning, given["n_trials"] = "plain" if is_in_place else "replay", left
    if meaning == "replay":
        callbacks = None if intercept.rank() else given.get("callbacks")
        return search_calls.replay(objective, functools.partial(_take_result, study, callbacks))  # type: ignore[no-any-return]
    return original(study, objective, **given)


def _take_result(study: Any, callbacks: Any, saved: dict[str, Any]) -> None:
    studies.call_back_again(study, callbacks)
    studies.move(study, studies.in_memory(saved))
