"""Runs the digits search on two simulated cards, in a temporary home, and clears up after it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="hpd-demo-") as home:
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = os.environ | {"HPD_HOME": home, "PATH": path}

        def run(command: str, quietly: bool = False) -> int:
            if not quietly:
                print(f"\n$ {command}", flush=True)
            folder = Path(__file__).parent / "digits"
            done = subprocess.run(command.split(), cwd=folder, env=env, capture_output=quietly)
            return done.returncode

        try:
            return (
                run("hpd start --simulate-gpus 2x24GiB")
                or run("hpctl submit study.yaml --wait")
                or run("hpctl trials digits")
                or run("hpctl best digits")
            )
        except KeyboardInterrupt:
            return 130
        finally:
            run("hpctl cancel digits", quietly=True)  # trials would outlive the daemon
            run("hpd stop")


if __name__ == "__main__":
    sys.exit(main())
