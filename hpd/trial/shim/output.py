"""Takes in an attempt's output: logs it, and reads metrics and signs of trouble from it."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

from hpd.trial import oom
from hpd.trial.logfile import LogWriter
from hpd.trial.shim.journal import Journal
from hpd.trial.shim.printed import PrintedMetrics

_TAIL = 65536  # bytes that go into the exit record
_NO_HOOK = (
    "A Trainer ran without hpd's hook, so its metrics are the rounded ones that it prints, and "
    "trials share its output_dir unless you pass ${trial_dir}. If the command sets PYTHONPATH, "
    "make it keep the old value: PYTHONPATH=$PYTHONPATH:yours"
)


class Output:
    def __init__(self, log: LogWriter, journal: Journal, wanted: Sequence[str]) -> None:
        self._log, self._journal = log, journal
        self._printed = PrintedMetrics(wanted)
        self._saw_trainer = False
        self.tail = b""
        #: What a waiting driver prints comes from its trials, or is about them.
        self.is_hearsay = False

    def take(self, data: bytes, has_metrics: bool) -> None:
        self._log.write(data)
        recent = self.tail[-100:] + data
        self.tail = (self.tail + data)[-_TAIL:]
        if self.is_hearsay:
            return
        if any(hint in recent for hint in oom.GPU_HINTS):
            lines = recent.splitlines()
            if any(oom.GPU.search(line) and not oom.HOST.search(line) for line in lines):
                self._journal.add_once("outofmemory")
        if has_metrics:
            self._find_metrics(data)

    def finish(self) -> None:
        self._find_metrics(b"\n")
        if self._saw_trainer and not self._journal.has_direct_reports:
            self._journal.add("note", topic="hook", text=_NO_HOOK)

    def close(self) -> None:
        os.close(self._log.fd)
        self.tail = b""

    def _find_metrics(self, data: bytes) -> None:
        for values in self._printed.feed(data):
            step = values.pop("step", math.nan)
            self._saw_trainer |= "train_steps_per_second" in values
            whole = step.is_integer() and 0 <= step < 2**63
            self._journal.report(int(step) if whole else None, values, printed=True)
