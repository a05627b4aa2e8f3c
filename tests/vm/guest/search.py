"""A short trial that saves checkpoints and a result file, and syncs nothing by itself.

Its value differs each time that it runs, so a second run can't pass for the first.
"""

import hashlib
import json
import os
import random
import time
from pathlib import Path

import hpd

STEPS = 4


def save(path, **facts):
    """The first line is the digest of the rest."""
    facts |= {"attempt": int(os.environ["HPD_ATTEMPT"]), "weights": os.urandom(2**15).hex()}
    body = json.dumps(facts).encode()
    path.write_bytes(hashlib.sha256(body).hexdigest().encode() + b"\n" + body)


def load(path):
    """None if the file is missing or not whole."""
    digest, _, body = (path.read_bytes() if path.exists() else b"").partition(b"\n")
    if digest != hashlib.sha256(body).hexdigest().encode():
        return None
    return {key: fact for key, fact in json.loads(body).items() if key != "weights"}


def main():
    start = hpd.last_checkpoint()
    for step in range(load(start / "state")["step"] + 1 if start else 0, STEPS):
        with hpd.checkpoint(step) as folder:
            save(folder / "state", step=step)
        time.sleep(hpd.params()["pause"])
    score = random.SystemRandom().random()
    save(Path(os.environ["HPD_TRIAL_DIR"], "result"), params=hpd.params(), score=score)
    hpd.report(score=score)


if __name__ == "__main__":
    main()
