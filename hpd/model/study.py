"""A study in memory, and the interfaces of the source and the policy that steer it.

A source says where trials come from, and a policy how long each runs. Both see only their own
study, do no I/O, and change it through `hpd.scheduler.transitions`. Their fields are stored.
"""

from collections import ChainMap, OrderedDict
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from msgspec import Struct, field

from hpd.model.actions import Action, Supervision
from hpd.model.checkpoint import OutputIndex
from hpd.model.lease import Lease
from hpd.model.phase import Failed, Phase, Waiting
from hpd.model.queue import Position
from hpd.model.reasons import Reason
from hpd.model.search_controller import Controller
from hpd.model.study_record import StudyRecord
from hpd.model.trial import JOB, Trial
from hpd.protocol.spec import StudySpec
from hpd.protocol.wire_structs import Entry, Report


class Source(Struct, dict=True):
    #: Else a trial's parameters are chosen, and its result stated, by the trial's own code.
    chooses_params: ClassVar[bool] = True

    @property
    def controller(self) -> Controller | None:
        return None

    def method(self, study: "Study") -> str:
        """The name of the search method, to be shown."""
        return study.spec.method

    def is_ready(self) -> bool:
        """Whether it would give a trial now, if the study has room for one."""
        return True

    def next_trial(self, study: "Study") -> Trial | None:
        """None if it has asked a sampler's process, whose answer comes to `on_suggested`."""
        raise NotImplementedError

    def on_suggested(self, study: "Study", params: dict[str, Any], *memos: bytes) -> Trial:
        raise NotImplementedError

    def on_entry(self, study: "Study", trial: Trial, entry: Entry) -> None:
        """For the entries of a journal that the scheduler has no use for."""

    def on_silent_exit(self, study: "Study", trial: Trial) -> Failed | None:
        """Why a trial fails that has exited well without stating a result, if it does."""
        return None

    def on_moved(self, study: "Study", trial: Trial) -> None:
        """The trial has a new state."""

    def after_attempt(self, study: "Study", trial: Trial) -> None:
        pass

    def send_news(self, study: "Study", again: bool = False) -> None:
        """After each round of scheduling, and `again` when a node has been reached afresh."""

    def abort(self, study: "Study", why: str) -> None:
        """No trial could succeed."""
        raise NotImplementedError

    def trials_to_retry(self, study: "Study", asked: list[Trial], whole: bool) -> list[Trial]:
        """Raises Refusal."""
        return asked

    def check_extension(self, study: "Study", planned: int, more: int) -> None:
        """Raises Refusal unless it could give so many trials beyond those planned."""


class Policy(Struct, dict=True):
    """This one lets every trial run to its end."""

    #: Trials go on from each other's checkpoints, so a pruned one was replaced and gave no result.
    makes_clones: ClassVar[bool] = False

    @cached_property
    def tables(self) -> dict[str, dict[int, float]]:
        """Numbers by trial, for state that is too large to store whole at each change."""
        return {}

    def supervision(self, study: "Study") -> Supervision:
        """How far an attempt may run. It is sent at launch, so that it holds with no daemon."""
        return Supervision()

    def on_created(self, study: "Study", trial: Trial) -> None:
        """For a trial from the study's source."""

    def on_report(self, study: "Study", trial: Trial, report: Report) -> None:
        """For a report of the series that ranks trials."""

    def on_checkpoint(self, study: "Study", size: int) -> None:
        pass

    def on_interval(self, study: "Study", trial: Trial, step: int) -> Phase:
        """What becomes of a trial that has paused where its `Supervision` told it to."""
        return Waiting()

    def after_attempt(self, study: "Study", trial: Trial) -> None:
        pass

    def advance(self, study: "Study") -> bool:
        """Lets paused trials go on, if it is time, and says whether it did."""
        return False

    def on_retry(self, study: "Study", trial: Trial) -> None:
        pass

    def forget(self, study: "Study", trial: Trial) -> None:
        """The trial starts afresh, so nothing that it has reported counts."""

    def check_extension(self, study: "Study") -> None:
        """Raises Refusal unless trials can be added."""


class Outbox:
    """What one step has changed, and what it asks for. Only `transitions` writes here."""

    def __init__(self) -> None:
        self.studies: dict[int, Study] = {}
        self.trials: dict[tuple[int, int], Trial] = {}
        self.actions: list[Action] = []


class Study(Struct):
    """It holds only those of its trials that are not over."""

    id: int
    spec: StudySpec  # with its seed and its numbers of GPUs and ranks filled in
    record: StudyRecord
    source: Source
    policy: Policy
    outputs: OutputIndex = field(default_factory=OutputIndex)
    # The first item of a plain dict takes longer to find with each one that has left before it.
    waiting: OrderedDict[int, Trial] = field(default_factory=OrderedDict)
    running: dict[int, Trial] = {}
    paused: dict[int, Trial] = {}
    position: Position = field(default_factory=Position)
    sampling: Lease | None = None  # room that is held while a sampler's process chooses
    unfit_nodes: dict[str, str] = {}  # why they take none of its trials
    is_placing_files: bool = False  # no trial starts meanwhile
    outbox: Outbox = field(default_factory=Outbox)  # the scheduler's, once it has the study

    def admit(self, trial: Trial) -> None:
        """Takes in a trial that is already counted, unless it is over or its source runs it."""
        by_state = {"waiting": self.waiting, "running": self.running, "paused": self.paused}
        if trial.state in by_state and not trial.is_in_place:
            by_state[trial.state][trial.number] = trial

    @property
    def live(self) -> Mapping[int, Trial]:
        """A view, which changes as they move."""
        return ChainMap(self.paused, self.running, self.waiting)

    @property
    def has_trials_left(self) -> bool:
        """Whether more are planned than have been created."""
        return self.record.planned is None or self.record.created < self.record.planned

    @property
    def blocked(self) -> Reason | None:
        """Why its first in line waits, which may not have been created yet."""
        return (self.position.queue or self.position).blocked

    @property
    def reasons(self) -> Mapping[int, Reason]:
        """For each waiting trial that has been considered."""
        if queue := self.position.queue:
            return dict(zip(self.waiting, queue.reasons, strict=False))
        return self.position.reasons

    @property
    def controller(self) -> Controller | None:
        return self.source.controller

    def is_controller(self, trial: Trial | None) -> bool:
        return trial is not None and trial.number == JOB and self.controller is not None

    @property
    def idle_controller(self) -> Trial | None:
        """Its record, while it waits for its trials without a lease."""
        controller = self.controller
        return self.running.get(JOB) if controller and controller.stage != "outside" else None

    def is_one_of_several(self, trial: int) -> bool:
        """Whether its files are kept apart from other trials'."""
        return trial != JOB and (self.controller is not None or self.record.planned != 1)

    def spec_of(self, trial: Trial | None) -> StudySpec:
        return self.controller.spec if self.controller and self.is_controller(trial) else self.spec

    def label(self, trial: Trial | None) -> str:
        if self.is_controller(trial):
            return f"{self.spec.name}'s script"
        return f"{self.spec.name} #{trial.shown_number if trial else self.record.created}"
