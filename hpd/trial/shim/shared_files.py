"""Does the shim's part in keeping trials' files apart, from before an attempt to its end."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

from hpd.trial import wire
from hpd.trial.files import attempt_end, external_program_paths, path_classification
from hpd.trial.files.ledger import Ledger, open_for, stamp
from hpd.trial.files.ledger_entries import FOUND_MISSING, NOBODY, RESUMED, Entry
from hpd.trial.files.unwrapped import CLOCK_LAG, is_open_for_writing, lstat
from hpd.trial.shim.external_program_locks import Turns
from hpd.trial.shim.journal import Journal

#: A trial that is stopped is taken to be writing none but its latest files.
_LATEST_FILES = 20
#: A file that has been closed and unchanged for this many seconds has been saved.
_STILL = 0.5
_SECONDS_PER_PATH = 1e-4  # between checks of a trial's models, for each of its files


class Sharing:
    def __init__(self, order: wire.Order, journal: Journal) -> None:
        study, _, number = order.folder.rpartition("/trials/")
        ledger, trial = self._ledger, self._trial = open_for(study), int(number)
        ledger.begin(lambda: path_classification.real_folder(order.cwd))
        self._journal, self._me, self._was_stopped = journal, ledger.member(trial), False
        #: Why the attempt does not count, and is to run again.
        self.void: str | None = None
        resume = os.fsdecode(order.overlay.get(b"HPD_RESUME", b""))
        if self._me.paths or self._me.is_live or self._me.is_training:
            with attempt_end.copy_lock(ledger):
                if self._me.is_live:
                    attempt_end.claim_for_lost_attempt(ledger)
                ledger.add("ended", trial)
                if order.is_fresh:
                    attempt_end.undo(ledger, trial)
                attempt_end.reopen_moved_folders(ledger, trial)
                ledger.add("began", trial, detail=os.getpid())
        elif resume.startswith(f"{study}/trials/"):
            with attempt_end.copy_lock(ledger):
                attempt_end.inherit(ledger, int(resume[len(study) :].split("/")[2]), trial)
        self._models = _SavedModels(ledger, trial)
        self._turns = Turns(ledger, trial, {**order.env, **order.overlay})
        command = order.command or order.argv
        if order.cold and not external_program_paths.runs_python(command):
            self._turns.on_program(command, order.cwd, [])
        #: While the attempt is held, its ranks wait on this pipe.
        self._gate = None if self._turns.may_start() else os.pipe()
        self._is_of_a_script = order.shares_ram  # which sees to files that trials build on
        self._ranks, self._looked = order.ranks, time.monotonic()

    def wait_to_start(self) -> None:
        """Is called in the attempt's process."""
        if self._gate:
            os.close(self._gate[1])
            if not os.read(self._gate[0], 1):
                os._exit(1)
            os.close(self._gate[0])

    def on_program(self, argv: list[str], cwd: str, missing: list[str]) -> None:
        """Is called before a program starts that may not be Python."""
        self._void_for_clash(self._turns.on_program(argv, cwd, missing))

    def look(self, is_last: bool = False) -> float:
        """May set `void`. Returns for how long the attempt has been held since the last look."""
        self._ledger.read()
        if self._gate:
            since, self._looked = self._looked, time.monotonic()
            if not self._was_stopped and self._turns.may_start():
                os.write(self._gate[1], b"." * self._ranks)
                self._close_gate()
            return self._looked - since
        if self._journal.has_trained and self._me.is_live and not self._me.is_training:
            self._ledger.add("training", self._trial)
        self._turns.follow_preparation()
        if not self.void:
            self._void_for_clash(self._turns.clash())
        if not self.void and (path := self._models.check(is_last)):
            self.void = f"something outside the study replaced its {self._ledger.shown(path)}"
            self._journal.note("replaced", f"Trial {self._trial} ran again, as {self.void}.")
        return 0

    def _void_for_clash(self, path: str | None) -> None:
        if path:
            self.void = f"it shared {self._ledger.shown(path)} with another trial"

    def _close_gate(self) -> None:
        for fd in self._gate or ():
            os.close(fd)
        self._gate = None

    def before_stopping(self) -> None:
        """A cache that it is in the middle of must not pass for whole."""
        ledger, self._was_stopped = self._ledger, True
        ledger.read()
        if self._me.is_training or self._journal.has_trained:
            return
        own = {x: ledger.entries[x] for x in self._me.paths}
        own = {x: y for x, y in own.items() if y.maker == self._trial and not y.is_shared}
        with contextlib.suppress(OSError):
            for path in filter(path_classification.is_named_as_data, list(self._me.filling)):
                if ledger.entries[path].is_unfinished and ledger.entries[path].has_files:
                    ledger.add("abandoned", self._trial, path)
            for path in sorted(own, key=lambda x: own[x].written_at)[-_LATEST_FILES:]:
                if not path.endswith(".log") and is_open_for_writing(own[path].pid, path):
                    # The other files in a folder of its own making are part of the same cache.
                    top = folder if (folder := os.path.dirname(path)) in own else path
                    for file in own:
                        if path_classification.is_within(file, top) and not own[file].is_folder:
                            ledger.add("half-written", self._trial, file)

    def finish(self, has_completed: bool) -> dict[str, Any]:
        """Is called once its processes are gone. Returns fields for the exit record."""
        ledger = self._ledger
        try:
            if self._gate:
                self._close_gate()
            else:
                self.look(is_last=True)
            if self._me.is_live or self._me.is_training:
                with attempt_end.copy_lock(ledger):
                    self._settle(has_completed)
        except OSError as error:
            self._journal.note(
                "files", f"A trial's files could not all be put in its folder: {error}"
            )
            with contextlib.suppress(OSError):
                ledger.add("ended", self._trial)
        turns = sorted(map(ledger.shown, ledger.turns))[:10]
        return {"void": self.void, "turns": turns}

    def _settle(self, has_completed: bool) -> None:
        ledger, trial = self._ledger, self._trial
        if not self.void and (path := attempt_end.borrowed_output(ledger, trial)):
            name = ledger.shown(path)
            self.void = f"it read {name}, which is an output of {self._lender(path)}"
            self._journal.note(f"void {name}", f"Trial {trial} ran again, as {self.void}.")
        caches = [x for x in self._me.borrowed if not ledger.entries[x].is_shared]
        if not self.void and (caches := sorted(set(caches) - self._me.unsettled.keys())):
            self._journal.note(
                "cache",
                f"Trials share {ledger.shown(caches[0])}, which {self._lender(caches[0])} wrote. "
                "If it depends on a searched parameter, put that parameter's value in its name.",
            )
        self._turns.finish(bool(self.void), has_completed and not self.void, self._was_stopped)
        if self.void:
            attempt_end.undo(ledger, trial)
        if self._me.filling and (has_completed or self._journal.has_trained):
            ledger.add("reading", trial)
        histories = self._me.unsettled.items()
        rebuilt = [x for x, history in histories if history == {FOUND_MISSING}]
        for path in sorted(x for x, history in histories if RESUMED in history)[:1]:
            self._journal.note(
                "resumed",
                f"Trials load {ledger.shown(path)}, which was there before the study, and then "
                "save their own. To have them start from nothing, move it away and submit again.",
            )
        for path in attempt_end.end_attempt(ledger, trial):
            self._journal.note(
                "table",
                f"hpd could not add every trial's rows to {ledger.shown(path)}, so they are under "
                "files/ in each trial's own folder. Append a line to a CSV file instead.",
            )
        for path in [] if self._is_of_a_script else rebuilt:
            if ledger.entries[path].differs and not path_classification.is_model(path):
                self._journal.note(
                    "rebuilt",
                    f"Trials that found {ledger.shown(path)} missing wrote different files, so "
                    "each makes its own. If they should share one, such as a split, make it first.",
                )

    def _lender(self, path: str) -> str:
        lender = self._ledger.entries[path].lender
        is_known = lender is not None and self._ledger.is_own(lender)
        return f"trial {lender}" if is_known else "another trial"


class _SavedModels:
    """Notices when something outside the study overwrites a model that lies at its own path."""

    def __init__(self, ledger: Ledger, trial: int) -> None:
        self._ledger, self._trial, self._me = ledger, trial, ledger.member(trial)
        self._due = 0.0

    def check(self, is_last: bool) -> str | None:
        """Returns a model of this trial's that something else has replaced. Checks are rationed, as
        a trial may have thousands of files, and waits for its shim's answers."""
        ledger, now = self._ledger, time.monotonic()
        if now < self._due and not is_last:
            return None
        self._due = now + max(_STILL, len(self._me.paths) * _SECONDS_PER_PATH)
        contested = [x for x in self._me.paths if _is_contested(ledger.entries[x])]
        for path in filter(path_classification.is_model, contested):
            entry = ledger.entries[path]
            if entry.maker == self._trial:
                if entry.stamp != stamp(path) and self._is_replaced(path, entry):
                    return path
            elif entry.stamp and entry.is_by_another(NOBODY) and not ledger.is_live(entry.maker):
                # The path's maker gets its copy at once, as this trial may run for hours yet.
                with attempt_end.copy_lock(ledger):
                    if not ledger.is_live(entry.maker):
                        attempt_end.give_maker_a_copy(ledger, path)
        return None

    def _is_replaced(self, path: str, entry: Entry) -> bool:
        """The trial clears the stamp before each of its saves, and this sets it afterwards."""
        with self._ledger:
            now = stamp(path)
            if entry.maker != self._trial or not now or now.is_like(entry.stamp):
                return False
            if entry.stamp:
                self._ledger.add("differs", self._trial, path)
                self._ledger.add("removed", self._trial, path)
                return True
            if _is_saved(path, entry):
                self._ledger.add("stamped", self._trial, path, now)
        return False


def _is_contested(entry: Entry) -> bool:
    """A run by hand writes where all trials do. At a path that only one trial has, a change is
    more likely the work of one of its own programs, which hpd does not see."""
    return entry.is_python_file and bool(entry.private) and entry.acts_as_output


def _is_saved(path: str, entry: Entry) -> bool:
    status = lstat(path)
    if not (status and entry.written_at - CLOCK_LAG < status.st_ctime < time.time() - _STILL):
        return False
    return status.st_size > 0 and not is_open_for_writing(entry.pid, path)
