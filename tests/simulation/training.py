"""A world in which trials save checkpoints, pause, and train as populations."""

import random
from collections import Counter
from dataclasses import replace

import msgspec

from hpd.model import actions, events
from hpd.protocol.spec import Checkpoints, Pbt
from hpd.protocol.wire_structs import Checkpoint, Exit, Pausing, Report, Resumed, Stage
from tests.simulation import workloads
from tests.simulation.world import World

STEPS, SIZE = 6, 100


def with_checkpoints(seed):
    """As `rough`, with more difference in priority, and half of the studies as populations."""
    workload, chance = workloads.rough(seed), random.Random(f"training {seed}")
    for plan in (plan for plan in workload.plans if plan.spec.run_cap):
        changes = {
            "priority": chance.randint(0, 2),
            "checkpoints": Checkpoints(chance.randint(1, 3)),
        }
        if chance.random() < 0.5:
            rounds = Pbt(chance.randint(2, 6), chance.randint(1, 4), plan.spec.parameters[-1:])
            changes |= {"method": "pbt", "pbt": rounds, "run_cap": None}
        plan.spec = msgspec.structs.replace(plan.spec, **changes)
    return workload


class TrainingWorld(World):
    def __init__(self, *arguments):
        self.disk, self.asked_to_pause, self.queued = set(), set(), []
        self.began_at, self.reached, self.trained, self.resume_at = {}, {}, Counter(), {}
        super().__init__(*arguments)

    def post(self, event):
        super().post(event)
        while self.queued:
            super().post(self.queued.pop(0))

    def perform(self, action):
        match action:
            case actions.Discard(study, paths):
                self.disk -= set(paths)
                self.queued.append(events.Discarded(study, paths))
            case actions.AskToPause(attempt, _, is_asked):
                (self.asked_to_pause.add if is_asked else self.asked_to_pause.discard)(attempt)
            case actions.Launch(attempt, resume=resume):
                assert resume is None or resume in self.disk, "a needed checkpoint is gone"
                self.began_at[attempt] = int(resume.rpartition("-")[2]) if resume else 0
                self.reached[attempt] = self.began_at[attempt]
        super().perform(action)

    def launch(self, launch):
        super().launch(launch)
        process = self.processes[launch.attempt]
        founder = self.plans[launch.attempt.study].truth(launch.founder)
        quick = {"loading": 0, "first_evaluation": 0, "ticks": 0, "catches_oom": False}
        process.truth = replace(founder, crashes=False, value=process.truth.value, **quick)
        process.crashes = self.plans[launch.attempt.study].truth(launch.attempt.trial).crashes

    def finish(self, attempt, process):
        """Takes one step."""
        if Stage("resumable") not in process.journal:
            self.write(attempt, Stage("resumable"))
            if self.began_at[attempt]:
                self.write(attempt, Resumed(self.began_at[attempt]))
        if process.crashes and self.reached[attempt] >= 2:
            process.exit = Exit(self.now, 1, None, b"KeyError")
            return
        if self.reached[attempt] == STEPS:
            super().finish(attempt, process)
            return
        step = self.reached[attempt] = self.reached[attempt] + 1
        path = f"{attempt.study}/{attempt.trial}/step-{step}"
        self.trained[attempt.study] += 1
        self.disk.add(path)
        (objective,) = self.plans[attempt.study].spec.objectives
        self.write(attempt, Report(step, {objective.name: process.truth.value}))
        self.write(attempt, Checkpoint(path, step, SIZE, resumable=True, is_ours=True))
        rounds = self.plans[attempt.study].spec.pbt
        is_round = bool(rounds) and step % rounds.interval == 0
        if step < STEPS and (is_round or attempt in self.asked_to_pause):
            self.write(attempt, Pausing(step, is_round))
            process.exit = Exit(self.now, 0, None, b"")

    def advance(self):
        for id, study in list(self.state.studies.items()):
            if study.record.paused and self.resume_at[id] <= self.ticks:
                self.post(events.ResumeAsked(study, None))
            elif self.ticks < 100 and self.chance.random() < 0.03:
                self.resume_at[id] = self.ticks + self.chance.randint(0, 10)
                self.post(events.PauseAsked(study))
        super().advance()


def check_training(world, id, record):
    spec = world.plans[id].spec
    trials = [world.trial(id, number) for number in range(record.created)]
    members = spec.pbt.population if spec.pbt else record.created
    assert world.trained[id] <= members * STEPS, "a step is trained twice"
    clones = Counter((x.member.slot, x.parent.step) for x in trials if x.parent)
    assert set(clones.values()) <= {1}, "a member is perturbed twice without training"
    for clone in (x for x in trials if x.parent):
        replaced = (x for x in trials if x.state == "pruned" and x.member.slot == clone.member.slot)
        steps = {x.member.round_step for x in replaced}
        assert clone.parent.step in steps or any(x.state == "failed" for x in trials), (
            "members are compared at unequal steps"
        )
    assert all(x.state not in ("waiting", "running", "paused") for x in trials), "a trial is lost"
    on_disk = {path for path in world.disk if path.startswith(f"{id}/")}
    unfinished = sum(x.state in ("failed", "cancelled") for x in trials)
    assert len(on_disk) <= spec.checkpoints.keep_best + unfinished, "checkpoints pile up"
    for leader in record.front:
        assert trials[leader.trial].checkpoint in on_disk, "a needed checkpoint is gone"
