"""What the Python client returns: the shapes of `--json`, with reprs that fit on a line."""

from typing import TypeVar

import msgspec

from hpctl.terminal import phrases
from hpd.protocol.terminal_text import one_line
from hpd.protocol.units import format_size
from hpd.protocol.views import AttemptView, BestView, CardView, StudyView, TrialView, WhyView

_S = TypeVar("_S", bound=msgspec.Struct)


def recast(view: msgspec.Struct, kind: type[_S]) -> _S:
    """Turns a view from the daemon into its public subclass."""
    return msgspec.convert(view, kind, from_attributes=True)


def _repr(head: str, *details: str | None) -> str:
    rest = "; ".join(one_line(phrases.first_line(x, 200) or "") for x in details if x)
    return f"<{head}: {rest}>" if rest else f"<{head}>"


class Attempt(AttemptView):
    """One run of a trial."""

    def __repr__(self) -> str:
        cards = f"GPU {','.join(map(str, self.gpus))}" if self.gpus else None
        return _repr(f"Attempt {self.number} {self.outcome or 'running'}", self.start, cards)


class Trial(TrialView, kw_only=True):
    """One set of parameters, and what had come of it when it was read."""

    attempts: list[Attempt]  # type: ignore[assignment]

    def __repr__(self) -> str:
        values = ", ".join(map(phrases.value, self.values or []))
        head = f"{type(self).__name__} {self.number} {self.state}"
        return _repr(head, values and f"value {values}", phrases.pairs(self.params), self.reason)


class Best(Trial, BestView, kw_only=True):
    """The best trial, with the command that reruns it."""

    attempts: list[Attempt]  # type: ignore[assignment]
    pareto_front: list[Trial]  # type: ignore[assignment]

    def __repr__(self) -> str:
        tie = phrases.tie(self)
        return f"{super().__repr__()[:-1]}; tie: {tie}>" if tie else super().__repr__()


class Status(StudyView):
    """A study at one moment."""

    best: Trial | None

    def __repr__(self) -> str:
        head = f"Status of {phrases.title(self)} {self.state}"
        trials = f"{phrases.progress(self)} trials ({phrases.counts(self) or 'none yet'})"
        best = phrases.best(self)
        return _repr(head, phrases.rounds(self), trials, best and f"best {best}", self.reason)


class Why(WhyView):
    """What a study's trials wait for, and why others failed."""

    def __repr__(self) -> str:
        waiting = [f"trial {x.trial} waits: {x.reason}" for x in self.waiting]
        failures = [f"{x.count} failed like trial {x.trial}: {x.reason}" for x in self.failures]
        head = f"Why {phrases.title(self)} is {self.state}"
        return _repr(head, None if waiting else self.reason, *waiting[:3], *failures[:3])


class Card(CardView):
    """One GPU of the pool. Sizes are bytes."""

    def __repr__(self) -> str:
        room = f"{format_size(self.free)} of {format_size(self.total)} free"
        return _repr(f"Card {self.index} {self.name}", room, ", ".join(self.trials), self.fault)
