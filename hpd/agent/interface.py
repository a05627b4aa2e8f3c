"""The daemon's whole view of a machine: events come out, and start, stop and adopt go in."""

from collections.abc import Iterable
from typing import Protocol

from hpd.agent.job import Job
from hpd.agent.launcher import Frozen
from hpd.protocol.attempts import News
from hpd.protocol.machine import AttemptId


class Node(Protocol):
    def start(self, job: Job, code: Frozen | None) -> None: ...

    def adopt(self, attempts: Iterable[AttemptId]) -> None:
        """These are followed from their journals' beginnings, and any other is ended."""

    def stop(self, attempt: AttemptId) -> None: ...

    def ask_to_pause(self, attempt: AttemptId, is_asked: bool) -> None: ...

    def judge(self, attempt: AttemptId, is_pruned: bool) -> None: ...

    def vouch(self, attempt: AttemptId) -> None: ...

    def inform(self, attempt: AttemptId, news: News) -> None: ...

    def release(self, attempt: AttemptId, held_cards: bool) -> None: ...

    def discard(self, study: int, paths: list[str]) -> None:
        """Deletes its copies of these checkpoints, if it keeps copies."""

    def forget(self, study: int) -> None:
        """Likewise for a whole study."""
