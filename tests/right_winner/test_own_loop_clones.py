"""In PBT, a hand-written loop's clone trains with its own values, from its donor's step."""

LOOP = """
import itertools
import hpd, torch._dynamo  # once, or each trial's optimizer would
from torch.optim import lr_scheduler as schedules

rate, decay = hpd.params()["lr"], hpd.params()["decay"]

def in_sequence(optimizer, **_):
    warm = schedules.LinearLR(optimizer, 0.1, total_iters=2)
    parts = [warm, schedules.CosineAnnealingLR(optimizer, 9, 1e-4)]
    return schedules.SequentialLR(optimizer, parts, [2])

class Halving:
    def __init__(self, optimizer):
        self.optimizer, self.state_dict, self.load_state_dict = optimizer, dict, id

    def step(self):
        self.optimizer.param_groups[0]["lr"] /= 2

class Own(schedules.LRScheduler):
    def get_lr(self):
        return [base / (1 + self.last_epoch) for base in self.base_lrs]

KINDS = {
    "step": lambda o, **more: schedules.StepLR(o, 2, 0.5, **more),
    "cosine": lambda o, **more: schedules.CosineAnnealingLR(o, 9, 1e-4, **more),
    "lambda": lambda o, **more: schedules.LambdaLR(o, lambda n: n * decay, **more),
    "cycle": lambda o, **more: schedules.OneCycleLR(o, rate * 3, 20, **more),
    "plateau": lambda o: schedules.ReduceLROnPlateau(o, factor=0.5, patience=0),
    "sequence": in_sequence,
    "by hand": Halving,
    "own": Own,
}
ORDERS = ["optimizer first", "scheduler first"]
CASES = [*itertools.product(KINDS, ORDERS), ("lambda", "made late"), ("step", "made late")]
CASES += [("cycle", "told its step"), ("lambda", "told its step"), ("cosine", "set again")]

def build(kind, order=None, saved=None, step=0):
    optimizer = torch.optim.AdamW([torch.zeros(1)], rate, weight_decay=decay)
    if order in ("made late", "told its step"):
        optimizer.load_state_dict(saved[0])
        if order == "told its step":
            return optimizer, KINDS[kind](optimizer, last_epoch=step - 1)
        scheduler = KINDS[kind](optimizer)
        scheduler.load_state_dict(saved[1])
        if kind == "lambda":  # torch has reset the rate, as it would without hpd
            optimizer.param_groups[0]["lr"] = scheduler.get_last_lr()[0]
        return optimizer, scheduler
    both = optimizer, KINDS[kind](optimizer)
    for at in {None: [], "scheduler first": [1, 0]}.get(order, [0, 1]):
        both[at].load_state_dict(saved[at])
    if order == "set again":
        optimizer.param_groups[0].update(weight_decay=decay, initial_lr=rate)
        both[1].base_lrs = [rate]
    return both

def advance(optimizer, scheduler):
    seen = [optimizer.param_groups[0][name] for name in ("lr", "weight_decay", "betas")]
    optimizer.step()
    scheduler.step(*[1.0] * hasattr(scheduler, "patience"))
    return [*seen[:2], seen[2][0]]

start = hpd.last_checkpoint()
first, saved, donor = torch.load(start / "state") if start else (0, {}, None)
is_own = donor in (None, [rate, decay])
runs = {x: build(*x, saved[x], first) if start else build(x[0]) for x in CASES}
straight = {x: build(x[0]) for x in CASES}
for _ in range(first):
    for both in straight.values():
        advance(*both)
for step in range(first + 1, 9):
    for case in CASES:
        got, wanted = advance(*runs[case]), advance(*straight[case])
        is_exact = is_own and first <= 3  # later, it may be a clone that has paused
        error = max(abs(x - y) / (y or 1) for x, y in zip(got, wanted))
        assert error <= (0 if is_exact else 1e-9), (case, step, got, wanted)
    if step % 3 == 0:
        with hpd.checkpoint(step) as folder:
            states = {x: [part.state_dict() for part in both] for x, both in runs.items()}
            torch.save([step, states, [rate, decay]], folder / "state")
    hpd.report(step=step, loss=rate)
"""


def test_every_schedule_goes_on_as_if_it_had_always_had_the_clones_values(hpd):
    ranges = {"lr": {"min": 0.001, "max": 0.5}, "decay": {"min": 0.01, "max": 0.2}}
    pbt = {"population": 2, "interval": 3}
    study = hpd.submit(LOOP, True, None, metric="loss", parameters=ranges, pbt=pbt, seed=0)
    trials = hpd.trials(study)
    assert [trial["reason"] for trial in trials if trial["state"] == "failed"] == []
    assert study["counts"] == {"completed": 2, "pruned": 2}
    for clone in trials[2:]:
        assert clone["params"] != trials[clone["parent"]["trial"]]["params"]
