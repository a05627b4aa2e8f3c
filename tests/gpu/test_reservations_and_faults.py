"""Who waits for whom: reservations, other people, and sick hardware."""

import getpass
import os
from pathlib import Path

import psutil
import pytest

from hpd.agent import host_resources
from tests.support.bench import until
from tests.support.gpus import GIB
from tests.support.reports import outcomes

GATED = "import os; wait_for('go' + os.environ['HPD_TRIAL'])"


def job(bench, *options):
    return bench.json("submit", *options, "--", "true")


def test_a_two_gpu_trial_starts_once_those_already_running_have_ended(bench):
    bench.start("--simulate-gpus=2x8GiB")
    stream = bench.submit(GATED, run_cap=50, resources={"gpu_memory": "exclusive"})
    large = job(bench, "--gpus=2")
    bench.touch("go0")
    until(lambda: "reserved for true #0" in (bench.json("why", stream["id"])["reason"] or ""))
    assert "GPU 1 is held by study #1" in bench.ctl("why", large["id"]).stdout
    assert bench.json("submit", "--wait", "--gpus=0", "--", "true")["state"] == "completed"
    assert len(bench.trials(stream)) == 2
    bench.touch("go1")
    bench.ctl("wait", large["id"])


def test_small_trials_backfill_where_they_cannot_delay_the_reservation(bench):
    bench.start("--simulate-gpus=1x24GiB")
    large = bench.submit(GATED, run_cap=2, resources={"gpu_memory": "14GiB"})
    assert bench.json("why", large["id"])["reserved"]
    assert job(bench, "--gpu-memory=8GiB")["state"] == "running"


def test_a_desktop_blocks_nothing_not_even_an_exclusive_trial(bench, install_gpus):
    install_gpus(8).occupy(0, GIB, busy=40, graphics=True)
    bench.start()
    assert job(bench, "--wait", "--gpu-memory=exclusive")["state"] == "completed"


@pytest.mark.parametrize("driver", [{}, {"old": 1}], ids=["usual", "no process utilisation"])
def test_a_card_is_left_to_whoever_computes_on_it_until_they_rest(bench, install_gpus, driver):
    gpus = install_gpus(24)
    gpus.set("driver", **driver)
    gpus.occupy(0, 2 * GIB, busy=80)
    bench.start()
    study = job(bench)
    assert f"left to pid {os.getpid()} (" in study["reason"]
    assert f"user {getpass.getuser()}, 2 GiB" in study["reason"]
    gpus.occupy(0, 2 * GIB, busy=0)
    bench.ctl("wait", study["id"])


def test_busy_cards_can_be_shared_on_request(bench, install_gpus):
    install_gpus(24).occupy(0, 2 * GIB, busy=80)
    bench.start("--share-busy-gpus")
    assert job(bench, "--wait")["state"] == "completed"


def test_waiting_for_someone_elses_memory_reserves_nothing(bench, install_gpus):
    gpus = install_gpus(24, 24)
    gpus.occupy(1, 20 * GIB)
    bench.start()
    large = job(bench, "--gpus=2", "--gpu-memory=10GiB")
    assert f"GPU 1 has 3.8 GiB free, the rest held by pid {os.getpid()}" in large["reason"]
    assert job(bench, "--wait", "--gpu-memory=20GiB")["state"] == "completed"
    gpus.vacate(1)
    bench.ctl("wait", large["id"])


def test_an_oom_beside_someone_elses_memory_waits_rather_than_fails(bench, install_gpus):
    gpus = install_gpus(24)
    gpus.occupy(0, 20 * GIB)
    bench.start()
    study = bench.submit("import card; card.hold(10_000)")
    until(lambda: "having run out of memory" in (bench.status(study)["reason"] or ""))
    assert f"pid {os.getpid()}" in bench.trials(study)[0]["reason"]
    gpus.vacate(0)
    bench.ctl("wait", study["id"])


def test_a_trial_that_strays_is_accounted_there_and_flagged(bench, install_gpus):
    install_gpus(24, 24)
    bench.start()
    study = bench.submit("import card; card.hold(9216, card=1); wait_for('go')")
    assert "GPU 1, which it was not leased" in until(lambda: bench.status(study)["notes"])[0]
    assert [bench.json("gpus")[1][x] for x in ("leased", "foreign")] == [9 * GIB, 0]
    assert bench.trials(study)[0]["attempts"][0]["strayed_to"] == [1]


def test_why_names_who_holds_the_cores_and_the_ram(hpd):
    hpd.submit(GATED, name="holder", resources={"cpus": 6})
    assert (
        "needs 4 cores, with 2 free, the rest held by holder #0 (6)"
        in job(hpd, "--cpus=4")["reason"]
    )
    reason = job(hpd, "--priority=1", f"--memory={host_resources.memory()}B")["reason"]
    assert "of RAM" in reason
    assert "the rest held by holder #0" in reason


def test_a_trial_on_a_card_that_is_lost_runs_again_elsewhere(bench, install_gpus):
    gpus = install_gpus(24, 24)
    bench.start()
    study = bench.submit("import card; print(x := card.hold(1000)); wait_for('go'); assert x == 1")
    until(lambda: bench.log(study))
    gpus.set(0, error=15)
    bench.touch("go")
    bench.ctl("wait", study["id"])
    attempts = bench.trials(study)[0]["attempts"]
    assert [(x["gpus"], x["outcome"]) for x in attempts] == [
        ([0], "interrupted"),
        ([1], "completed"),
    ]


def test_a_call_that_hangs_on_one_card_costs_only_that_card(bench, install_gpus):
    gpus = install_gpus(24, 24)
    bench.start()
    gpus.set(0, hang=1)
    until(lambda: [card["healthy"] for card in bench.json("gpus")] == [False, True])
    assert bench.trials(job(bench, "--wait"))[0]["attempts"][0]["gpus"] == [1]
    gpus.set(0, hang=0)
    until(lambda: bench.json("gpus")[0]["healthy"])


def test_a_driver_upgrade_holds_new_trials_back_and_spares_running_ones(
    bench, install_gpus, tmp_path
):
    gpus = install_gpus(24, 24)
    library = tmp_path / "libnvidia-ml.so.1"
    content = Path(bench.env["LD_LIBRARY_PATH"], library.name).read_bytes()
    library.write_bytes(content)
    bench.env["LD_LIBRARY_PATH"] = str(tmp_path)
    bench.start()
    study = bench.submit(GATED)
    gpus.set("driver", init_error=18)
    (tmp_path / "new").write_bytes(content)
    (tmp_path / "new").rename(library)
    until(lambda: not bench.json("gpus")[1]["healthy"])
    assert "reboot" in job(bench)["reason"]
    bench.touch("go0")
    assert len(bench.trials(bench.json("wait", study["id"]))[0]["attempts"]) == 1


def test_in_exclusive_compute_mode_a_card_takes_one_process(bench, install_gpus):
    install_gpus(24).set(0, mode=3)
    bench.start()
    study = bench.submit(GATED, run_cap=2, resources={"gpu_memory": "1GiB"})
    assert study["counts"]["running"] == 1
    assert "exclusive compute mode" in bench.json("why", study["id"])["reason"]


@pytest.mark.parametrize(("setting", "word"), [({"mig": 1}, "MIG"), ({"mode": 2}, "Prohibited")])
def test_a_card_that_a_setting_rules_out_is_not_counted(bench, install_gpus, setting, word):
    install_gpus(24, 24).set(0, **setting)
    assert word in bench.start()
    assert word in bench.refusal("submit", "--gpus=2", "--", "true")
    assert bench.trials(job(bench, "--wait"))[0]["attempts"][0]["gpus"] == [1]


def test_unified_memory_is_one_pool_for_the_card_and_ram(bench, install_gpus):
    install_gpus(0).set(0, unified=1)
    bench.start()
    (card,) = bench.json("gpus")
    assert card["total"] == psutil.virtual_memory().total
    most = round(min(card["free"], host_resources.memory()) * 0.6)
    bench.submit(GATED, resources={"gpu_memory": f"{most}B"})
    assert "of RAM" in job(bench, "--gpus=0", f"--memory={most}B")["reason"]


@pytest.mark.parametrize(
    ("sizes", "settings", "pair"),
    [
        ((24, 12, 24, 16), {}, [0, 2]),
        ((24, 24, 24, 24), {0: {"switch": 1}, 2: {"switch": 2}}, [1, 3]),
        ((24, 24, 24, 24), {1: {"nvlink": 1}, 2: {"nvlink": 1}}, [1, 2]),
    ],
    ids=["alike", "one switch", "nvlink"],
)
def test_several_cards_are_chosen_alike_and_close(bench, install_gpus, sizes, settings, pair):
    gpus = install_gpus(*sizes)
    for index, values in settings.items():
        gpus.set(index, **values)
    bench.start()
    assert bench.trials(job(bench, "--wait", "--gpus=2"))[0]["attempts"][0]["gpus"] == pair


@pytest.mark.parametrize("gpu_memory", ["auto", "exclusive"])
def test_a_high_guess_keeps_no_trial_off_a_card_with_an_idle_notebook(
    bench, install_gpus, gpu_memory
):
    install_gpus(24).occupy(0, 3 * GIB)
    bench.start()
    trials = bench.study(
        "import card, time; card.hold(4000); time.sleep(0.8)",
        method="grid",
        parameters={"batch_size": [4, 64]},
        resources={"gpu_memory": gpu_memory},
    )
    assert [outcomes(trial) for trial in trials] == [["completed"]] * 2


def test_trials_that_wait_for_a_lost_largest_card_hold_up_no_others(bench, install_gpus):
    gpus = install_gpus(24, 12)
    bench.start()
    gpus.set(0, error=15)
    until(lambda: not bench.json("gpus")[0]["healthy"])
    needs = [15_000 + x for x in range(5)] + [2000, 2001]
    study = bench.submit(
        "import card, hpd; card.hold(hpd.params()['mib'])", method="grid", parameters={"mib": needs}
    )
    until(lambda: bench.status(study)["counts"] == {"waiting": 5, "completed": 2})
    assert all("GPU 0 is unusable" in trial["reason"] for trial in bench.trials(study)[:5])
    gpus.set(0, error=0)
    assert bench.json("wait", study["id"])["counts"] == {"completed": 7}


def test_a_strays_victim_is_not_told_that_it_cannot_fit(bench, install_gpus):
    install_gpus(24, 24)
    bench.start()
    study = bench.submit(
        """
        import os, card
        os.environ["HPD_TRIAL"] == "0" and wait_for("strayed")
        card.hold(14_000, card=0)
        open("strayed", "w").close()
        wait_for("go")
        """,
        run_cap=2,
    )
    until(lambda: "oom" in outcomes(bench.trials(study)[0]))
    bench.touch("go")
    assert bench.json("wait", study["id"])["counts"] == {"completed": 2}


def test_a_renderer_holds_its_card_though_it_is_also_a_graphics_process(bench, install_gpus):
    install_gpus(24).occupy(0, GIB, busy=99, graphics=2)
    bench.start()
    assert "computing on it" in job(bench)["reason"]


def test_a_study_that_the_pool_has_become_too_small_for_says_so(bench, install_gpus):
    gpus = install_gpus(24, 24)
    gpus.set("driver", error=18)
    bench.start()
    study = job(bench, "--gpus=3")
    gpus.set("driver", error=0)
    until(lambda: "asks for 3 GPUs, and the pool has 2" in bench.status(study)["reason"])
