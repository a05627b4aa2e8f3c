"""Functions to minimise, each with its parameters as a study file would give them."""

import math
from collections.abc import Callable
from typing import Any

Point = dict[str, Any]

_HARTMANN = [  # a well's depth, its steepness along each axis, and its centre in 1/10,000
    (1.0, (10, 3, 17, 3.5, 1.7, 8), (1312, 1696, 5569, 124, 8283, 5886)),
    (1.2, (0.05, 10, 17, 0.1, 8, 14), (2329, 4135, 8307, 3736, 1004, 9991)),
    (3.0, (3, 3.5, 1.7, 10, 17, 8), (2348, 1451, 3522, 2883, 3047, 6650)),
    (3.2, (17, 8, 0.05, 10, 0.1, 14), (4047, 8828, 8732, 5743, 1091, 381)),
]


def branin(p: Point) -> float:
    x, y = p["x0"], p["x1"]
    valley = y - 5.1 * (x / (2 * math.pi)) ** 2 + 5 * x / math.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10


def hartmann(p: Point) -> float:
    return -sum(
        depth * math.exp(-sum(a[i] * (p[f"x{i}"] - centre[i] / 1e4) ** 2 for i in range(6)))
        for depth, a, centre in _HARTMANN
    )


def rosenbrock(p: Point) -> float:
    return sum(
        100 * (p[f"x{i + 1}"] - p[f"x{i}"] ** 2) ** 2 + (1 - p[f"x{i}"]) ** 2 for i in range(3)
    )


def ackley(p: Point) -> float:
    radius = math.sqrt(sum(x**2 for x in p.values()) / len(p))
    ripple = sum(math.cos(2 * math.pi * x) for x in p.values()) / len(p)
    return 20 - 20 * math.exp(-0.2 * radius) + math.e - math.exp(ripple)


def mixed(p: Point) -> float:
    """Not a standard one. It has the kinds of parameter that the others lack."""
    best_rate, penalty = {"sgd": (-1.5, 0.3), "adam": (-3.5, 0), "lion": (-4.5, 0.15)}[p["kind"]]
    shape = (p["layers"] - 9) ** 2 / 50 + 4 * (p["dropout"] - 0.15) ** 2
    return (math.log10(p["rate"]) - best_rate) ** 2 + penalty + shape


def _box(*sides: tuple[float, float]) -> Point:
    return {f"x{i}": {"min": float(a), "max": float(b)} for i, (a, b) in enumerate(sides)}


FUNCTIONS: dict[str, tuple[Callable[[Point], float], Point]] = {
    "Branin": (branin, _box((-5, 10), (0, 15))),
    "Hartmann 6": (hartmann, _box(*[(0, 1)] * 6)),
    "Rosenbrock 4": (rosenbrock, _box(*[(-5, 10)] * 4)),
    "Ackley 5": (ackley, _box(*[(-15, 30)] * 5)),  # off centre, where TPE's prior lies
    "mixed": (
        mixed,
        {
            "rate": {"min": 1e-6, "max": 1.0, "log": True},
            "layers": {"min": 1, "max": 12},
            "dropout": {"min": 0.0, "max": 0.8},
            "kind": ["sgd", "adam", "lion"],
        },
    ),
}
