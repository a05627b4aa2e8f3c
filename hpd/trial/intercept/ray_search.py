"""A search that was written for Ray Tune, run without starting Ray."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from hpd.trial import channel, intercept
from hpd.trial.intercept import serialization
from hpd.trial.intercept.driver import TrialStopped
from hpd.trial.intercept.ray_schedulers import KNOWN, Schedule, refuse
from hpd.trial.intercept.ray_schedulers import draw as draw_first
from hpd.trial.intercept.ray_scopes import SCOPES, summary
from hpd.trial.intercept.serialization import from_numpy

_USED = {"resources_per_trial", "max_concurrent_trials", "time_budget_s", "metric", "mode"}
#: These only concern how Ray itself logs, stores and restarts.
_NEEDLESS = {
    *("name", "verbose", "progress_reporter", "log_to_file", "local_dir", "storage_path"),
    *("trial_name_creator", "trial_dirname_creator", "sync_config", "chdir_to_trial_dir"),
    *("keep_checkpoints_num", "checkpoint_score_attr", "checkpoint_freq", "checkpoint_at_end"),
    *("checkpoint_config", "reuse_actors", "raise_on_failed_trial", "fail_fast", "max_failures"),
    "queue_trials",
}


class RaySearch:
    """Draws a trial's configuration from its index alone, so every run of the script agrees."""

    objective: object = None
    is_isolated = True
    callbacks: Sequence[object] = ()
    run_trial: Callable[[], NoReturn]
    finish_in_place: Callable[[list[int], float | None], None]

    def __init__(
        self, space: Any, n_trials: int, direction: Any, options: dict[str, Any], scope: str
    ) -> None:
        if scope != "all" and scope not in SCOPES:
            raise ValueError(f"RAY_SCOPE is {scope!r}. Give all, {', '.join(SCOPES)}.")
        self._space, self._direction, self._scope = space, direction, scope
        self._options = {name: x for name, x in options.items() if x is not None and x != []}
        _refuse_unsupported(space, direction, self._options)
        self._grid = math.prod(len(x) for x in map(_grid_of, _leaves(space)) if x is not None)
        self._total = None if n_trials < 0 else n_trials * self._grid
        self._seed = int(sys.modules["numpy"].random.randint(2**31))
        self.schedule = Schedule(options.get("scheduler"), self._options, direction, self._total)
        self._values: dict[int, float] = {}
        self._changes: dict[int, tuple[int, Any]] = {}  # for each clone: its founder and values
        #: For each trial that has begun: its folder, its evaluations, and whether it failed.
        self._runs: dict[int, dict[str, Any]] = {}

    @property
    def timeout(self) -> float | None:
        budget = self._options.get("time_budget_s")
        return budget.total_seconds() if hasattr(budget, "total_seconds") else budget  # type: ignore[union-attr]

    def config(self, index: int) -> Any:
        founder, changes = self.origin(index)
        config = self._first_config(founder)
        for mutation in self.schedule.policy.get("pbt", {}).get("mutations", ()) if changes else ():
            *groups, name = mutation["path"]
            _inside(config, groups)[name] = _inside(changes, groups)[name]
        return config

    def learn(self, index: int, founder: int, changes: Any) -> None:
        if founder != index:
            self._changes[index] = founder, changes

    def origin(self, index: int) -> Any:
        return self._changes.get(index, (index, {}))

    def _first_config(self, index: int) -> Any:
        chance = sys.modules["numpy"].random.RandomState([self._seed, index])
        place = index % self._grid

        def draw(part: Any) -> Any:
            nonlocal place
            if (values := _grid_of(part)) is not None:
                place, at = divmod(place, len(values))
                return values[at]
            if isinstance(part, dict):
                return {name: draw(inner) for name, inner in part.items()}
            if isinstance(part, (list, tuple)):
                return type(part)(map(draw, part))
            return draw(part.sample(random_state=chance)) if _is_domain(part) else from_numpy(part)

        config = draw(self._space)
        for mutation in self.schedule.mutations:
            *groups, name = mutation["path"]
            _inside(config, groups).setdefault(name, draw_first(mutation["domain"], chance))
        return config

    def searched(self) -> list[str]:
        """The names at the top of a configuration whose values differ between trials."""
        drawn = [
            name
            for name, part in self._space.items()
            if _is_domain(part) or len(_grid_of(part) or ()) > 1
        ]
        return drawn + [mutation["path"][0] for mutation in self.schedule.mutations]

    def value_of(self, results: list[dict[str, Any]]) -> float:
        """What ranks a trial that has had these evaluations."""
        return summary([x["objective"] for x in results], self._scope, self._direction[:3])

    def best(self) -> tuple[str, float, Any, Any]:
        """The fields of a BestRun. Its objective is the last one in any scope, as on Ray."""
        if not self._values:
            raise RuntimeError("No trial of the search has completed. See: hpctl why STUDY")
        choose = min if self._direction == "minimize" else max
        index = choose(sorted(self._values), key=self._values.__getitem__)
        from hpd.trial.intercept.ray_analysis import Analysis, Trial

        trials = [
            Trial(str(at), self.config(at), at in self._values, run)
            for at, run in sorted(self._runs.items())
        ]
        metric, mode = self._options.get("metric"), self._options.get("mode")
        analysis = Analysis(trials, metric or "objective", mode or self._direction[:3])
        last = self._runs[index]["results"][-1]["objective"]
        return str(index), last, self.config(index), analysis

    def describe(self) -> dict[str, Any]:
        asked = {k.lower(): x for k, x in self._options.get("resources_per_trial", {}).items()}
        if ignored := sorted(self._options.keys() & _NEEDLESS):
            text = f"Ray is not started, so these have no effect: {', '.join(ignored)}."
            channel.note("ray", text)
        for text in self.schedule.notes:
            channel.note(text[:40], text)
        without_pbt = "grid" if self._grid > 1 else "random"
        return {
            "policy": json.dumps(self.schedule.policy),
            "objectives": [{"name": "objective", "goal": self._direction}],
            "method": "pbt" if "pbt" in self.schedule.policy else without_pbt,
            "continues": False,
            # A fraction of a card is a guess at memory, which hpd measures instead.
            "gpus": math.ceil(asked["gpu"]) if "gpu" in asked else None,
            "cpus": asked.get("cpu") or None,
            "at_once": self._options.get("max_concurrent_trials") or None,
        }

    def limit(self, begun: int) -> int | None:
        return self._total

    def save(self, index: int | None) -> Any:
        if index is None:
            return None
        saved = self._values.get(index), self.origin(index), self._runs[index]
        return serialization.encode(saved)

    def save_all(self) -> list[Any]:
        return [[index, self.save(index)] for index in self._runs]

    def resume(self, start: Any, saved: dict[int, Any], told: set[int]) -> None:
        for index, entry in saved.items():
            value, origin, self._runs[index] = serialization.decode(entry)
            if path := self._runs[index]["path"]:
                self._runs[index]["path"] = _in_this_home(path)
            self._values.update({} if value is None else {index: value})
            self.learn(index, *origin)

    def fail_unfinished(self) -> None:
        """Nothing outlives the script."""

    def begin(self, index: int) -> None:
        self._runs[index] = {"path": None, "results": [], "has_failed": False}

    def answer(self, index: int, method: str, arguments: Any) -> Any:
        if method == "origin":
            self.learn(index, *arguments)
        elif method == "results":  # a resumed attempt's replace those after its checkpoint
            first, results = arguments
            self._runs[index]["results"][first:] = results
        elif method == "folder":
            self._runs[index]["path"] = arguments[0]

    def tell(self, index: int, values: Any, error: Exception | None) -> None:
        if error is None and isinstance(values, float) and not math.isnan(values):
            self._values[index] = values
        was_stopped = isinstance(error, TrialStopped)
        self._runs[index]["has_failed"] = index not in self._values and not was_stopped
        outcome = f"objective {values}" if error is None else str(error) or repr(error)
        print(f"Trial {index} ended: {outcome}. {self.config(index)}", file=sys.stderr)


def _in_this_home(folder: str) -> str:
    """A trial's folder on record is from before the home was moved or copied, if it has been."""
    study = os.path.dirname(intercept.folder)
    _, found, rest = folder.partition(f"/studies/{os.path.basename(study)}/trials/")
    return f"{study}/trials/{rest}" if found else folder


def _refuse_unsupported(space: Any, direction: Any, options: dict[str, Any]) -> None:
    for name in sorted(options.keys() - _USED - _NEEDLESS):
        kind = type(options[name]).__name__
        if kind not in ("FIFOScheduler", "BasicVariantGenerator", *KNOWN):
            also = ' or use backend="optuna"' * (name in ("search_alg", "scheduler"))
            refuse(f"`{name}` ({kind})", f"Leave it out{also}")
    asked = options.get("resources_per_trial", {})
    if not isinstance(asked, dict) or {name.lower() for name in asked} - {"cpu", "gpu"}:
        refuse(f"resources_per_trial={asked!r}", 'Give only "cpu" and "gpu"')
    if direction not in ("minimize", "maximize"):
        refuse(f"direction={direction!r}", 'Give "minimize" or "maximize"')
    if not isinstance(space, dict):
        refuse(f"an hp_space that returns a {type(space).__name__}", "Return a dict")
    for part in _leaves(space):
        if _is_domain(part) and type(part).__name__ == "Function":
            refuse("tune.sample_from", "Use a distribution such as tune.choice")


def _inside(config: Any, groups: list[str]) -> Any:
    for group in groups:
        config = config.setdefault(group, {})
    return config


def _leaves(part: Any) -> Iterator[Any]:
    if isinstance(part, (dict, list, tuple)) and _grid_of(part) is None:
        for inner in part.values() if isinstance(part, dict) else part:
            yield from _leaves(inner)
    else:
        yield part


def _grid_of(part: Any) -> list[Any] | None:
    return list(part["grid_search"]) if isinstance(part, dict) and "grid_search" in part else None


def _is_domain(part: Any) -> bool:
    return type(part).__module__.startswith("ray.tune") and hasattr(part, "sample")
