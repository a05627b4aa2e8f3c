"""Caps torch's allocator on a shared card, and tells the shim its peak and its failures."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from types import ModuleType

from hpd.trial import channel, wire


def watch(cuda: ModuleType) -> None:
    """Nothing here touches CUDA until the script itself does."""
    told = {"peak": 0, "failure": False}

    def on_initialised() -> None:
        for device, cap in _caps(cuda.device_count()).items():
            with cuda.device(device):  # setting a cap also makes that card the current one
                cuda.set_per_process_memory_fraction(cap, device)
        channel.watchers.append(look)
        atexit.register(channel.run_watchers)
        # Private, so only a quicker way to hear what `look` would find later.
        with contextlib.suppress(Exception):
            sys.modules["torch"]._C._cuda_attach_out_of_memory_observer(on_failure)

    def on_failure(*_: object) -> None:
        if not told["failure"]:
            told["failure"] = True
            channel.tell(wire.OutOfMemory())

    def look() -> None:
        stats = [cuda.memory_stats_as_nested_dict(x) for x in range(cuda.device_count())]
        peak = max((x["reserved_bytes"]["all"]["peak"] for x in stats if x), default=0)
        if peak > told["peak"] * 1.01:
            told["peak"] = peak
            channel.tell(wire.Usage(torch=peak))
        if any(x.get("num_ooms") for x in stats):  # counted even if the script caught them
            on_failure()

    cuda._lazy_call(on_initialised)


def _caps(count: int) -> dict[int, float]:
    """Leaves out the cards that this process won't use, as touching one costs a context on it."""
    given = [float(cap) for cap in os.environ.get("HPD_GPU_CAPS", "").split(",") if cap]
    caps = {device: cap for device, cap in enumerate(given[:count]) if cap < 1}
    rank, processes = os.environ.get("LOCAL_RANK", ""), sys.modules.get("multiprocessing")
    if rank.isdigit():
        return {device: cap for device, cap in caps.items() if device == int(rank) % count}
    is_spawned_rank = count > 1 and processes is not None and processes.parent_process()
    return {} if is_spawned_rank else caps
