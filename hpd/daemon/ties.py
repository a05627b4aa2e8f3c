"""Finds the trials that have exactly the best one's values.

They are read from the store when someone asks, so a tie costs nothing while the study runs.
"""

import anyio.lowlevel

from hpd.daemon.engine import Engine
from hpd.model.phase import Completed
from hpd.model.trial import Trial
from hpd.protocol.params import leaves


async def find(engine: Engine, best: Trial) -> tuple[list[int], list[str]]:
    """Returns their numbers, and the parameters that differ among them and the best."""
    assert isinstance(best.phase, Completed)
    own, numbers = dict(leaves(best.params)), []
    differing: dict[tuple[str, ...], None] = {}
    last = best.number  # of equals the earliest is the best, so the others come after it
    while page := engine.db.completed_with(best.study, best.phase.values, after=last):
        last = page[-1].number
        for trial in page:
            is_equal = (
                isinstance(trial.phase, Completed) and trial.phase.values == best.phase.values
            )
            if is_equal and not _is_untrained_clone(trial):
                numbers.append(trial.number)
                theirs = dict(leaves(trial.params))
                for path in own | theirs:
                    if own.get(path, ...) != theirs.get(path, ...):
                        differing[path] = None
        await anyio.lowlevel.checkpoint()  # a long study must not hold up the others
        engine.settle()
    return numbers, [".".join(path) for path in own | differing if path in differing]


def _is_untrained_clone(trial: Trial) -> bool:
    """Such a clone has its donor's value, which is no tie."""
    return trial.parent is not None and (trial.step or 0) <= trial.parent.step
