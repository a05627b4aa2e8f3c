"""Which trials TPE is shown in a long study, so that a suggestion's time and memory stay bounded.

It models the best 25 trials against the rest, of which the older count for less and less. So it is
shown the latest, those still running, and the best of the others. That depends on the history
alone, and not on when it was learnt.
"""

import heapq
import math
from collections.abc import Iterable

from hpd.protocol.spec import StudySpec
from hpd.samplers.messages import Past

#: Showing it fewer would be quicker, but may find worse values.
LATEST, BEST = 4000, 100
#: Trials are forgotten so many at a time, since Optuna's study must then be made again.
STRIDE = 1000


def is_bounded(spec: StudySpec) -> bool:
    """With several objectives, the number of trials that TPE takes for good grows too."""
    return spec.method == "bayes" and len(spec.objectives) == 1


def horizon(known: int) -> int:
    """The first of the latest."""
    return max((known - LATEST) // STRIDE * STRIDE, 0)


def forgotten(spec: StudySpec, trials: Iterable[Past], known: int) -> set[int]:
    first, sign = horizon(known), spec.objectives[0].sign

    def standing(past: Past) -> tuple[float, ...]:
        """As TPE ranks them: a pruned trial after every completed one, and by how far it got."""
        if past.values:
            return 0, sign * past.values[0], past.number
        progress, last = past.reached or (0, math.nan)
        return 1, -progress, math.inf if math.isnan(last) else sign * last, past.number

    old = [past for past in trials if past.over and past.number < first]
    best = heapq.nsmallest(BEST, old, key=standing)
    return {past.number for past in old} - {past.number for past in best}
