"""What a trial does to a stand-in card. It picks its card as CUDA would."""

import contextlib
import fcntl
import os
from pathlib import Path

STATE = Path(os.environ["STAND_IN_GPUS"])


class OutOfMemoryError(RuntimeError):
    pass


def _get(card, key):
    path = STATE / f"{card}.{key}"
    return int(path.read_text()) if path.exists() else 0


def visible():
    """NVML's indices of the cards that CUDA would show, in its order."""
    cards = [x for x in range(_get("driver", "count")) if not _get(x, "error")]
    cards.sort(key=lambda card: _get(card, "bus"))
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        cards.sort(key=lambda card: -_get(card, "total"))  # fastest first
    words = [word for word in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if word]
    return [int(word[4:12]) if word.startswith("GPU-") else cards[int(word)] for word in words]


def hold(mib, busy=0, card=None):
    """Sets how much of its card this process holds."""
    card = visible()[int(os.environ.get("LOCAL_RANK", 0))] if card is None else card
    mine = STATE / f"use.{card}.{os.getpid()}"
    with open(STATE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        used = _get(card, "reserved") + _get(card, "leaked")
        for path in set(STATE.glob(f"use.{card}.*")) - {mine}:
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                os.kill(int(path.suffix[1:]), 0)
                used += int(path.read_text().split()[0])
        if used + mib * 2**20 > _get(card, "total"):
            raise OutOfMemoryError(f"CUDA out of memory. Tried to allocate {mib}.00 MiB.")
        (STATE / "next").write_text(f"{int(mib * 2**20)} {busy} 0")
        (STATE / "next").rename(mine)
    return card


def give_to_torch(context=400):
    """Initialises torch's CUDA side on the stand-in card, and returns an `allocate(mib)` that keeps
    the statistics and obeys the cap, as its allocator does."""
    import torch

    stats, limit = {"reserved_bytes": {"all": {"peak": 0}}, "num_ooms": 0}, [1.0]
    torch._C._cuda_setMemoryFraction = lambda fraction, device: limit.append(fraction)
    torch._C._cuda_memoryStats = lambda device: stats
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda device: 0
    torch.cuda.device_count = lambda: len(visible())
    torch.cuda._initialized = True
    for call, _ in torch.cuda._queued_calls:
        if not call.__module__.startswith("torch"):  # torch's own want a real card
            call()

    def allocate(mib):
        try:
            if mib * 2**20 > limit[-1] * _get(visible()[0], "total"):
                raise OutOfMemoryError("CUDA out of memory. Over the allowed fraction.")
            hold(mib + context)
        except OutOfMemoryError:
            stats["num_ooms"] += 1
            raise
        peak = stats["reserved_bytes"]["all"]
        peak["peak"] = max(peak["peak"], mib * 2**20)

    return allocate
