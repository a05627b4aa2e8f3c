"""The baseline: import once, fork for each trial, run the exit hooks or not, and record nothing."""

import atexit
import gc
import json
import os
import sys
import time

import trial


def main() -> None:
    plan = json.loads(os.environ["PLAN"])
    gc.freeze()
    running: dict[int, int] = {}

    def free_slot() -> int:
        pid, status = os.wait()
        if status:
            sys.exit("a trial failed")
        return running.pop(pid)

    for number in range(plan["count"]):
        slot = number if number < plan["slots"] else free_slot()
        if pid := os.fork():
            running[pid] = slot
            continue
        if "STAND_IN_GPUS" in os.environ:
            os.environ["CUDA_VISIBLE_DEVICES"] = str(slot)
        print(f"loss={trial.run([f'--x={number}'])}", flush=True)
        if "NO_EXIT_HOOKS" not in os.environ:
            atexit._run_exitfuncs()
        os._exit(0)
    while running:
        free_slot()
    print(f"finished={time.monotonic()}")


main()
