"""Reads the settings of Ray Tune's schedulers, for hpd's own to go by."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from hpd.trial.constants import POSITIONING

KNOWN = ("AsyncHyperBandScheduler", "MedianStoppingRule", "PopulationBasedTraining")
#: A Trainer works out its position in the data from these, or they shape its checkpoint.
_FIXED = (*POSITIONING, "seed", "optim", "lr_scheduler_type")
_DRAWS = 500


def refuse(what: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"hpd runs this search without Ray, and cannot carry over {what}. {remedy}, "
        "or submit with --no-intercept to run it on Ray."
    )


class Schedule:
    """Ray counts a Trainer's evaluations as iterations, and so does this."""

    def __init__(
        self, scheduler: Any, options: dict[str, Any], direction: str, total: int | None
    ) -> None:
        self.policy: dict[str, Any] = {}
        self.most_evaluations: float = float("inf")
        self.notes: list[str] = []
        self.mutations: list[dict[str, Any]] = []
        kind = type(scheduler).__name__
        if kind not in KNOWN:
            return
        try:
            self._read(kind, scheduler, total)
            mode = scheduler._mode or options.get("mode") or direction[:3]
            metric = scheduler._metric or options.get("metric") or "objective"
        except AttributeError as error:
            refuse(f"this version's {kind} ({error})", "Leave it out")
        self.policy["judged_by"] = {"name": metric, "goal": f"{mode}imize"}

    def _read(self, kind: str, scheduler: Any, total: int | None) -> None:
        clock = scheduler._time_attr
        if clock == "time_total_s":
            self.notes.append(
                f"{kind} counts seconds, which packing would distort, so hpd judges at every "
                'evaluation instead. To choose, give it time_attr="training_iteration".'
            )
        elif clock != "training_iteration":
            refuse(f"time_attr={clock!r}", 'Give "training_iteration"')

        def count(value: float) -> int:
            return max(math.ceil(value), 1) if clock == "training_iteration" else 1

        if kind == "MedianStoppingRule":
            if scheduler._hard_stop:  # without it, Ray only puts a trial off until the others end
                self.policy["early_terminate"] = {
                    "type": "median",
                    "min_iter": count(scheduler._grace_period),
                    "least_others": max(scheduler._min_samples_required, 1),
                }
        elif kind == "PopulationBasedTraining":
            self._read_pbt(scheduler, count(scheduler._perturbation_interval), total)
        else:
            self._read_asha(scheduler, clock == "training_iteration")

    def _read_asha(self, scheduler: Any, counts_evaluations: bool) -> None:
        eta, stops_last = float(scheduler._reduction_factor), scheduler._stop_last_trials
        milestones = sorted(at for at, _ in scheduler._brackets[0]._rungs)
        if not counts_evaluations:
            milestones = [eta**k for k in range(len(milestones))]
        elif stops_last:
            self.most_evaluations = scheduler._max_t
        rungs = [0]
        for at in milestones:
            # Ray takes one milestone at each report. It makes up for those that it has passed
            # over at the next reports, but only with stop_last_trials.
            rungs.append(max(math.ceil(at), rungs[-1] + bool(stops_last)))
        rungs = sorted({rung for rung in rungs if 0 < rung < self.most_evaluations})
        self.policy["early_terminate"] = {
            "type": "asha",
            "min_iter": min(rungs, default=1),
            "rungs": rungs,
            "eta": eta,
            "brackets": len(scheduler._brackets),
            "by_percentile": True,
        }

    def _read_pbt(self, scheduler: Any, interval: int, total: int | None) -> None:
        if scheduler._custom_explore_fn is not None:
            refuse("custom_explore_fn", "Give hyperparam_mutations alone")
        if scheduler._burn_in_period:
            refuse("burn_in_period", "Leave it out")
        if total is None:
            refuse("a population without a size", "Give n_trials")
        fixed = []
        for path, source in _flatten(scheduler._hyperparam_mutations, ()):
            self.mutations.append({"path": path, "domain": _domain(".".join(path), source)})
            fixed += [path[0]] * (path[0] in _FIXED)
        if fixed:
            self.notes.append(
                f"Held fixed, as a Trainer cannot change them in mid-run: {', '.join(fixed)}. "
                "A clone keeps its donor's."
            )
        self.policy["pbt"] = {
            "population": total,
            "interval": interval,
            "mutations": [x for x in self.mutations if x["path"][0] not in _FIXED],
            "quantile": float(scheduler._quantile_fraction),
            "resample": float(scheduler._resample_probability),
            "factors": list(map(float, scheduler._perturbation_factors)),
        }


def draw(domain: dict[str, Any], chance: Any) -> Any:
    """A first value for what only the mutations name."""
    if domain["type"] == "choice":
        return domain["values"][chance.randint(len(domain["values"]))]
    low, high = domain["low"], domain["high"]
    share = chance.random_sample()
    value = low * (high / low) ** share if domain["log"] else low + (high - low) * share
    return round(value) if domain["type"] == "int" else float(value)


def _flatten(part: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(part, dict):
        for name, inner in part.items():
            yield from _flatten(inner, (*path, name))
    else:
        yield path, part


def _domain(name: str, source: Any) -> dict[str, Any]:
    values = source if isinstance(source, (list, tuple)) else getattr(source, "categories", None)
    sampler = getattr(source, "sampler", None)
    if values is None and getattr(source, "lower", float("-inf")) > float("-inf"):
        q = getattr(sampler, "q", None)
        is_log = "LogUniform" in type(getattr(sampler, "sampler", sampler)).__name__
        if type(source).__name__ == "Integer" and q is None:
            return {"type": "int", "low": source.lower, "high": source.upper - 1, "log": is_log}
        return {"type": "float", "low": source.lower, "high": source.upper, "log": is_log, "q": q}
    if values is None:
        drawn = _sample(source.sample if hasattr(source, "sample") else source)
        if all(type(x) in (int, float) for x in drawn) and len(set(drawn)) > 10:
            drawn.sort()
            low, middle, high = drawn[0], drawn[_DRAWS // 2], drawn[-1]
            kind = "int" if all(type(x) is int for x in drawn) else "float"
            is_log = low > 0 and middle < (low + high) / 4
            return {"type": kind, "low": low, "high": high, "log": is_log}
        values = [x for at, x in enumerate(drawn) if x not in drawn[:at]]
    values = [x.item() if hasattr(x, "item") else x for x in values]
    if not values or not all(x is None or isinstance(x, (int, float, str)) for x in values):
        refuse(f"the mutations of {name}", "List numbers or text")
    return {"type": "choice", "values": values}


def _sample(function: Any) -> list[Any]:
    """A function's range is found by trying it. Every run of the script draws the same here."""
    drawn = [function() for _ in range(_DRAWS)]
    with contextlib.suppress(AttributeError):
        drawn = [x.item() if isinstance(x, sys.modules["numpy"].generic) else x for x in drawn]
    return drawn
