"""A machine on a virtual clock, with the real core in charge of it."""

import random
from collections import Counter
from dataclasses import dataclass

from hpd.model import actions, events
from hpd.model.trial import Trial
from hpd.protocol.errors import Refusal
from hpd.protocol.hardware import Card, CardProcess, Cards, Machine
from hpd.protocol.wire_structs import Exit, OfDriver, OutOfMemory, Report, Stage, Start, Usage
from hpd.scheduler import placement, step, submit_checks, transitions
from hpd.scheduler.state import State
from hpd.sources.registry import new_study
from hpd.sources.sampler import Sampler
from tests.simulation.workloads import GIB, MIB, Truth
from tests.support.memory_store import MemoryStore

TICK = 5.0  # seconds
RESERVED, CONTEXT = 300 * MIB, 400 * MIB


@dataclass
class Process:
    truth: Truth
    cards: list
    cap: float
    journal: list
    done: float = 0.0
    memory: int = 0
    ticks: int = 0
    stopping: bool = False
    degraded: bool = False  # it caught an OOM and went on with less
    exit: Exit | None = None


class Planned(Sampler, tag="planned"):
    """Gives the trials of the study's plan: at once, or slowly, as a sampler's process does."""

    is_slow: bool = False

    def next_trial(self, study):
        number = study.record.created
        if self.is_slow:
            return transitions.emit(study, actions.Suggest(study.id, study.spec, number, b""))
        return Trial(study.id, number, self.plans[study.id].truth(number).params)


def rate(busy):
    """Processes on a card take turns."""
    return 100 / max(sum(busy), 100)


class World:
    def __init__(self, workload, check=lambda world: None):
        self.workload, self.check = workload, check
        self.chance = random.Random(workload.seed)
        self.now, self.ticks = 0.0, 0
        self.state = State()
        self.processes, self.asked, self.placed = {}, [], []
        self.foreign, self.lost, self.lingering = {}, {}, {}
        self.plans, self.store = {}, MemoryStore()
        Planned.plans = self.plans
        self.launched, self.finished, self.cancelled = set(), Counter(), set()
        self.crowded = set()  # attempts that caught an OOM which packing may have caused
        self.gpu_ticks = Counter()  # by the attempt's outcome
        self.look()

    def run(self, most_ticks=20_000):
        arrivals = sorted(self.workload.plans, key=lambda plan: plan.arrives)
        while arrivals or self.state.studies:
            assert self.ticks < most_ticks, "a study that was accepted never ends"
            while arrivals and arrivals[0].arrives <= self.ticks:
                self.submit(arrivals.pop(0))
            if self.ticks < 150 and self.chance.random() < self.workload.fault_rate:
                self.make_trouble()
            endless = [x.id for x in self.state.studies.values() if x.record.planned is None]
            if not arrivals and endless and len(self.state.studies) == 1:
                self.cancel(endless[0], None)
            self.answer_samplers()
            self.advance()
            self.look()
            self.answer_samplers()
        return self

    def post(self, event):
        for action in step.step(self.state, event, self.now):
            self.perform(action)
        # Journal entries short of an exit leave the scheduling to the next look.
        self.scheduled = not isinstance(event, events.Journaled) or isinstance(
            event.entry, Exit | OfDriver
        )
        self.check(self)
        while self.placed:
            self.post(events.FilesPlaced(self.placed.pop()))

    def perform(self, action):
        self.store.take(action)
        match action:
            case actions.Suggest(study, number=number):
                self.asked.append((study, number))
            case actions.PlaceFiles(study):
                self.placed.append(study)
            case actions.Launch():
                self.launch(action)
            case actions.Stop(attempt):
                self.processes[attempt].stopping = True
            case actions.Release(attempt):
                process = self.processes.pop(attempt)
                outcome = self.trial(attempt.study, attempt.trial).attempt.outcome
                self.gpu_ticks[outcome] += process.ticks * len(process.cards)

    def trial(self, study, number):
        return self.store.trial(study, number)

    def submit(self, plan):
        try:
            study = self.new_study(len(self.plans), plan)
        except Refusal:
            return
        self.plans[study.id], self.store.specs[study.id] = plan, study.spec
        self.post(events.Submitted(study))

    def new_study(self, id, plan):
        study = new_study(id, submit_checks.accept(self.state, plan.spec, 0))
        study.source = Planned(is_slow=self.has_slow_sampler(id))
        return study

    def has_slow_sampler(self, study):
        return (self.workload.seed + study) % 3 > 0

    def cancel(self, study, trial):
        self.cancelled.add((study, trial))
        self.post(events.CancelAsked(self.state.studies[study], trial))

    def answer_samplers(self):
        while self.asked and not (self.workload.fault_rate and self.chance.random() < 0.2):
            study, number = self.asked.pop(0)
            self.post(events.Suggested(study, self.plans[study].truth(number).params))

    def launch(self, launch):
        attempt = launch.attempt
        running = {(x.study, x.trial) for x in self.processes}
        key = attempt.study, attempt.trial
        has_run = attempt in self.launched or key in running or self.finished[key]
        assert not has_run, "a trial runs twice"
        self.launched.add(attempt)
        cards = self.state.machines["n"].gpus.cards
        caps = [
            placement.torch_cap(x, cards[x.index]) * cards[x.index].total
            for x in launch.lease.cards
        ]
        truth = self.plans[attempt.study].truth(attempt.trial)
        indices = [share.index for share in launch.lease.cards]
        self.processes[attempt] = Process(truth, indices, min(caps, default=0) + CONTEXT, [])

    def write(self, attempt, entry):
        process = self.processes[attempt]
        process.journal.append(entry)
        self.post(events.Journaled(attempt, len(process.journal) - 1, entry))

    def on_card(self, index):
        return {key: x for key, x in self.processes.items() if index in x.cards and x.memory}

    def is_driven(self, study):
        return False

    def crowd(self, attempt, index):
        return self.on_card(index).keys() - {attempt}

    def used(self, index):
        others = self.foreign.get(index, (0,))[0] + self.lingering.get(index, (0,))[0]
        return others + sum(x.memory for x in self.on_card(index).values())

    def loads(self, index):
        ours = [x.truth.busy for x in self.on_card(index).values()]
        return [*ours, self.foreign.get(index, (0, 0))[1]]

    def advance(self):
        started = dict(self.processes)
        for attempt, process in started.items():
            if not process.journal:
                self.write(attempt, Start(self.now, 1, None))
        self.ticks += 1
        self.now += TICK
        for table in (self.foreign, self.lost, self.lingering):
            for index in [index for index, row in table.items() if row[-1] <= self.ticks]:
                del table[index]
        rates = [rate(self.loads(index)) for index in range(len(self.workload.sizes))]
        for attempt, process in started.items():
            process.ticks += 1
            process.done += min([rates[x] for x in process.cards if process.memory], default=1)
            self.live(attempt, process)
        for attempt, process in started.items():
            if process.exit and attempt in self.processes:
                if self.workload.fault_rate and process.cards and self.chance.random() < 0.1:
                    self.lingering[process.cards[0]] = process.memory // 2, self.ticks + 2
                process.memory = 0
                if process.exit.status:
                    self.look()  # as a node does before it tells of a failure
                self.write(attempt, process.exit)

    def live(self, attempt, process):
        truth = process.truth

        def end(status, output=b"", stopped_for=None, **more):
            process.exit = Exit(self.now, status, stopped_for, output, **more)

        if process.stopping:
            return end(-15, stopped_for="request")
        if process.done < truth.loading:
            return None
        if not any(isinstance(entry, Usage) for entry in process.journal):
            begun = [x for x in self.processes.values() if len(x.journal) > 1 and not x.exit]
            if truth.ram + sum(x.truth.ram for x in begun) > self.workload.ram:
                return end(-9, oom_killed=True)
            self.write(attempt, Usage(ram=truth.ram))
        has_evaluated = process.done >= truth.first_evaluation
        wanted = truth.peak if has_evaluated else round(truth.peak * 0.85)
        if process.cards and wanted > process.memory and not process.degraded:
            room = min(
                self.workload.sizes[x] * GIB - RESERVED - self.used(x) for x in process.cards
            )
            if wanted > min(process.cap, process.memory + room):
                self.write(attempt, OutOfMemory())
                if not truth.catches_oom:
                    return end(1, b"torch.OutOfMemoryError: CUDA out of memory.")
                process.degraded = True
                neighbours = {key for x in process.cards for key in self.crowd(attempt, x)}
                if (
                    neighbours
                    or process.cap < min(self.workload.sizes[x] for x in process.cards) * GIB
                ):
                    self.crowded.add(attempt)
            else:
                process.memory = wanted
                if self.workload.blind and attempt.study % 2:
                    self.write(attempt, Usage(torch=wanted - CONTEXT))
        if has_evaluated and Stage("exercised") not in process.journal:
            self.write(attempt, Stage("exercised"))
        if process.done < truth.ticks:
            return None
        if truth.crashes:
            return end(1, b"KeyError")
        return self.finish(attempt, process)

    def finish(self, attempt, process):
        (objective,) = self.plans[attempt.study].spec.objectives
        self.write(attempt, Report(None, {objective.name: process.truth.value}))
        self.finished[attempt.study, attempt.trial] += not process.degraded
        process.exit = Exit(self.now, 0, None, b"")

    def look(self):
        workload, cards = self.workload, []
        for index, size in enumerate(workload.sizes):
            processes = [
                CardProcess(1, x.memory, True, attempt, busy=x.truth.busy)
                for attempt, x in self.on_card(index).items()
            ]
            if index in self.foreign:
                memory, busy, _ = self.foreign[index]
                processes.append(CardProcess(2, memory, True, busy=busy))
            if workload.blind:
                processes = [CardProcess(3, None) for _ in processes]
            cards.append(
                Card(
                    *(f"GPU-{index}", index, f"{size}G", str(index), size * GIB, RESERVED),
                    used=self.used(index),
                    utilization=min(sum(self.loads(index)), 100),
                    processes=tuple(processes),
                    fault="lost" if index in self.lost else None,
                    lost=index in self.lost,
                    single_process=workload.single_process,
                )
            )
        in_use = sum(x.truth.ram for x in self.processes.values() if len(x.journal) > 1)
        machine = Machine(
            "n", workload.cpus, workload.ram, Cards(tuple(cards)), workload.ram - in_use
        )
        self.post(events.Seen(machine, self.now))

    def make_trouble(self):
        chance = self.chance
        index, until = (
            chance.randrange(len(self.workload.sizes)),
            self.ticks + chance.choice([chance.randint(1, 30), 200]),
        )
        kind = chance.choice(
            ["notebook", "neighbour", "lost card", "lost shim", "cancel", "restart"]
        )
        attempt = chance.choice([*self.processes, None])
        if kind in ("notebook", "neighbour") and index not in self.foreign:
            room = self.workload.sizes[index] * GIB - RESERVED - self.used(index)
            self.foreign[index] = round(room * chance.random()), 90 * (kind == "neighbour"), until
        elif kind == "lost card":
            self.lost[index] = (until,)
        elif kind == "lost shim" and attempt:
            self.post(events.Lost(attempt, "killed", blameless=False))
        elif kind == "cancel" and attempt:
            self.cancel(attempt.study, chance.choice([attempt.trial, attempt.trial, None]))
        elif kind == "restart":
            self.restart()
        self.look()

    def restart(self):
        """Only what was saved survives, and the journals are read again from their start."""
        self.state, self.asked = State(self.store.live_studies()), []
        self.look()
        for attempt, process in list(self.processes.items()):
            for number, entry in enumerate(process.journal):
                self.post(events.Journaled(attempt, number, entry))
