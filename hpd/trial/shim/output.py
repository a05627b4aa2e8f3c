"""Takes in an attempt's output: logs it, and reads metrics and signs of trouble from it."""

from __future__ import annotations

import os
from collections.abc import Iterable

from hpd.trial import oom, wire
from hpd.trial.logfile import LogWriter
from hpd.trial.shim.journal import Journal
from hpd.trial.shim.printed_metrics import PrintedMetrics
from hpd.trial.shim.report_origins import ReportOrigins

_TAIL = 65536  # bytes that go into the exit record
_MOST_UNHEARD = 100
_NO_HOOK = (
    "A Trainer ran without hpd's hook, so its metrics are the rounded ones that it prints, and "
    "trials share its output_dir unless you pass ${trial_dir}. Start Python without -I or -E, "
    "and with the PYTHONPATH that the trial is given."
)
_IN_A_BAR = "it shows only in a progress bar, which rounds it. Print it on a line of its own"
_OTHER_RANK = "rank 1 or a later one gave it, and only rank 0 is heard. Gather it there"


class Output:
    def __init__(self, log: LogWriter, journal: Journal) -> None:
        self.log, self._journal = log, journal
        self.reports = ReportOrigins(journal)
        self._printed = PrintedMetrics(journal.objectives)
        self._by_other_ranks = PrintedMetrics(journal.objectives)
        self._of_other_ranks: set[str] = set()  # the names that those have given
        self._saw_trainer = False
        self.tail = b""
        #: What a script prints during its own search comes from its trials, or is about them.
        self.is_of_other_trials = False

    def take(self, data: bytes, has_metrics: bool) -> None:
        self.log.write(data)
        recent = self.tail[-100:] + data
        self.tail = (self.tail + data)[-_TAIL:]
        if self.is_of_other_trials:
            return
        if any(hint in recent for hint in oom.GPU_HINTS):
            lines = recent.splitlines()
            if any(oom.GPU.search(line) and not oom.HOST.search(line) for line in lines):
                self._journal.add_once(wire.OutOfMemory())
        if has_metrics:
            self._find_metrics(data)
        elif self._journal.objectives and self._of_other_ranks.isdisjoint(self._journal.objectives):
            printed = self._by_other_ranks.feed(data)
            self.add_of_other_ranks(x.name for line in printed for x in line.readings)

    def add_of_other_ranks(self, names: Iterable[str]) -> None:
        for name in names:
            if len(self._of_other_ranks) < _MOST_UNHEARD or name in self._journal.objectives:
                self._of_other_ranks.add(name)

    def finish(self) -> None:
        self._find_metrics(b"\n")
        self.reports.finish()
        if self._saw_trainer and not self.reports.reported:
            self._journal.add(wire.Note("hook", _NO_HOOK))

    def close(self) -> None:
        os.close(self.log.fd)
        self.tail = b""

    def unheard(self) -> dict[str, str]:
        """The names that were given where they do not count, each with the reason."""
        if not self._journal.objectives:
            return {}
        found = dict.fromkeys(self._printed.names_in_bars(), _IN_A_BAR)
        return {**found, **dict.fromkeys(self._of_other_ranks, _OTHER_RANK)}

    def _find_metrics(self, data: bytes) -> None:
        for line in self._printed.feed(data):
            self._saw_trainer |= "train_steps_per_second" in line.text
            self.reports.take_line(line)
