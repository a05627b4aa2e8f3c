import random

import pytest

from hpd.model.footprint import Observation
from hpd.profiling.memory_model import MemoryModel


def trained(need, draw, count=30):
    chance = random.Random(0)
    points = [draw(chance) | {"lr": 10 ** chance.uniform(-5, -2)} for _ in range(count + 50)]
    model = MemoryModel(Observation(x, round(need(x) * 2**20)) for x in points[:count])
    return [model.predict(x) / 2**20 / need(x) for x in points[count:]]


@pytest.mark.parametrize(
    ("need", "draw"),
    [
        (lambda p: 5000, lambda c: {"batch_size": c.choice([8, 64])}),
        (lambda p: p["anything"], lambda c: {"anything": c.uniform(2000, 21000)}),
        (
            lambda p: 2000 + p["a"] * p["group"]["b"],
            lambda c: {"a": c.choice([8, 16, 32, 64]), "group": {"b": c.choice([64, 128, 256])}},
        ),
        (
            lambda p: {"small": 1, "large": 3}[p["net"]] * (1000 + 50 * p["batch_size"]),
            lambda c: {"net": c.choice(["small", "large"]), "batch_size": c.randint(8, 64)},
        ),
    ],
    ids=["flat", "any name", "a product", "a category"],
)
def test_predictions_follow_the_drivers_closely_and_from_above(need, draw):
    ratios = trained(need, draw)
    assert min(ratios) > 0.98
    assert sum(ratios) / len(ratios) < 1.12


@pytest.mark.parametrize("name", ["step_size", "warmup_length", "buffer_size", "lookahead"])
def test_not_every_size_is_a_tensors(name):
    assert MemoryModel([Observation({name: 1}, 1000)]).predict({name: 30}) == 1000


def test_flat_peaks_that_no_parameter_could_explain_give_the_highest_of_them():
    model = MemoryModel(Observation({"lr": x / 1e6}, x) for x in (1000, 1050, 1020))
    assert [model.predict({"lr": x}) for x in (1e-6, 1.0)] == [1050, 1050]


def test_a_size_that_has_doubled_to_no_effect_is_no_longer_taken_to_have_one():
    def predict(*seen):
        model = MemoryModel(Observation({"rank": r, "batch_size": b}, x) for r, b, x in seen)
        return model.predict({"rank": 64, "batch_size": 16})

    assert predict((4, 8, 1000), (8, 8, 1000)) == 2000
    assert predict((4, 16, 1000), (8, 8, 1000)) == 16000  # the smaller batch may have hidden it


def test_one_observation_scales_up_with_a_size_but_not_down_or_with_a_rate():
    model = MemoryModel([Observation({"batch_size": 16, "lr": 0.1, "model": "a"}, 1000)])
    sizes = [model.predict({"batch_size": x, "lr": 0.9, "model": "a"}) for x in (8, 16, 64)]
    assert sizes == [1000, 1000, 4000]
    assert model.predict({"batch_size": 16, "lr": 0.1, "model": "b"}) is None
