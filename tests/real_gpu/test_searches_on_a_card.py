"""Scripts that run their own search, and have used CUDA before the call."""

import json

import pytest

from tests.script_searches import test_trainer
from tests.script_searches.conftest import Job
from tests.script_searches.test_fork_points import LOAD, in_place

LOOP = """
import json, optuna, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
x, best = torch.randn(256, 8), None
open("loads", "a").write(device)
{before}

def objective(trial):
    torch.manual_seed(1)
    model, data = torch.nn.Linear(8, 1).to(device), x.to(device)
    optimizer = torch.optim.SGD(model.parameters(), trial.suggest_float("rate", 0, 1))
    for _ in range(20):
        loss = (model(data)[:, 0] - data.sum(1)).square().mean()
        optimizer.zero_grad(); loss.backward(); optimizer.step()
    {within}
    return loss.item()

study = optuna.create_study(sampler=optuna.samplers.GridSampler(dict(rate=[0.01, 0.03, 0.1]), 0))
study.optimize(objective, n_trials=3)
print(json.dumps([study.best_params, study.best_value, x.to(device).sum().item(), best]))
"""


@pytest.mark.parametrize(
    ("before", "within", "is_in_place"),
    [
        ("", "", False),
        ("print(torch.cuda.get_device_name()); x = x.to(device)", "", False),
        ("x = x.to(device)", "global best; best = min(best or 9, loss.item())", True),
    ],
    ids=["asks for CUDA", "holds its data on the card", "keeps the best"],
)
def test_a_loop_gives_what_plain_python_gives(card, before, within, is_in_place):
    job, script = Job(card), LOOP.format(before=before, within=within)
    assert job.run(script).splitlines()[-1] == job.plain(script).splitlines()[-1]
    assert (card.read("loads"), in_place(job)) == ("cuda", [is_in_place] * 3)


def test_a_trainers_search_outlives_a_trial_that_breaks_its_cuda_context(card):
    text = """
    def model_init(trial):
        if trial and trial.number == 1 and "HPD_TRIAL" in os.environ:
            torch.ones(2, device="cuda")[torch.tensor([9], device="cuda")].item()
        return Model()

    trainer = make(model_init=model_init, bf16=True)
    grid = optuna.samplers.GridSampler({"learning_rate": [0.01, 0.03, 0.1, 0.3]}, 0)
    best = trainer.hyperparameter_search(space, n_trials=4, sampler=grid, backend="optuna")
    trainer.args.learning_rate = best.hyperparameters["learning_rate"]
    trainer.train()
    print(json.dumps([best.objective, trainer.evaluate()["eval_loss"], trainer.args.device.type]))
    """
    job = Job(card)
    printed = job.run(test_trainer.script(LOAD, text))
    best, again, device = json.loads(printed.splitlines()[-1])
    assert (again, device) == (pytest.approx(best), "cuda")
    assert job.states() == ["completed", "failed", "completed", "completed"]
    assert (card.read("loads"), in_place(job)) == ("x", [False] * 4)
