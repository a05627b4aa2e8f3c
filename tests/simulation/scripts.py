"""A world in which some studies are scripts that run their own search."""

import random
from dataclasses import replace

import msgspec

from hpd.model import actions
from hpd.model.trial import JOB
from hpd.protocol.wire_structs import Chosen, Concluded, Exit, News, Returning, Searching, Wanted
from hpd.scheduler import submit_checks
from hpd.sources.registry import new_study
from tests.simulation import workloads
from tests.simulation.workloads import GIB
from tests.simulation.world import World


def with_scripts(seed):
    """As `rough`, with more studies, most of them scripts that hold up to 10 GiB as they wait."""
    workload, chance = workloads.rough(seed), random.Random(f"drivers {seed}")
    workload.plans += [x for x in workloads.rough(-seed - 1).plans if x.spec.run_cap]
    # Where one process takes a whole card and none can be seen, a script passes for a stranger.
    workload.single_process &= not workload.blind
    for plan in workload.plans:
        if plan.spec.run_cap and chance.random() < 0.7:
            holds = round(chance.choice([0.5, 1, 3, 5, 10]) * GIB)
            quick = {"ticks": 1, "loading": 0, "first_evaluation": 0, "catches_oom": False}
            plan.trials[JOB] = replace(plan.truth(JOB), peak=holds, crashes=False, **quick)
            plan.trials[JOB].params = {}
    return workload


class ScriptWorld(World):
    def __init__(self, *arguments):
        self.news, self.serials, self.heard, self.faults = {}, {}, {}, {}
        super().__init__(*arguments)

    def is_driven(self, study):
        return JOB in self.plans[study].trials

    def new_study(self, id, plan):
        if JOB not in plan.trials:
            return super().new_study(id, plan)
        job = msgspec.structs.replace(plan.spec, objectives=[], parameters=[], run_cap=None)
        return new_study(id, submit_checks.accept(self.state, job, 0), may_search=True)

    def perform(self, action):
        if isinstance(action, actions.Send) and isinstance(action.message, News):
            self.news[action.attempt] = action.message
        super().perform(action)

    def crowd(self, attempt, index):
        """Its own script is always there."""
        others = super().crowd(attempt, index)
        return {key for key in others if key.study != attempt.study or key.trial != JOB}

    def finish(self, attempt, process):
        if attempt.trial == JOB:
            self.drive(attempt, process)
            return
        if self.is_driven(attempt.study):
            self.write(attempt, Chosen(process.truth.params))
            self.write(attempt, Concluded("completed", [process.truth.value]))
        super().finish(attempt, process)

    def drive(self, attempt, process):
        spec, news = self.plans[attempt.study].spec, self.news.get(attempt)
        heard = self.heard.setdefault(attempt.study, set())
        if attempt not in self.serials:
            self.serials[attempt], process.truth = 0, replace(process.truth, busy=0)
            self.write(
                attempt,
                Searching(0, spec.run_cap, spec.objectives, held=process.memory, runs="forked"),
            )
        elif news is None or news.serial != self.serials[attempt]:
            return
        elif news.may_return:
            lease = self.state.studies[attempt.study].running[JOB].attempt.lease
            has_lease = [x.index for x in lease.cards] == process.cards and lease.cpus
            assert has_lease, "a script goes on without a lease"
            process.exit = Exit(self.now, int(attempt.study in self.faults), None, b"")
        elif Returning() in process.journal:
            return
        elif news.ended:
            heard.update(ended.trial for ended in news.ended)
            self.serials[attempt] += 1
            numbers = [ended.trial for ended in news.ended]
            self.write(attempt, Wanted(self.serials[attempt], spec.run_cap, numbers))
        elif (news.fault or not news.is_open) and heard >= set(range(news.made)):
            if news.fault:
                self.faults[attempt.study] = news.fault
            self.write(attempt, Returning())
