"""A study whose metric does not come stops at once, and one odd trial stops nothing."""

import pytest

from hpd.model.reasons import MetricMissing
from hpd.protocol.spec import FloatRange, Objective, Parameter, StudySpec
from tests.support.reading import entries_of, run_study
from tests.support.scheduling import Scheduler, cpu_machine

WRONG, RIGHT = "accuracy=0.5 lr=0.1\n", "acc=0.5\n"


def three_at_a_time():
    scheduler = Scheduler(cpu_machine(3))
    space, objectives = [Parameter(("x",), FloatRange(0, 1))], [Objective("acc", "maximize")]
    study = scheduler.submit(StudySpec("s", [], objectives=objectives, parameters=space, run_cap=9))

    def prints(number, output, ends=True):
        entries = entries_of([output.encode()], "acc")
        scheduler.write(scheduler.launches[number].attempt, *entries[: None if ends else -1])

    assert len(scheduler.launches) == 3
    return scheduler, study, prints


def test_the_first_trial_that_has_trained_shows_its_names_and_no_other_starts():
    study, trials = run_study([WRONG] * 9, "acc")
    assert len(trials) == 1
    assert (
        "never reported acc, only accuracy, lr. Did you mean accuracy?" in study.record.end.reason
    )


def test_running_trials_may_finish_and_the_study_says_meanwhile_what_it_waits_for():
    scheduler, study, prints = three_at_a_time()
    prints(0, WRONG)
    scheduler.restart()
    study = scheduler.state.studies[study.id]
    assert isinstance(study.blocked, MetricMissing)
    assert "only accuracy" in str(study.blocked)
    prints(1, WRONG)
    assert not study.record.end
    prints(2, "")
    assert (study.record.end.state, len(scheduler.launches)) == ("failed", 3)
    assert "only accuracy" in study.record.end.reason


@pytest.mark.parametrize("odd", [WRONG, "skipped\n"])
def test_another_trials_first_report_lets_the_study_go_on(odd):
    scheduler, _, prints = three_at_a_time()
    prints(0, odd)
    assert len(scheduler.launches) == 3
    prints(1, RIGHT, ends=False)
    scheduler.see(cpu_machine(3))
    assert len(scheduler.launches) == 4


@pytest.mark.parametrize(
    "odd", ["", "skip x=0.3\n", "lr=0.1 val_split=0.2 n_test=9\n", "file=1\nfile=2\n", "loss=nan\n"]
)
def test_a_first_trial_that_skips_its_work_is_no_reason_to_stop(odd):
    study, _ = run_study([odd, odd, RIGHT, odd, WRONG, RIGHT], "acc")
    assert (study.record.end.state, study.record.counts["completed"]) == ("completed", 2)


def test_three_that_give_nothing_stop_it():
    study, trials = run_study([""] * 9, "acc")
    assert (study.record.end.state, len(trials)) == ("failed", 3)


def test_a_name_in_a_progress_bar_is_shown_with_the_reason():
    study, _ = run_study(["100%|#| 4/4 [00:01<00:00, 3it/s, val_acc=0.5]\n"], "acc")
    assert "Did you mean val_acc? But it shows only in a progress bar" in study.record.end.reason
