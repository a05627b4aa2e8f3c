"""A script that sets CUDA_VISIBLE_DEVICES stays on the cards that it was leased."""

import pytest

from hpd.trial.visible_devices import within

SCRIPT = """
    import os
    {line}
    import card, hpd
    hpd.report(card=card.hold(14_000))
"""


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("python train.py", 'os.environ["CUDA_VISIBLE_DEVICES"] = "0"'),
        ("python train.py", 'len("a") and os.environ.update(CUDA_VISIBLE_DEVICES="0,1")'),
        ("env CUDA_VISIBLE_DEVICES=0 python train.py", ""),
        ("sh run.sh", ""),
    ],
    ids=["among the imports", "later", "by env", "by a shell"],
)
def test_trials_run_side_by_side_on_their_own_cards(bench, install_gpus, command, line):
    install_gpus(24, 24)
    bench.start()
    bench.write("run.sh", "export CUDA_VISIBLE_DEVICES=0; python train.py")
    study = bench.submit(SCRIPT.format(line=line), command=command, run_cap=2, wait=True)
    trials = bench.trials(study)
    used = [[trial["metrics"]["card"]] for trial in trials]
    assert used == [trial["attempts"][0]["gpus"] for trial in trials] == [[0], [1]]
    assert any("sets CUDA_VISIBLE_DEVICES=0" in note for note in bench.status(study)["notes"])


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ("", ""),
        ("-1", "-1"),
        ("5", "5"),
        ("0", "4"),
        ("1", "5"),
        ("0, 1,2", "4,5"),
        ("0,-1,1", "4"),
    ],
)
def test_it_may_hide_its_cards_or_choose_among_them(asked, given):
    assert within(["4", "5"], asked) == given
