"""Puts studies and trials into the words that all commands use for them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from hpd.protocol.terminal_text import one_line
from hpd.protocol.units import counted, format_size
from hpd.protocol.views import BestView, StudyView, TrialView

_ENDED = ("completed", "pruned", "failed", "cancelled")
_MAX_NAMED = 10


class _Named(Protocol):
    id: int
    name: str


def title(study: _Named) -> str:
    return f"study {study.id} ({one_line(study.name)})"


def value(item: object) -> str:
    return f"{item:.5g}" if isinstance(item, float) else one_line(str(item))


def pairs(items: Mapping[str, Any]) -> str:
    return " ".join(f"{one_line(name)}={value(item)}" for name, item in items.items())


def score(study: StudyView, trial: TrialView) -> str:
    names = [metric.name for metric in study.metrics]
    return pairs(dict(zip(names, trial.values or [], strict=False)))


def best(study: StudyView) -> str | None:
    return f"{score(study, study.best)} (trial {study.best.number})" if study.best else None


def tie(best: BestView) -> str | None:
    if not best.tied:
        return None
    trials = _listed([best.number, *best.tied])
    if not best.made_no_difference:
        return f"trials {trials} have exactly the same value, and the same parameters"
    names = _listed(best.made_no_difference)
    text = f"trials {trials} have exactly the same value; among them, {names} made no difference"
    if not best.tie_read:
        return text
    files = _listed([f"{path}, which trial {trial} wrote" for path, trial in best.tie_read.items()])
    return f"{text}. All of them used {files}"


def model(best: BestView) -> str | None:
    doubt = "\nThis may be from another step than the value, and so may score otherwise."
    return best.model and one_line(best.model) + doubt * best.model_may_differ


def _listed(items: Sequence[object]) -> str:
    """Lists them as `1, 2 and 3`, or as the first few `and 40 more`."""
    shown = [value(item) for item in items[:_MAX_NAMED]]
    last = f"{len(items) - len(shown):,} more" if items[_MAX_NAMED:] else shown.pop()
    return f"{', '.join(shown)} and {last}" if shown else last


def ended(study: StudyView) -> int:
    return sum(study.counts.get(state, 0) for state in _ENDED)


def progress(study: StudyView) -> str:
    return f"{ended(study)}/{'-' if study.planned is None else study.planned}"


def rounds(study: StudyView) -> str | None:
    """PBT plans a new trial with each clone, so its rounds say more than its trials do."""
    return None if study.round is None else counted(study.round, "round")


def disk(study: StudyView) -> str | None:
    if not study.checkpoints_size:
        return None
    budget = study.checkpoints_budget
    of_budget = "" if budget is None else f", of a budget of {format_size(budget)}"
    return f"{format_size(study.checkpoints_size)} in checkpoints and files{of_budget}"


def paused(study: StudyView) -> str:
    """Gives the reason too, which says how to go on."""
    reason = study.reason or "paused"
    return f"{title(study)} is {reason if reason.startswith('paused') else f'paused: {reason}'}"


def parent(trial: TrialView) -> str | None:
    return f"{trial.parent.trial} at step {trial.parent.step}" if trial.parent else None


def counts(study: StudyView) -> str:
    states = (*_ENDED, "running", "paused", "waiting")
    return ", ".join(f"{study.counts[state]} {state}" for state in states if state in study.counts)


def first_line(text: str | None, width: int = 100) -> str | None:
    line = text and text.partition("\n")[0]
    return line if not line or len(line) <= width else line[: width - 3] + "..."
