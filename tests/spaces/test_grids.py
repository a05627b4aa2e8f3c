"""A grid with conditions has each point once, and is counted without being listed."""

import itertools
import json
import random

import pytest

from hpd.protocol.errors import Refusal
from hpd.protocol.grid import grid_point, grid_size
from tests.spaces.studies import spec_of

#: As written, with the values that they stand for.
DOMAINS = [
    ({"value": 2}, [2]),
    ({"values": [1, 2]}, [1, 2]),
    ({"values": ["a", "b", None]}, ["a", "b", None]),
    ({"values": [True, False]}, [True, False]),
    ({"min": -1, "max": 2}, [-1, 0, 1, 2]),
    ({"min": 0.1, "max": 0.3, "q": 0.1}, [0.1, 0.2, 0.3]),
]


def random_space(generator):
    """Its parameters, and its points, which are found by going through every combination."""
    parameters, points = {}, [{}]
    for name in map("p{}".format, range(generator.randint(1, 7))):
        witness = generator.choice(points)
        when = {}
        for other in generator.sample(list(witness), min(len(witness), generator.randint(0, 2))):
            wanted = [x[other] for x in (witness, generator.choice(points)) if other in x]
            when[other] = wanted
        having = [x for x in points if all(k in x and x[k] in v for k, v in when.items())]
        numbers = [k for k in witness if all(type(x.get(k)) is int for x in having)]
        if numbers and generator.random() < 0.4:
            a, b = generator.choice(numbers), generator.choice(numbers)
            keys = {"formula": f"({a} + {b} * {b}) % 3"}
            grown = [x | {name: (x[a] + x[b] * x[b]) % 3} for x in having]
        else:
            keys, values = generator.choice(DOMAINS)
            grown = [x | {name: value} for x, value in itertools.product(having, values)]
        kept = set(map(id, having))
        points = [x for x in points if id(x) not in kept] + grown
        parameters[name] = keys | {"when": when}
    return dict(generator.sample(list(parameters.items()), len(parameters))), points


def as_text(point):
    return json.dumps(point, sort_keys=True)


def test_any_grid_has_the_points_that_brute_force_finds_and_each_once():
    for seed in range(300):
        parameters, expected = random_space(random.Random(seed))
        space = spec_of(parameters, method="grid").parameters
        found = [grid_point(space, number) for number in range(grid_size(space))]
        assert sorted(map(as_text, found)) == sorted(map(as_text, expected)), parameters


def test_the_first_trials_visit_every_branch():
    space = spec_of("""
        opt: [adam, sgd, lion]
        momentum: {min: 1, max: 100, when: {opt: sgd}}
        beta: {min: 1, max: 100, when: {opt: adam}}
        lr: [1, 2, 3]
    """).parameters
    first = [grid_point(space, number) for number in range(3)]
    assert len({x["opt"] for x in first}) == len({x["lr"] for x in first}) == 3


def test_a_huge_grid_is_counted_and_indexed():
    parameters = {"n": {"min": 1, "max": 10**6}, "extra": {"values": [1, 2], "when": {"n": 7}}}
    for n in range(18):
        parameters[f"on{n}"] = [True, False]
        parameters[f"x{n}"] = {"values": [1, 2], "when": {f"on{n}": True}}
    space = spec_of(parameters, method="grid").parameters
    assert (size := grid_size(space)) == (10**6 + 1) * 3**18
    assert grid_point(space, size - 1) != grid_point(space, size - 2)


def test_a_condition_may_list_many_values():
    parameters = {"a": list(range(9000)), "b": {"values": [1, 2], "when": {"a": list(range(8000))}}}
    assert grid_size(spec_of(parameters, method="grid").parameters) == 17_000


def test_many_conditions_on_one_parameter_are_counted():
    parameters = {f"p{n}": [1, 2, 3] for n in range(30)}
    parameters["x"] = {"values": [1, 2], "when": {name: [1, 2] for name in parameters}}
    assert grid_size(spec_of(parameters, method="grid").parameters) == 3**30 + 2**30


def test_a_grid_that_would_take_long_to_count_is_refused():
    parameters = """
        n: {min: 1, max: 10000000}
        odd: {formula: n % 2}
        x: {min: 1, max: 3, when: {odd: 1}}
    """
    with pytest.raises(Refusal, match="too many cases of `when`"):
        spec_of(parameters, method="grid")
