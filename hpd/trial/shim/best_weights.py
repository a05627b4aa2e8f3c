"""Knows what each copy of a hand-written loop's weights scored, and which copy the script keeps."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Iterator

from hpd.trial.constants import HELD_OUT_STEMS
from hpd.trial.wire import Origin

Series = tuple[str, Origin]
Scores = dict[Series, float]
_MOST_SERIES, _MOST_VALUES, _MOST_COPIES, _MOST_STAGES = 100, 100_000, 100_000, 5
#: Besides an objective, a script may choose its best model by such a series.
_HELD_OUT = re.compile(rf"(?i)(?<![a-z])(?:{HELD_OUT_STEMS}|eval)")
#: The labels of the series that follow a training.
_MAIN = ("", "val", "logged", "logged val")


class _Site:
    """A place in the script that copies or saves."""

    def __init__(self, file: str | None, now: int) -> None:
        self.copied: dict[Series, list[int]] = {}  # after which of each series' values
        self.newest: Scores = {}
        self.file = file  # if it has always written the same one
        self.first = self.last = now  # its copies' times, counted in the objectives' values
        self.rewritten: Scores | None = None  # if another site wrote its file after the last value


class KeptModel:
    def __init__(self) -> None:
        self._values: dict[Series, array[float]] = {}
        self._objectives: set[Series] = set()
        self._now = 0
        self._fresh: Scores = {}  # the objectives' values since the last step that followed a copy
        self._in_force: Scores = {}  # those of them that came after the last load
        self._copies: dict[int, Scores] = {}
        self._sites: dict[int, _Site] = {}
        self._restored: Scores | None = None  # of a copy that was loaded after the last value

    def on_value(self, name: str, origin: Origin, value: float, is_objective: bool) -> None:
        series = name, origin
        if is_objective:
            self._objectives.add(series)
            self._now += 1
            self._fresh[series] = self._in_force[series] = value
            if origin.label in _MAIN:  # a test set's score, or the best so far, may follow
                self._restored = None
        values = self._values.get(series)
        if values is None:
            is_wanted = is_objective or _HELD_OUT.search(f"{name} {origin.label}")
            if is_wanted and len(self._values) < _MOST_SERIES:
                self._values[series] = array("d", [value])
        elif len(values) < _MOST_VALUES:
            values.append(value)

    def forget(self, name: str, origin: Origin) -> None:
        self._values.pop((name, origin), None)

    def on_copies(self, fingerprints: Iterable[int]) -> None:
        """The weights that were copied are about to change, so all their scores are in."""
        for fingerprint in fingerprints if len(self._copies) < _MOST_COPIES else ():
            self._copies[fingerprint] = dict(self._in_force) or self._copies.get(fingerprint, {})

    def on_step(self, files: dict[int, str | None]) -> None:
        """Training goes on, or the script ends, after these sites have made copies."""
        for key, file in files.items():
            site = self._sites.setdefault(key, _Site(file, self._now))
            site.newest, site.last = self._fresh, self._now
            site.file = file if file == site.file else None
            for series, values in self._values.items():
                at = site.copied.setdefault(series, [])
                if len(at) < 2 or at[-1] != at[-2]:  # two after one value rule the site out
                    at.append(len(values) - 1)
        self._fresh, self._in_force = {}, {}

    def on_loaded(self, fingerprint: int, is_unchanged: bool) -> Scores:
        """Gives the scores of the weights that the model has now, if they are known."""
        if is_unchanged:  # a bare `state_dict()` is no copy, and has followed the training
            self._sites.clear()
        self._in_force, self._restored = {}, self._copies.get(fingerprint)
        return self._restored or {}

    def at_the_end(self) -> Iterator[tuple[Scores, bool]]:
        """The scores of the copies that were made on merit, each to replace those before it.

        With each comes whether it does so only if it is better. The shim does not know the goal,
        and a copy at an objective's highs may be one at its worst.
        """
        if self._restored is not None:
            yield self._unprinted_bests(), True
        if self._restored:
            return
        doubtful = []
        for site in self._savers():
            for series, copied in site.copied.items():
                values, is_loss = self._values[series], "loss" in series[0].lower()
                for sign in (-1,) if is_loss else (-1, 1):
                    signed = [sign * x for x in values]
                    at, newest = copied, site.newest
                    # A rewrite counts only for a new record, as in a last stage of one epoch.
                    if site.rewritten and _is_on_merit(signed, [*at, len(values) - 1]):
                        at, newest = [*at, len(values) - 1], site.rewritten
                    if not (_is_on_merit(signed, at) or (site.file and _is_in_stages(signed, at))):
                        continue
                    has_direction = is_loss or values[at[0]] != values[at[-1]]
                    if has_direction and len(at) < len(values):
                        yield newest, False
                    if series in self._objectives:
                        doubtful.append(newest)
        yield from ((scores, True) for scores in doubtful)

    def _savers(self) -> list[_Site]:
        """The sites, with those joined that write one file in turn, as a training's stages do.

        A line that takes a `state_dict` for another to write is no saver, and nor is one that
        rewrites a file after all training.
        """
        sites = self._sites.values()
        savers: list[_Site] = []
        for site in sites:
            if not site.file and any(x.file and x.copied == site.copied for x in sites):
                continue
            earlier = (x for x in savers if x.file == site.file and x.last < site.first)
            joined = next(earlier, None) if site.file else None
            if joined is None:
                savers.append(joined := _Site(site.file, site.first))
            elif site.first == self._now:
                joined.rewritten = site.newest
                continue
            joined.newest, joined.last = site.newest, site.last
            for series, at in site.copied.items():
                joined.copied.setdefault(series, []).extend(at)
        return savers

    def _unprinted_bests(self) -> Scores:
        """A loop that prints only some of its epochs may still say what the best one scored."""
        known = {x: values for x, values in self._values.items() if x in self._objectives}
        return {
            (name, origin): best[-1]
            for (name, origin), values in known.items()
            if origin.label in _MAIN
            for (other, of_best), best in known.items()
            if other == name and of_best.label in ("best", f"best {origin.label}")
            if best[-1] not in values
        }


def _is_in_stages(values: list[float], at: list[int]) -> bool:
    """Whether the copies are on merit, given that each stage of training forgets the best."""
    pairs = list(zip(at, at[1:]))
    starts = [0, *(later for earlier, later in pairs if values[later] < values[earlier])]
    is_periodic = all(later > earlier + 1 for earlier, later in pairs)
    if is_periodic or len(at) >= len(values) - at[0] or len(starts) > _MOST_STAGES:
        return False
    return all(
        _is_on_merit(values[start:end], [x - start for x in at if start <= x < end])
        for start, end in zip(starts, [*starts[1:], len(values)])
    )


def _is_on_merit(values: list[float], at: list[int]) -> bool:
    """Whether the values at these places are the rising records of them all.

    A script may wait out a warm-up, or ask for a margin. Two copies in a row then show that it
    isn't simply saving every few epochs.
    """
    pairs = list(zip(at, at[1:]))
    gains = [values[later] - values[earlier] for earlier, later in pairs]
    if len(set(at)) < len(at) or not all(gain >= 0 for gain in gains):
        return False
    spans = zip(at, [*at[1:], len(values)])
    missed = [x - values[start] for start, end in spans for x in values[start + 1 : end]]
    if any(later == earlier + 1 for earlier, later in pairs):
        return not any(gain > min(gains) for gain in missed)
    return at[0] == 0 and not any(gain > 0 for gain in missed)
