"""Trials share cards by measured memory, and running out of it is the scheduler's problem."""

import os
from collections import Counter
from pathlib import Path

import pytest

from tests.support.bench import until
from tests.support.gpus import GIB, MIB
from tests.support.reports import outcomes

#: Holds its `mib` until the file `go` is there, having reported once.
HOLD = """
    import card, hpd
    card.hold(hpd.params().get("mib", 5000), busy=hpd.params().get("busy", 10))
    print("loss=1")
    wait_for("go")
"""


def running_on(bench, study):
    trials = [trial for trial in bench.trials(study) if trial["state"] == "running"]
    return Counter(trial["attempts"][-1]["gpus"][0] for trial in trials)


@pytest.mark.parametrize(
    "driver", [{}, {"wsl": 1}, {"pid_offset": 2**23}], ids=["usual", "wsl", "container"]
)
def test_cards_fill_by_bytes_while_the_first_trials_still_run(bench, install_gpus, driver):
    install_gpus(16, 32).set("driver", **driver)
    bench.start("--cpus=16")
    study = bench.submit(HOLD, metric="loss", run_cap=12)
    until(lambda: running_on(bench, study) == {0: 3, 1: 6})
    assert "needs 5" in bench.json("why", study["id"])["reason"]
    assert [card["foreign"] for card in bench.json("gpus")] == [0, 0]
    bench.touch("go")
    bench.ctl("wait", study["id"])
    assert [outcomes(trial) for trial in bench.trials(study)] == [["completed"]] * 12


def test_trials_spread_before_they_share(bench, install_gpus):
    install_gpus(24, 24, 24, 24)
    bench.start()
    study = bench.submit(HOLD, run_cap=4, resources={"gpu_memory": "5GiB"})
    assert running_on(bench, study) == {0: 1, 1: 1, 2: 1, 3: 1}


def test_a_card_that_one_trial_keeps_busy_is_not_shared(bench, install_gpus):
    install_gpus(24)
    bench.start()
    study = bench.submit(HOLD, metric="loss", run_cap=3, parameters={"busy": 98})
    until(lambda: "sharing it would gain nothing" in bench.json("why", study["id"])["reason"])
    assert running_on(bench, study) == {0: 1}


def test_a_trial_that_has_not_allocated_yet_keeps_its_room(bench, install_gpus):
    gpus = install_gpus(12)
    bench.start()
    script = "import card; print('loss=9'); wait_for('loaded'); card.hold(7000); wait_for('go')"
    study = bench.submit(script, metric="loss", run_cap=2)
    sized = bench.json("submit", "--gpu-memory=7GiB", "--", "true")
    until(lambda: bench.trials(study)[0]["metrics"])
    for size in (1, 2, 3, 4):  # each is seen in a later look at the card
        gpus.occupy(0, size)
        until(lambda: bench.json("gpus")[0]["foreign"] == size)  # noqa: B023
    assert (bench.status(sized)["state"], running_on(bench, study)) == ("waiting", {0: 1})
    bench.touch("loaded")
    bench.touch("go")
    assert bench.json("wait", sized["id"])["state"] == "completed"


def test_mixed_needs_on_unequal_cards_all_complete(bench, install_gpus):
    install_gpus(24, 12)
    bench.start()
    needs = [2048, 21504, 5000, 11000, 3000, 16000, 8000, 2500, 20000, 13000]
    trials = bench.study(
        "import card, hpd, time; card.hold(hpd.params()['mib']); time.sleep(0.7); print('loss=1')",
        method="grid",
        metric="loss",
        parameters={"mib": needs},
    )
    assert [(t["state"], t["params"]["mib"]) for t in trials] == [("completed", x) for x in needs]


def test_an_exclusive_trial_is_kept_off_a_card_that_it_is_known_not_to_fit(bench, install_gpus):
    install_gpus(24, 12)
    bench.start()
    study = bench.submit(
        "import card, hpd, time; card.hold(300 * hpd.params()['batch_size']); time.sleep(0.8)",
        wait=True,
        method="grid",
        parameters={"batch_size": [16, 17, 62, 63, 64]},
        resources={"gpu_memory": "exclusive"},
    )
    assert [outcomes(trial) for trial in bench.trials(study)] == [["completed"]] * 5


def test_of_two_that_peak_together_the_one_that_fails_runs_again_with_more(bench, install_gpus):
    install_gpus(12)
    bench.start()
    study = bench.submit(
        """
        import os, card
        card.hold(4000)
        print("loss=1")
        wait_for("evaluate")
        card.hold(7000)
        wait_for("go")
        """,
        metric="loss",
        run_cap=2,
    )
    until(lambda: running_on(bench, study) == {0: 2} and bench.log(study, 1))
    bench.touch("evaluate")
    until(lambda: any("oom" in outcomes(trial) for trial in bench.trials(study)))
    bench.touch("go")
    assert bench.json("wait", study["id"])["counts"] == {"completed": 2}
    (retried,) = [trial for trial in bench.trials(study) if len(trial["attempts"]) > 1]
    assert retried["attempts"][1]["gpu_memory"] > 7000 * MIB


def test_what_fits_on_no_card_fails_after_a_few_attempts_and_the_rest_finish(bench, install_gpus):
    install_gpus(8, 16)
    bench.start()
    trials = bench.study(
        "import card, hpd; card.hold(hpd.params()['mib'])",
        method="grid",
        parameters={"mib": [1000, 17000, 1000.5]},
        resources={"gpu_memory": "2GiB"},
    )
    assert [trial["state"] for trial in trials] == ["completed", "failed", "completed"]
    assert outcomes(trials[1]) == ["oom"] * 3
    assert trials[1]["attempts"][-1]["gpus"] == [1]
    assert (
        "cannot fit in GPU memory, even alone on the largest card" in bench.ctl("why", "1").stdout
    )


FORMS = [
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
    "torch.AcceleratorError: CUDA error: out of memory",
    "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate",
    "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED",
    "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED",
    "NCCL WARN Cuda failure 'out of memory'",
    "NCCL WARN Failed to CUDA calloc 10485760 bytes",
    "tensorflow.python.framework.errors_impl.ResourceExhaustedError: Graph execution error",
    "OOM when allocating tensor with shape[8] on /device:GPU:0 by allocator GPU_0_bfc",
    "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes",
]
HOST_FORMS = [
    "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes",
    "ResourceExhaustedError: OOM when allocating tensor on /device:CPU:0 by allocator cpu",
    "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 8 TiB",
]


def test_every_form_of_oom_is_recognised_from_any_command(bench, install_gpus):
    install_gpus(24)
    bench.start()
    trials = bench.study(
        command=["sh", "-c", '[ $HPD_ATTEMPT = 1 ] || { echo "$0" >&2; exit 1; }', "${text}"],
        method="grid",
        parameters={"text": FORMS + HOST_FORMS},
        resources={"gpu_memory": "2GiB"},
    )
    expected = [["oom", "completed"]] * len(FORMS) + [["host_oom", "completed"]] * len(HOST_FORMS)
    assert list(map(outcomes, trials)) == expected


def test_an_ambiguous_error_that_persists_alone_is_shown_as_itself(bench, install_gpus):
    install_gpus(24)
    bench.start()
    (trial,) = bench.study("raise OSError('CUDNN_STATUS_NOT_SUPPORTED')", status=1)
    assert trial["reason"] == "exit status 1: OSError: CUDNN_STATUS_NOT_SUPPORTED"


def test_torch_is_capped_and_an_oom_that_the_script_catches_voids_the_attempt(bench, install_gpus):
    """The card has room to spare, so only the cap can make it run out. It prints nothing of it."""
    install_gpus(24).set("driver", wsl=1)
    bench.start()
    (trial,) = bench.study(
        """
        import torch, card, hpd
        allocate, size = card.give_to_torch(), 3000
        while True:
            try:
                allocate(size)
                break
            except RuntimeError:
                size //= 2
        allocate(1)  # too quickly for NVML to have seen the peak
        hpd.report(size=size)
        """,
        metric={"name": "size", "goal": "minimize"},
        resources={"gpu_memory": "2GiB"},
    )
    assert (outcomes(trial), trial["value"]) == (["oom", "completed"], 3000)
    assert trial["attempts"][1]["gpu_peak"] >= 3400 * MIB
    assert trial["attempts"][1]["start"] == "warm"


def test_a_trainer_is_measured_only_once_it_has_evaluated(bench, install_gpus):
    install_gpus(12)
    bench.start()
    study = bench.submit(
        """
        import card, time, torch
        from transformers import Trainer, TrainingArguments
        class Model(torch.nn.Linear):
            def forward(self, x, labels):
                card.hold(2000 if self.training else 5000)
                return {"loss": (super().forward(x) - labels).mean()}
        data = [{"x": torch.ones(1), "labels": torch.ones(1)}]
        options = TrainingArguments(max_steps=2, logging_steps=1, report_to="none", use_cpu=True)
        trainer = Trainer(Model(1, 1), options, train_dataset=data, eval_dataset=data)
        trainer.train()
        time.sleep(2)  # long enough to be measured, had the training loss been taken as the sign
        trainer.evaluate()
        wait_for("go")
        """,
        metric="loss",
        run_cap=4,
    )
    until(lambda: running_on(bench, study) != {0: 1})
    assert all(trial["attempts"][0]["gpu_memory"] > 5000 * MIB for trial in bench.trials(study))


def test_tensorflow_and_jax_are_kept_from_taking_the_whole_card(bench):
    bench.start("--simulate-gpus=1x8GiB")
    variables = bench.ctl("submit", "--wait", "--", "env").stdout.splitlines()
    assert {"TF_FORCE_GPU_ALLOW_GROWTH=true", "XLA_PYTHON_CLIENT_PREALLOCATE=false"} < set(
        variables
    )


def test_ram_is_measured_and_sizes_later_leases(hpd):
    study = hpd.submit(
        "data = b'x' * (1500 * 2**20); print('loss=1'); wait_for('go')",
        metric="loss",
        run_cap=2,
        max_concurrent=1,
    )
    until(lambda: (hpd.trials(study)[0]["attempts"][0]["memory_peak"] or 0) > 1400 * MIB)
    hpd.touch("go")
    hpd.ctl("wait", study["id"])
    assert 1450 * MIB < hpd.trials(study)[1]["attempts"][0]["memory"] < 2 * GIB


@pytest.fixture
def small_cgroup():
    """A child of this process's own memory cgroup, limited to 100 MiB."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    kind, path = next(((x[1], x[2]) for x in lines if x[1] == "memory"), ("", lines[-1][2]))
    group = Path(f"/sys/fs/cgroup/{kind}{path}/hpd-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("no cgroup can be made here")
    try:
        limit = group / ("memory.limit_in_bytes" if kind else "memory.max")
        if not limit.exists() or len(Path("/proc/swaps").read_text().splitlines()) > 1:
            pytest.skip("a memory limit would not kill here")
        limit.write_text(str(100 * MIB))
        yield group
    finally:
        until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


def test_a_host_oom_kill_is_told_apart_and_retried_with_more_ram(hpd, small_cgroup):
    once, always = hpd.study(
        f"""
        import os, hpd
        if os.environ["HPD_ATTEMPT"] == "0" or hpd.params()["always"]:
            open("{small_cgroup}/cgroup.procs", "w").write(str(os.getpid()))
            data = b"x" * (400 * 2**20)
        """,
        method="grid",
        parameters={"always": [False, True]},
    )
    assert (outcomes(once), outcomes(always)) == (["host_oom", "completed"], ["host_oom"] * 3)
    assert once["attempts"][1]["memory"] >= 2 * once["attempts"][0]["memory"]
    assert always["reason"].startswith("cannot fit in RAM")


def test_an_oom_that_is_caught_alone_on_a_card_costs_nothing(bench, install_gpus):
    install_gpus(24)
    bench.start()
    (trial,) = bench.study(
        "import card, time; card.hold(5000); print('CUDA out of memory; x=1'); time.sleep(2.5)",
        metric={"name": "x", "goal": "minimize"},
    )
    assert outcomes(trial) == ["completed"]


def test_an_oom_that_was_handled_is_not_blamed_for_another_error(bench, install_gpus):
    install_gpus(24)
    bench.start()
    (trial,) = bench.study("print('CUDA out of memory'); raise KeyError(1)", status=1)
    assert trial["reason"] == "exit status 1: KeyError: 1"


def test_a_trial_that_ended_unwatched_teaches_no_need(bench, install_gpus):
    install_gpus(24)
    bench.start()
    script = """
        import card, os, time
        while not os.path.exists("go"):
            print("x=1")  # so that what has been seen of its memory is saved
            time.sleep(0.05)
        card.hold(10_000)
        time.sleep(0.7)
    """
    study = bench.submit(script, run_cap=4)
    until(lambda: bench.trials(study)[0]["attempts"][0]["gpu_peak"] == 0)
    bench.run("hpd", "stop")
    bench.touch("go")
    until(lambda: not bench.processes())
    bench.start()
    bench.ctl("wait", study["id"])
    assert [outcomes(trial) for trial in bench.trials(study)] == [["completed"]] * 4


def test_a_new_daemon_takes_packed_trials_for_its_own_from_the_start(bench, install_gpus):
    install_gpus(12)
    bench.start()
    study = bench.submit(HOLD, metric="loss", run_cap=3)
    until(lambda: running_on(bench, study) == {0: 2} and bench.log(study, 1))
    bench.run("hpd", "stop")
    bench.start()
    assert [(x["foreign"], len(x["trials"])) for x in bench.json("gpus")] == [(0, 2)]
    bench.touch("go")
    bench.ctl("wait", study["id"])
    assert [outcomes(trial) for trial in bench.trials(study)] == [["completed"]] * 3
