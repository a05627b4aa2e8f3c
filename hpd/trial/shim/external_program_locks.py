"""Keeps trials apart at the paths that programs other than Python use.

Where such a program makes something that is missing, one trial has it do so, and the others wait.
Where it uses a path that several trials write, they take turns.
"""

from __future__ import annotations

import os
from itertools import islice

from hpd.trial.files import attempt_end, external_program_paths, path_classification
from hpd.trial.files.copying import back_up, copy, files_in
from hpd.trial.files.ledger import Ledger, stamp
from hpd.trial.files.ledger_entries import NOBODY, Stamp
from hpd.trial.files.path_classification import Places, hpd_folders, is_model, is_within
from hpd.trial.files.visibility import is_being_prepared
from hpd.trial.shim import process_tree
from hpd.trial.snapshot.input_ledger import note_written

#: Of the user's files that such a program may overwrite or remove, this much is backed up first.
_LARGEST_BACKUP, _ALL_BACKUPS, _MOST_BACKUPS = 2**28, 2**30, 1000


class Turns:
    def __init__(self, ledger: Ledger, trial: int, environ: dict[bytes, bytes]) -> None:
        self._ledger, self._trial, self._environ = ledger, trial, environ
        self._me = ledger.member(trial)
        self._named: set[str] = set()
        self._tested: set[str] = set()  # if such a program writes one of these, it is a cache
        self._stamps: dict[str, Stamp | None] = {}  # of what its programs may write, at their start
        self._made_if_missing: dict[str, set[str]] = {}
        self._turn_at: frozenset[str] = frozenset()  # the paths at which this attempt has its turn

    def on_program(self, argv: list[str], cwd: str, missing: list[str]) -> str | None:
        """Is called before it starts, with what the script has just looked for in vain. Returns a
        path because of which the attempt must start again."""
        environ = {os.fsdecode(name): os.fsdecode(x) for name, x in self._environ.items()}
        ledger, names = self._ledger, external_program_paths.named_by(argv, cwd, environ)
        places = Places(ledger.root, hpd_folders(ledger.study), environ)

        def known(path: str) -> str | None:
            folder = places.name(path_classification.real_folder(os.path.dirname(path)))
            name = f"{folder}/{os.path.basename(path)}"
            is_exempt = path_classification.is_a_lock(path) or is_within(ledger.root, name)
            return None if folder is None or is_exempt else name

        used = {name: x for path, x in names.used.items() if (name := known(path))}
        self._made_if_missing |= {k: x for p, x in names.made_if_missing.items() if (k := known(p))}
        self._tested.update(filter(None, map(known, names.tested)))
        made = [x for x in missing if names.fetches or any(_is_near(x, y) for y in used)]
        if not (used.keys() - self._named or made):
            return None
        with attempt_end.copy_lock(ledger):
            ledger.add("began", self._trial, detail=os.getpid())
            for path in made if not self._me.is_training else ():
                is_anothers = ledger.entry(path).preparer not in (None, self._trial)
                if is_anothers and (is_being_prepared(ledger, path) or os.path.lexists(path)):
                    return path
                self._prepare(path)
            if made and self._me.preparing:
                return None
            self._record_names(used, set(map(known, names.read_back)), environ)
            return self._begin_turns([x for x in used if self._is_left_by_another(x, used[x])])

    def _prepare(self, path: str) -> None:
        """Only one trial ever does, since what is still missing after that was no cache."""
        if self._ledger.entry(path).preparer is None and not stamp(path):
            self._ledger.add("preparing", self._trial, path)

    def _record_names(
        self, used: dict[str, bool | None], read_back: set[str | None], environ: dict[str, str]
    ) -> None:
        """The study's first trial to name a path that may be written also backs it up."""
        ledger, room = self._ledger, _ALL_BACKUPS
        for path, is_written in sorted(used.items()):
            earlier = set(ledger.entry(path).named_by)
            of_this_study = set(filter(ledger.is_own, earlier))
            if len(of_this_study) < 2 and self._trial not in of_this_study:
                ledger.add("named", self._trial, path, "" if earlier or stamp(path) else "missing")
            self._named.add(path)
            is_likely = path in read_back or (None in used.values() and is_model(path))
            may_be_written = is_written or is_likely or ledger.entries[path].was_missing
            if path in self._tested or not may_be_written:
                continue  # if it changes, a person has changed it
            self._stamps.setdefault(path, stamp(path))
            if of_this_study:
                continue
            if is_written and os.path.isfile(path) and (inputs := environ.get("HPD_INPUTS")):
                note_written(os.path.dirname(inputs), path)  # so that it pauses no study
            top = f"{path}/" if os.path.isdir(path) else path  # which follows a link to a folder
            for file in (top + rest for rest in islice(files_in(top), _MOST_BACKUPS)):
                is_users = not earlier and ledger.entry(file).maker is None
                now = stamp(file) if is_users or ledger.find_backup(file) else None
                if now and now.size <= min(room, _LARGEST_BACKUP):
                    room -= now.size
                    back_up(ledger, file)

    def _is_left_by_another(self, path: str, is_written: bool | None) -> bool:
        """Whether the program would use, or destroy, what another trial has put there."""
        files = [x for _, x in self._ledger.below(path) if x.is_unshared_file]
        theirs = [x for x in files if x.is_by_another(self._trial)]
        if path in self._tested:
            return any(x.is_output for x in theirs) and not os.path.isdir(path)
        entry = self._ledger.entries[path]
        return bool(is_written and theirs) or (entry.is_program_output and len(entry.named_by) > 1)

    def _begin_turns(self, at: list[str]) -> str | None:
        """Returns one of those paths at which this attempt does not have its turn."""
        at = [x for x in at if not any(is_within(x, root) for root in self._turn_at)]
        for path in set(at) - self._ledger.turns:
            self._ledger.add("turns", self._trial, path, "yes")
        return next(iter(at), None)

    def may_start(self) -> bool:
        """The daemon runs one trial at a time only within a study, and once it has been told to."""
        ledger = self._ledger
        if not (ledger.turns or self._made_if_missing):
            return True
        with attempt_end.copy_lock(ledger):
            known = self._made_if_missing.keys() & ledger.entries.keys()
            self._begin_turns([x for x in known if self._is_left_by_another(x, None)])
            is_held = any(is_being_prepared(ledger, x) for x in known) or self._is_anothers_turn()
            if not (is_held and self._me.is_held):
                ledger.add("held" if is_held else "began", self._trial, detail=os.getpid())
            if is_held:
                return False
            if ledger.turns:
                self._take_turn()
            for path in self._made_if_missing:
                self._prepare(path)
        self._stamps = {path: stamp(path) for path in self._stamps}
        return True

    def _is_anothers_turn(self) -> bool:
        ledger = self._ledger
        users = [x for path in ledger.turns for _, y in ledger.below(path) for x in y.named_by]
        studies = set(map(ledger.study_of, [self._trial, *users]))
        return bool(ledger.turns) and any(
            member.is_live and not member.is_held and os.path.exists(f"/proc/{member.pid}")
            for trial, member in ledger.members.items()
            if trial != self._trial and ledger.study_of(trial) in studies and member.pid
        )

    def _take_turn(self) -> None:
        """Clears away other trials' outputs, and puts back those of its own earlier attempt."""
        ledger, self._turn_at = self._ledger, frozenset(self._ledger.turns)
        for path, entry in [x for root in ledger.turns for x in ledger.below(root)]:
            if entry.is_by_another(self._trial) and entry.is_unshared_file:
                attempt_end.give_maker_a_copy(ledger, path)
                # What another program has left may be a cache, which this turn will show.
                is_copied = entry.maker == NOBODY and entry.stamp == stamp(path)
                if is_copied and not entry.is_program_output:
                    attempt_end.restore(ledger, path)
            if self._trial in entry.private and os.path.isfile(ledger.place(self._trial, path)):
                if entry.maker is None and os.path.lexists(path):
                    back_up(ledger, path)
                copy(ledger.place(self._trial, path), path)
                ledger.add("dropped", self._trial, path)
                ledger.claim(self._trial, path)
        ledger.add("turn", self._trial)

    def follow_preparation(self) -> None:
        """A path is prepared once the shell has come to a Python script that follows its making."""
        for path in self._me.preparing & self._made_if_missing.keys():
            words = [x for pid in process_tree.descendants() for x in process_tree.words(pid)]
            if not self._made_if_missing[path].isdisjoint(map(os.path.basename, words)):
                self._ledger.add("prepared", self._trial, path)

    def clash(self) -> str | None:
        """Returns a path at which one of its programs may have had another trial's file."""
        ledger = self._ledger
        found = [x for x in self._written_by_programs() if len(ledger.entries[x].named_by) > 1]
        for path in self._named:
            entries = [x for _, x in ledger.below(path)]
            makers = {x.maker for x in entries if x.is_output and x.is_unshared_file}
            is_mixed = self._trial in makers and makers - {None, self._trial}
            if is_mixed or any(self._trial in x.private for x in entries):
                found.append(path)
        return self._begin_turns(found)

    def _written_by_programs(self) -> list[str]:
        """The files that have changed, but for those that Python has claimed and still writes."""
        return [
            path
            for path, before in self._stamps.items()
            if stamp(path) not in (before, None) and os.path.isfile(path)
            if not (entry := self._ledger.entries[path]).is_shared
            if entry.maker is None or entry.stamp or entry.is_program_output
        ]

    def finish(self, is_void: bool, has_completed: bool, was_stopped: bool) -> None:
        ledger, trial = self._ledger, self._trial
        for path in self._written_by_programs():
            ledger.add("program-output", trial, path)
            if not is_void:
                ledger.claim(trial, path)
            elif ledger.find_backup(path):
                ledger.add_stamp(NOBODY, path)
        for path in list(self._me.preparing) if was_stopped and not self._me.is_training else ():
            attempt_end.set_aside(path)
            ledger.add("unprepared", trial, path)
        for root in self._turn_at:
            below = ledger.below(root)
            own = [x for x, entry in below if entry.maker == trial and entry.is_unshared_file]
            for path in filter(os.path.lexists, own):
                copy(path, ledger.place(trial, path))
                ledger.add("handed", trial, path)
            removed = [x for x in attempt_end.backed_up(ledger, root) if not os.path.lexists(x)]
            for path in dict.fromkeys(own + removed):
                attempt_end.restore(ledger, path)
            if has_completed and not own and not any(len(x.private) > 1 for _, x in below):
                ledger.add("turns", trial, root)  # which ends them, as it was a cache
                ledger.add("program-cache", trial, root)


def _is_near(path: str, other: str) -> bool:
    return is_within(path, other) or other.startswith(path)
