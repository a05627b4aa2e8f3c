"""Turns between studies, and when a study ends."""

import pytest

from hpd.model import actions, events
from hpd.protocol.spec import FloatRange, Objective, Parameter, StudySpec
from hpd.protocol.wire_structs import Exit, Report
from tests.support.scheduling import Scheduler, cpu_machine


class Desk(Scheduler):
    def __init__(self, cpus):
        super().__init__(cpu_machine(cpus))
        self.running = self.launches

    def submit(self, metric="y", **options):
        space = [Parameter(("x",), FloatRange(0, 1))]
        return super().submit(StudySpec("s", [], "random", [Objective(metric)], space, **options))

    def finish(self, at=0, error=None):
        launch = self.running.pop(at)
        report = Report(None, {launch.spec.objectives[0].name: 1})
        self.write(launch.attempt, report, Exit(0, int(bool(error)), None, (error or "").encode()))
        return launch.attempt


def test_equals_come_to_share_evenly_and_a_higher_priority_goes_first():
    desk = Desk(cpus=4)
    first, second = desk.submit(), desk.submit()
    for _ in range(4):
        desk.finish()
    assert (len(first.running), len(second.running)) == (2, 2)
    urgent = desk.submit(priority=1)
    for _ in range(4):
        desk.finish()
    assert len(urgent.running) == 4
    assert "1 core" in str(first.blocked)


def test_quick_failures_do_not_end_a_study_whose_slow_trial_then_completes():
    desk = Desk(cpus=2)
    study = desk.submit(run_cap=20)
    while len(desk.running) > 1:
        desk.finish(at=1, error="KeyError")
    assert (study.record.counts["failed"], study.record.end) == (5, None)
    while desk.running:
        desk.finish()
    assert (study.record.end.state, study.record.created) == ("completed", 20)


@pytest.mark.parametrize(
    ("run_cap", "errors", "made"), [(20, "a", 5), (20, "ab", 20), (None, "ab", 50)]
)
def test_failures_stop_a_study_if_they_are_alike_or_endless(run_cap, errors, made):
    desk = Desk(cpus=1)
    study = desk.submit(run_cap=run_cap)
    while desk.running:
        desk.finish(error=errors[study.record.created % len(errors)])
    assert (study.record.end.state, study.record.created) == ("failed", made)


def test_a_trial_that_is_added_while_files_are_placed_waits_and_has_its_own_placed():
    desk = Desk(cpus=2)
    desk.is_disk_slow = True
    study = desk.submit(run_cap=2)
    desk.finish()
    desk.finish()
    desk.post(events.ExtendAsked(study, 1))
    assert not desk.running
    assert "files are being put" in str(study.blocked)
    desk.post(events.FilesPlaced(study.id))
    desk.finish()
    assert study.record.end is None
    desk.post(events.FilesPlaced(study.id))
    assert study.record.end.state == "completed"


def test_a_repeated_or_late_entry_changes_nothing():
    desk = Desk(cpus=1)
    study = desk.submit(run_cap=1)
    old = desk.running.pop().attempt
    for _ in range(2):
        desk.post(events.Journaled(old, 0, Report(1, {"y": 5})))
    desk.post(events.Lost(old, "", blameless=True))
    desk.post(events.Journaled(old, 1, Exit(0, 0, None, b"")))
    assert len(desk.emitted(actions.SaveReport)) == 1
    assert (study.running[0].metrics, desk.running[0].attempt.number) == ({}, 1)
