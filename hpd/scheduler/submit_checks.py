"""Decides at submit whether a study could ever run."""

from msgspec.structs import replace

from hpd.protocol.errors import Refusal
from hpd.protocol.hardware import Card, Cards, Machine
from hpd.protocol.launchers import ranks_for
from hpd.protocol.spec import Resources, StudySpec
from hpd.protocol.units import counted, format_size
from hpd.scheduler.state import State


def accept(state: State, spec: StudySpec, seed: int) -> StudySpec:
    """The spec with its defaults filled in, `seed` among them. Raises Refusal."""
    machines = _counted(state)
    if not machines:
        raise Refusal("No node of the cluster offers a core yet. See why with: hpctl gpus")
    ask = spec.resources
    if ask.gpus is None:
        ask = replace(ask, gpus=0 if all(machine.gpus.absent for machine in machines) else 1)
    ranks = ranks_for(spec.command, ask)
    ask = replace(ask, ranks=ranks, are_ranks_assumed=ask.ranks is None and ranks > 1)
    if why := objection(state, ask):
        left_out = [x for x in state.machines.values() if x.away and not x.hardware.cpus]
        but = "".join(f" Node {x.node} is not counted: it {x.away}." for x in left_out[:4])
        raise Refusal(f"This study can never run here: {why}{but}")
    return replace(spec, resources=ask, seed=seed if spec.seed is None else spec.seed)


def objection(state: State, ask: Resources) -> str | None:
    """Why no node could ever meet it."""
    machines = _counted(state)
    if not machines or not all(_never_fits(machine, ask, "") for machine in machines):
        return None
    if len(machines) == 1:
        return _never_fits(machines[0], ask, "the pool")
    best = max(machines, key=lambda x: (min(len(x.gpus.cards), ask.gpus or 0), x.cpus, x.memory))
    why = _never_fits(best, ask, f"node {best.node}")
    return f"a trial stays on one node, and none has all that it asks for. For one, {why}"


def _counted(state: State) -> list[Machine]:
    """A node that is expected back counts as it was."""
    machines = []
    for machine in state.machines.values():
        if had := machine.expected:
            cards = tuple(Card("", at, "", "", size) for at, size in enumerate(had.cards))
            gpus = Cards(cards, absent=None if cards else "it had none")
            machines.append(replace(machine, cpus=had.cpus, memory=had.memory, gpus=gpus))
        elif machine.cpus:
            machines.append(machine)
    return machines


def _never_fits(machine: Machine, ask: Resources, where: str) -> str | None:
    if ask.cpus > machine.cpus:
        return (
            f"a trial asks for {counted(ask.cpus, 'core')}, and {where} has {machine.cpus}. "
            "Lower `cpus`, or restart the daemon with a larger --cpus."
        )
    if isinstance(ask.memory, int) and ask.memory > machine.memory:
        return (
            f"a trial asks for {format_size(ask.memory)} of RAM, and {where} has "
            f"{format_size(machine.memory)}. Lower `memory`."
        )
    cards = [card for card in machine.gpus.cards if not card.disabled]
    if not ask.gpus or (machine.gpus.fault and not machine.gpus.cards):
        return None  # what is there can't be known yet
    if ask.gpus > len(cards):
        disabled = [f"GPU {x.index}: {x.fault}" for x in machine.gpus.cards if x.disabled]
        cause = machine.gpus.absent or "; ".join(disabled)
        why = f" ({cause})" if cause else ""
        return (
            f"a trial asks for {counted(ask.gpus, 'GPU')}, and {where} has {len(cards)}{why}. "
            f"Set `gpus` to {len(cards)}{' or fewer' if cards else ''}."
        )
    if isinstance(ask.gpu_memory, int) and all(card.total for card in cards):
        room = sorted(card.capacity for card in cards)[-ask.gpus]
        if ask.gpu_memory > room:
            return (
                f"a trial asks for {format_size(ask.gpu_memory)} on {counted(ask.gpus, 'GPU')}, "
                f"and the most that {where} offers is {format_size(room)}. Lower `gpu_memory`."
            )
    return None
