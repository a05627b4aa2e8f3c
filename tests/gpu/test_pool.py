"""The pool, read through nvidia-ml-py from a stand-in library."""

import ctypes.util
import json

import pytest

from tests.support.bench import is_alive, until
from tests.support.gpus import GIB, MIB, uuid

WHICH = "import card, json; print(json.dumps(card.visible()))"
ALONE = {"gpu_memory": "exclusive"}


def test_cards_and_other_peoples_memory_are_shown(bench, install_gpus):
    gpus = install_gpus(24, 12)
    gpus.occupy(1, GIB, graphics=True)
    assert "GPU 1: Stand-in 12G, 12 GiB" in bench.start()
    first, second = bench.json("gpus")
    expected = {
        "node": "local",
        "index": 1,
        "uuid": uuid(1),
        "name": "Stand-in 12G",
        "healthy": True,
    }
    expected |= {"total": 12 * GIB, "leased": 0, "foreign": GIB, "free": 11 * GIB - 256 * MIB}
    assert second | expected == second
    assert (first["foreign"], first["simulated"]) == (0, False)


def test_an_old_driver_without_the_newer_memory_call_works(bench, install_gpus):
    install_gpus(24).set("driver", old=True)
    bench.start()
    assert bench.json("gpus")[0]["free"] == 24 * GIB - 256 * MIB


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has a driver")
def test_with_no_driver_hpd_says_so_and_runs_on_cpus(bench):
    assert "no NVIDIA driver was found, so trials run on CPUs" in bench.run("hpd", "start").stdout
    assert bench.study("pass")[0]["attempts"][0]["gpus"] == []


def test_while_nvml_fails_studies_wait_rather_than_use_the_cpu(bench, install_gpus):
    gpus = install_gpus(24)
    gpus.set("driver", error=18)
    assert "reboot" in bench.start()
    study = bench.submit(WHICH)
    assert study["state"] == "waiting"
    assert "version mismatch" in study["reason"]
    bench.ctl("submit", "--wait", "--gpus=0", "--", "true")
    gpus.set("driver", error=0)
    bench.ctl("wait", study["id"])
    assert bench.log(study) == "[0]\n"


@pytest.mark.parametrize("buses", [(1, 2, 3), (3, 1, 2)], ids=["in bus order", "out of it"])
def test_a_trial_gets_the_card_that_it_was_leased(bench, install_gpus, buses):
    """Left to itself, CUDA would count the largest card first."""
    gpus = install_gpus(8, 32, 16)
    for index, bus in enumerate(buses):
        gpus.set(index, bus=bus)
    bench.start()
    env = {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}
    study = bench.submit(WHICH, wait=True, run_cap=3, resources=ALONE, env=env)
    leased = [trial["attempts"][0]["gpus"] for trial in bench.trials(study)]
    assert [json.loads(bench.log(study, number)) for number in range(3)] == leased
    assert sorted(leased) == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("options", "env", "indices"),
    [
        (["--gpus", "0, 2"], {"CUDA_VISIBLE_DEVICES": "1"}, [0, 2]),
        (["--gpus", uuid(1)], {}, [1]),
        ([], {"CUDA_VISIBLE_DEVICES": "2,7,1"}, [2]),
        ([], {"CUDA_VISIBLE_DEVICES": ""}, []),
    ],
)
def test_only_the_chosen_cards_are_managed(bench, install_gpus, options, env, indices):
    install_gpus(8, 8, 8)
    bench.start(*options, env=env)
    assert [card["index"] for card in bench.json("gpus")] == indices


@pytest.mark.parametrize(
    ("option", "remedy"), [("--gpus=5", uuid(0)), ("--simulate-gpus=4x", "4x24GiB")]
)
def test_a_bad_pool_is_refused(bench, install_gpus, option, remedy):
    install_gpus(8)
    assert remedy in bench.run("hpd", "start", option, status=2).stderr
    assert bench.processes() == []


def test_simulated_cards_are_labelled_and_leased(bench):
    assert bench.start("--simulate-gpus=2x24GiB,1x12GB").count("Simulated GPU") == 3
    study = bench.submit("wait_for('go')", run_cap=5, resources=ALONE)
    assert study["counts"]["running"] == 3
    assert all(x["simulated"] and x["leased"] and not x["free"] for x in bench.json("gpus"))
    waiting = bench.json("submit", "--", "true")
    assert "GPU 0 is held by study #" in waiting["reason"]
    assert "4 GPUs, and the pool has 3" in bench.refusal("submit", "--gpus=4", "--", "true")
    assert "offers is 24 GiB" in bench.refusal("submit", "--gpu-memory=25GiB", "--", "true")
    bench.touch("go")
    assert bench.json("wait", study["id"])["counts"] == {"completed": 5}


def test_trials_that_leak_do_not_run_the_next_out_of_memory(bench, install_gpus):
    """Each leaves a child behind that holds most of the card."""
    install_gpus(8)
    bench.start()
    trials = bench.study(
        """
        import os, time, card
        done, say = os.pipe()
        if os.fork() == 0:
            os.setsid()
            card.hold(6000)
            os.write(say, str(os.getpid()).encode())
            time.sleep(600)
        os.close(say)
        print("child =", int(os.read(done, 99)))
        """,
        run_cap=3,
        metric={"name": "child", "goal": "minimize"},
        resources=ALONE,
    )
    assert [(trial["state"], len(trial["attempts"])) for trial in trials] == [("completed", 1)] * 3
    assert not any(is_alive(trial["value"]) for trial in trials)


def test_a_card_is_leased_again_only_once_its_memory_is_seen_to_be_free(bench, install_gpus):
    gpus = install_gpus(8)
    bench.start()
    study = bench.submit("wait_for('go')", run_cap=2, resources=ALONE)
    gpus.set(0, leaked=3 * GIB)
    bench.touch("go")
    until(lambda: bench.json("gpus")[0]["foreign"] == 3 * GIB)
    status = bench.status(study)
    assert (status["state"], status["counts"]["completed"]) == ("waiting", 1)
    assert "not yet freed" in status["reason"]
    gpus.set(0, leaked=0)
    assert bench.json("wait", study["id"])["counts"] == {"completed": 2}


def test_a_lost_card_is_marked_and_the_others_keep_working(bench, install_gpus):
    gpus = install_gpus(8, 8)
    bench.start()
    gpus.set(0, error=15)
    until(lambda: [card["healthy"] for card in bench.json("gpus")] == [False, True])
    assert bench.log(bench.submit(WHICH, wait=True)) == "[1]\n"


def test_the_daemon_keeps_answering_while_nvml_hangs(bench, install_gpus):
    gpus = install_gpus(8)
    bench.start()
    gpus.set("driver", hang=True)
    assert "does not answer" in until(lambda: bench.json("gpus")[0]["fault"])
    study = bench.submit(WHICH)
    assert study["state"] == "waiting"
    gpus.set("driver", hang=False)
    bench.ctl("wait", study["id"])
