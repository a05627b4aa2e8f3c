"""Two nodes against one, and how fast a checkpoint travels. Simulated: the nodes are network
namespaces of this machine, on a real Ray, with stand-in cards.

Run it as `python -m benchmarks.cluster`.
"""

import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from hpd.trial import fsync
from tests.support.bench import until
from tests.support.gpus import compile_libraries
from tests.support.lab import Lab, Machine
from tests.support.rays import NoNamespace

TRIALS, SECONDS, MIB = 48, 3, 512
WAITING = f"""\
import time
import card, hpd

card.hold(10_000, busy=20)  # so that four of them leave a card short of saturated
with hpd.checkpoint(1) as folder:
    (folder / "weights").write_bytes(bytes(2**20))
time.sleep({SECONDS})
hpd.report(step=1, loss=1)
"""
SAVING = f"""\
import os, sys
import hpd

if not hpd.last_checkpoint():
    with hpd.checkpoint(1) as folder:
        (folder / "weights").write_bytes(os.urandom(2**20) * {MIB})
    sys.exit("so that it can be retried")
"""


def rate(lab: Lab) -> float:
    """Trials a second, from the submission to the study's end."""
    grid = {"method": "grid", "parameters": {"x": list(range(TRIALS))}, "metric": "loss"}
    study = lab.bench.submit(WAITING, wait=True, resources={"gpu_memory": "11GiB"}, **grid)
    assert study["counts"] == {"completed": TRIALS}, study["counts"]
    nodes = Counter(x["node"] for trial in lab.bench.trials(study) for x in trial["attempts"])
    seconds = study["ended"] - study["submitted"]
    print(f"{seconds:5.1f} s, attempts by node: {dict(nodes)}")
    return TRIALS / seconds


def time_copies(lab: Lab, head: Machine, far: Machine) -> dict[str, float]:
    """Seconds, each until the copy has been synced."""
    with head.taken():
        study = lab.bench.submit(SAVING, wait=True, status=1)
        (trial,) = lab.bench.trials(study)
        weights = Path(trial["checkpoint"], "weights")
        assert (trial["attempts"][0]["node"], weights.stat().st_size) == (far.name, MIB * 2**20)
        times = {"home": study["ended"] - trial["attempts"][0]["ended"]}
        until(lambda: not list(far.home.rglob("weights")))  # the study is over
        began = time.time()
        lab.bench.ctl("retry", study["id"])
        lab.bench.ctl("wait", study["id"])
        again = lab.bench.trials(study)[0]["attempts"][1]
        assert again["node"] == far.name
        times["to a node, with the trial's start"] = again["started"] - began
    began = time.time()
    fsync.sync(str(shutil.copy(weights, lab.folder)))
    return times | {"within this machine's disk, without hpd": time.time() - began}


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="hpd-benchmark-") as scratch:
        try:
            lab = Lab(Path(scratch), compile_libraries(Path(scratch)))
        except NoNamespace as why:
            sys.exit(str(why))
        with lab:
            print(f"Simulated: {TRIALS} trials of {SECONDS} s, four to a node, on one, then on two")
            head = lab.add(48, cpus=8)
            lab.start()
            alone = rate(lab)
            far = lab.add(48, cpus=8)
            lab.wait_for_nodes(2)
            print(f"ratio: {rate(lab) / alone:.2f}\n")

            print(f"Simulated, as no wire limits it: copying a checkpoint of {MIB} MiB")
            for way, seconds in time_copies(lab, head, far).items():
                print(f"{MIB / seconds:5.0f} MiB/s {way}")


if __name__ == "__main__":
    main()
