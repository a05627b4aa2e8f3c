"""What a resume or a retry finds of a trial's earlier attempts."""

import msgspec

from hpd.model import actions, events
from hpd.model.trial import JOB
from hpd.protocol.spec import Objective, Pbt, StudySpec
from hpd.protocol.wire_structs import (
    Checkpoint,
    Exit,
    Pausing,
    Policy,
    Report,
    Resumed,
    Searching,
    Start,
)
from tests.support.scheduling import Scheduler, cpu_machine

METRIC, SUCCESS = [Objective("y")], Exit(1, 0, None, b"")


def saved_at(step):
    return Checkpoint(f"/1/trials/0/step-{step}", step, 10, resumable=True, is_ours=True)


def test_a_resume_drops_later_reports_also_if_a_silent_attempt_came_between():
    pool = Scheduler(cpu_machine(1))
    pool.submit(StudySpec("s", [], objectives=METRIC))
    first = pool.launches.pop().attempt
    pool.write(first, Start(1, 1, None), Report(9, {"y": 1}))
    pool.post(events.Lost(first, "", blameless=True))
    pool.write(
        pool.launches.pop().attempt, Start(1, 1, None), saved_at(3), Pausing(3, False), SUCCESS
    )
    pool.write(pool.launches.pop().attempt, Start(1, 1, None), Resumed(3))
    assert pool.emitted(actions.TruncateReports) == [actions.TruncateReports(1, 0, range(2), 3)]


def test_a_trial_that_is_retried_after_its_script_has_taken_up_pbt_joins_the_population():
    pool = Scheduler(cpu_machine(1))
    study = pool.submit(StudySpec("s", ["python", "search.py"]), may_search=True)
    script = pool.launches.pop().attempt
    pool.write(script, Searching(0, 1, METRIC, runs="forked"), Exit(1, 1, None, b""))
    pool.write(pool.launches.pop().attempt, Exit(1, -15, "request", b""))

    study = pool.store.study(study.id)
    pool.post(events.RetryAsked(study, [pool.store.trial(1, x) for x in (JOB, 0)], whole=True))
    pbt = msgspec.json.encode(Policy(pbt=Pbt(2, 3, []))).decode()
    pool.write(pool.launches.pop().attempt, Searching(0, 1, METRIC, policy=pbt, runs="forked"))
    pool.write(
        pool.launches.pop().attempt, Report(3, {"y": 1}), saved_at(3), Pausing(3, True), SUCCESS
    )
    assert pool.launches.pop().resume == saved_at(3).path
    assert pool.store.trial(1, 0).member.round_step == 3
