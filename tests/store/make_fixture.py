"""Stores what the current version writes: `python -m tests.store.make_fixture`.

Run it once when the schema's version rises. A fixture is never made again, since it stands for
what users have on their disks.
"""

import json
import sqlite3
import sys
import tempfile
from pathlib import Path

from hpd.store.schema import VERSION
from tests.support.bench import BIN, Bench, until

HOMES = Path(__file__).parent / "homes"
SCRIPT = """
import hpd, os
x = hpd.params()["x"]
assert x > 0.2, "too small"
if os.environ["HPD_STUDY"] == "3" and os.environ["HPD_TRIAL"] == "2":
    hpd.report(step=0, loss=9)
    wait_for("never")
for step in range(3):
    hpd.report(step=step, loss=x / (step + 1), other=float("nan"))
"""


def shown(bench):
    """All that `hpctl` says of the studies, with the home's place left out."""
    studies = [study | {"trials": bench.trials(study)} for study in bench.json("ls")]
    return json.loads(json.dumps(studies).replace(str(bench.home), "HOME"))


def fill(bench):
    bench.start("--simulate-gpus=2x8GiB")
    bench.write("train.py", SCRIPT)
    search = {"command": "python3 train.py", "metric": "loss", "seed": 1, "max_concurrent": 1}
    space = {"x": {"min": 0.0, "max": 1.0}, "kind": ["a", "b"], "n": {"min": 1, "max": 9}}

    def submit(**study):
        bench.write("study.json", json.dumps(search | study))
        command = ["env", "-i", "PATH=/usr/bin:/bin", f"HPD_HOME={bench.home}", BIN / "hpctl"]
        bench.run(*command, "submit", "study.json")

    submit(name="finished", parameters=space, run_cap=12)
    submit(name="grid", method="grid", parameters={"x": [0.1, 0.5]})
    for study in (1, 2):
        bench.ctl("wait", study)
    submit(name="unfinished", parameters=space | {"x": {"min": 0.3, "max": 1.0}}, run_cap=5)
    until(lambda: [x["step"] for x in bench.json("trials", 3)] == [2, 2, 0])


def main():
    target = HOMES / f"v{VERSION}.db"
    if target.exists():
        sys.exit(f"{target} exists, and must stay as it is.")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        bench = Bench(Path(scratch))
        try:
            fill(bench)
            target.with_suffix(".json").write_text(json.dumps(shown(bench)) + "\n")
            bench.run("hpd", "stop")
        finally:
            bench.close()
        db = sqlite3.connect(bench.home / "hpd.db")
        db.execute("VACUUM INTO ?", (str(target),))
        db.close()


if __name__ == "__main__":
    main()
