"""Running out of memory is blamed on a trial only if it had all there is."""

import pytest

from hpd.model import actions, events
from hpd.protocol.hardware import Card, CardProcess, Cards, Machine
from hpd.protocol.spec import Resources, StudySpec
from hpd.protocol.wire_structs import Exit, Start, Usage
from tests.support.scheduling import Scheduler

GIB = 2**30


class Lab(Scheduler):
    """One job on cards of the given sizes in GiB, which a colleague uses too."""

    def __init__(self, *sizes, colleague=0, **ask):
        super().__init__()
        self.sizes = sizes
        self.look(colleague)
        self.trial = self.submit(StudySpec("s", ["x"], resources=Resources(**ask))).live[0]

    def perform(self, action):
        if not isinstance(action, actions.Launch):
            return super().perform(action)
        self.launch, self.entries[action.attempt] = action, 1
        return [events.Journaled(action.attempt, 0, Start(self.now, 1, None))]

    def write(self, entry):
        super().write(self.launch.attempt, entry)

    def look(self, colleague=0, on=None, unowned=0, available=64):
        """The colleague is on the first card. `on` is where the trial is."""
        self.now += 100
        cards = []
        for index, size in enumerate(self.sizes):
            held = [CardProcess(2, round(colleague * GIB), True)] * bool(colleague and not index)
            held += [CardProcess(1, GIB, True, self.launch.attempt)] if on == index else []
            used = sum(x.memory for x in held) + unowned * GIB
            name = f"GPU-{index}"
            cards.append(Card(name, index, "", name, size * GIB, used=used, processes=tuple(held)))
        machine = Machine("n", 8, 64 * GIB, Cards(tuple(cards)), available * GIB)
        self.post(events.Seen(machine, self.now))

    def run_out(self, text=b"CUDA out of memory."):
        assert self.trial.state == "running"
        self.write(Exit(self.now, 1, None, text))


@pytest.mark.parametrize("has_left", [False, True])
def test_a_trial_outlasts_a_colleague_whose_jobs_keep_coming(has_left):
    lab = Lab(24)
    for _ in range(8):
        lab.look(colleague=15)
        has_left and lab.look()
        lab.run_out()
        lab.look()
    lab.write(Exit(lab.now, 0, None, b""))
    assert lab.trial.state == "completed"


def test_it_waits_for_a_tenth_of_a_large_card_only_once_it_has_run_out_without():
    lab = Lab(80, colleague=6)
    lab.look(colleague=50)
    lab.run_out()
    lab.look(colleague=6)
    lab.run_out()
    lab.look(colleague=6)
    assert lab.trial.state == "waiting"
    lab.look()
    lab.run_out()
    assert lab.trial.phase.reason.startswith("cannot fit in GPU memory, even alone on the largest")


def test_beside_an_idle_notebook_it_is_not_said_to_have_been_alone():
    lab = Lab(24, colleague=1)
    lab.look(colleague=1)
    lab.run_out()
    assert "on the largest card, beside the 1 GiB that other programs" in lab.trial.phase.reason


def test_memory_that_may_be_its_own_ends_the_retries_without_blame():
    lab = Lab(24)
    while lab.trial.state == "running":
        lab.look(unowned=20)
        lab.run_out()
        lab.look()
    assert lab.trial.phase.reason.startswith("ran out of GPU memory 5 times, last with 20 GiB left")
    assert not lab.trial.phase.own_fault


def test_a_retry_is_never_leased_less_than_was_declared():
    lab = Lab(24, gpu_memory=16 * GIB)
    lab.look(colleague=14.6)
    lab.run_out()
    lab.look(colleague=14.6)
    assert lab.trial.state == "waiting"
    lab.look(colleague=4)
    assert lab.launch.lease.cards[0].memory == 20 * GIB


def test_a_program_that_takes_another_card_is_leased_that_one():
    lab = Lab(24, 12)
    assert lab.launch.lease.cards[0].index == 0
    lab.look(on=1)
    lab.run_out()
    lab.look()
    assert lab.launch.lease.cards[0].index == 1
    lab.run_out()
    assert "even alone on the cards that it takes" in lab.trial.phase.reason


def test_other_programs_ram_is_named():
    lab = Lab(gpus=0)
    while lab.trial.state == "running":
        lab.write(Usage(ram=8 * GIB))
        lab.look(available=2)
        lab.run_out(b"MemoryError")
        lab.look()
    assert "RAM, beside the 54 GiB that other programs hold" in lab.trial.phase.reason
