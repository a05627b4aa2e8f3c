"""`hpctl export`, and how it and `hpctl report` treat the file that they are given."""

import csv
import io
import json
import math
import os
import resource
import shlex
import sys
import time
from wsgiref.util import setup_testing_defaults

import optuna
import optuna_dashboard
import pytest
from click.testing import CliRunner
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

import hpctl
from hpctl.cli import cli
from hpctl.export import optuna_bulk_insert, optuna_database
from tests.docs_and_examples.pages import blocks
from tests.report.studies import MARKUP, NAME

STATES = {"completed": "COMPLETE", "pruned": "PRUNED", "failed": "FAIL"}


def load(path):
    return optuna.load_study(study_name=None, storage=optuna_database.url(str(path)))


def refusal(call, *arguments, **options):
    with pytest.raises(hpctl.Refusal) as caught:
        call(*arguments, **options)
    return str(caught.value)


@pytest.fixture
def far_from_greenwich(monkeypatch):
    monkeypatch.setenv("TZ", "FAR-9")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def test_optuna_reads_the_search_as_it_was(lab, finished, far_from_greenwich):
    study = finished("pruned")
    written = lab.json("export", study.id, "-o", "pruned.db")
    assert (written["format"], written["trials"]) == ("optuna", 24)
    loaded = optuna.load_study(study_name=study.name, storage=written["storage"])
    assert (loaded.best_trial.number, loaded.metric_names) == (study.best().number, ["loss"])
    assert loaded.best_trial.distributions == {
        "optimizer.lr": FloatDistribution(1e-5, 1e-1, log=True),
        "layers": IntDistribution(1, 4),
        "dropout": FloatDistribution(0, 0.5, step=0.1),
        "shape": CategoricalDistribution(["[64, 64]", None, '{"wide": true}']),
    }
    assert {trial.state for trial in study.trials()} == STATES.keys()
    for ours, theirs in zip(study.trials(), loaded.trials, strict=True):
        assert (theirs.number, theirs.state.name) == (ours.number, STATES[ours.state])
        assert theirs.params["optimizer.lr"] == ours.params["optimizer"]["lr"]
        assert theirs.value == ours.metrics.get("loss")
        assert list(theirs.intermediate_values) == list(range(10, (ours.step or 0) + 1, 10))
        assert abs(theirs.datetime_start.timestamp() - ours.attempts[0].started) < 0.001
        assert abs(theirs.datetime_complete.timestamp() - ours.attempts[-1].ended) < 0.001
    loaded.optimize(lambda trial: trial.suggest_int("layers", 1, 4), n_trials=1)
    assert loaded.trials[-1].number == 24


def test_the_bulk_writer_agrees_with_optunas_own(finished, monkeypatch, far_from_greenwich):
    study = finished("odd")
    calls, add_trials = [], optuna_bulk_insert.add_trials
    monkeypatch.setattr(optuna_bulk_insert, "add_trials", lambda *x: calls.append(add_trials(*x)))
    quick = load(study.export("quick.db"))
    monkeypatch.setattr(optuna_bulk_insert, "SCHEMA", "another")
    slow = load(study.export("slow.db"))
    assert len(calls) == 1

    def content(study):
        fields = [vars(trial).items() for trial in study.trials]
        return [repr([sorted(x.items()) if type(x) is dict else x for _, x in y]) for y in fields]

    assert content(quick) == content(slow)
    assert (quick.study_name, quick.best_value) == (NAME, 1)
    worst = next(trial for trial in quick.trials if trial.value == math.inf)
    assert repr(worst.intermediate_values) == "{1: 9.0, 2: nan, 3: inf}"
    assert {trial.params["same"] for trial in quick.trials} == {"1", "true"}


def ask_dashboard(app, path):
    request, statuses = {"PATH_INFO": path, "wsgi.input": io.BytesIO()}, []
    setup_testing_defaults(request)
    body = b"".join(app(request, lambda status, *rest: statuses.append(status)))
    assert statuses == ["200 OK"], body
    return json.loads(body, parse_constant=pytest.fail)


@pytest.mark.parametrize("kind", ["pruned", "objectives", "odd", "pbt", "own", "job", "failed"])
def test_the_dashboard_serves_every_kind_of_study(finished, kind):
    study = finished(kind)
    path = study.export(f"{kind} {{1}}?%41.db")
    app = optuna_dashboard.wsgi(optuna.storages.RDBStorage(optuna_database.url(str(path))))
    detail = ask_dashboard(app, "/api/studies/1")
    assert detail["directions"] == ([x.goal for x in study.status().metrics] or ["minimize"])
    states = [trial["state"].upper() for trial in detail["trials"]]
    assert states == [STATES[trial.state] for trial in study.trials()]
    assert detail["has_intermediate_values"] == (kind not in ("job", "failed"))
    study.export(path)  # to look at it is not to change it


def test_a_scripts_own_ranges_are_those_that_it_tried(finished, capsys):
    loaded = load(finished("own").export("own.db"))
    assert "those that were tried" in capsys.readouterr().err
    assert loaded.best_params == {"kind": "svm", "C": 100}
    assert loaded.best_trial.distributions["C"] == FloatDistribution(0.01, 100, log=True)
    assert loaded.trials[-1].distributions["depth"] == IntDistribution(2, 8)
    assert loaded.best_trial.intermediate_values == {0: 7, 1: 6}


def test_trials_of_an_earlier_search_with_fewer_objectives_are_shown(lab):
    script = """
        import optuna

        optuna.create_study().optimize(lambda t: t.suggest_int("x", 7, 7), n_trials=1)
        both = optuna.create_study(directions=["minimize", "maximize"])
        both.optimize(lambda t: (t.suggest_int("x", 8, 8), 9), n_trials=1)
    """
    study = hpctl.submit(["python", lab.write("twice.py", script)])
    study.wait(progress=False)
    header, first, second = lab.ctl("trials", study.id).stdout.splitlines()
    assert first.split()[:3] == ["0", "completed", "7"]
    assert second.split()[:4] == ["1", "completed", "8", "9"]
    assert header.index("PARAMS") == first.index("x=7") == second.index("x=8")
    assert lab.ctl("top", study.id, "--once").stdout.count("completed") >= 2
    states = [trial.state.name for trial in load(study.export("twice.db")).trials]
    assert states == ["FAIL", "COMPLETE"]


def test_the_csv_has_every_trial_and_no_formula(finished):
    study = finished("odd")
    with open(study.export("odd.csv"), newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:6] == ["trial", "state", MARKUP, "end", "'=<a href='gone'>k</a>", "same"]
    assert [float(x[MARKUP]) if x[MARKUP] else None for x in rows] == [
        trial.value for trial in study.trials()
    ]
    assert {x["end"] for x in rows} == {"1", "inf", "'-inf", "nan"}
    assert "'=1+1" in rows[0].values()


@pytest.mark.parametrize("name", ["kept.csv", "kept.db", "kept.html"])
def test_only_the_same_studys_earlier_output_is_replaced_unasked(lab, finished, name):
    write, write_other = (
        study.report if name.endswith("html") else study.export
        for study in (finished("job"), finished("failed"))
    )
    path = lab.write(name, "my work")
    path.chmod(0o600)
    assert "--force" in refusal(write, name)
    assert path.read_text() == "my work"
    assert write(name, force=True) == write(name) == path
    assert path.stat().st_mode & 0o777 == 0o600
    before = path.read_bytes()
    assert "--force" in refusal(write_other, name)
    assert path.read_bytes() == before


def test_a_database_that_was_added_to_or_is_in_use_is_kept(lab, finished):
    study = finished("job")
    load(study.export("notes.db")).set_user_attr("idea", "more layers")
    assert "--force" in refusal(study.export, "notes.db")
    lab.touch("notes.db-wal")
    assert "in use" in refusal(study.export, "notes.db", force=True)
    assert "daemon's own" in refusal(study.export, lab.home / "hpd.db", force=True)


def test_bad_paths_are_refused_with_a_remedy(lab, finished):
    study = finished("job")
    (lab.work / "folder.csv").mkdir()
    os.mkfifo(lab.work / "pipe.csv")
    assert "ends in .html" in lab.refusal("report", study.id, "-o", "train.py")
    assert "ends in .csv" in refusal(study.export, "a.xlsx")
    assert "is a folder" in refusal(study.export, "folder.csv", force=True)
    assert "not a regular file" in refusal(study.export, "pipe.csv", force=True)
    assert "Make the folder" in refusal(study.report, "gone/a.html")
    assert "Not a directory" in refusal(study.export, "train.py/a.db")
    assert "--force" in lab.refusal("ancestry", study.id, 0, "-o", lab.write("data.csv", "a,b"))
    assert "not a file's name" in refusal(study.export, None)


@pytest.mark.parametrize("name", ["full.csv", "full.db"])
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(lab, finished, name):
    study, path = finished("pruned"), lab.write(f"{name}.d/{name}", "old")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    said = lab.refusal("export", study.id, "-fo", path, preexec_fn=limit, env=env)
    assert said.startswith("hpctl: Cannot write")
    assert (os.listdir(path.parent), path.read_text()) == ([name], "old")


def test_the_commands_in_the_docs_work(lab, finished):
    finished("pruned")
    ((_, script),) = blocks("docs/reports.md", "sh")
    for line in script.splitlines():
        _, *words = shlex.split(line, comments=True)
        assert CliRunner().invoke(cli, words).stdout.startswith("Wrote")
        assert (lab.work / words[-1]).stat().st_size > 1000


def test_heavy_libraries_are_loaded_only_where_they_are_needed(lab, finished):
    code = f"""if True:
        import sys, hpctl.cli
        for command in ("report", "export"):
            hpctl.cli.cli([command, "--help"], standalone_mode=False)
        hpctl.cli.cli(["ancestry", "{finished("pbt").id}"], standalone_mode=False)
        hpctl.study({finished("job").id}).export("light.csv")
        assert not sys.modules.keys() & {{"optuna", "plotly", "numpy", "sqlalchemy"}}
        hpctl.cli.cli(["report", "{finished("own").id}", "-o", "light.html"], standalone_mode=False)
        assert not sys.modules.keys() & {{"sklearn", "pandas"}}
    """
    assert lab.run(sys.executable, "-c", code).stdout.count("Examples:") == 2
