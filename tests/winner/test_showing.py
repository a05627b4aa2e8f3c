"""What is shown of the winner: its ties and its model, and that no failed trial passes for it."""

import os

import pytest

import hpctl
from hpd.daemon import saved_model
from tests.e2e.test_pbt_commands import CLIMB, PAIR
from tests.e2e.test_python_client import at_the_bench  # noqa: F401

#: Only the depth matters. The deepest breaks, with the lowest loss of all.
SCRIPT = """
    import os, sys, hpd

    depth = hpd.params()["net"]["depth"]
    hpd.report(step=1, loss=1 / depth)
    hpd.report(step=2, loss=1.5 / depth)
    open(os.environ["HPD_TRIAL_DIR"] + "/final.pt", "w").close()
    sys.exit(depth == 8)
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
    assert "0.1875" not in hpd.ctl("trials", id).stdout + hpd.ctl("top", id, "--once").stdout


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
