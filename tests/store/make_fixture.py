"""Stores a whole home as the current version writes it: `python -m tests.store.make_fixture`.

Run it once when the schema's version rises. A fixture is never made again, since it stands for
what users have on their disks.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from hpd.store.schema import VERSION
from tests.support.bench import BIN, Bench, until

HOMES = Path(__file__).parent / "homes"
SCRIPT = """
import hpd, os
x, start = hpd.params()["x"], hpd.last_checkpoint()
assert x > 0.2, "too small"
print("from", start and (start / "weights").read_text())
for step in range(int(start.name[5:]) + 1 if start else 0, 3):
    with hpd.checkpoint(step) as folder:
        (folder / "weights").write_text(f"{x} {step}")
    hpd.report(step=step, loss=x / (step + 1), other=float("nan"))
    if os.environ["HPD_STUDY"] == "4" and int(os.environ["HPD_TRIAL"]) in (2, 3):
        wait_for(f"go-{os.environ['HPD_TRIAL']}-{step}")
"""
GATES = [f"go-{trial}-{step}" for trial in (2, 3) for step in range(3)]


def shown(bench):
    """All that `hpctl` says of the studies, with the home's place left out."""
    studies = [study | {"trials": bench.trials(study)} for study in bench.json("ls")]
    return json.loads(json.dumps(studies).replace(str(bench.home), "HOME"))


def fill(bench):
    bench.start("--simulate-gpus=2x8GiB")
    bench.write("train.py", SCRIPT)
    search = {"command": "python3 train.py", "metric": "loss", "seed": 1, "max_concurrent": 1}
    space = {"x": {"min": 0.0, "max": 1.0}, "kind": ["a", "b"], "n": {"min": 1, "max": 9}}
    hpctl = ["env", "-i", "PATH=/usr/bin:/bin", f"HPD_HOME={bench.home}", BIN / "hpctl"]

    def submit(**study):
        bench.write("study.json", json.dumps(search | study))
        bench.run(*hpctl, "submit", "study.json")

    submit(name="finished", parameters=space, run_cap=12)
    submit(name="grid", method="grid", parameters={"x": [0.1, 0.5]})
    bench.run(*hpctl, "submit", "--", "echo", "a job")
    for study in (1, 2, 3):
        bench.ctl("wait", study)
    rule = {"type": "asha", "min_iter": 3}
    space |= {"x": {"min": 0.3, "max": 1.0}}
    submit(name="unfinished", parameters=space, run_cap=6, max_concurrent=2, early_terminate=rule)
    until(lambda: [x["step"] for x in bench.json("trials", 4)] == [2, 2, 0, 0])


def leave_journals(bench):
    """With no daemon there, one trial finishes, and another saves and is then cut off."""
    bench.run("hpd", "stop")
    for gate in GATES[:4]:
        bench.touch(gate)
    for attempt, word in (("4.2.0", b"stopped_for"), ("4.3.0", b"step-1")):
        journal = bench.home / f"running/{attempt}.journal"
        until(lambda journal=journal, word=word: word in journal.read_bytes())


def is_wanted(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    name = member.name.rpartition("/")[2]
    unwanted = ("ballast", "hpd.log", "__pycache__", "runtimes")
    return None if name in unwanted or ".pyc" in name else member


def main():
    target = HOMES / f"v{VERSION}.tar.xz"
    if target.exists():
        sys.exit(f"{target} exists, and must stay as it is.")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        bench = Bench(Path(scratch))
        try:
            fill(bench)
            (HOMES / f"v{VERSION}.json").write_text(json.dumps(shown(bench)) + "\n")
            leave_journals(bench)
        finally:
            bench.close()
        with tarfile.open(target, "w:xz") as archive:
            archive.add(bench.home, "home", filter=is_wanted)


if __name__ == "__main__":
    main()
