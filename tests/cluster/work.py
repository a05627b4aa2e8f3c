"""Studies for a lab to run, and what must be true of them afterwards."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.bench import until

#: Trials tell the test what they do in $GATES/seen, and wait there for it.
PRELUDE = """
import card, json, os, time
def tell(what, *more):
    who = [int(os.environ["HPD_TRIAL"]), int(os.environ["HPD_ATTEMPT"])]
    with open(os.environ["GATES"] + "/seen", "a") as file:
        file.write(json.dumps([what, *who, *more]) + "\\n")
def gate(name):
    while not os.path.exists(f"{os.environ['GATES']}/{name}"):
        time.sleep(0.02)
"""
#: Each holds after its second step until `go`, or `go-TRIAL.ATTEMPT`.
STEPS = """
import hpd
start = hpd.last_checkpoint()
done = json.loads((start / "done").read_text()) if start else []
card.hold(1000)
for step in range(len(done) + 1, 5):
    if step == 3:
        tell("held", os.getpid(), bool(start))
        own = "{GATES}/go-{HPD_TRIAL}.{HPD_ATTEMPT}".format(**os.environ)
        while not (os.path.exists(own) or os.path.exists(os.environ["GATES"] + "/go")):
            time.sleep(0.02)
    done.append(int(os.environ["HPD_ATTEMPT"]))
    print("did", step)
    with hpd.checkpoint(step) as folder:
        (folder / "done").write_text(json.dumps(done))
    hpd.report(step=step, loss=hpd.params()["x"] + sum(done) / 10)
tell("ended")
"""
SEARCH = """
import optuna
def objective(trial):
    card.hold(1000)
    x = trial.suggest_float("x", 0, 1)
    tell("held", trial.number)
    if trial.number >= 2:
        gate("go")
    trial.report(x, 1)
    trial.should_prune()
    return x + trial.suggest_int("y", 1, 3)

study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
study.optimize(objective, n_trials=6)
assert [t.value for t in study.trials] == [t.params["x"] + t.params["y"] for t in study.trials]
print("values", json.dumps([t.value for t in study.trials]))
"""
MEMBER = """
import hpd
start = hpd.last_checkpoint()
path = json.loads((start / "path").read_text()) if start else []
card.hold(1000)
for step in range(len(path) + 1, 7):
    gate("go")
    # The two meet at each step, or a quick one would leave its place free for the other.
    with open(meeting := f"{os.environ['GATES']}/step-{step}", "a") as file:
        file.write("x")
    while os.path.getsize(meeting) < 2:
        time.sleep(0.02)
    path.append(int(os.environ["HPD_TRIAL"]))
    with hpd.checkpoint(step) as folder:
        (folder / "path").write_text(json.dumps(path))
    hpd.report(step=step, loss=hpd.params()["x"] - step)
"""
ALONE = {"gpu_memory": "exclusive"}


def submit(lab, script, count=2, **study):
    """A grid of `count` trials, by default one to a card."""
    grid = {"method": "grid", "metric": "loss", "parameters": {"x": list(range(count))}}
    return lab.bench.submit(PRELUDE + script, **{**grid, "resources": ALONE, **study})


def submit_search(lab):
    lab.bench.write("search.py", PRELUDE + SEARCH)
    return lab.bench.json("submit", "--gpu-memory=exclusive", "--", "python", "search.py")


def seen(lab, what):
    path = lab.gates / "seen"
    told = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [tuple(rest) for kind, *rest in told if kind == what]


def hold_one_on_each(lab, count=2):
    """Gives the study, and the far machine's trial and its pid, with its checkpoint on record."""
    study = submit(lab, STEPS, count)

    def held():
        trials = [x for x in lab.bench.trials(study) if x["step"] == 2 and x["checkpoint"]]
        return len(trials) == len(seen(lab, "held")) == 2 and trials

    (far,) = [trial["number"] for trial in until(held) if nodes_of(trial) != ["local"]]
    return study, far, next(pid for number, _, pid, _ in seen(lab, "held") if number == far)


def nodes_of(trial):
    return [attempt["node"] for attempt in trial["attempts"]]


def outcomes(trial):
    return [attempt["outcome"] for attempt in trial["attempts"]]


def finish(lab, study, count):
    """Lets it end. Every trial must then have exactly one result."""
    lab.open("go")
    until(lambda: lab.bench.status(study)["ended"], 120)
    trials = lab.bench.trials(study)
    assert [trial["state"] for trial in trials] == ["completed"] * count
    for trial in trials:
        assert outcomes(trial).count("completed") == 1
        assert trial["value"] is not None
    return trials


def finish_steps(lab, study, count=2):
    """Also gives which attempt did each step, by the last checkpoint in the daemon's home."""
    trials = finish(lab, study, count)
    steps = [json.loads(Path(trial["checkpoint"], "done").read_text()) for trial in trials]
    for trial, done in zip(trials, steps, strict=True):
        assert trial["value"] == trial["params"]["x"] + sum(done) / 10
    return trials, steps


def finish_search(lab, study):
    trials = finish(lab, study, 6)
    told = json.loads(lab.bench.log(study).rpartition("values ")[2])
    assert told == [trial["value"] for trial in trials]
    return trials


def run_population(lab, **more):
    """Of two, so each round's clone takes the place that is free while its donor's is taken."""
    pbt = {"population": 2, "interval": 2, "initial": [{"x": 0.1}, {"x": 0.9}]}
    ranges = {"x": {"min": 0.0, "max": 1.0}}
    study = submit(lab, MEMBER, method="pbt", pbt=pbt, parameters=ranges, seed=0, **more)
    until(lambda: lab.bench.status(study)["counts"] == {"running": 2})
    lab.open("go")
    lab.bench.ctl("wait", study["id"])
    trials = lab.bench.trials(study)
    assert sorted(x["member"] for x in trials if x["state"] == "completed") == [0, 1]
    assert not [x for x in trials if x["state"] == "failed"]
    places = {}  # by trial and step
    for trial in trials:
        first = trial["parent"]["step"] if trial["parent"] else 0
        for round, node in enumerate(nodes_of(trial), 1):
            places[trial["number"], first + 2 * round] = node
        if trial["state"] == "completed":
            path = json.loads(Path(trial["checkpoint"], "path").read_text())
            assert path[first:] == [trial["number"]] * (6 - first)
            assert not first or path[first - 1] == trial["parent"]["trial"]
    moves = [
        (places[x["parent"]["trial"], x["parent"]["step"]], nodes_of(x)[0])
        for x in trials
        if x["parent"] and x["attempts"]
    ]
    assert any(source != goal for source, goal in moves), moves


TOKEN = "a-token-that-is-secret"
#: Keeps all that passes the far machine's own network card, until its input closes.
CAPTURE = """
import select, socket, sys
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
wire.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**24)
wire.bind(("wire", 0))
print(flush=True)
with open(sys.argv[1], "wb") as file:
    while wire in select.select([wire, sys.stdin], [], [])[0]:
        file.write(wire.recv(2**17))
"""


def traffic_of_a_far_trial(lab):
    head, far = lab.machines
    command = [*far.prefix, sys.executable, "-c", CAPTURE, lab.folder / "traffic"]
    lab.bench.env["API_TOKEN"] = TOKEN
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as capture:
        capture.stdout.readline()
        with head.taken():
            study = submit(lab, "print('loss=1', len(os.environ['API_TOKEN']))", 1)
            (trial,) = finish(lab, study, 1)
    assert nodes_of(trial) == [far.name]
    return (lab.folder / "traffic").read_bytes()
