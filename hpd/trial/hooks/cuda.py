"""Caps torch's allocator on a shared card, and tells the shim its peak and its failures."""

from __future__ import annotations

import atexit
import os
from types import ModuleType

from hpd.trial import channel


def watch(cuda: ModuleType) -> None:
    """Nothing here touches CUDA until the script itself does."""
    told = {"peak": 0, "failures": 0}

    def on_initialised() -> None:
        count = cuda.device_count()
        caps = [cap for cap in os.environ.get("HPD_GPU_CAPS", "").split(",") if cap]
        # A rank leaves the other cards alone, since touching one may cost a context on it.
        rank = os.environ.get("LOCAL_RANK", "")
        for device, cap in enumerate(caps[:count]):
            if float(cap) < 1 and (not rank.isdigit() or int(rank) % count == device):
                cuda.set_per_process_memory_fraction(float(cap), device)
        channel.watchers.append(look)
        atexit.register(channel.look_around)

    def look() -> None:
        stats = [cuda.memory_stats_as_nested_dict(x) for x in range(cuda.device_count())]
        peak = max((x["reserved_bytes"]["all"]["peak"] for x in stats if x), default=0)
        failures = sum(x.get("num_ooms", 0) for x in stats)
        if peak > told["peak"] * 1.01:
            told["peak"] = peak
            channel.send("usage", torch=peak)
        if failures and not told["failures"]:  # counted even if the script caught them
            told["failures"] = failures
            channel.send("outofmemory")

    cuda._lazy_call(on_initialised)
