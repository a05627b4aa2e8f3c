"""What is shown of the winner: its ties and its model, and that no failed trial passes for it."""

import os
import re

import pytest

import hpctl
from hpd.daemon import saved_model
from hpd.model.checkpoint import LatestCheckpoint
from hpd.model.metric_series import Series
from hpd.model.phase import Completed
from hpd.model.trial import Trial
from hpd.protocol.spec import Objective
from hpd.protocol.wire_structs import Origin
from tests.client.test_pbt_commands import CLIMB, PAIR
from tests.client.test_python_client import at_the_bench  # noqa: F401

#: Only the depth matters. The deepest breaks, with the lowest loss of all.
SCRIPT = """
    import os, sys, hpd

    depth = hpd.params()["net"]["depth"]
    print("val loss:", 1 / depth)
    print("val loss:", 1.5 / depth)
    print("test loss:", 7 / depth)
    open(os.environ["HPD_TRIAL_DIR"] + "/final.pt", "w").close()
    sys.exit("too deep" if depth == 8 else 0)
"""


def test_a_tie_the_model_and_a_failure_are_shown_for_what_they_are(hpd, capsys):
    net = {"parameters": {"depth": [1, 2, 8], "seed": [1, 2], "width": 4}}
    metric = {"name": "loss", "summary": "best"}
    id = hpd.submit(SCRIPT, metric=metric, method="grid", parameters={"net": net})["id"]
    waited, study = hpd.ctl("wait", id).stdout, hpctl.study(id)
    first, second = (x for x in study.trials() if x.params["net"]["depth"] == 2)
    tie = (
        f"trials {first.number} and {second.number} have exactly the same value; "
        "among them, net.seed made no difference"
    )
    best = hpd.json("best", id)
    assert (best["tied"], best["model"]) == ([second.number], f"{first.dir}/final.pt")
    study.wait()
    text, page = hpd.ctl("best", id).stdout, study.report("report.html").read_text()
    for shown in (waited, text, page, capsys.readouterr().err, repr(study.best())):
        assert tie in shown
    assert "may score otherwise" in text
    table = hpd.ctl("trials", id).stdout
    top = hpd.ctl("top", id, "--once", env={"COLUMNS": "200"}).stdout
    sheet = study.export("trials.csv").read_text()
    for shown in (table, top, sheet, page):
        assert "loss [test]" in shown
        assert "3.5" in shown
    assert not re.search(r"0\.1875|0\.875", table + top)  # the failed trials' figures


def test_a_clone_that_never_trained_is_no_tie(hpd):
    hpd.touch("go")
    study = hpctl.study(hpd.submit(CLIMB, **PAIR | {"pbt": PAIR["pbt"] | {"interval": 6}})["id"])
    study.wait(progress=False)
    best = study.best()
    assert [x.number for x in study.trials() if x.value == best.value] == [0, 2]
    assert (best.tied, best.model_may_differ) == ([], False)


@pytest.mark.parametrize(
    ("oldest_first", "model"),
    [
        ("out/config.json out/model.safetensors out/training_args.bin", "out"),
        ("a/adapter_config.json a/adapter_model.bin a/checkpoint-9/model.safetensors", "a"),
        ("st/modules.json st/model.safetensors st/2_Dense/model.safetensors", "st"),
        ("config.json best.pt last.pt optimizer.pt rng_state_0.pth curve.pkl", "last.pt"),
        ("forest.joblib scaler.pkl val_preds.pkl", "forest.joblib"),
        ("logs/checkpoints/epoch=3-step=8.ckpt", "logs/checkpoints/epoch=3-step=8.ckpt"),
        ("checkpoints/step-4/model.pt known/model.pt training_args.bin log.txt", None),
    ],
)
def test_the_model_is_the_newest_weights_outside_checkpoints(tmp_path, oldest_first, model):
    for at, name in enumerate(oldest_first.split()):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (at, at))
    (tmp_path / "loop").symlink_to(tmp_path)
    found = saved_model.find(str(tmp_path), {str(tmp_path / "known")})
    assert found == (model and str(tmp_path / model))


@pytest.mark.parametrize(
    ("name", "value", "restored", "may_differ"),
    [
        ("a.pt", 2, None, False),
        ("a.pt", 1, 2, True),
        ("out", 1, 1, False),
        ("best.pt", 2, 2, True),
        ("best.pt", 1, None, False),
    ],
)
def test_a_model_from_another_step_than_the_value_is_doubted(name, value, restored, may_differ):
    trial = Trial(1, 0, {}, phase=Completed([value]), metrics={"loss": Series(2, 1, 3)})
    trial.latest = restored and LatestCheckpoint("checkpoint-1", 1, Origin(), restored)
    assert saved_model.may_differ(name, Objective("loss"), trial) == may_differ
