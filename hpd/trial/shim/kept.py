"""Knows what each copy of a hand-written loop's weights scored, and which copy the script keeps."""

from __future__ import annotations

from collections.abc import Iterator

from hpd.trial.shim.labels import Origin

Scores = dict[tuple[str, Origin], float]
_MOST_COPIES = 10_000


class KeptModel:
    def __init__(self) -> None:
        self._fresh: Scores = {}  # given since the weights were last copied
        self._last: Scores = {}
        self._low: Scores = {}
        self._high: Scores = {}
        self._copies: dict[int, Scores] = {}
        self._newest: Scores = {}
        #: The series for which every copy so far was made at a new low, or at a new high.
        self._is_at_lows: dict[tuple[str, Origin], bool] = {}
        self._is_at_highs: dict[tuple[str, Origin], bool] = {}

    def on_value(self, name: str, origin: Origin, value: float) -> None:
        series = name, origin
        self._fresh[series] = self._last[series] = value
        self._low[series] = min(self._low.get(series, value), value)
        self._high[series] = max(self._high.get(series, value), value)

    def on_copied(self, fingerprints: list[int]) -> None:
        """The weights that were copied are about to change, so all their scores are in."""
        scores, self._fresh = self._fresh, {}
        self._newest = scores
        if scores and len(self._copies) < _MOST_COPIES:
            self._copies.update(dict.fromkeys(fingerprints, scores))
        for x, value in scores.items():
            self._is_at_lows[x] = self._is_at_lows.get(x, True) and value == self._low[x]
            self._is_at_highs[x] = self._is_at_highs.get(x, True) and value == self._high[x]

    def on_loaded(self, fingerprint: int) -> Scores:
        """Gives the scores of the weights that the model has now, if they are known."""
        self._newest = {}
        return self._copies.get(fingerprint, {})

    def saved_at_best(self) -> Iterator[tuple[str, Origin, float]]:
        """The newest copy's scores, if the script copies only when they improve."""
        for x, value in self._newest.items():
            if (self._is_at_lows if value < self._last[x] else self._is_at_highs)[x]:
                yield *x, value
