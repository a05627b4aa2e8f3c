"""Keeps trials apart at the paths that programs other than Python use.

Where such a program makes something that is missing, one trial has it do so, and the others wait.
Where it uses a path that several trials write, they take turns.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import islice

from hpd.trial.files import attempt_end, paths, programs
from hpd.trial.files.disk import copy
from hpd.trial.files.ledger import NOBODY, Entry, Ledger, signature, stamp
from hpd.trial.files.visibility import is_being_prepared
from hpd.trial.files.writes import keep_earlier
from hpd.trial.shim import process_tree
from hpd.trial.snapshot.ledger import append

#: Of the user's files that such a program may overwrite or remove, this much is copied first.
_LARGEST_COPY, _ALL_COPIES, _MOST_COPIES = 2**28, 2**30, 1000


class Turns:
    def __init__(self, ledger: Ledger, trial: int, environ: dict[bytes, bytes]) -> None:
        self._ledger, self._trial, self._environ = ledger, trial, environ
        self._me = ledger.member(trial)
        self._named: set[str] = set()
        self._tested: set[str] = set()  # if such a program writes one of these, it is a cache
        #: Those that its programs may write, each as it was when they began.
        self._stamps: dict[str, str] = {}
        self._wanted: dict[str, set[str]] = {}
        self._roots: frozenset[str] = frozenset()  # at which this attempt has its turn

    def on_program(self, argv: list[str], cwd: str, missing: list[str]) -> str | None:
        """Before it starts. `missing` is what the script has just looked for in vain. Returns a
        path for which the attempt must start again."""
        environ = {os.fsdecode(name): os.fsdecode(x) for name, x in self._environ.items()}
        ledger, names = self._ledger, programs.named_by(argv, cwd, environ)
        places = paths.Places(ledger.root, paths.of_the_home(ledger.study), environ)

        def known(path: str) -> str | None:
            folder = places.name(paths.real_folder(os.path.dirname(path)))
            name = f"{folder}/{os.path.basename(path)}"
            is_free = paths.is_a_lock(path) or f"{ledger.root}/".startswith(f"{name}/")
            return None if folder is None or is_free else name

        used = {name: x for path, x in names.used.items() if (name := known(path))}
        self._wanted.update({name: x for path, x in names.wanted.items() if (name := known(path))})
        self._tested.update(filter(None, map(known, names.tested)))
        made = [x for x in missing if names.fetches or any(_is_near(x, y) for y in used)]
        if not (used.keys() - self._named or made):
            return None
        with attempt_end.alone(ledger):
            ledger.add("began", self._trial, detail=os.getpid())
            for path in made if not self._me.is_training else ():
                preparer = (ledger.entries.get(path) or Entry()).preparer
                if preparer not in (None, self._trial) and self._is_made_for_it(path):
                    return path
                self._prepare(path)
            if made and self._me.preparing:
                return None
            self._note_names(used, set(map(known, names.read_back)))
            return self._begin_turns([x for x in used if self._is_left_by_another(x, used[x])])

    def _is_made_for_it(self, path: str) -> bool:
        return is_being_prepared(self._ledger, path) or os.path.lexists(path)

    def _prepare(self, path: str) -> None:
        """Only once, since what is still missing after that was no cache."""
        if (self._ledger.entries.get(path) or Entry()).preparer is None and not stamp(path):
            self._ledger.add("preparing", self._trial, path, "now")

    def _note_names(self, used: dict[str, bool | None], read_back: set[str | None]) -> None:
        ledger, room = self._ledger, _ALL_COPIES
        for path, is_written in sorted(used.items()):
            namers = set((ledger.entries.get(path) or Entry()).namers)
            own = set(filter(ledger.is_own, namers))
            if len(own) < 2 and self._trial not in own:
                ledger.add("named", self._trial, path, "" if namers or stamp(path) else "new")
            self._named.add(path)
            is_likely = path in read_back or (None in used.values() and paths.is_model(path))
            may_be_written = is_written or is_likely or ledger.entries[path].is_new
            if path in self._tested or not may_be_written:
                continue  # if it changes, a person has changed it
            self._stamps.setdefault(path, stamp(path))
            if is_written and not own and os.path.isfile(path):
                self._stop_watching(path)
            for file in [] if own else islice(_files_at(path), _MOST_COPIES):
                is_the_users = not namers and (ledger.entries.get(file) or Entry()).maker is None
                size = os.lstat(file).st_size
                if (is_the_users or ledger.any_earlier(file)) and size <= min(room, _LARGEST_COPY):
                    room -= size
                    keep_earlier(ledger, file)

    def _stop_watching(self, path: str) -> None:
        """It is no input, whose change would pause the study."""
        if inputs := self._environ.get(b"HPD_INPUTS"):
            append(f"{os.path.dirname(os.fsdecode(inputs))}/written", path)

    def _is_left_by_another(self, path: str, is_written: bool | None) -> bool:
        """Whether the program would use, or destroy, what another trial has put there."""
        entries = [x for _, x in self._ledger.below(path) if not (x.is_folder or x.is_shared)]
        theirs = [x for x in entries if x.maker not in (None, self._trial)]
        if path in self._tested:
            return any(x.is_output for x in theirs) and not os.path.isdir(path)
        entry = self._ledger.entries[path]
        return bool(is_written and theirs) or (entry.is_unseen and len(entry.namers) > 1)

    def _begin_turns(self, at: list[str]) -> str | None:
        """Returns one at which this attempt does not have its turn."""
        at = [x for x in at if not any(f"{x}/".startswith(f"{root}/") for root in self._roots)]
        for path in set(at) - self._ledger.turns:
            self._ledger.add("turns", self._trial, path, "yes")
        return next(iter(at), None)

    def may_start(self) -> bool:
        """The daemon starts one trial at a time only of one study, and once it has heard to."""
        ledger = self._ledger
        if not (ledger.turns or self._wanted):
            return True
        with attempt_end.alone(ledger):
            known = self._wanted.keys() & ledger.entries.keys()
            self._begin_turns([x for x in known if self._is_left_by_another(x, None)])
            is_held = any(is_being_prepared(ledger, x) for x in known) or self._is_anothers_turn()
            if not (is_held and self._me.is_held):
                ledger.add("held" if is_held else "began", self._trial, detail=os.getpid())
            if is_held:
                return False
            if ledger.turns:
                self._take_turn()
            for path in self._wanted:
                self._prepare(path)
        self._stamps = {path: stamp(path) for path in self._stamps}
        return True

    def _is_anothers_turn(self) -> bool:
        ledger = self._ledger
        namers = [x for path in ledger.turns for _, y in ledger.below(path) for x in y.namers]
        studies = set(map(ledger.study_of, [self._trial, *namers]))
        return bool(ledger.turns) and any(
            member.is_live and not member.is_held and os.path.exists(f"/proc/{member.pid}")
            for trial, member in ledger.members.items()
            if trial != self._trial and ledger.study_of(trial) in studies and member.pid
        )

    def _take_turn(self) -> None:
        ledger, self._roots = self._ledger, frozenset(self._ledger.turns)
        for path, entry in [x for root in ledger.turns for x in ledger.below(root)]:
            if entry.maker not in (None, self._trial) and not (entry.is_folder or entry.is_shared):
                attempt_end.hand_over(ledger, path)
                # What another program has left may be a cache, which this turn will show.
                if entry.maker == NOBODY and entry.stamp == stamp(path) and not entry.is_unseen:
                    attempt_end.restore(ledger, path)
            if self._trial in entry.private and os.path.isfile(ledger.place(self._trial, path)):
                if entry.maker is None and os.path.lexists(path):
                    keep_earlier(ledger, path)
                copy(ledger.place(self._trial, path), path)  # as an earlier attempt had it
                ledger.add("dropped", self._trial, path)
                ledger.add("made", self._trial, path, signature())
        ledger.add("turn", self._trial)

    def follow_preparation(self) -> None:
        """That is over once the shell has come to a script that follows it."""
        for path in self._me.preparing & self._wanted.keys():
            running = {
                os.path.basename(x)
                for pid in process_tree.descendants()
                for x in process_tree.words(pid)
            }
            if running & self._wanted[path]:
                self._ledger.add("preparing", self._trial, path, "done")

    def clash(self) -> str | None:
        """A path at which one of its programs may have had another trial's file."""
        ledger = self._ledger
        found = [x for x in self._changed() if len(ledger.entries[x].namers) > 1]
        for path in self._named:
            entries = [x for _, x in ledger.below(path)]
            makers = {x.maker for x in entries if x.is_output and not (x.is_folder or x.is_shared)}
            is_mixed = self._trial in makers and makers - {None, self._trial}
            if is_mixed or any(self._trial in x.private for x in entries):
                found.append(path)
        return self._begin_turns(found)

    def _changed(self) -> list[str]:
        """The files that something other than Python has written."""
        return [
            path
            for path, before in self._stamps.items()
            if stamp(path) not in (before, "") and os.path.isfile(path)
            if not (entry := self._ledger.entries[path]).is_shared
            if entry.maker is None or entry.stamp or entry.is_unseen
        ]

    def finish(self, is_void: bool, has_completed: bool, was_stopped: bool) -> None:
        ledger, trial = self._ledger, self._trial
        for path in self._changed():
            ledger.add("unseen", trial, path, "yes")
            if not is_void:
                ledger.add("made", trial, path, signature())
            elif ledger.any_earlier(path):
                ledger.add("left", NOBODY, path, stamp(path))
        for path in list(self._me.preparing) if was_stopped and not self._me.is_training else ():
            attempt_end.set_aside(path)
            ledger.add("preparing", trial, path, "never")
        for root in self._roots:
            below = ledger.below(root)
            own = [x for x, y in below if y.maker == trial and not (y.is_folder or y.is_shared)]
            for path in own:
                attempt_end.take_away(ledger, trial, path)
            attempt_end.restore_removed(ledger, root)
            if has_completed and not own and not any(len(x.private) > 1 for _, x in below):
                ledger.add("turns", trial, root)  # it was a cache
                ledger.add("unseen", trial, root)


def _is_near(path: str, other: str) -> bool:
    return f"{path}/".startswith(f"{other}/") or other.startswith(path)


def _files_at(path: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    for folder, _, names in os.walk(path):
        yield from (f"{folder}/{name}" for name in names)
