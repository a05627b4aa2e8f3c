"""Sees that every trial of a study is ranked by the same kind of series, or says why not."""

import math
import re

from hpd.model.metric_series import Series
from hpd.model.phase import Completed, Failed
from hpd.model.reasons import listed
from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.protocol.spec import Objective
from hpd.protocol.wire_structs import Fault, Origin, Report
from hpd.scheduler import divergence, metric_series, transitions
from hpd.trial.constants import CLAIMS, HELD_OUT_STEMS, LOGGED, TRAIN, VAL, base_name

_MOST_SHOWN = 40
_HELD_OUT = re.compile(rf"(?i)(?<![a-z])(?:{HELD_OUT_STEMS}|eval)")


def take_report(study: Study, trial: Trial, report: Report) -> None:
    """Keeps the best origin that any trial has had for each objective."""
    record, origin = study.record, report.origin
    for name in (x.name for x in study.spec.objectives if x.name in report.values):
        known = record.origins.setdefault(name, origin)
        if metric_series.tier(origin) <= metric_series.tier(known):
            continue
        if record.front and _is_printed_for(origin, known):
            continue  # it may be taken back, as in the trial that has completed
        record.origins[name] = origin
        transitions.clear_tables(study)  # the policy has been comparing another series
        if origin.claim == CLAIMS["summary"] and study.spec.early_terminate:
            text = f"Trials are ranked by the mean {name} at their end, so no more are pruned."
            transitions.add_note(study, "pruning", text)
        if record.front and _is_lesser(known, origin) and study.source.chooses_params:
            record.front = []
            new, old = metric_series.full_name(name, origin), metric_series.full_name(name, known)
            text = f"it gives `{new}`, and earlier trials gave only `{old}`"
            trial.attempt.fault = Fault("setup", f"{text}. Name one as the metric")
    if report.unit and report.unit != record.unit:
        if record.unit:
            text = f"a time is printed in {record.unit} and in {report.unit}. Keep to one unit"
            trial.attempt.fault = Fault("setup", text)
        record.unit = report.unit


def ranks_trials(study: Study, report: Report) -> bool:
    """Whether the report is of the series that ranks trials, as far as is known."""
    objective, claim = study.spec.policy_objective, report.origin.claim
    if objective is None or objective.name not in report.values:
        return False
    if claim <= CLAIMS["baseline"] or claim == CLAIMS["summary"]:
        return False
    if claim <= CLAIMS["best"] and not study.record.front:
        return False  # a validation score may yet come
    best = study.record.origins.get(objective.name, report.origin)
    return metric_series.tier(report.origin) == metric_series.tier(best)


def may_prune(study: Study, name: str, origin: Origin) -> bool:
    """A logged `loss` may be each batch's, with the one that is meant yet to be printed or
    reported. The first trial that completes shows which."""
    is_doubtful = origin.claim == CLAIMS["logged plain"] and not _HELD_OUT.search(name)
    return bool(study.record.front) or not is_doubtful


def result(study: Study, trial: Trial, unheard: dict[str, str]) -> Completed | Failed:
    """Of an attempt that has run to its end. `unheard` is that of its exit."""
    values = []
    for objective in study.spec_of(trial).objectives:
        if failure := _why_it_has_no_value(study, trial, objective, unheard):
            return failure
        values.append(metric_series.value_of(objective, trial.metrics[objective.name]))
    return Completed(values)


def note_choice(study: Study, trial: Trial) -> None:
    """Says which series ranks the trials, if there was a choice. The first to complete shows
    whether the pruner has been following a printed value that a logged curve replaces."""
    for name in (x.name for x in study.spec.objectives if x.name in trial.metrics):
        own, origins = trial.metrics[name].origin, study.record.origins
        is_first = study.record.counts.get("completed") == 1
        if is_first and _is_printed_for(origins.get(name, own), own):
            origins[name] = own
            transitions.clear_tables(study)
        others = [
            key
            for key, x in metric_series.of_metric(trial.metrics, name).items()
            if key != name and x.origin.claim > CLAIMS["baseline"]
        ]
        if others and study.source.chooses_params:
            chosen = metric_series.full_name(name, trial.metrics[name].origin)
            text = (
                f"Trials are ranked by `{chosen}`, and not by {_listed(sorted(others))}. "
                "For another series, name it as the metric."
            )
            transitions.add_note(study, f"series {name}", text)


def never_reported(name: str, heard: list[str], unheard: dict[str, str] | None = None) -> Failed:
    """`unheard` has the names that were given where they do not count, each with the reason."""
    from difflib import get_close_matches  # which would slow the daemon's start

    unheard = {x: why for x, why in (unheard or {}).items() if x not in heard}
    if seen := sorted([*heard, *unheard]):
        # `Val Loss: 0.3` is kept as `Loss`, which `val_loss` is not close to.
        ending = re.split(r"[\W_]", base_name(name))[-1].lower()
        words, is_held_out = _words(base_name(name)), _HELD_OUT.search(name)
        apt = [x for x in seen if not (is_held_out and "train" in _words(x))]
        close = [x for x in apt if _words(x) == words]
        close += [x for x in apt if base_name(name).lower() in x.lower()]
        close += [x for x in apt if words < _words(x)]
        close += [x for x in apt if x.lower() == ending] + get_close_matches(name, apt, 1)
        hint = f". Did you mean {close[0]}?" if close else ""
        if close and close[0] in unheard:
            hint += f" But {unheard[close[0]]}"
        shown = sorted(seen, key=lambda x: len(seen) > _MOST_SHOWN and x not in close)
        detail = f", only {listed(shown, _MOST_SHOWN)}{hint}"
    else:
        detail = f". Print `{name}=VALUE`, or call hpd.report"
    return Failed(f"never reported {name}{detail}", cause="no metric")


def _words(name: str) -> set[str]:
    """The same for `val_loss`, `Loss/valid` and `Validation Loss`."""
    words = re.findall(r"[a-z]+|\d+", name.lower())
    return {re.sub(f"^{TRAIN}$", "train", re.sub(f"^(?:{VAL}|eval)$", "val", x)) for x in words}


def _why_it_has_no_value(
    study: Study, trial: Trial, objective: Objective, unheard: dict[str, str]
) -> Failed | None:
    name, diverged = objective.name, trial.attempt.diverged
    found, usual = trial.metrics.get(name), study.record.origins.get(name)
    value = metric_series.value_of(objective, found) if found else 0.0
    if math.isnan(value) and found and math.isnan(found.last):
        return Failed(f"reported NaN for {name}", cause="diverged")
    if diverged and (divergence.taints(objective, found) if found else usual is not None):
        return Failed(f"diverged: {diverged.sign}", cause="diverged")
    if found is None and name in unheard and usual is None:
        return Failed(f"never reported {name}: {unheard[name]}", own_fault=False, cause="setup")
    if found is None:
        return never_reported(name, list(trial.metrics), unheard)
    if math.isnan(value) or objective.sign * value == -math.inf:
        return Failed(f"reported {value} for {name}, which cannot be ranked", cause="diverged")
    if len(rivals := metric_series.best_claimed(trial.metrics, name)) > 1:
        return Failed(_ambiguity(name, rivals), own_fault=False, cause="setup")
    if usual and _is_lesser(found.origin, usual):
        wanted, given = (metric_series.full_name(name, x) for x in (usual, found.origin))
        return Failed(f"never reported {wanted}, only {given}", cause="no metric")
    return None


def _is_lesser(one: Origin, other: Origin) -> bool:
    """Whether it is another quantity, and not just the same one by another route."""
    if other.claim == CLAIMS["summary"]:  # a trial without folds has none, and needs none
        return False
    is_plainly_printed = one.claim in (CLAIMS[""], CLAIMS["val"]) and "test" not in one.label
    if is_plainly_printed and (other.claim >= CLAIMS["other"] or other.claim in LOGGED):
        return False
    if one.claim in LOGGED and one.claim > CLAIMS["best"] and other.claim not in LOGGED:
        return False
    return metric_series.tier(one) < metric_series.tier(other)


def _is_printed_for(printed: Origin, logged: Origin) -> bool:
    """Whether it is a printed value that outranks a logged one, which may yet take its place."""
    is_printed = printed.claim <= CLAIMS["val"] and printed.claim not in LOGGED
    return is_printed and logged.claim in LOGGED and CLAIMS["best"] < logged.claim < printed.claim


def _ambiguity(name: str, rivals: list[Series]) -> str:
    names = [metric_series.full_name(name, x.origin) for x in rivals]
    text = (
        f"{name} came from {len(rivals)} series, and hpd cannot tell which is meant: "
        f'{_listed(names)}. To rank by one of them, name it in full, as in `name: "{names[0]}"`'
    )
    if any(map(str.isdigit, names[-1].removeprefix(name))):  # they are numbered, as folds are
        text += f". To rank by their mean, have the script print `mean {name}=VALUE` at its end"
    return text


def _listed(names: list[str]) -> str:
    return listed((f"`{name}`" for name in names), most=12)
