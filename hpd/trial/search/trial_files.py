"""Lets a script that runs a search read what its objective wrote, in callbacks and afterwards."""

from __future__ import annotations

import math
import os
from typing import Any

from hpd.trial import search
from hpd.trial.files import settling, wrappers
from hpd.trial.files.ledger import Ledger


class TrialFiles:
    def __init__(self, objectives: list[dict[str, str]]) -> None:
        self._ledger = Ledger(os.path.dirname(search.folder))
        self._sign = -1 if objectives and objectives[0]["goal"] == "maximize" else 1
        self._costs: dict[int, float] = {}

    def of(self, trial: int, values: Any) -> wrappers.reading_as:
        """For the block in which the script hears of a trial's result."""
        first = values[0] if isinstance(values, list) and values else values
        if isinstance(first, float) and not math.isnan(first):
            self._costs[trial] = self._sign * first
        self._ledger.read()
        return wrappers.reading_as(self._ledger, trial)

    def close(self) -> None:
        """Where several trials wrote one path, the script finds the best one's file."""
        self._ledger.read()
        trials = [x for x, member in self._ledger.members.items() if member.paths]
        trials.sort(key=lambda x: (self._costs.get(x, math.inf), x), reverse=True)
        try:
            with wrappers.bypassed():
                if trials:
                    settling.give_to_script(self._ledger, trials)
        finally:
            os.close(self._ledger.fd)
