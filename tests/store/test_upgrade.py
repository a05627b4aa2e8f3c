"""A home that the first release made opens whole, and its unfinished studies go on."""

import json
from pathlib import Path

import pytest

from tests.store import release
from tests.store.test_versions import restore
from tests.support.bench import Bench

UNFINISHED = ("paused-pbt", "running", "running-pruner", "running-script")


def without_additions(now, then):
    """`now` with only the fields that `then` has, since a later version may add some."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_additions(now[key], then[key]) for key in now if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_additions, now, then))
    return now


def column(trials, key):
    return [trial[key] for trial in trials]


def check_finished_studies(bench, then):
    now = release.shown(bench)
    assert now.keys() == then.keys()
    for name in then.keys() - UNFINISHED:
        assert without_additions(now[name], then[name]) == then[name], name
    for trial in bench.json("trials", "kept")[1:]:
        assert Path(trial["checkpoint"], "weights").read_text() == f"{trial['params']['x']} 4"


def check_finished_studies_reopen(bench, then):
    bench.ctl("extend", "sampler", "--trials=1")
    bench.ctl("retry", "cancelled")
    assert bench.json("wait", "sampler")["counts"] == {"completed": 6}
    values = column(bench.json("trials", "sampler"), "value")
    assert values[:5] == column(then["sampler"]["trials"], "value")
    assert len(set(values)) == 6
    assert bench.json("wait", "cancelled")["counts"] == {"completed": 3}


def check_paused_pbt(bench, then):
    status = bench.json("status", "paused-pbt")
    assert (status["state"], status["round"]) == ("paused", then["paused-pbt"]["status"]["round"])
    bench.ctl("resume", "paused-pbt")
    assert bench.json("wait", "paused-pbt")["best"]["value"] == 2 * 3 + 4 * 3 + 8 * 3
    stages = bench.json("ancestry", "paused-pbt")
    assert [(x["from_step"], x["params"]["rate"]) for x in stages] == [(0, 2), (3, 4), (6, 8)]
    assert stages[-1]["trial"] >= len(then["paused-pbt"]["trials"])


def check_running_study(bench, attempts):
    bench.ctl("wait", "running")
    trials = bench.json("trials", "running")
    assert column(trials, "value") == [1 / 4, 7 / 4, 2 / 4]
    assert [len(trial["attempts"]) for trial in trials] == [1, attempts, 1]


def check_running_pruner(bench):
    """The fifth trial beats the fourth, so only the first three's rungs can prune it."""
    bench.ctl("wait", "running-pruner")
    states = column(bench.json("trials", "running-pruner"), "state")
    assert states[:3] + states[4:] == ["completed"] * 3 + ["pruned", "completed"]
    return states[3]


def check_running_script(bench, then, ran_again):
    assert bench.json("wait", "running-script")["counts"] == {"completed": 6}
    trials = bench.json("trials", "running-script")
    assert column(trials[:4], "params") == column(then["running-script"]["trials"], "params")
    assert [trial["number"] for trial in trials if len(trial["attempts"]) > 1] == ran_again
    values = sorted(column(trials, "value"))
    assert values == sorted(trial["params"]["x"] for trial in trials)
    assert bench.ctl("logs", "running-script").stdout.endswith(f"values {values}\n")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The stored home, whose running trials a power cut has ended, and what it showed then."""
    folder = tmp_path_factory.mktemp("upgrade")
    bench = Bench(folder)
    restore(bench, release.ARCHIVE)
    release.write_scripts(bench)
    bench.touch("pausing")
    bench.touch(release.GATE)
    try:
        bench.start(*release.OPTIONS)
        yield bench, json.loads((folder / "shown.json").read_text())
    finally:
        bench.close()


def test_finished_studies_are_unchanged_and_can_be_reopened(stored):
    check_finished_studies(*stored)
    check_finished_studies_reopen(*stored)


def test_a_pbt_that_was_paused_in_a_round_goes_on_with_clones(stored):
    check_paused_pbt(*stored)


def test_a_trial_that_was_cut_off_resumes_from_its_checkpoint(stored):
    bench, _ = stored
    check_running_study(bench, attempts=2)
    assert bench.ctl("logs", "running", 1).stdout == "from 7 2\n"


def test_pruning_goes_on_by_the_stored_rungs(stored):
    check_running_pruner(stored[0])


def test_a_trial_that_starts_over_is_pruned_like_any_other(stored):
    assert check_running_pruner(stored[0]) == "pruned"


def test_a_scripts_search_that_was_cut_off_repeats_no_finished_trial(stored):
    check_running_script(*stored, ran_again=[2, 3])


@pytest.mark.long
@pytest.mark.timeout(900)
def test_trials_that_the_release_started_are_adopted(bench):
    if not release.is_in_history():
        pytest.skip(f"needs a clone whose history has commit {release.COMMIT}")
    upgrade = release.install(bench)
    bench.start(*release.OPTIONS)
    release.fill(bench)
    then = release.shown(bench)
    bench.run("hpd", "stop")
    upgrade()
    bench.start(*release.OPTIONS)
    check_finished_studies(bench, then)
    bench.touch(release.GATE)
    check_running_study(bench, attempts=1)
    assert check_running_pruner(bench) == "pruned"
    check_running_script(bench, then, ran_again=[])
    check_paused_pbt(bench, then)
    check_finished_studies_reopen(bench, then)
