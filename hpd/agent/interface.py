"""What the daemon sees of an agent: events come out, and attempts and actions go in."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

from hpd.agent.attempt_spec import Job
from hpd.model.actions import AskToPause, Discard, Release, Retire, Send, Stop
from hpd.model.events import InputsChanged, Journaled, Lost, Noted, Seen
from hpd.protocol.hardware import AttemptId

#: Puts an attempt's frozen code, and all else that it needs, on the caller's machine.
Prepare = Callable[[], Awaitable[None]]
AgentEvent = Seen | Journaled | Lost | Noted | InputsChanged
AgentAction = Stop | AskToPause | Send | Release | Discard | Retire


class Listener(Protocol):
    def post(self, event: AgentEvent) -> None: ...

    def on_output(self, attempt: AttemptId) -> None:
        """Called when the attempt's log may have grown."""


class Agent(Protocol):
    def start(self, job: Job, prepare: Prepare) -> None: ...

    def adopt(self, attempts: Iterable[AttemptId]) -> None:
        """Follows these attempts from the start of their journals, and ends all others."""

    def perform(self, action: AgentAction) -> None:
        """Ignores an unknown attempt. `Discard` concerns only a node that keeps copies."""
