"""The environment of a script that runs its own search reaches its trials, and no file."""

import pytest

from tests.script_searches.test_optuna import script
from tests.support.bench import GATE, until

SEARCH = """
    import os, sys
    def objective(trial):
        open("trying", "w").write("1")
        wait_for("go")
        return len(os.environ["MADE_TOKEN"] + os.environ["OURS"] + sys.argv[1])
    open("began", "w").write("1")
    wait_for("search")
    study = optuna.create_study()
    study.optimize(objective, n_trials=2)
    assert study.best_value == 12 + 12 + 12
"""


def files_with(home, text):
    return {x.name for x in home.rglob("*") if x.is_file() and text in x.read_bytes()}


@pytest.mark.parametrize("restarts", [False, True])
def test_tokens_are_only_in_the_database_and_go_with_their_study(hpd, job, restarts):
    hpd.write("s.py", script(GATE, SEARCH))
    hpd.write("run.sh", "export MADE_TOKEN=$OURS; python s.py $MADE_TOKEN; true")
    study = hpd.json("submit", "--", "sh", "run.sh", env={"OURS": "hf_open5esam"})
    hpd.read("began")
    restarts and hpd.kill_daemon()
    hpd.touch("search")
    if restarts:
        until(lambda: files_with(hpd.home / "running", b"searching"))
        hpd.start()
    hpd.read("trying")
    assert files_with(hpd.home, b"open5esam") <= {"hpd.db", "hpd.db-wal"}
    hpd.touch("go")
    assert hpd.json("wait", study["id"])["counts"] == {"completed": 2}
    assert "open5esam" not in hpd.ctl("best", study["id"]).stdout
    hpd.ctl("rm", study["id"])
    assert files_with(hpd.home, b"open5esam") == set()
