"""The real scheduler, driven by hand, with its invariants checked after every event."""

from collections import Counter

from hpd.model import actions, events
from hpd.protocol.hardware import Cards, Machine
from hpd.scheduler import submit_checks
from hpd.scheduler.state import State
from hpd.scheduler.step import step
from hpd.sources.registry import new_study
from tests.support.invariants import violations
from tests.support.memory_store import MemoryStore


def cpu_machine(cpus):
    return Machine("n", cpus, 2**50, Cards(absent="none"), 2**50)


class Scheduler:
    """It stands in for the daemon, whose disk and samplers answer at once."""

    is_disk_slow = False
    is_checked = True

    def __init__(self, *machines):
        self.state, self.now = State(), 0.0
        self.store = MemoryStore()
        self.studies, self.actions, self.launches, self.entries = [], [], [], Counter()
        for machine in machines:
            self.see(machine)

    def post(self, event):
        queue = [event]
        for event in queue:
            for action in step(self.state, event, self.now):
                self.actions.append(action)
                self.store.take(action)
                queue += self.perform(action)
            assert not (self.is_checked and violations(self.state)), violations(self.state)

    def perform(self, action):
        """Returns the events that follow."""
        match action:
            case actions.Launch():
                self.launches.append(action)
            case actions.Suggest(study, number=number):
                return [events.Suggested(study, {"x": number})]
            case actions.Discard(study, paths):
                return [events.Discarded(study, paths)]
            case actions.PlaceFiles(study) if not self.is_disk_slow:
                return [events.FilesPlaced(study)]
        return []

    def see(self, machine):
        self.post(events.Seen(machine, self.now))

    def submit(self, spec, may_search=False):
        spec = submit_checks.accept(self.state, spec, 0)
        self.studies.append(new_study(len(self.studies) + 1, spec, may_search))
        self.store.specs[len(self.studies)] = spec
        self.post(events.Submitted(self.studies[-1]))
        return self.studies[-1]

    def write(self, attempt, *entries):
        """Into the attempt's journal."""
        for entry in entries:
            self.entries[attempt] += 1
            self.post(events.Journaled(attempt, self.entries[attempt] - 1, entry))

    def restart(self):
        """Only what was saved survives."""
        machines, self.state = self.state.machines, State(self.store.live_studies())
        for machine in machines.values():
            self.see(machine)

    def emitted(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]
