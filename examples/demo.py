"""Runs the digits search in a temporary home, on this machine's GPUs or else on simulated ones."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

STUDY_FOLDER = Path(__file__).parent / "digits"


def show(command: str) -> int:
    """Prints a command and runs it. Returns its exit status."""
    print(f"\n$ {command}", flush=True)
    return subprocess.run(command.split(), cwd=STUDY_FOLDER).returncode


def run_quietly(command: str) -> bytes:
    return subprocess.run(command.split(), cwd=STUDY_FOLDER, capture_output=True).stdout


def has_gpus() -> bool:
    run_quietly("hpd start")
    cards = json.loads(run_quietly("hpctl gpus --json") or "[]")
    run_quietly("hpd stop")
    return any(card["healthy"] for card in cards)


def run_search() -> int:
    start = "hpd start"
    if not has_gpus():
        print("hpd finds no GPU to use, so this demo simulates two. Its trials train on the CPU.")
        start += " --simulate-gpus 2x24GiB"
    return (
        show(start)
        or show("hpctl submit study.yaml --wait")
        or show("hpctl trials digits")
        or show("hpctl best digits")
    )


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="hpd-demo-") as home:
        os.environ["HPD_HOME"] = home
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        try:
            return run_search()
        except KeyboardInterrupt:
            return 130
        finally:
            run_quietly("hpctl cancel digits")  # Its trials would outlive the daemon.
            show("hpd stop")


if __name__ == "__main__":
    sys.exit(main())
