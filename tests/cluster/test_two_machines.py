"""A real Ray cluster of two machines: its features once over, and the three great faults."""

import socket
from pathlib import Path

import psutil
import pytest

from tests.cluster import work
from tests.cluster.work import finish, finish_steps, nodes_of, outcomes, seen, submit
from tests.script_searches import test_trainer
from tests.support.bench import is_alive, until

OPTIONS = ["--node-timeout=9s"]

PACKED = """
import hpd
card.hold(4000)
if hpd.params()["x"] == 3:
    gate("grow")
    card.hold(13000)
print("began", os.nice(0))
tell("held")
gate("go")
open(os.environ["HPD_TRIAL_DIR"] + "/model", "w").write("weights")
print("loss=1")
"""


def test_trials_are_packed_warm_and_followed_on_a_far_node_and_run_again_after_an_oom(lab):
    head, far = lab.machines
    with head.taken():
        study = submit(lab, PACKED, 5, resources={"gpu_memory": "5GiB"})
        until(lambda: len(seen(lab, "held")) == 3)
        lab.open("grow")
        until(lambda: outcomes(lab.bench.trials(study)[3])[0] == "oom")
        follower = lab.bench.spawn("hpctl", "logs", "-f", study["id"], 0)
        assert follower.stdout.readline() == f"began {psutil.Process().nice()}\n"
        why = lab.bench.ctl("why", study["id"]).stdout
        assert far.name in why
        assert "local" in why
        trials = finish(lab, study, 5)
    assert follower.communicate()[0] == "loss=1\n"
    assert outcomes(trials[3]) == ["oom", "completed"]
    for trial in trials:
        assert (nodes_of(trial)[-1], trial["attempts"][-1]["start"]) == (far.name, "warm")
        assert Path(trial["dir"], "model").read_text() == "weights"
    until(lambda: not (far.home / "studies" / str(study["id"])).exists())


def test_names_are_unique_on_one_host_and_hpd_itself_opens_no_port(lab):
    assert sorted(lab.nodes()) == sorted(["local", socket.gethostname().partition(".")[0]])
    study, _, _ = work.hold_one_on_each(lab)
    for machine in lab.machines:
        ours = machine.processes("hpd.cluster.agent_server") + machine.processes("train.py")
        ours += machine.processes("hpd shim") + machine.processes("start --foreground")
        assert len(ours) >= 3
        tables = [Path(f"/proc/{ours[0].pid}/net/{x}") for x in ("tcp", "tcp6", "udp", "udp6")]
        rows = [row for x in tables if x.exists() for row in x.read_text().splitlines()[1:]]
        on_the_network = {f"socket:[{row.split()[9]}]" for row in rows}
        assert on_the_network  # Ray's
        for process in ours:
            held = {fd.resolve().name for fd in Path(f"/proc/{process.pid}/fd").iterdir()}
            assert not held & on_the_network
    finish_steps(lab, study)


def test_under_tls_no_variable_can_be_read_on_the_wire(lab):
    traffic = work.traffic_of_a_far_trial(lab)
    assert len(traffic) > 10_000
    assert work.TOKEN.encode() not in traffic
    assert lab.bench.env["RAY_AUTH_TOKEN"].encode() not in traffic
    lab.bench.run("hpd", "stop")
    refused = lab.bench.run("hpd", "start", "--ray", lab.address, status=2, env={"RAY_USE_TLS": ""})
    assert "--trust-network" in refused.stderr


def test_a_model_that_a_far_trial_saves_in_its_working_directory_comes_home(lab):
    script = (
        "import hpd; x = str(hpd.params()['x']); open('best.pt', 'w').write(x); print('loss=1')"
    )
    with lab.machines[0].taken():
        trials = finish(lab, submit(lab, script), 2)
    assert [Path(x["dir"], "files/best.pt").read_text() for x in trials] == ["0", "1"]


def test_a_trial_that_moves_to_another_node_reads_its_own_model_there(lab):
    script = """
import hpd
x = hpd.params()["x"]
if not hpd.last_checkpoint():
    open("own.pt", "w").write(str(x))
    tell("saved")
    gate("pause")
    with hpd.checkpoint(1):
        pass
    hpd.report(step=1, loss=9)
hpd.report(step=2, loss=int(open("own.pt").read()))
"""
    head, far = lab.machines
    with head.taken():
        study = submit(lab, script, max_concurrent=1)
        until(lambda: seen(lab, "saved"))
        lab.bench.ctl("pause", study["id"])
        lab.open("pause")
        until(lambda: lab.bench.status(study)["state"] == "paused")
    with far.taken():
        lab.bench.ctl("resume", study["id"])
        trials = finish(lab, study, 2)
    assert nodes_of(trials[0]) == [far.name, "local"]
    assert [trial["value"] for trial in trials] == [0, 1]


def test_no_result_counts_from_a_node_whose_data_differs(lab):
    head, far = lab.machines
    for machine, text in [(head, "1"), (far, "0")]:
        (machine.work / "rows.csv").write_text(text)
    with head.taken():
        study = submit(lab, "print('loss=' + open('rows.csv').read())")
        until(lambda: "rows.csv than the daemon's" in lab.bench.ctl("why", study["id"]).stdout)
    trials = finish(lab, study, 2)
    assert [trial["value"] for trial in trials] == [1, 1]
    assert outcomes(trials[0]) == ["interrupted", "completed"]


def test_an_ask_that_no_single_node_can_meet_is_refused(lab):
    assert "node" in lab.bench.refusal("submit", "--gpus=2", "--", "true")


def test_clones_cross_between_nodes_that_share_no_disk(lab):
    work.run_population(lab)


@pytest.mark.long
def test_a_restart_of_the_daemon_spares_a_scripts_own_search_on_both_nodes(lab):
    study = work.submit_search(lab)
    until(lambda: len(seen(lab, "held")) == 4)
    lab.bench.kill_daemon()
    lab.open("go")
    lab.start(*OPTIONS)
    trials = work.finish_search(lab, study)
    assert [outcomes(trial) for trial in trials] == [["completed"]] * 6
    assert nodes_of(trials[2]) != nodes_of(trials[3])


def test_after_a_long_cut_the_late_attempt_is_ended_and_its_results_ignored(lab):
    far = lab.machines[1]
    study, number, pid = work.hold_one_on_each(lab)
    far.unplug()
    until(lambda: outcomes(lab.bench.trials(study)[number])[0] == "interrupted")
    assert is_alive(pid)
    far.plug_in()
    until(lambda: not is_alive(pid))
    trials, steps = finish_steps(lab, study)
    assert outcomes(trials[number]) == ["interrupted", "completed"]
    assert (steps[number], steps[1 - number]) == ([0, 0, 1, 1], [0, 0, 0, 0])


def test_the_trials_of_a_dead_node_resume_elsewhere(lab):
    far = lab.machines[1]
    study, number, _ = work.hold_one_on_each(lab, 3)
    far.power_off()
    trials, steps = finish_steps(lab, study, 3)
    assert nodes_of(trials[number]) == [far.name, "local"]
    assert steps[number] == [0, 0, 1, 1]
    assert lab.nodes()[far.name]


def run_search(lab, above, at_once):
    """Gives a mark for each run of the set-up, what `why` said, and the trials' nodes."""
    script = f"{work.PRELUDE}\n{above}\nplace = os.urandom(8).hex()\n"
    script += work.SEARCH.replace('tell("held", trial.number)', 'tell("held", place)')
    lab.bench.write("search.py", script)
    study = lab.bench.json("submit", "--gpu-memory=exclusive", "--", "python", "search.py")
    until(lambda: len(seen(lab, "held")) == 2 + at_once)
    why = lab.bench.ctl("why", study["id"]).stdout
    nodes = {node for trial in work.finish_search(lab, study) for node in nodes_of(trial)}
    return {place for _, _, place in seen(lab, "held")}, why, nodes


def test_each_node_runs_a_searchs_set_up_once(lab):
    places, _, nodes = run_search(lab, "os.makedirs('out', exist_ok=True)", at_once=2)
    assert len(places) == len(nodes) == 2


def test_a_search_whose_set_up_writes_stays_on_its_node_and_says_why(lab):
    places, why, nodes = run_search(lab, "open('header', 'w').write('x')", at_once=1)
    assert len(places) == len(nodes) == 1
    assert "cannot run the script up to its search, as it writes header there" in why


FILES = """
import optuna
def objective(trial):
    tell("held")
    gate("go")
    for name in (f"{trial.number}.json", "last.pt"):
        open(name, "w").write(str(trial.number))
    with open("rows", "a") as file:
        file.write("number\\n" * (file.tell() == 0) + f"{trial.number}\\n")
    return 1

read = lambda study, trial: print("heard", open("last.pt").read() == str(trial.number))
optuna.create_study().optimize(objective, n_trials=2, callbacks=[read])
print(*(open(name).read() for name in ("0.json", "1.json", "last.pt")), *sorted(open("rows")))
"""


def search_on_both(lab, script, place):
    """The script runs at that place, in a folder of that name. Gives its log."""
    enter = f"os.makedirs('{place}', exist_ok=True); os.chdir('{place}')"
    lab.bench.write("search.py", f"{work.PRELUDE}\n{enter}\n{script}")
    with lab.machines[place == "head"].taken():
        study = lab.bench.json("submit", "--gpu-memory=exclusive", "--", "python", "search.py")
        until(lambda: seen(lab, "held"))
    until(lambda: len(seen(lab, "held")) == 2)
    assert len({nodes_of(trial)[0] for trial in finish(lab, study, 2)}) == 2
    return lab.bench.log(study)


@pytest.mark.parametrize("place", ["far", "head"])
def test_a_script_finds_the_files_of_its_trials_on_other_nodes(lab, place):
    log = search_on_both(lab, FILES, place)
    assert log.count("heard True") == 2
    assert log.split()[-6:] == ["0", "1", "1", "0", "1", "number"]


@pytest.mark.long
@pytest.mark.parametrize("place", ["far", "head"])
def test_a_trainer_finds_the_runs_of_its_trials_on_other_nodes(lab, place):
    text = """
    def model_init(trial):
        if trial:
            note("held")
            gate("go")
        return Model()

    make(model_init=model_init).hyperparameter_search(space, n_trials=2, backend="optuna")
    print([os.path.exists(f"out/run-{n}/checkpoint-6/model.safetensors") for n in range(2)])
    """
    script = "note = tell" + test_trainer.script(text)
    assert search_on_both(lab, script, place).endswith("[True, True]\n")
