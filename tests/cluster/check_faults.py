"""Whatever can break in a cluster, broken while trials run."""

import secrets
import shutil
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cluster import work
from tests.cluster.work import finish_steps, hold_one_on_each, nodes_of, outcomes, seen, submit
from tests.support.bench import ROOT, is_alive, until
from tests.support.lab import tls_variables

HASTY = "--node-timeout=9s"


def assert_spared(lab, study):
    trials, steps = finish_steps(lab, study)
    assert [outcomes(trial) for trial in trials] == [["completed"]] * 2
    assert steps == [[0, 0, 0, 0]] * 2
    assert [lab.bench.log(study, x).split()[1::2] for x in (0, 1)] == [list("1234")] * 2


@pytest.fixture
def hasty(lab):
    lab.restart(HASTY)
    yield lab
    lab.bench.run("hpd", "stop")


@pytest.mark.parametrize(
    "victim", ["start --foreground", "cluster.ray_bridge", "ray::Pipe", "agent_server"]
)
def test_trials_outlive_each_of_hpds_processes(lab, victim):
    study, _, _ = hold_one_on_each(lab)
    killed = [x for machine in lab.machines for x in machine.processes(victim)]
    assert killed
    for process in killed:
        process.kill()
    until(lambda: not any(is_alive(process.pid) for process in killed))
    lab.open("go")
    until(lambda: len(seen(lab, "ended")) == 2)
    lab.start()
    assert_spared(lab, study)
    for machine in lab.machines:
        until(lambda machine=machine: len(machine.processes("agent_server")) == 1)
        until(lambda machine=machine: len(machine.processes("ray::Pipe")) == 1)


def test_a_bridge_that_is_slow_to_come_back_costs_no_trial(hasty):
    head = hasty.machines[0]
    study, _, _ = hold_one_on_each(hasty)
    (old,) = head.processes("cluster.ray_bridge")
    old.kill()
    (new,) = until(lambda: [x for x in head.processes("cluster.ray_bridge") if x != old])
    new.suspend()
    time.sleep(9)  # the timeout, of whose passing there is to be no sign
    new.resume()
    assert_spared(hasty, study)


def test_a_short_cut_costs_nothing_though_trials_end_meanwhile(lab):
    far = lab.machines[1]
    study, number, _ = hold_one_on_each(lab)
    far.unplug()
    lab.open("go")
    until(lambda: lab.nodes()[far.name])
    assert outcomes(lab.bench.trials(study)[number]) == [None]
    far.plug_in()
    assert_spared(lab, study)


def test_what_a_late_attempt_finished_behind_a_cut_is_ignored(hasty):
    lab, far = hasty, hasty.machines[1]
    study, number, pid = hold_one_on_each(lab)
    far.unplug()
    lab.open(f"go-{number}.0")
    until(lambda: not is_alive(pid))
    until(lambda: outcomes(lab.bench.trials(study)[number])[0] == "interrupted")
    far.plug_in()
    until(lambda: len(seen(lab, "held")) == 3)
    trials, steps = finish_steps(lab, study)
    assert (nodes_of(trials[number]), steps[number]) == ([far.name] * 2, [0, 0, 1, 1])
    assert outcomes(trials[number]) == ["interrupted", "completed"]


def test_a_node_that_reboots_keeps_its_name_and_its_trial_resumes(lab):
    far = lab.machines[1]
    name = far.name
    study, number, _ = hold_one_on_each(lab)
    far.power_off()
    until(lambda: lab.nodes()[name])
    far.start_ray()
    until(lambda: len(seen(lab, "held")) == 3)
    trials, steps = finish_steps(lab, study)
    assert (nodes_of(trials[number]), steps[number]) == ([name] * 2, [0, 0, 1, 1])
    assert lab.nodes() == {"local": None, name: None}


@pytest.mark.parametrize("blow", ["its node dies", "agents are killed"])
def test_a_search_whose_script_runs_on_a_far_node_repeats_no_finished_trial(hasty, blow):
    lab, (head, far) = hasty, hasty.machines
    with head.taken():
        study = work.submit_search(lab)
        until(lambda: seen(lab, "held"))
    assert far.processes(f"hpd shim {study['id']}.job")
    until(lambda: len(seen(lab, "held")) == 4)
    if blow == "its node dies":
        far.power_off()
        until(lambda: len(seen(lab, "held")) > 4)
    else:
        for process in head.processes("agent_server") + far.processes("agent_server"):
            process.kill()
    trials = work.finish_search(lab, study)
    assert [outcomes(trial) for trial in trials[:2]] == [["completed"]] * 2
    assert "local" in nodes_of(trials[2]) + nodes_of(trials[3])


def test_stop_drains_or_ends_the_trials_of_every_node(lab):
    study, _, pid = hold_one_on_each(lab)
    assert "other nodes run on" in lab.bench.run("hpd", "stop").stdout
    lab.start()
    said = lab.bench.run("hpd", "stop", "--kill").stdout
    assert "Ended 2 trials" in said
    assert "run on" not in said
    assert not is_alive(pid)
    for machine in lab.machines:
        until(lambda x=machine: not x.processes("agent_server") + x.processes("train.py"))
    lab.start()
    until(lambda: len(seen(lab, "held")) == 4)
    draining = lab.bench.spawn("hpd", "stop", "--drain")
    assert "2 trials" in draining.stderr.readline()
    lab.open("go")
    draining.communicate()
    assert (draining.returncode, len(seen(lab, "ended"))) == (0, 2)
    assert "other nodes run on" in lab.bench.run("hpd", "stop", "--drain").stdout
    lab.start()
    assert finish_steps(lab, study)[1] == [[0, 0, 1, 1]] * 2


def test_trials_run_on_while_the_daemon_leaves_ray_and_comes_back(lab):
    study, number, _ = hold_one_on_each(lab)
    lab.bench.run("hpd", "stop")
    lab.bench.start()
    lab.open(f"go-{1 - number}.0")
    until(lambda: lab.bench.trials(study)[1 - number]["state"] == "completed")
    second = submit(lab, work.STEPS, 1)
    until(lambda: len(seen(lab, "held")) == 3)
    lab.restart("--ray=auto")
    assert_spared(lab, study)
    assert outcomes(finish_steps(lab, second, 1)[0][0]) == ["completed"]
    lab.bench.run("hpd", "stop")


@pytest.mark.parametrize("slip", ["port", "token", "no token"])
def test_a_wrong_address_or_token_is_told_at_once(lab, slip):
    lab.bench.run("hpd", "stop")
    address = lab.address.replace("6379", "6380") if slip == "port" else lab.address
    tokens = {"token": secrets.token_hex(32), "no token": ""}
    env = {"RAY_AUTH_TOKEN": tokens[slip]} if slip in tokens else {}
    said = lab.bench.run("hpd", "start", f"--ray={address}", env=env, status=2).stderr
    print(said)
    assert address in said
    assert ("refused" if slip == "port" else "token") in said
    assert not lab.bench.titled("hpd")


def test_nodes_join_and_leave_and_one_with_another_daemons_home_is_told_so(build_lab):
    with build_lab() as lab:
        lab.add(24)
        lab.start(HASTY)
        study = submit(lab, work.STEPS, 3)
        until(lambda: seen(lab, "held"))
        (lab.folder / "machine-1/home/studies/1").mkdir(parents=True)
        second, third = lab.add(24), lab.add(24)
        until(lambda: len(seen(lab, "held")) == 2)
        until(lambda: "belongs to another daemon" in (lab.nodes().get(second.name) or ""))
        assert [x.name for x in second.home.rglob("*")] == ["studies", "1"]
        shutil.rmtree(second.home / "studies")
        until(lambda: len(seen(lab, "held")) == 3)
        assert len({second.name, third.name, "local"}) == 3
        until(lambda: lab.bench.trials(study)[1]["step"] == 2)
        third.power_off()
        trials, steps = finish_steps(lab, study, 3)
        assert (nodes_of(trials[1])[0], steps[1]) == (third.name, [0, 0, 1, 1])
        assert nodes_of(trials[2]) == [second.name]


def test_trials_wait_for_the_only_card_that_holds_them_through_its_reboot_and_the_daemons(
    build_lab,
):
    with build_lab() as lab:
        lab.add(8)
        big = lab.add(24)
        lab.start(HASTY)
        study = submit(lab, work.STEPS.replace("hold(1000)", "hold(12000)"), resources={})
        until(lambda: seen(lab, "held"))

        def why():
            return lab.bench.ctl("why", study["id"]).stdout

        big.power_off()
        until(lambda: f"its node {big.name} does not answer" in why())
        assert f"{big.name} was out of reach" in lab.bench.run("hpd", "stop", "--kill").stdout
        assert f"node {big.name}: has not joined" in lab.start(HASTY)
        until(lambda: lab.bench.status(study)["counts"] == {"waiting": 2})
        assert big.name in why()
        later = submit(lab, "print('loss=1')", 1, resources={"gpu_memory": "20GiB"})
        big.start_ray()
        trials, _ = finish_steps(lab, study)
        trials += work.finish(lab, later, 1)
        assert [nodes_of(trial)[-1] for trial in trials] == [big.name] * 3


def test_a_node_whose_disk_cannot_hold_a_checkpoint_costs_no_trial(build_lab):
    with build_lab() as lab:
        head, far = lab.add(24), lab.add(24)
        small = ["mount", "-t", "tmpfs", "-o", "size=40m,mode=700", "none", lab.bench.home]
        subprocess.run([*far.prefix, *small], check=True)
        lab.start("--min-free-disk=1MiB")
        heavy = '(folder / "w").write_bytes(bytes(2**26)); (folder / "done").write'
        with far.taken():
            study = submit(lab, work.STEPS.replace('(folder / "done").write', heavy), 1)
            until(lambda: seen(lab, "held"))
            lab.bench.ctl("pause", study["id"])
            lab.open("go")
            until(lambda: lab.bench.status(study)["state"] == "paused")
        with head.taken():
            lab.bench.ctl("resume", study["id"])
            until(lambda: "lacks the disk space" in lab.bench.ctl("why", study["id"]).stdout)
        (trial,), _ = finish_steps(lab, study, 1)
        assert nodes_of(trial) == ["local", far.name, "local"]


def test_a_node_that_ray_has_declared_dead_joins_again_under_its_name(build_lab):
    with build_lab(is_ray_patient=False) as lab:
        lab.add(24)
        far = lab.add(24)
        lab.start("--node-timeout=10m")
        name = far.name
        study, _, pid = hold_one_on_each(lab)
        far.unplug()
        began, log = time.monotonic(), lab.island.home / "ray/session_latest/logs/gcs_server.out"
        until(lambda: "health check failed" in log.read_text(), 200)
        print(f"Ray gave up after {time.monotonic() - began:.0f} s")
        far.plug_in()
        until(lambda: not far.processes("raylet/raylet"), 200)
        assert is_alive(pid)
        far.start_ray()
        assert_spared(lab, study)
        assert lab.nodes() == {"local": None, name: None}


def test_trials_outlive_a_restart_of_all_of_ray(build_lab):
    with build_lab(is_ray_patient=False) as lab:
        head, far = lab.add(24), lab.add(24)
        lab.start("--node-timeout=20s")
        study, _, _ = hold_one_on_each(lab)
        (bridge,) = head.processes("cluster.ray_bridge")
        for machine in (head, far):
            for process in machine.processes(str(Path(find_spec("ray").origin).parent)):
                process.kill()
        until(lambda: not is_alive(bridge.pid) and all(lab.nodes().values()), 120)
        (lab.island.home / "ray/ray_current_cluster").unlink()  # as `ray stop` does
        head.start_ray()
        far.start_ray()
        assert_spared(lab, study)
        assert lab.nodes() == {"local": None, far.name: None}


def test_a_node_without_hpd_says_so(build_lab):
    with build_lab() as lab:
        lab.add(24)
        far = lab.add(24)
        far.mount(lab.folder / "nothing", ROOT / "hpd")
        assert "lacks hpd" in lab.start()
        trials = work.finish(lab, submit(lab, "print('loss=1')"), 2)
        assert [nodes_of(trial) for trial in trials] == [["local"]] * 2


def test_ray_stop_spares_a_nodes_trials(build_lab):
    probe = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "true"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("`ray stop` ends processes by name, so it needs a PID namespace")
    with build_lab() as lab:
        lab.add(24)
        far = lab.add(24, own_pids=True)
        lab.start("--node-timeout=10m")
        study, _, _ = hold_one_on_each(lab)
        far.stop_ray()
        assert not far.processes("raylet/raylet")
        until(lambda: lab.nodes()[far.name])
        assert far.processes("train.py")
        far.start_ray()
        assert_spared(lab, study)


def test_without_tls_a_cluster_is_refused_until_its_network_is_trusted(build_lab):
    with build_lab(has_tls=False) as lab:
        lab.add(24)
        lab.add(24)
        for address in (lab.address, "127.0.0.1:6379", "auto"):
            refused = lab.bench.run("hpd", "start", "--ray", address, status=2)
            assert "not encrypted" in refused.stderr
        lab.bench.run("hpd", "start", "--ray", lab.address, status=2, env=tls_variables(lab.folder))
        lab.start("--trust-network")
        lab.wait_for_nodes(2)
        assert work.TOKEN.encode() in work.traffic_of_a_far_trial(lab)
