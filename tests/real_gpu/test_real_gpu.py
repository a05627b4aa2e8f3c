"""What only a real card can show. Run with scripts/gpu-check, on a card that is otherwise idle."""

import pytest

from tests.support.bench import until
from tests.support.reports import outcomes

MIB = 2**20


def test_cuda_works_after_a_warm_fork(card):
    trials = card.study(
        """
        import torch
        from transformers import Trainer
        print("sum =", torch.ones(1000, device="cuda").sum().item())
        """,
        metric={"name": "sum", "goal": "minimize"},
        run_cap=3,
    )
    assert [(t["value"], t["attempts"][0]["start"]) for t in trials] == [(1000, "warm")] * 3


def test_a_trial_is_capped_near_its_lease(card):
    (trial,) = card.study(
        """
        import torch
        torch.ones(1, device="cuda")
        total = torch.cuda.get_device_properties(0).total_memory
        print("cap =", torch.cuda.get_per_process_memory_fraction(0) * total)
        """,
        metric={"name": "cap", "goal": "minimize"},
        resources={"gpu_memory": "2GiB"},
    )
    assert 1500 * MIB < trial["value"] <= 2048 * MIB


@pytest.mark.parametrize("handler", ["raise", "pass"], ids=["uncaught", "caught"])
def test_an_oom_under_a_partial_lease_is_retried_with_more(card, handler):
    (trial,) = card.study(
        f"""
        import torch
        try:
            torch.empty(2500 * 2**20, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            {handler}
        """,
        resources={"gpu_memory": "2GiB"},
    )
    assert outcomes(trial) == ["oom", "completed"]


def test_caps_on_two_cards_leave_the_first_one_current(cuda, bench):
    bench.run("hpd", "start")
    if len(bench.json("gpus")) < 2:
        pytest.skip("needs two cards")
    (trial,) = bench.study(
        "import torch; print('device =', torch.ones(1).cuda().device.index)",
        metric={"name": "device", "goal": "minimize"},
        resources={"gpus": 2, "ranks": 1, "gpu_memory": "2GiB"},
    )
    assert trial["value"] == 0


def test_cudnns_search_for_an_algorithm_voids_no_attempt(card):
    (trial,) = card.study(
        """
        import torch
        torch.backends.cudnn.benchmark = True
        torch.nn.Conv2d(64, 64, 3).cuda()(torch.ones(32, 64, 128, 128).cuda()).sum().backward()
        """,
        resources={"gpu_memory": "2GiB"},
    )
    assert outcomes(trial) == ["completed"]


def test_what_no_card_can_hold_fails_saying_so(card):
    script = "import torch; torch.empty(2**42, dtype=torch.uint8, device='cuda')"
    assert "cannot fit in GPU memory" in card.study(script, status=1)[0]["reason"]


def test_memory_is_measured_and_comes_back(card):
    before = card.json("gpus")[0]
    study = card.submit(
        "import torch; x = torch.ones(2**29, device='cuda'); print('loss=1'); wait_for('go')",
        metric="loss",
    )
    until(lambda: 2048 * MIB < card.json("gpus")[0]["leased"] < 3500 * MIB, 120)
    card.ctl("cancel", study["id"])
    until(lambda: abs(card.json("gpus")[0]["free"] - before["free"]) < 128 * MIB, 10)


def test_packing_a_light_model_beats_one_to_a_card(card, capsys):
    script = """
        import torch
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8))).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(3000):
            loss = model(torch.randn(32, 64).cuda()).square().mean()
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            if step % 300 == 299:
                print(f"step={step} loss={loss.item()}")
    """

    def seconds(gpu_memory):
        trials = card.study(script, metric="loss", run_cap=16, resources={"gpu_memory": gpu_memory})
        assert {trial["state"] for trial in trials} == {"completed"}
        attempts = [attempt for trial in trials for attempt in trial["attempts"]]
        return max(x["ended"] for x in attempts) - min(x["started"] for x in attempts)

    unpacked, packed = seconds("exclusive"), seconds("auto")
    with capsys.disabled():
        name = card.json("gpus")[0]["name"]
        print(
            f"\n{name}: {unpacked:.1f} s unpacked, {packed:.1f} s packed, {unpacked / packed:.2f}x"
        )
    assert packed < unpacked
