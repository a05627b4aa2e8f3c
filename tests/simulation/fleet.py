"""Many nodes on a virtual clock: `python -m tests.simulation.fleet`. Every figure is simulated.

The daemon takes one event at a time, and each costs what the real core takes on this machine, and
`HANDLING` besides. Messages are delayed, nodes report twice a second, and samplers take time.
"""

import argparse
import heapq
import itertools
import random
import time

from hpd.model import actions, events
from hpd.protocol.hardware import Card, CardProcess, Cards, Machine
from hpd.protocol.spec import Choice, Objective, Parameter, Resources, StudySpec
from hpd.protocol.wire_structs import Exit, Report, Stage, Start, Usage
from hpd.scheduler import submit_checks
from hpd.scheduler.state import State
from hpd.scheduler.step import step
from hpd.sources.registry import new_study
from tests.support import invariants

GIB = 2**30
#: Seconds: a message's way, the daemon's work around the core, a suggestion, a trial's start.
DELAY, HANDLING, SAMPLING, STARTING = 0.005, 0.0005, 0.04, 0.1


class Fleet:
    def __init__(self, nodes, cards, seconds, gpu_memory, timed=True):
        """Trials last about `seconds`. Unless it is `timed`, the core costs nothing."""
        self.state, self.now, self.busy = State(), 0.0, 0.0
        self.cards, self.seconds, self.timed = cards, seconds, timed
        self.chance = random.Random(0)
        self.agenda, self.order = [], itertools.count()
        self.processes = {f"node-{number}": {} for number in range(nodes)}
        self.entries, self.completed = {}, 0
        for node in self.processes:
            self.post(events.Seen(self.machine(node), 0))
            self.later(self.chance.random() / 2, self.keep_looking, node)
        for id in range(4):
            space = [Parameter(("batch_size",), Choice([8, 16, 32, 64]))]
            ask = Resources(gpu_memory=gpu_memory)
            spec = StudySpec(f"s{id}", [], "qmc", [Objective("y")], space, resources=ask)
            self.post(events.Submitted(new_study(id, submit_checks.accept(self.state, spec, id))))

    def later(self, delay, action, *arguments):
        heapq.heappush(self.agenda, (self.now + delay, next(self.order), action, arguments))

    def run(self, seconds):
        """The share of cards with a trial's lease, and of the daemon's time that it was busy."""
        began, busy, leased = self.now, self.busy, []
        while self.now < began + seconds:
            due, _, action, arguments = heapq.heappop(self.agenda)
            self.now = max(self.now, due)
            action(*arguments)
            if self.now >= began + len(leased) / 4:
                held = {x.uuid for _, t, lease in self.state.leases() if t for x in lease.cards}
                leased.append(len(held) / (len(self.processes) * self.cards))
        assert not invariants.violations(self.state)
        return sum(leased) / len(leased), (self.busy - busy) / (self.now - began)

    def post(self, event):
        began = time.thread_time()
        decided = step(self.state, event, self.now)
        cost = HANDLING + self.timed * (time.thread_time() - began)
        self.now, self.busy = self.now + cost, self.busy + cost
        for action in decided:
            if isinstance(action, actions.Suggest):
                params = {"batch_size": self.chance.choice([8, 16, 32, 64])}
                self.later(SAMPLING, self.post, events.Suggested(action.study, params))
            elif isinstance(action, actions.Launch):
                self.later(DELAY + STARTING, self.launch, action)
            elif isinstance(action, actions.Release):
                self.later(DELAY, self.look, action.lease.node)

    def launch(self, launch):
        attempt, node = launch.attempt, launch.lease.node
        peak = (4 + 4 * attempt.study) * GIB + launch.params["batch_size"] * GIB // 32
        self.processes[node][attempt] = launch.lease.cards[0].index, peak
        self.entries[attempt] = itertools.count()
        length = self.seconds * self.chance.uniform(0.5, 1.5)
        self.write(attempt, Start(self.now, 1, None), Usage(ram=2 * GIB))
        self.later(length / 5, self.write, attempt, Stage("exercised"))
        for number in range(1, 6):
            report = Report(number, {"y": self.chance.random()})
            self.later(length * number / 5, self.write, attempt, report)
        self.later(length, self.end, attempt, node)

    def end(self, attempt, node):
        del self.processes[node][attempt]
        self.completed += 1
        self.write(attempt, Exit(self.now, 0, None, b""))

    def write(self, attempt, *entries):
        for entry in entries:
            event = events.Journaled(attempt, next(self.entries[attempt]), entry)
            self.later(DELAY, self.post, event)

    def keep_looking(self, node):
        self.look(node)
        self.later(0.5, self.keep_looking, node)

    def look(self, node):
        self.later(DELAY, self.post, events.Seen(self.machine(node), self.now))

    def machine(self, node):
        cards = []
        for index in range(self.cards):
            here = [
                CardProcess(1, memory, True, attempt, busy=50)
                for attempt, (card, memory) in self.processes[node].items()
                if card == index
            ]
            used, load = sum(x.memory for x in here), min(50 * len(here), 100)
            uuid = f"{node}-{index}"
            cards.append(Card(uuid, index, "24G", str(index), 24 * GIB, 0, used, load, tuple(here)))
        return Machine(node, 8 * self.cards, 2**40, Cards(tuple(cards)), 2**40)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--trial-seconds", type=float, default=60)
    options = parser.parse_args()
    print("nodes of 8 cards  gpu_memory  cards leased  daemon busy  trials")
    for nodes, memory in itertools.product(options.nodes, ["exclusive", "auto"]):
        fleet = Fleet(nodes, 8, options.trial_seconds, memory)
        fleet.run(options.trial_seconds / 2)  # the pool fills
        leased, busy = fleet.run(options.trial_seconds * 1.5)
        print(f"{nodes:16}  {memory:10}  {leased:12.1%}  {busy:11.0%}  {fleet.completed:6}")


if __name__ == "__main__":
    main()
