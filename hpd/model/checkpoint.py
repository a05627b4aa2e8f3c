"""What is known of the checkpoints and files that trials have saved."""

import math

from msgspec import Struct

from hpd.model.metric_series import Series
from hpd.protocol.wire_structs import Origin


class ResumePoint(Struct, frozen=True):
    """The checkpoint that a trial's next attempt is offered, with its metrics at that point."""

    path: str
    step: int
    metrics: dict[str, Series]
    node: str | None = None  # the last that made or read it
    attempt: int = -1  # that made it


class LatestCheckpoint(Struct):
    """The checkpoint that a trial has last saved or restored, and what its model scored."""

    path: str
    step: int | None
    origin: Origin
    value: float = math.nan
    reports: int = 0  # of the objective, when one was last taken for a checkpoint's score
    is_current: bool = True  # training has not been seen to go on since


class StoredCheckpoint(Struct, omit_defaults=True):
    """A checkpoint in the study's folder."""

    step: int
    size: int
    is_ours: bool  # hpd made the folder, so nothing else deletes it
    twin: str | None  # the script's own folder, which shares its files
    value: float  # what its model scored on the first objective, or NaN if that is not known
    label: str = ""  # of the fold or stage that it belongs to
    is_final: bool = False  # it stands for its trial, or for one of its folds or stages
    is_for_a_retry: bool = False  # of a clone that ended before it had one of its own
    is_needed: bool = False  # its script may read it again


class Outputs(Struct, omit_defaults=True):
    """What one trial has on disk that retention may yet delete."""

    checkpoints: dict[str, StoredCheckpoint] = {}  # by path, in the order of their last mention
    files_size: int = 0  # of its folder `files`
    ending: str | None = None  # the state in which the trial ended
    cost: float = math.inf  # of the trial's result

    @property
    def is_ranked(self) -> bool:
        """Whether the trial competes for a place among the `keep_best`."""
        return self.ending == "completed" and any(x.is_final for x in self.checkpoints.values())


class OutputIndex:
    """The outputs of a study's trials, indexed so that no event needs to look at all of them."""

    def __init__(self, by_trial: dict[int, Outputs] | None = None) -> None:
        self.by_trial = by_trial or {}
        self.owners = {path: trial for trial, x in self.by_trial.items() for path in x.checkpoints}
        #: Costs and numbers of the trials that compete, best first.
        self.ranking = sorted((x.cost, trial) for trial, x in self.by_trial.items() if x.is_ranked)
        #: Trials that are live, or have a checkpoint that goes as soon as nothing needs it.
        self.unsettled = set(self.by_trial)
        self.being_deleted: set[str] = set()
        self.allowance: int | None = None  # what other studies leave of a shared budget
        self.lent: list[str] = []  # paths below the study's folder that other studies name

    def checkpoints_of(self, trial: int) -> dict[str, StoredCheckpoint]:
        return self.by_trial[trial].checkpoints if trial in self.by_trial else {}
