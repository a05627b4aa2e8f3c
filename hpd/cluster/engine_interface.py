"""What the cluster needs of the daemon's engine, which lies in a layer that it may not import."""

from typing import Protocol

from hpd.agent.attempt_spec import Job
from hpd.agent.interface import Agent, Listener
from hpd.model.events import Event
from hpd.protocol.hardware import AttemptId
from hpd.scheduler.state import State
from hpd.store.database import Database
from hpd.store.disk_space import Disk
from hpd.store.folders import Folders


class Engine(Listener, Protocol):
    db: Database
    folders: Folders
    disk: Disk
    state: State

    def post(self, event: Event) -> None: ...

    def attach(self, name: str, agent: Agent, /) -> None:
        """Has the agent adopt the node's attempts, and repeats the actions that still hold."""

    def job_of(self, attempt: AttemptId) -> Job | None: ...
