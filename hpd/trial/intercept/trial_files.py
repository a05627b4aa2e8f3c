"""Lets a script that runs a search read what its objective wrote, in callbacks and afterwards."""

from __future__ import annotations

import math
import os
from typing import Any

from hpd.trial import intercept
from hpd.trial.files import winner_files, wrappers
from hpd.trial.files.ledger import Ledger, open_for
from hpd.trial.files.unwrapped import bypassed


class TrialFiles:
    def __init__(self, objectives: list[dict[str, str]]) -> None:
        self._study = os.path.dirname(intercept.folder)
        self._sign = -1 if objectives and objectives[0]["goal"] == "maximize" else 1
        self._costs: dict[int, float] = {}

    def of(self, trial: int, values: Any) -> wrappers.reading_as:
        """For the block in which the script hears of a trial's result."""
        first = values[0] if isinstance(values, list) and values else values
        if isinstance(first, float) and not math.isnan(first):
            self._costs[trial] = self._sign * first
        return wrappers.reading_as(self._ledger(), trial)

    def close(self) -> None:
        """Where several trials wrote one path, the script finds the best one's file."""
        if not os.path.exists(f"{self._study}/files.ledger"):
            return
        ledger = self._ledger()
        trials = [x for x, member in ledger.members.items() if member.paths and ledger.is_own(x)]
        trials.sort(key=lambda x: (self._costs.get(x, math.inf), x), reverse=True)
        if trials:
            with bypassed():
                winner_files.give_to_script(ledger, trials)

    def _ledger(self) -> Ledger:
        (ledger := open_for(self._study)).read()
        return ledger
