"""Seeded machines and studies, with what each trial truly needs."""

import random
from dataclasses import dataclass, field

from msgspec.structs import replace

from hpd.protocol.spec import Choice, FloatRange, Objective, Parameter, Resources, StudySpec

MIB, GIB = 2**20, 2**30


@dataclass
class Truth:
    """One trial. It loads its data, trains with 85% of its peak, and peaks at an evaluation."""

    params: dict
    peak: int
    ram: int
    busy: int
    ticks: float  # of work, alone on its cards
    loading: float
    first_evaluation: float
    value: float
    catches_oom: bool = False
    crashes: bool = False


@dataclass
class Plan:
    spec: StudySpec
    seed: int
    arrives: int
    fixed: float  # GiB for the model
    per_token: float
    driver: str  # what the parameter that drives memory is called
    busy: int
    ticks: int
    rough: bool
    trials: dict = field(default_factory=dict)

    def truth(self, number):
        if number not in self.trials:
            chance = random.Random(f"{self.seed} {number}")
            size, length = chance.choice([8, 16, 32, 64]), chance.choice([128, 256])
            peak = (self.fixed + self.per_token * size * length) * chance.uniform(0.98, 1.02)
            ticks = self.ticks * chance.uniform(0.5, 1.5)
            self.trials[number] = Truth(
                params={
                    self.driver: size,
                    "max_length": length,
                    "lr": 10 ** chance.uniform(-5, -3),
                },
                peak=round(peak * GIB),
                ram=round(
                    chance.uniform(1, 1.1) * GIB * (chance.choice([1, 1, 9]) if self.rough else 2)
                ),
                busy=self.busy,
                ticks=ticks,
                loading=ticks * chance.uniform(0, 0.3 if self.rough else 0.05),
                first_evaluation=ticks * chance.uniform(0.35, 1) if self.rough else ticks * 0.2,
                value=chance.random(),
                catches_oom=self.rough and chance.random() < 0.2,
                crashes=self.rough and chance.random() < 0.05,
            )
        return self.trials[number]


@dataclass
class Workload:
    seed: int
    sizes: list  # of the cards, in GiB
    cpus: int
    ram: int
    plans: list
    fault_rate: float = 0.0
    blind: bool = False  # NVML gives no figures for processes
    single_process: bool = False


def _plan(chance, name, most, rough, arrives=0, **options):
    """`most` is the peak of its largest trial in GiB."""
    driver = chance.choice(["batch_size", "batch_size", "n"])
    space = [
        Parameter((driver,), Choice([8, 16, 32, 64])),
        Parameter(("max_length",), Choice([128, 256])),
        Parameter(("lr",), FloatRange(1e-5, 1e-3, log=True)),
    ]
    fixed = max(most * chance.choice([0.15, 0.4, 0.7, 1]), 0.7)
    return Plan(
        StudySpec(name, ["python", "t.py"], "random", [Objective("y")], space, **options),
        seed=chance.getrandbits(32),
        arrives=arrives,
        fixed=fixed,
        per_token=max(most - fixed, 0) / (64 * 256),
        driver=driver,
        busy=chance.choice([10, 20, 30, 50, 100]),
        ticks=chance.randint(3, 10) if rough else chance.randint(20, 80),
        rough=rough,
    )


def rough(seed):
    """Small, awkward and full of faults."""
    chance = random.Random(seed)
    sizes = [chance.choice([8, 12, 24, 24]) for _ in range(chance.randint(1, 4))]
    plans = []
    for number in range(chance.randint(1, 4)):
        gpus = chance.choice([0, 1, 1, 1, 1, 2, 3])
        resources = Resources(
            gpus=gpus,
            gpu_memory=chance.choice(["auto"] * 4 + ["exclusive", 4 * GIB]) if gpus else "auto",
            cpus=chance.choice([0.5, 1, 1, 2, 4]),
            memory=chance.choice(["auto", "auto", 6 * GIB]),
        )
        plans.append(
            _plan(
                chance,
                f"s{number}",
                most=chance.choice([2, 5, 10, 20, 30]),
                rough=True,
                arrives=chance.randint(0, 20),
                run_cap=chance.randint(1, 12),
                resources=resources,
                max_concurrent=chance.choice([None, None, 1, 3]),
                priority=chance.choice([0, 0, 0, 1]),
            )
        )
    if chance.random() < 0.3:  # a stream of small trials, which must starve nobody
        plans.append(_plan(chance, "endless", most=3, rough=True, resources=Resources(gpus=1)))
    for plan in plans:
        if plan.spec.run_cap and plan.seed % 8 == 0:
            plan.spec = replace(plan.spec, objectives=[Objective("latency")])
    return Workload(
        seed,
        sizes,
        cpus=chance.choice([2, 4, 16]),
        ram=chance.choice([16, 64]) * GIB,
        plans=plans,
        fault_rate=chance.choice([0, 0.05, 0.15]),
        blind=chance.random() < 0.15,
        single_process=chance.random() < 0.05,
    )


def everyday(seed, cards):
    """One to three studies that fit, with about 30 trials for each card, and no faults."""
    chance = random.Random(f"{seed} {cards}")
    sizes = [24] + [chance.choice([12, 24, 24]) for _ in range(cards - 1)]
    count = chance.randint(1, 3)
    plans = [
        _plan(
            chance,
            f"s{number}",
            most=chance.choice([2, 3, 5, 7, 10, 14, 21]),
            rough=False,
            run_cap=round(chance.uniform(20, 40) * cards / count),
            resources=Resources(gpus=1),
        )
        for number in range(count)
    ]
    return Workload(seed, sizes, cpus=16 * cards, ram=64 * cards * GIB, plans=plans)
