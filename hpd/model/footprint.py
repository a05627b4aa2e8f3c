"""What a study's trials have been seen to need, from which the next one's need is predicted."""

import math
from functools import cached_property
from typing import Any

from msgspec import Struct

from hpd.protocol.params import leaves

#: A trial's parameters by dotted name: positive numbers as their logarithms, and all else as text.
Features = dict[str, float | str]


def features_of(params: dict[str, Any]) -> Features:
    return {".".join(path): _feature(value) for path, value in leaves(params)}


def _feature(value: Any) -> float | str:
    if type(value) in (int, float) and value > 0:
        return math.log(value)
    return "negative" if isinstance(value, float) and value < 0 else repr(value)


class Observation(Struct, frozen=True, dict=True):
    params: dict[str, Any]
    peak: int

    @cached_property
    def features(self) -> Features:
        return features_of(self.params)


class Footprint(Struct, dict=True):
    """Observations are by trial, oldest first."""

    gpu: dict[int, Observation] = {}
    ram: dict[int, Observation] = {}
    growth: float = 1.0  # the most that a GPU peak has risen after it was measured
    load: float = 0.0  # per cent of a card's time that a trial fills
    cards: list[int] = []  # by index, if its trials take these whatever they are leased

    @cached_property
    def models(self) -> dict[str, Any]:
        """What has been fitted to `gpu` and to `ram`, under those names. It is not stored."""
        return {}
