import textwrap

import pytest

#: `meet` returns only once all the trials are there, which shows that they run side by side.
OPENING = """
import os, sys, time
from pathlib import Path

x = int(sys.argv[1].partition("=")[2])

def meet(place, count=3):
    with open(f"{place}.met", "a") as file:
        file.write("x")
    deadline = time.monotonic() + 60
    while os.path.getsize(f"{place}.met") < count:
        assert time.monotonic() < deadline, f"not all came to {place}"
        time.sleep(0.01)
"""


@pytest.fixture
def search(hpd):
    """Runs a script for x of 3, 1 and 2, so that the winner is neither the first nor the last."""

    def run(script, imports="", values=(3, 1, 2), **study):
        study = {
            "command": "python train.py ${args}",
            "metric": {"name": "loss", "goal": "minimize"},
            "method": "grid",
            "parameters": {"x": list(values)},
            **study,
        }
        text = imports + OPENING + textwrap.dedent(script)
        run.study = hpd.submit(text, wait=True, status=None, **study)
        trials = hpd.trials(run.study)
        failures = [x["output_tail"] or x["reason"] for x in trials if x["state"] != "completed"]
        assert not failures, failures[0]
        return trials

    return run
