"""What holds for every source of trials."""

from typing import get_args

import pytest
from msgspec import msgpack

from hpd.model import actions, events
from hpd.model.trial import JOB
from hpd.protocol.spec import Choice, FloatRange, Objective, Parameter, StudySpec
from hpd.protocol.wire_structs import Concluded, Exit, Fault, Report, Returning, Searching, Wanted
from hpd.sources.registry import AnySource
from tests.support.scheduling import Scheduler, cpu_machine

METRIC, RANGE = [Objective("y")], [Parameter(("x",), FloatRange(0, 1))]
#: Each source's spec, and how many trials it gives.
SOURCES = {
    "random": (StudySpec("s", [], "random", METRIC, RANGE, 5), 5),
    "grid": (StudySpec("s", [], "grid", METRIC, [Parameter(("x",), Choice([1, 2, 3]))]), 3),
    "optuna": (StudySpec("s", [], "bayes", METRIC, RANGE, 14), 14),
    "job": (StudySpec("s", ["python", "job.py"]), 1),
    "script": (StudySpec("s", ["python", "search.py"]), 5),
}
each_source = pytest.mark.parametrize("source", SOURCES)


class Search(Scheduler):
    def __init__(self, source):
        super().__init__(cpu_machine(2))
        spec, self.count = SOURCES[source]
        self.submit(spec, may_search=True)
        self.script = self.launches.pop().attempt if source == "script" else None
        self.heard = set()
        if self.script:
            self.write(self.script, Searching(0, self.count, METRIC, runs="forked"))

    def run(self, *entries, after_each_trial=lambda: None):
        """Each trial writes these entries, and exits."""
        while self.state.studies:
            if self.launches:
                attempt = self.launches.pop(0).attempt
                status = -15 * (actions.Stop(attempt, "n") in self.actions)
                self.write(attempt, *entries * (not status), Exit(0, status, None, b""))
                after_each_trial()
            else:
                self.answer_as_the_script()
        return [self.store.trial(1, x) for x in sorted(self.store.trials[1]) if self.is_trial(x)]

    def is_trial(self, number):
        return number != JOB or not self.script

    def answer_as_the_script(self):
        news = self.emitted(actions.Send)[-1].message
        if news.may_return or actions.Stop(self.script, "n") in self.actions:
            self.write(
                self.script, Exit(0, int(not news.may_return or bool(news.fault)), None, b"")
            )
        elif news.ended:
            self.write(
                self.script, Wanted(news.serial + 1, self.count, [x.trial for x in news.ended])
            )
        else:
            assert news.fault or not news.is_open, "the script waits for a trial that never comes"
            self.write(self.script, Returning())

    @property
    def end(self):
        return self.store.study(1).record.end


RESULT = Report(None, {"y": 1}), Concluded("completed", [1])


def test_the_suite_covers_every_source_and_each_is_stored_as_itself():
    sources = [Search(name).studies[0].source for name in SOURCES]
    assert {type(source) for source in sources} == set(get_args(AnySource))
    assert [msgpack.decode(msgpack.encode(x), type=AnySource) for x in sources] == sources


@each_source
def test_it_gives_the_planned_trials_numbered_from_zero(source):
    search = Search(source)
    trials = search.run(*RESULT)
    assert [(x.shown_number, x.state) for x in trials] == [
        (number, "completed") for number in range(search.count)
    ]
    assert search.end.state == "completed"


@each_source
def test_a_restart_at_any_point_changes_no_trial(source):
    search = Search(source)
    assert search.run(*RESULT, after_each_trial=search.restart) == Search(source).run(*RESULT)


@each_source
def test_a_fault_that_every_trial_would_have_stops_the_study_at_the_first(source):
    search = Search(source)
    trials = search.run(Fault("setup", "no such option"))
    assert [x.state for x in trials] == ["failed", "cancelled"][: search.count]
    assert search.end.state == "failed"


@each_source
def test_after_a_cancel_it_gives_no_trial(source):
    search = Search(source)
    search.post(events.CancelAsked(search.studies[0], None))
    assert [x.state for x in search.run()] == ["cancelled"] * min(search.count, 2)
    assert search.end.state == "cancelled"
