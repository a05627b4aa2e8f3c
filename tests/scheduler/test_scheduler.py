"""The core, driven by hand, with its invariants checked after every event."""

import pytest

from hpd.model import actions, events
from hpd.protocol.attempts import Exit, Report
from hpd.protocol.machine import Cards, Machine
from hpd.protocol.spec import FloatRange, Objective, Parameter, StudySpec
from hpd.scheduler import admission
from hpd.scheduler.invariants import violations
from hpd.scheduler.state import State
from hpd.scheduler.step import step


class Desk:
    is_disk_slow = False

    def __init__(self, cpus):
        self.state, self.running, self.studies, self.reports = State(), [], [], []
        self.post(events.Seen(Machine("n", cpus, 2**40, Cards(absent="none"), 2**40), 0))

    def post(self, event):
        queue = [event]
        for event in queue:
            for action in step(self.state, event, 0):
                if isinstance(action, actions.Suggest):
                    queue.append(events.Suggested(action.study.id, {"x": action.number}))
                elif isinstance(action, actions.Launch):
                    self.running.append(action.attempt)
                elif isinstance(action, actions.SaveReport):
                    self.reports.append(action.report)
                elif isinstance(action, actions.PlaceFiles) and not self.is_disk_slow:
                    queue.append(events.FilesPlaced(action.study))
            assert violations(self.state) == []

    def submit(self, **options):
        space = [Parameter(("x",), FloatRange(0, 1))]
        spec = StudySpec("s", [], objectives=[Objective("y")], parameters=space, **options)
        id = len(self.studies)
        self.post(events.Submitted(id, admission.accept(self.state, spec, 0)))
        self.studies.append(self.state.studies[id])
        return self.studies[id]

    def finish(self, at=0, error=None):
        attempt = self.running.pop(at)
        self.post(events.Journaled(attempt, 0, Report(None, {"y": 1})))
        self.post(
            events.Journaled(attempt, 1, Exit(0, int(bool(error)), None, (error or "").encode()))
        )
        return attempt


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
    assert (study.progress.counts["failed"], study.progress.end) == (5, None)
    while desk.running:
        desk.finish()
    assert (study.progress.end.state, study.progress.made) == ("completed", 20)


@pytest.mark.parametrize(
    ("run_cap", "errors", "made"), [(20, "a", 5), (20, "ab", 20), (None, "ab", 50)]
)
def test_failures_stop_a_study_if_they_are_alike_or_endless(run_cap, errors, made):
    desk = Desk(cpus=1)
    study = desk.submit(run_cap=run_cap)
    while desk.running:
        desk.finish(error=errors[study.progress.made % len(errors)])
    assert (study.progress.end.state, study.progress.made) == ("failed", made)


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
    assert study.progress.end is None
    desk.post(events.FilesPlaced(study.id))
    assert study.progress.end.state == "completed"


def test_a_repeated_or_late_entry_changes_nothing():
    desk = Desk(cpus=1)
    study = desk.submit(run_cap=1)
    old = desk.running.pop()
    for _ in range(2):
        desk.post(events.Journaled(old, 0, Report(1, {"y": 5})))
    desk.post(events.Lost(old, "", blameless=True))
    desk.post(events.Journaled(old, 1, Exit(0, 0, None, b"")))
    assert (len(desk.reports), study.running[0].metrics, desk.running[0].number) == (1, {}, 1)
