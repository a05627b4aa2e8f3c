from tests.soak.run import CARDS, soak


def test_a_short_soak_loses_and_repeats_nothing(bench, install_gpus):
    install_gpus(*[8] * CARDS)
    outcomes, _ = soak(bench, trials=60, kills=12, seed=1)
    assert outcomes["completed"] == 60
