"""The shim's part in keeping trials' files apart: taking turns, and the end of an attempt."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import Any

from hpd.trial.files import paths, programs, settling
from hpd.trial.files.changes import keep_earlier
from hpd.trial.files.ledger import NOBODY, Ledger, open_for, signature, stamp
from hpd.trial.shim.journal import Journal

#: Of the user's files that another program names, this much is copied in case it overwrites them.
_LARGEST_COPY, _ALL_COPIES = 2**28, 2**30


class Sharing:
    def __init__(self, order: dict[str, Any], journal: Journal) -> None:
        """Before the attempt's processes start."""
        self._journal = journal
        #: Why the attempt does not count, and is to run again.
        self.void: str | None = None
        self.outcome: dict[str, Any] = {}  # for the exit record
        self._order = order
        self._ledger: Ledger | None = None
        #: The paths that its other programs name, each as it was when they began.
        self._named: dict[str, str] = {}
        if order["overlay"].get(b"HPD_REDIRECT_OUTPUT") != b"1":
            return
        study, _, number = order["folder"].rpartition("/trials/")
        ledger, self._trial = open_for(study), int(number)
        ledger.begin(lambda: paths.real_folder(order["cwd"]))
        self._ledger, self._me = ledger, ledger.member(self._trial)
        if self._me.paths or self._me.is_training or ledger.turns:
            with settling.alone(ledger):
                ledger.add("ended", self._trial)  # its last shim may have been killed
                ledger.add("began", self._trial, detail=os.getpid())
        elif donor := _donor(os.fsdecode(order["overlay"].get(b"HPD_RESUME", b"")), study):
            with settling.alone(ledger):
                settling.inherit(ledger, int(donor), self._trial)
        if not programs.runs_python(command := order.get("command") or order["argv"]):
            self.on_program(command, order["cwd"])
        if ledger.turns and not self._me.has_turn:
            self._take_turn()

    def on_program(self, argv: list[str], cwd: str) -> None:
        """Before a program starts that may not be Python."""
        ledger, order = self._ledger, self._order
        if ledger is None:
            return
        pairs = {**order["env"], **order["overlay"]}.items()
        environ = {os.fsdecode(name): os.fsdecode(value) for name, value in pairs}
        places = paths.Places(ledger.root, paths.of_the_home(ledger.study), environ)
        new = {
            f"{folder}/{os.path.basename(path)}"
            for path in programs.named_by(argv, cwd, environ)
            if (folder := places.name(paths.real_folder(os.path.dirname(path)))) is not None
            if not paths.is_a_lock(path)
        }
        new = {x for x in new - self._named.keys() if not f"{ledger.root}/".startswith(f"{x}/")}
        if not new:
            return
        with settling.alone(ledger):
            ledger.add("began", self._trial, detail=os.getpid())
            self._note_names(ledger, sorted(new))
            left = [x for x in new if self._is_left_by_another(ledger, x)]
            self._begin_turns(ledger, left)
        if left and not self._me.has_turn:
            self._take_turn()
        self._named.update({path: stamp(path) for path in new})
        self.look()

    def _note_names(self, ledger: Ledger, names: list[str]) -> None:
        room = _ALL_COPIES
        for path in names:
            entry = ledger.entries.get(path)
            if entry is None and os.path.isfile(path) and os.access(path, os.W_OK):
                size = os.path.getsize(path)
                if size <= min(room, _LARGEST_COPY):
                    room -= size
                    keep_earlier(ledger, path)
            if entry is None or (len(entry.namers) < 2 and self._trial not in entry.namers):
                ledger.add("named", self._trial, path)

    def _is_left_by_another(self, ledger: Ledger, path: str) -> bool:
        entry = ledger.entries[path]
        return entry.is_unseen and len(entry.namers) > 1 and path not in ledger.turns

    def _begin_turns(self, ledger: Ledger, at: Iterable[str]) -> None:
        for path in at:
            ledger.add("turns", self._trial, path, "yes")

    def _take_turn(self) -> None:
        """The daemon starts one trial at a time, but only once it has heard that it must."""
        ledger = self._ledger
        assert ledger
        with settling.alone(ledger):
            others = [x for x in ledger.members.values() if x.is_live and x is not self._me]
            if any(x.pid and os.path.exists(f"/proc/{x.pid}") for x in others):
                self.void = f"it waits for its turn at {ledger.shown(min(ledger.turns))}"
                return
            for root in ledger.turns:
                for path, entry in ledger.below(root):
                    if entry.maker != self._trial:
                        settling.hand_over(ledger, path)
                    if self._trial in entry.private and os.path.isfile(
                        ledger.place(self._trial, path)
                    ):
                        self._put_back(ledger, path)
            ledger.add("turn", self._trial)
        self._named = {path: stamp(path) for path in self._named}

    def _put_back(self, ledger: Ledger, path: str) -> None:
        """What an earlier attempt had there."""
        if ledger.entries[path].maker is None and os.path.lexists(path):
            keep_earlier(ledger, path)
        settling.copy(ledger.place(self._trial, path), path)
        ledger.add("dropped", self._trial, path)
        ledger.add("made", self._trial, path, signature())

    def look(self) -> None:
        """Sets `void` if a program may have had another trial's file."""
        ledger = self._ledger
        if ledger is None:
            return
        ledger.read()
        if self._journal.has_trained and self._me.is_live and not self._me.is_training:
            ledger.add("training", self._trial)
        if self.void or not self._named:
            return
        unseen = [x for x in self._changed(ledger) if len(ledger.entries[x].namers) > 1]
        own = [x for x in self._me.paths if self._trial in ledger.entries[x].private]
        apart = [x for x in self._named if any(f"{y}/".startswith(f"{x}/") for y in own)]
        if clashes := [x for x in unseen + apart if not (self._me.has_turn and ledger.is_turn(x))]:
            self._begin_turns(ledger, [x for x in clashes if x not in ledger.turns])
            self.void = f"it shared {ledger.shown(clashes[0])} with another trial"

    def _changed(self, ledger: Ledger) -> list[str]:
        """The named files that something other than Python has written."""
        return [
            path
            for path, before in self._named.items()
            if stamp(path) not in (before, "") and os.path.isfile(path)
            if not (entry := ledger.entries[path]).is_shared
            if entry.maker is None or entry.stamp or entry.is_unseen
        ]

    def finish(self, has_completed: bool) -> None:
        """Once its processes are gone."""
        ledger = self._ledger
        if ledger is None:
            return
        try:
            self.look()
            if self._me.is_live or self._me.is_training:
                with settling.alone(ledger):
                    self._settle(ledger, has_completed)
        except OSError as error:
            self._note("files", f"A trial's files could not all be put in its folder: {error}")
            with contextlib.suppress(OSError):
                ledger.add("ended", self._trial)
        self.outcome = {
            "void": self.void,
            "turns": sorted(map(ledger.shown, ledger.turns))[:10],
            "has_written": bool(self._me.paths or self._me.moved or self._named),
        }

    def _settle(self, ledger: Ledger, has_completed: bool) -> None:
        trial = self._trial
        if not self.void and (path := settling.misread(ledger, trial)):
            name, lender = ledger.shown(path), ledger.entries[path].lender
            whose = "another study" if lender == NOBODY else f"trial {lender}"
            self.void = f"it read {name}, which is an output of {whose}"
            self._note(f"void {name}", f"Trial {trial} ran again without {name}: {self.void}.")
        elif not self.void and self._me.borrowed:
            name = ledger.shown(path := min(self._me.borrowed))
            if not (ledger.entries[path].is_shared or path in self._me.unsettled):
                self._note(
                    "cache",
                    f"Trials share {name}, which trial {ledger.entries[path].lender} wrote. If it "
                    "depends on a searched parameter, put that parameter's value in its name.",
                )
        changed = self._changed(ledger)
        for path in changed:
            ledger.add("unseen", trial, path, "yes")
            if not self.void:
                ledger.add("made", trial, path, signature())
        if self.void:
            settling.undo(ledger, trial)
        if self._me.has_turn:
            self._end_turn(ledger, has_completed and not self.void)
        for path in settling.end_attempt(ledger, trial):
            self._note(
                "table",
                f"Two trials saved {ledger.shown(path)} at once, and hpd cannot join tables of its "
                "kind. The later one's rows are in its own folder. Use CSV or JSON instead.",
            )

    def _end_turn(self, ledger: Ledger, has_completed: bool) -> None:
        for root in list(ledger.turns):
            own = [x for x, y in ledger.below(root) if y.maker == self._trial and not y.is_folder]
            for path in own:
                if os.path.lexists(path):
                    settling.copy(path, ledger.place(self._trial, path))
                    ledger.add("handed", self._trial, path)
                settling.restore(ledger, path)
            is_confirmed = any(len(x.private) > 1 for _, x in ledger.below(root))
            if has_completed and not (own or is_confirmed):
                ledger.add("turns", self._trial, root)  # it was a cache, or a person's edit
                ledger.add("unseen", self._trial, root)

    def _note(self, topic: str, text: str) -> None:
        self._journal.take({"type": "note", "topic": topic, "text": text})


def _donor(checkpoint: str, study: str) -> str:
    """The number of the trial that a clone goes on from."""
    inside = checkpoint.removeprefix(f"{study}/trials/")
    return inside.partition("/")[0] if inside != checkpoint else ""
