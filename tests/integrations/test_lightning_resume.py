"""A Lightning trial that is paused, or crashes, ends exactly as one that ran through."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.bench import until

SCRIPT = (Path(__file__).parent / "scripts/lightning_fit.py").read_text()


def submit(hpd, ways, halt, at, **more):
    (hpd.work / "events").mkdir()
    grid = {"method": "grid", "parameters": {"way": ways, "halt": [halt, "never"]}}
    env = {"HALTS": json.dumps(at), "GLOO_SOCKET_IFNAME": "lo"}
    study = {"metric": "val_loss", "checkpoints": {"keep_best": 99}, "resources": {"cpus": 0.25}}
    return hpd.submit(SCRIPT, env=env, **grid, **study | more)


def events(hpd, way, halt, rank=0):
    path = hpd.work / f"events/{way} {halt} {rank}"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def pause_at(hpd, study, ways, batch):
    def are_there():
        assert not [x["reason"] for x in hpd.trials(study) if x["state"] == "failed"]
        have_ended = all(any("weights" in x for x in events(hpd, way, "never")) for way in ways)
        return have_ended and all({"waits": batch} in events(hpd, way, "wait") for way in ways)

    until(are_there, 200)
    hpd.ctl("pause", study["id"])
    until(lambda: len(list(hpd.home.glob("running/*.pause"))) >= len(ways))
    hpd.touch(f"go {batch}")
    until(lambda: hpd.status(study)["state"] == "paused", 300)
    for way in ways:  # it has left after that step, or the one whose gradients were being summed
        assert max(x.get("batch", 0) for x in events(hpd, way, "wait")) - batch in (0, 1)
    hpd.ctl("resume", study["id"])


def assert_same_ends(hpd, study, halt):
    trials = {(x["params"]["way"], x["params"]["halt"]): x for x in hpd.trials(study)}
    for (way, kind), trial in trials.items():
        assert trial["state"] == "completed", trial
        if kind == halt:
            through = trials[way, "never"]
            assert trial["value"] == through["value"], way
            assert reports(hpd, trial) == reports(hpd, through), way
            if way != "reloading":  # which saves nothing
                assert Path(trial["checkpoint"]).name == Path(through["checkpoint"]).name
                saved = torch.load(trial["checkpoint"])["state_dict"]
                tested = trial["metrics"].get("test_bias")
                assert way == "ddp_fork" or saved["net.2.bias"].item() == tested, way


def reports(hpd, trial):
    where = f"trial = {trial['number']} AND step IS NOT NULL"  # and so not merely printed
    where += " AND name != 'epoch'"  # Lightning gives it only to loggers, at steps of their own
    return sorted(hpd.query(f"SELECT name, step, value FROM reports WHERE {where}"))


def check_pauses(hpd, ways, at, ranks=1, **more):
    study = submit(hpd, ways, "wait", at, **more)
    for batch in at:
        pause_at(hpd, study, ways, batch)
    hpd.ctl("wait", study["id"])
    for way in ways:
        for rank in range(ranks):
            paused = [x for x in events(hpd, way, "wait", rank) if "waits" not in x]
            assert paused == events(hpd, way, "never", rank), way
    assert_same_ends(hpd, study, "wait")


def test_a_paused_fit_repeats_no_step_and_ends_with_the_same_weights(offline):
    # An epoch has 6 batches.
    check_pauses(offline, ["plain", "plateau", "one_cycle", "stream"], at=[3, 12, 15])


@pytest.mark.long
def test_so_does_one_with_workers_or_hooks_that_change_it(offline):
    ways = ["workers", "persistent", "reloading", "unfreezing", "manual", "stateful", "backbone"]
    check_pauses(offline, ways, at=[1, 6, 9, 15])


@pytest.mark.long
def test_hpds_ranks_pause_together(offline):
    check_pauses(offline, ["ddp"], at=[9], ranks=2, resources={"ranks": 2})


@pytest.mark.long
def test_auto_devices_are_hpds_ranks(offline):
    check_pauses(offline, ["ddp_auto"], at=[3, 12], ranks=2, resources={"ranks": 2})


@pytest.mark.long
@pytest.mark.parametrize("way", ["ddp", "ddp_fork"])
def test_ranks_that_lightning_starts_pause_together(offline, way):
    check_pauses(offline, [way], at=[9], ranks=2)


def test_a_crash_repeats_only_the_steps_since_the_last_checkpoint(offline):
    ways = {"plain": 12, "plateau": 12, "stream": 16}  # the last batch before one
    study = submit(offline, list(ways), "crash", at=[18])
    offline.ctl("wait", study["id"], status=None)
    offline.touch("mended")
    offline.ctl("retry", study["id"])
    offline.ctl("wait", study["id"])
    for way, saved in ways.items():
        crashed, through = (events(offline, way, halt) for halt in ("crash", "never"))
        batches = [x for x in through if "batch" in x]
        assert [x for x in crashed if "batch" in x] == batches[:17] + batches[saved:]
        assert crashed[-3:] == through[-3:]
    assert_same_ends(offline, study, "crash")
