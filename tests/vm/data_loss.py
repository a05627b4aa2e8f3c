"""Finds what a power cut lost, by comparing what hpd showed before it with what is there after."""

import json
from dataclasses import dataclass

from tests.vm.user import outcomes


@dataclass(frozen=True)
class Loss:
    kind: str
    detail: str


def find(user, shown):
    """`shown` has, for each acknowledged study's name, its trials as they were last listed."""
    names, found = {study["name"] for study in user.hpctl("ls")}, []
    for name, trials in shown.items():
        if name not in names:
            found.append(Loss("study", f"{name} is gone"))
        elif trials:
            now = {trial["number"]: trial for trial in user.hpctl(f"trials {name}")}
            for trial in trials:
                found += _in_records(trial, now.get(trial["number"]))
            found += _in_files(user, name, trials)
            notes = user.hpctl(f"status {name}")["notes"]
            found += [Loss("checkpoint", note) for note in notes if "afresh" in note]
    return found


def _in_records(before, now):
    if now is None or now["params"] != before["params"]:
        yield Loss("trial", f"{before} became {now}")
    elif before["state"] == "completed":
        if _result(now) != _result(before):
            yield Loss("result", f"{before['dir']}: {_result(before)} became {_result(now)}")
    elif now["state"] == "failed" or not set(outcomes(now)) <= {None, "interrupted", "completed"}:
        yield Loss("rerun", f"{now['dir']}: {outcomes(now)}, {now['reason']}")


def _result(trial):
    return trial["state"], trial["value"], outcomes(trial), trial["checkpoint"]


def _in_files(user, name, trials):
    results = {f"{t['dir']}/result": t for t in trials if t["state"] == "completed"}
    checkpoints = {f"{t['checkpoint']}/state": t for t in trials if t["checkpoint"]}
    if not (paths := [*results, *checkpoints]):
        return
    held = json.loads(user.run("python read_back.py", input=json.dumps(paths).encode()).stdout)
    for path, trial in results.items():
        attempt = trial["attempts"][-1]["number"]
        if held[path] != {"params": trial["params"], "score": trial["value"], "attempt": attempt}:
            yield Loss("result file", f"{path} holds {held[path]}")
    latest = {trial["number"]: trial["checkpoint"] for trial in user.hpctl(f"trials {name}")}
    for path, trial in checkpoints.items():
        if (latest.get(trial["number"]) or "") > trial["checkpoint"]:
            continue  # hpd deletes one that has a successor
        # One that a later attempt has written again was lost too.
        if held[path] is None or held[path]["attempt"] > trial["attempts"][-1]["number"]:
            yield Loss("checkpoint", f"{path} holds {held[path]}")
