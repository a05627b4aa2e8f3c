"""What the daemon sees of an agent: events come out, and attempts and actions go in."""

from collections.abc import Iterable
from typing import Protocol

from hpd.agent.attempt_spec import FrozenCode, Job
from hpd.model.actions import AskToPause, Inform, Judge, MarkBusy, Release, Stop
from hpd.model.events import InputsChanged, Journaled, Lost, Noted, Seen
from hpd.protocol.machine import AttemptId

AgentEvent = Seen | Journaled | Lost | Noted | InputsChanged
AgentAction = Stop | AskToPause | Judge | MarkBusy | Inform | Release


class Listener(Protocol):
    def post(self, event: AgentEvent) -> None: ...

    def on_output(self, attempt: AttemptId) -> None:
        """Called when the attempt's log may have grown."""


class Agent(Protocol):
    def start(self, job: Job, code: FrozenCode | None) -> None: ...

    def adopt(self, attempts: Iterable[AttemptId]) -> None:
        """Follows these attempts from the start of their journals, and ends all others."""

    def perform(self, action: AgentAction) -> None:
        """Does nothing for an attempt that the agent does not know."""

    def discard(self, study: int, paths: list[str]) -> None:
        """Deletes the node's copies of these checkpoints, if it keeps copies."""

    def forget(self, study: int) -> None:
        """Drops what the node keeps for a study that is over."""
