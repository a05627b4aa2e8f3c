"""What holds for every policy, and for every stopping rule that is registered."""

from typing import get_args

import pytest

from hpd.model import actions, events
from hpd.policies.pruners import PRUNERS
from hpd.policies.registry import AnyPolicy, policy_for
from hpd.protocol.spec import EarlyTerminate, FloatRange, Objective, Parameter, Pbt, StudySpec
from hpd.protocol.wire_structs import Checkpoint, Exit, Pausing, Report, Resumed, Start, Verdict
from tests.support.scheduling import Scheduler, cpu_machine

SPACE = [Parameter(("x",), FloatRange(0.1, 1))]
STEPS = 9
SETTINGS = {
    "run to end": {"run_cap": 12},
    "pbt": {"method": "pbt", "pbt": Pbt(6, 3, SPACE)},
    **{
        name: {"run_cap": 12, "early_terminate": EarlyTerminate(name, 1, (1, 3) * rule.uses_rungs)}
        for name, rule in PRUNERS.items()
    },
}
each_policy = pytest.mark.parametrize("policy", SETTINGS)


def spec_of(policy, goal="minimize"):
    return StudySpec(
        "s", [], objectives=[Objective("y", goal)], parameters=SPACE, **SETTINGS[policy]
    )


class Training(Scheduler):
    """Trials take a step in turn, and obey their supervision. A lower x is better at every step."""

    def __init__(self, policy, goal="minimize"):
        super().__init__(cpu_machine(3))
        self.steps, self.on_disk = {}, set()
        self.submit(spec_of(policy, goal))

    def run(self, after_each_step=lambda: None):
        while self.launches:
            self.take_step(self.launches.pop(0))
            after_each_step()
        assert not self.state.studies
        return [self.store.trial(1, number) for number in sorted(self.store.trials[1])]

    def perform(self, action):
        if isinstance(action, actions.Discard):
            self.on_disk -= set(action.paths)
        return super().perform(action)

    def take_step(self, launch):
        attempt, sign = launch.attempt, launch.spec.objectives[0].sign
        if attempt not in self.steps:
            assert launch.resume is None or launch.resume in self.on_disk
            self.steps[attempt] = begins = int(launch.resume[-1]) if launch.resume else 0
            self.write(attempt, Start(1, 1, None), *[Resumed(begins)] * bool(begins))
        if actions.Stop(attempt, "n") in self.actions:
            return self.write(attempt, Exit(1, -15, "request", b""))
        step = self.steps[attempt] = self.steps[attempt] + 1
        self.write(attempt, Report(step, {"y": sign * (launch.params["x"] + 0.01 / step)}))
        if actions.Send(attempt, "n", Verdict(is_pruned=True)) in self.actions:
            assert launch.supervision.is_judged
            return self.write(attempt, Exit(1, 0, None, b""))
        self.on_disk.add(path := f"/1/trials/{attempt.trial}/step-{step}")
        self.write(attempt, Checkpoint(path, step, 10, resumable=True, is_ours=True))
        if step == STEPS:
            return self.write(attempt, Exit(1, 0, None, b""))
        if step % (launch.supervision.interval or STEPS) == 0:
            return self.write(attempt, Pausing(step, is_round=True), Exit(1, 0, None, b""))
        return self.launches.append(launch)


def story(trials):
    return [(trial.params, trial.state, trial.step) for trial in trials]


def test_the_suite_covers_every_policy():
    assert {type(policy_for(spec_of(name))) for name in SETTINGS} == set(get_args(AnyPolicy))


@each_policy
def test_the_trial_that_leads_throughout_is_fully_trained_and_wins(policy):
    training = Training(policy)
    trials = training.run()
    record, best = training.store.study(1).record, min(trials, key=lambda x: x.params["x"])
    assert (record.end.state, record.front[0].trial) == ("completed", best.number)
    assert (best.step, best.checkpoint in training.on_disk) == (STEPS, True)
    assert ("pruned" in record.counts) == (policy != "run to end")


@each_policy
def test_a_restart_at_any_point_changes_no_decision(policy):
    restarting = Training(policy)
    assert story(restarting.run(restarting.restart)) == story(Training(policy).run())


@each_policy
def test_maximizing_is_minimizing_the_negative(policy):
    assert story(Training(policy, "maximize").run()) == story(Training(policy).run())


@each_policy
@pytest.mark.parametrize("steps", [1, 10, 25])
def test_a_cancel_at_any_point_ends_every_trial(policy, steps):
    training = Training(policy)
    for _ in range(steps):
        training.take_step(training.launches.pop(0))
    training.post(events.CancelAsked(training.studies[0], None))
    assert {trial.state for trial in training.run()} <= {"completed", "pruned", "cancelled"}
    assert training.store.study(1).record.end.state == "cancelled"
