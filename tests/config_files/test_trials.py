"""Whichever way a script finds its config file, it gets its trial's copy, or the study stops."""

import json
from pathlib import Path

import pytest

GRID = {"metric": "loss", "method": "grid", "parameters": {"optim.lr": [1e-5, 0.5]}}
FILE = "# settings\noptim:\n  lr: 9.0\n  eps: 1e-8\noutput_dir: out\n"
READER = """
import os, shutil, sys, yaml
path = sys.argv[-1].rpartition("=")[2] if sys.argv[1:] else os.path.dirname(__file__) + "/c.yaml"
config = yaml.safe_load(open(path))
os.makedirs(config["output_dir"], exist_ok=True)
shutil.copy(path, config["output_dir"] + "/used.yaml")
print("loss:", yaml.safe_load(open(config["output_dir"] + "/used.yaml"))["optim"]["lr"] * 2)
"""


def values(trials):
    return [trial["value"] for trial in trials]


@pytest.mark.parametrize(
    "command",
    ["python train.py ${config}", "python train.py --config=./c.yaml", "sh run.sh", "sh own.sh"],
)
def test_each_trial_reads_its_own_copy(hpd, command):
    file = hpd.write("c.yaml", FILE)
    hpd.write("run.sh", "cd / && python $OLDPWD/train.py")
    hpd.write("own.sh", """awk '/lr:/ {print "loss:", $2 * 2}' "$HPD_CONFIG" """)
    trials = hpd.study(READER, command=command, config="c.yaml", **GRID)
    assert values(trials) == [2e-5, 1]
    assert Path(trials[1]["dir"], "hpd-c.yaml").read_text() == FILE.replace("9.0", "0.5")
    assert file.read_text() == FILE


AWK = ["awk", '/lr:/ {print "loss:", $2}', "c.yaml"]


@pytest.mark.parametrize("command", [AWK, "python train.py"])
@pytest.mark.parametrize("rates", [[0.25, 0.5], [0.25]])
def test_a_program_that_is_not_python_gets_the_copy_where_the_file_is_named(hpd, command, rates):
    hpd.write("c.yaml", FILE)
    script = f"import subprocess; open('c.yaml').close(); subprocess.run({AWK})"
    study = GRID | {"command": command, "parameters": {"optim.lr": rates}}
    assert values(hpd.study(script, config="c.yaml", **study)) == rates


def test_a_program_that_is_not_python_takes_turns_at_an_output_that_the_file_names(hpd):
    hpd.write("c.yaml", "optim:\n  lr: 9\noutput: weights\n")
    program = '/lr:/ {lr = $2} /output:/ {print lr > $2; print "loss:", lr}'
    trials = hpd.study(command=["awk", program, "c.yaml"], config="c.yaml", **GRID)
    for trial in trials:
        assert float(Path(trial["dir"], "files/weights").read_text()) == trial["params"]["optim.lr"]


@pytest.mark.parametrize(
    "command", ["python train.py other.yaml", "sh run.sh", "sh run.sh ${config}"]
)
def test_a_study_whose_trials_never_read_their_copy_stops(hpd, command):
    hpd.write("c.yaml", FILE)
    hpd.write("other.yaml", FILE)
    hpd.write("run.sh", """awk '/lr:/ {print "loss:", $2}' c.yaml""")
    keys = {"command": command, "config": "c.yaml", "max_concurrent": 1, **GRID}
    study = hpd.submit(READER, wait=True, status=1, **keys)
    assert "never read its copy of c.yaml" in json.dumps(study)
    assert values(hpd.trials(study)) == [None]


@pytest.mark.parametrize("word", ["c.yaml", "${config}"])
def test_a_wrappers_fixed_option_that_overrules_the_file_stops_the_study(hpd, word):
    hpd.write("c.yaml", FILE)
    hpd.write("run.sh", 'python train.py --optim.lr "${LR:-3e-4}" "$1"')
    keys = {"command": f"sh run.sh {word}", "config": "c.yaml", **GRID}
    study = hpd.submit(READER, wait=True, status=1, **keys)
    assert "optim.lr has no effect: a wrapper passes it as 3e-4" in study["reason"]


@pytest.mark.parametrize(
    "wrapper",
    [
        'python train.py "$1"\npython train.py --optim.lr 3e-4 "$1"',
        """python train.py --optim.lr=$(awk '/lr:/ {print $2 * 3}' "$1") "$1" """,
    ],
)
def test_a_wrappers_option_is_no_fault_if_the_value_may_have_come_through(hpd, wrapper):
    hpd.write("c.yaml", FILE)
    hpd.write("run.sh", wrapper)
    assert values(hpd.study(READER, command="sh run.sh c.yaml", config="c.yaml", **GRID)) == [
        2e-5,
        1,
    ]


ROUTES = {
    "open": "pathlib.Path('pk/c.yaml').read_text()",
    "descriptor": "os.read(fd := os.open('pk/c.yaml', os.O_RDONLY), 999); os.close(fd)",
    "package data": "pkgutil.get_data('installed', '../pk/c.yaml')",
}


@pytest.mark.parametrize("route", ROUTES)
def test_an_installed_module_that_reads_the_file_is_imported_by_each_trial(hpd, route):
    hpd.write("pk/c.yaml", FILE)
    library = f"import os, pathlib, pkgutil\nTEXT = {ROUTES[route]}"
    hpd.write("site-packages/installed.py", library)
    hpd.env["PYTHONPATH"] = str(hpd.work / "site-packages")
    script = "import installed, yaml; print('loss:', yaml.safe_load(installed.TEXT)['optim']['lr'])"
    study = hpd.submit(script, wait=True, config="pk/c.yaml", **GRID)
    assert values(hpd.trials(study)) == [1e-5, 0.5]
    assert "an import reads c.yaml" in str(study["notes"])


def test_package_data_is_the_copy_in_a_warm_trial(hpd):
    hpd.write("pk/c.yaml", FILE)
    hpd.write("pk/__init__.py", "")
    script = """
    import pkgutil, yaml
    print("loss:", yaml.safe_load(pkgutil.get_data("pk", "c.yaml"))["optim"]["lr"])
    """
    trials = hpd.study(script, config="pk/c.yaml", **GRID)
    assert values(trials) == [1e-5, 0.5]
    assert trials[0]["attempts"][0]["start"] == "warm"


@pytest.mark.parametrize(
    ("words", "merge", "is_overruled"),
    [
        ("", "", True),
        ("--lr ${optim.lr}", "", False),
        ("", "vars(args).update(config)", False),
        ("", "parser.set_defaults(**config); args = parser.parse_args()", False),
    ],
)
def test_a_note_names_a_default_that_may_overrule_the_file(hpd, words, merge, is_overruled):
    hpd.write("c.yaml", FILE)
    script = f"""
    import argparse, yaml
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--eps", type=float, default=0.1)
    args, config = parser.parse_args(), yaml.safe_load(open("c.yaml"))["optim"]
    {merge}
    print("loss:", (config | vars(args))["lr"])
    """
    command = f"python train.py {words}"
    study = hpd.submit(script, wait=True, command=command, config="c.yaml", **GRID)
    assert (values(hpd.trials(study)) != [1e-5, 0.5]) == is_overruled
    assert ["add `--lr ${optim.lr}`" in x for x in study["notes"]] == [True] * is_overruled


def test_a_link_to_the_file_leads_to_the_copy(hpd):
    (hpd.work / "c.yaml").symlink_to(hpd.write("conf/first.yaml", FILE))
    assert values(hpd.study(READER, config="conf/first.yaml", **GRID)) == [2e-5, 1]


def test_a_crash_before_the_file_is_read_is_shown_as_itself(hpd):
    hpd.write("c.yaml", FILE)
    study = hpd.submit("import absent", wait=True, status=1, config="c.yaml", **GRID)
    assert "No module named 'absent'" in json.dumps(hpd.trials(study))
    assert "never read" not in json.dumps(study)


@pytest.mark.parametrize("word", ["${config}", "conf/exp/c.yaml"])
def test_paths_from_the_files_own_folder_still_lead_there(hpd, word):
    hpd.write("conf/exp/c.yaml", FILE + "_base_: ../base.yaml\n")
    hpd.write("conf/base.yaml", "factor: 4")
    script = """
    import pathlib, sys, yaml
    path = pathlib.Path(sys.argv[1]).resolve()
    config = yaml.safe_load(path.read_text())
    base = yaml.safe_load((path.parent / config["_base_"]).read_text())
    print("loss:", config["optim"]["lr"] * base["factor"])
    """
    trials = hpd.study(script, command=f"python train.py {word}", config="conf/exp/c.yaml", **GRID)
    assert values(trials) == [4e-5, 2]


def test_the_file_is_frozen_until_a_retry(hpd):
    file = hpd.write(".c.toml", "factor = 1\n[optim]\nlr = 9.0")
    script = """
    import os, tomllib
    wait_for(".go")
    config = tomllib.load(open(".c.toml", "rb"))
    assert config["factor"] != 1 or config["optim"]["lr"] < 0.1
    print("loss:", config["optim"]["lr"] * config["factor"])
    """
    study = hpd.submit(script, config=".c.toml", max_concurrent=1, **GRID)
    file.write_text("factor = 2\n[optim]\nlr = 9.0")
    hpd.touch(".go")
    hpd.json("wait", study["id"], status=None)
    assert values(hpd.trials(study)) == [1e-5, None]
    assert hpd.json("best", study["id"])["edited_since"] == [str(file)]
    hpd.ctl("retry", study["id"])
    hpd.json("wait", study["id"])
    assert values(hpd.trials(study)) == [1e-5, 1]


def test_a_script_may_treat_the_trials_folder_as_its_own_and_can_be_rerun(hpd):
    hpd.write("config.json", '{"optim": {"lr": 9}}')
    script = """
    import json, os, shutil, sys
    _, path, out = sys.argv
    config = json.load(open(path))
    assert "HPD_CHANNEL" not in os.environ or not os.listdir(out)
    shutil.copy(path, out)
    shutil.rmtree(out)
    print("loss:", config["optim"]["lr"])
    """
    command = "python train.py config.json ${trial_dir}"
    study = hpd.submit(script, wait=True, command=command, config="config.json", **GRID)
    best = hpd.json("best", study["id"])
    assert best["command"][2] == f"{best['dir']}/hpd-config.json"
    assert hpd.run("sh", "-c", best["rerun"]).stdout == "loss: 1e-05\n"


def test_a_script_that_saves_its_settings_over_the_file_reads_back_its_own(hpd):
    file = hpd.write("c.yaml", FILE)
    script = """
    import yaml
    config = yaml.safe_load(open("c.yaml"))
    with open("c.yaml", "w") as file:
        yaml.safe_dump({"twice": config["optim"]["lr"] * 2}, file)
    print("loss:", yaml.safe_load(open("c.yaml"))["twice"])
    """
    assert values(hpd.study(script, config="c.yaml", max_concurrent=1, **GRID)) == [2e-5, 1]
    assert file.read_text() == FILE


def test_every_rank_and_every_clone_reads_its_trials_values(hpd):
    hpd.write("c.yaml", FILE)
    script = """
    import hpd, os, sys, yaml
    rate = yaml.safe_load(open(sys.argv[1]))["optim"]["lr"]
    assert rate == hpd.params()["optim.lr"]
    if os.environ["RANK"] == "0":
        last = hpd.last_checkpoint()
        for step in range(int((last / "step").read_text()) + 1 if last else 1, 3):
            hpd.report(step=step, loss=rate)
            with hpd.checkpoint(step) as folder:
                (folder / "step").write_text(str(step))
    """
    trials = hpd.study(
        script,
        command="python train.py c.yaml",
        config="c.yaml",
        metric="loss",
        parameters={"optim.lr": {"min": 0.1, "max": 0.9}},
        pbt={"population": 2, "interval": 1, "quantile": 0.5},
        resources={"ranks": 2},
    )
    assert any(trial["parent"] for trial in trials)
    assert all(trial["state"] != "failed" for trial in trials)


def test_a_dry_run_shows_where_the_copy_goes(bench):
    bench.write("c.yaml", FILE)
    bench.write("train.py", READER)
    study = {"command": "python train.py c.yaml", "config": "c.yaml", **GRID}
    code = f"import hpctl; print(*hpctl.dry_run({study}).samples[0].command)"
    assert bench.run("python", "-c", code).stdout == "python train.py TRIAL_DIR/hpd-c.yaml\n"
