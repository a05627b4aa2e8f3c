"""Which checkpoints are kept."""

from tests.support.bench import until

SAVER = """
import hpd
x = hpd.params()["x"]
start = hpd.last_checkpoint()
for step in range(int(start.name[5:]) + 1 if start else 0, 3):
    with hpd.checkpoint(step) as folder:
        (folder / "weights").write_bytes(bytes(100_000))
    hpd.report(step=step, loss=x + [1, 0, 2][step] / 10)
assert x < 9
"""
GRID = {"method": "grid", "metric": "loss", "max_concurrent": 1}


def kept(bench):
    found = bench.home.glob("studies/1/**/weights")
    return sorted(f"{path.parts[-4]}/{path.parts[-2]}" for path in found)


def test_by_default_the_three_best_keep_their_last_and_a_failure_its_latest(hpd):
    trials = hpd.study(SAVER, **GRID, parameters={"x": [5, 2, 9, 4, 1, 3]})
    assert kept(hpd) == [f"{number}/step-2" for number in (1, 2, 4, 5)]
    assert [trial["checkpoint"] is None for trial in trials] == [1, 0, 0, 1, 0, 0]
    assert hpd.json("status", "1")["checkpoints_size"] == 400_000


def test_a_trial_that_is_valued_at_its_best_keeps_the_checkpoint_of_that(hpd):
    study = GRID | {"metric": {"name": "loss", "summary": "best"}, "checkpoints": {"keep_best": 1}}
    hpd.study(SAVER, **study, parameters={"x": [2, 1, 3]})
    assert kept(hpd) == ["1/step-1"]
    assert hpd.json("best", "1")["checkpoint"].endswith("trials/1/checkpoints/step-1")


def test_a_tight_budget_takes_all_but_the_best(hpd):
    budget = {"keep_best": 9, "max_size": "250kB"}
    hpd.study(SAVER, **GRID, parameters={"x": [3, 1, 9, 2, 4]}, checkpoints=budget)
    assert "1/step-2" in kept(hpd)
    assert len(kept(hpd)) <= 2


def test_with_only_protected_ones_left_the_study_pauses_until_it_has_more(hpd):
    study = hpd.submit(
        SAVER, **GRID, parameters={"x": [1, 2, 3]}, checkpoints={"max_size": "150kB"}
    )
    until(lambda: hpd.status(study)["state"] == "paused")
    assert "over the budget of 146.5 KiB" in hpd.status(study)["reason"]
    assert "0/step-2" in kept(hpd)
    hpd.ctl("resume", study["id"], "--max-size=1MB")
    assert hpd.json("wait", study["id"])["counts"] == {"completed": 3}


def test_nothing_is_deleted_that_hpd_does_not_own(hpd):
    script = """
    import hpd, os
    from hpd.trial import channel, wire
    x, folder = hpd.params()["x"], os.environ["HPD_TRIAL_DIR"]
    os.makedirs(f"mine{x}/inner")
    os.symlink(os.path.abspath(f"mine{x}"), f"{folder}/link")
    open(f"{folder}/result", "w")
    for path in (os.path.abspath(f"mine{x}"), f"{folder}/link", f"{folder}/link/inner"):
        channel.tell(wire.Checkpoint(path, 1, 9, resumable=True, is_ours=True))
    hpd.report(loss=x)
    """
    hpd.study(script, **GRID, parameters={"x": [1, 2]}, checkpoints={"keep_best": 1})
    assert len(list(hpd.work.glob("mine*/inner"))) == 2
    assert len(list(hpd.home.glob("studies/1/trials/*/result"))) == 2


def test_a_crash_in_the_middle_of_clearing_up_leaves_nothing_behind(bench):
    bench.start(env={"HPD_FAIL_AT": "recorded Discard"})
    bench.submit(SAVER, **GRID, parameters={"x": [1, 2]}, checkpoints={"keep_best": 1})
    until(lambda: not bench.titled("start --foreground"))
    bench.start()
    bench.ctl("wait", "1")
    assert kept(bench) == ["0/step-2"]
