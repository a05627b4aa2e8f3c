"""Trials that write one path each read their own version, and keep it."""

import json
import pickle
from pathlib import Path

import pytest

from tests.client.test_pbt_commands import PAIR
from tests.support.bench import until

HABITS = """
    import glob, json, logging, pickle, shutil, subprocess, tempfile

    def check(name, found):
        assert str(found).strip() == str(x), f"{name} gave {found!r}"

    logging.basicConfig(filename="train.log", filemode="w", format="%(message)s")
    logging.error(x)
    Path("config.json").write_text(json.dumps(x))
    shutil.rmtree("work", ignore_errors=True)
    os.makedirs("work/deep")
    os.makedirs("runs/2027-01-02_09-30-00")
    print("train loss: 1")
    meet("trained")
    with open("best.pt", "wb") as file:
        pickle.dump(x, file)
    Path("best.tmp").write_text(str(x))
    os.replace("best.tmp", "renamed.pt")
    shutil.copy2("renamed.pt", "copied.pt")
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        file.write(str(x))
    shutil.move(file.name, "moved.pt")
    Path("work/deep/state").write_text(str(x))
    with open("runs/2027-01-02_09-30-00/metrics.txt", "a") as file:
        file.write(str(x))
    os.makedirs("epochs", exist_ok=True)
    for epoch in range(x):
        for old in glob.glob("epochs/*.pt"):
            os.remove(old)
        Path(f"epochs/{epoch}.pt").write_text(str(x))
    os.makedirs("staging", exist_ok=True)
    Path("staging/weights.bin").write_text(str(x))
    os.rename("staging", "final")
    if os.path.lexists("latest.pt"):
        os.remove("latest.pt")
    os.symlink("renamed.pt", "latest.pt")
    os.makedirs(f"by-name/x{x}")
    Path(f"by-name/x{x}/model.pt").write_text(str(x))
    Path(f"by-name/model-{x}.pt").write_text(str(x))
    os.symlink(f"x{x}", "by-name/latest")
    descriptor = os.open(b"raw.bin", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.write(descriptor, str(x).encode())
    os.close(descriptor)
    meet("saved")

    for name in "train.log config.json renamed.pt copied.pt moved.pt latest.pt raw.bin".split():
        check(name, Path(name).read_text())
        check(name, Path(name).resolve().read_text())
    check("the run's folder", Path("runs/2027-01-02_09-30-00/metrics.txt").read_text())
    check("a linked folder", Path("by-name/latest/model.pt").read_text())
    check("the newest model", max(Path("by-name").glob("*.pt")).read_text())
    check("a renamed folder", Path("final/weights.bin").read_text())
    assert not os.path.exists("staging") and not os.path.exists("best.tmp")
    assert [names for _, _, names in os.walk("work")] == [[], ["state"]]
    (latest,) = Path("epochs").iterdir()
    check("a listing", latest.read_text())
    check("cat", subprocess.check_output(["cat", "renamed.pt"], text=True))
    check("a shell", os.popen("cat < copied.pt").read())
    child = [sys.executable, "-c", "print(open('../renamed.pt').read())"]
    check("a child", subprocess.check_output(child, cwd="epochs", text=True))
    with open("best.pt", "rb") as file:
        print("loss:", pickle.load(file))
"""


@pytest.mark.parametrize("is_warm", [True, False])
def test_every_habit_of_saving_gives_each_trial_its_own_files(hpd, search, is_warm):
    hpd.write("best.pt", "the user's")
    hpd.write("work/notes.txt", "the user's")
    trials = search(HABITS, warm_start=is_warm)
    assert [(x["value"], len(x["attempts"])) for x in trials] == [(3, 1), (1, 1), (2, 1)]
    for trial in trials:
        files = Path(trial["dir"], "files")
        assert pickle.loads((files / "best.pt").read_bytes()) == trial["value"]
        for name in ("renamed.pt", "train.log", "final/weights.bin", "work/deep/state"):
            assert int((files / name).read_text()) == trial["value"], name
    assert (hpd.work / "best.pt").read_text() == "the user's"
    assert [x.name for x in (hpd.work / "work").iterdir()] == ["notes.txt"]
    for name in ("renamed.pt", "config.json", "final/weights.bin", "raw.bin"):
        assert (hpd.work / name).read_text() == "1", name
    assert Path(hpd.json("best", search.study["id"])["model"]).read_text() == "1"


def test_libraries_that_write_from_c_follow(search):
    imports = "import h5py, joblib, numpy, pandas, pyarrow.parquet as pq, safetensors.torch, torch"
    script = """
        tensor, frame = torch.tensor([x]), pandas.DataFrame({"x": [x]})
        layer = torch.nn.Linear(1, 1)
        layer.bias.data.fill_(x)
        torch.save(tensor, "a.pt")
        torch.jit.script(layer).save("b.pt")
        safetensors.torch.save_file({"x": tensor}, Path("c.safetensors"))
        numpy.save("d.npy", [x])
        numpy.array([x]).tofile("e.raw")
        joblib.dump(x, "f.joblib")
        frame.to_parquet("g.parquet")
        frame.to_feather("h.feather")
        frame.assign(fold=0).to_parquet("parts", partition_cols=["fold"])
        with h5py.File("i.h5", "w") as file:
            file["x"] = x
        meet("saved")
        with safetensors.safe_open("c.safetensors", "pt") as file, h5py.File("i.h5") as other:
            assert isinstance(file, safetensors.safe_open)
            found = [file.get_tensor("x"), other["x"][()]]
        found += [torch.load("a.pt"), torch.load("a.pt", mmap=True), torch.jit.load("b.pt").bias]
        found += [numpy.load("d.npy")[0], numpy.fromfile("e.raw", int)[0], joblib.load("f.joblib")]
        found += [pandas.read_parquet("g.parquet").x[0], pq.read_table("g.parquet")["x"][0].as_py()]
        found += [pandas.read_feather("h.feather").x[0], pandas.read_parquet("parts").x.mean()]
        assert all(value == x for value in found), found
        print("loss:", x)
    """
    assert [x["value"] for x in search(script, imports)] == [3, 1, 2]


@pytest.mark.long
def test_more_libraries_that_write_from_c_follow(search):
    imports = "import catboost, cv2, faiss, lightgbm, numpy, polars, sentencepiece as sp, xgboost"
    script = """
        rows, labels = numpy.random.rand(20, 2), x + numpy.random.rand(20) / 1000
        xgboost.XGBRegressor(n_estimators=1).fit(rows, labels).save_model("a.json")
        lightgbm.train({"verbose": -1}, lightgbm.Dataset(rows, labels), 1).save_model("b.txt")
        catboost.CatBoostRegressor(1, verbose=0).fit(rows, labels).save_model("c.cbm")
        cv2.imwrite("d.png", numpy.full((2, 2), x, "uint8"))
        faiss.write_index(faiss.IndexFlatL2(x), "e.index")
        polars.DataFrame({"x": [x]}).write_parquet("f.parquet")
        sp.SentencePieceTrainer.train(input="train.py", model_prefix="g", vocab_size=100 + x)
        meet("saved")
        (trees := xgboost.XGBRegressor()).load_model("a.json")
        models = [trees, lightgbm.Booster(model_file="b.txt")]
        models += [catboost.CatBoostRegressor().load_model("c.cbm")]
        found = [round(float(model.predict(rows)[0])) for model in models]
        found += [cv2.imread("d.png")[0, 0, 0], faiss.read_index("e.index").d]
        found += [polars.read_parquet("f.parquet")["x"][0]]
        found += [sp.SentencePieceProcessor(model_file="g.model").vocab_size() - 100]
        assert found == [x] * 7, found
        print("score:", x)
    """
    trials = search(script, imports, metric={"name": "score", "goal": "minimize"})
    assert [x["value"] for x in trials] == [3, 1, 2]


def test_a_trainers_model_is_read_back_by_its_literal_names(hpd, search):
    imports = "import torch, tokenizers, transformers as t"
    script = """
        config = t.BertConfig(vocab_size=4, hidden_size=2, num_hidden_layers=1,
                              num_attention_heads=1, intermediate_size=2)
        model = t.BertForSequenceClassification(config)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, f"w{x}": 1}, "a"))
        tokenizer = t.PreTrainedTokenizerFast(tokenizer_object=words)
        arguments = t.TrainingArguments("out", max_steps=x, save_steps=1, report_to="none")
        rows = [{"input_ids": [1], "labels": 0}]
        trainer = t.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        model.classifier.bias.data.fill_(x)
        trainer.save_model()
        trainer.save_model("final")
        for folder in ("out", "final"):
            tokenizer.save_pretrained(folder)
        meet("saved")
        assert sum("checkpoint" in name for name in os.listdir("out")) == x
        for folder in ("out", "final"):
            assert type(model).from_pretrained(folder).classifier.bias[0] == x
            assert f"w{x}" in t.AutoTokenizer.from_pretrained(folder).get_vocab()
        print("score:", x)
    """
    trials = search(script, imports, metric={"name": "score", "goal": "minimize"})
    whole = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    for trial in trials:
        for folder in ("out", "files/final"):
            assert whole <= {x.name for x in Path(trial["dir"], folder).iterdir()}
    for folder in ("out", "final"):
        assert "w1" in (hpd.work / folder / "tokenizer.json").read_text()
        weights = Path(trials[1]["dir"], "out/model.safetensors").read_bytes()
        assert (hpd.work / folder / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("enters", [False, True])
def test_hydras_folder_is_each_trials_own(hpd, search, enters):
    hpd.write("data.txt", "rows")
    script = f"""
        sys.argv[1:] = ["hydra.run.dir=outputs/2027-01-02/09-30-00", "hydra.job.chdir={enters}"]
        here = os.getcwd()

        @hydra.main(version_base=None)
        def main(config):
            saved = Path(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir, "best.ckpt")
            saved.write_text(str(x))
            meet(here + "/saved")
            assert Path("../../../" * {enters} + "data.txt").read_text() == "rows"
            print("loss:", (Path("best.ckpt") if {enters} else saved).read_text())

        main()
    """
    trials = search(script, "import hydra")
    assert [x["value"] for x in trials] == [3, 1, 2]
    assert Path(hpd.json("best", search.study["id"])["model"]).read_text() == "1"


def test_from_a_run_folder_that_it_has_entered_a_trial_reaches_the_project(hpd, search):
    hpd.write("data.txt", "rows")
    script = """
        here, run = os.getcwd(), f"outputs/2027-01-02/09-30-0{x}"
        os.makedirs(run)
        os.chdir(run)
        Path("best.ckpt").write_text(str(x))
        meet(here + "/saved")
        assert os.getcwd() == f"{here}/{run}"
        assert os.system("test -f ../../../data.txt && cp -p best.ckpt copy.txt") == 0
        assert Path("../../../data.txt").read_text() == "rows"
        print("loss:", Path("copy.txt").read_text())
    """
    assert [x["value"] for x in search(script)] == [3, 1, 2]
    assert Path(hpd.json("best", search.study["id"])["model"]).read_text() == "1"
    assert (hpd.work / "outputs/2027-01-02/09-30-01/best.ckpt").read_text() == "1"


@pytest.mark.parametrize("reports_first", [True, False])
def test_no_trial_resumes_from_anothers_checkpoint(hpd, search, reports_first):
    script = f"""
        total = int(Path("last.ckpt").read_text()) if os.path.exists("last.ckpt") else 0
        if {reports_first}:
            print("train loss: 1")
        Path("last.ckpt").write_text(str(total + x))
        print("loss:", total + x)
    """
    trials = search(script, max_concurrent=1)
    assert [x["value"] for x in trials] == [3, 1, 2]
    assert [len(x["attempts"]) for x in trials] == [1, 1 if reports_first else 2, 1]
    assert (hpd.work / "last.ckpt").read_text() == "1"


def test_what_is_saved_after_an_optimizers_step_is_hidden_from_the_others(search):
    script = """
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()
        is_taken = os.path.exists("best.ckpt")
        Path("best-v1.ckpt" if is_taken else "best.ckpt").write_text(str(x))
        print("loss:", Path("best.ckpt").read_text())
    """
    trials = search(script, "import torch", max_concurrent=1)
    assert [(x["value"], len(x["attempts"])) for x in trials] == [(3, 1), (1, 1), (2, 1)]


def test_no_trial_resumes_from_a_study_that_runs_beside_its_own(hpd):
    script = """
        import hpd, os
        x = hpd.params()["x"]
        if x < 10:
            open("began", "a").write("x")
            wait_for("other")
        total = x + (int(open("last.ckpt").read()) if os.path.exists("last.ckpt") else 0)
        print("loss:", total)
        open("last.ckpt", "w").write(str(total))
        open("other", "a")
    """
    options = {"method": "grid", "metric": "loss"}
    first = hpd.submit(script, parameters={"x": [1, 2]}, **options)
    hpd.read("began")
    hpd.submit(parameters={"x": [10, 20]}, max_concurrent=1, **options)
    hpd.ctl("wait", first["id"])
    assert [x["value"] for x in hpd.trials(first)] == [1, 2]


def test_like_checkpoints_are_no_cache(search):
    script = """
        assert not os.path.exists("last.pkl")
        if x < 4:
            meet("begun")
        for _ in range(2):
            Path("last.pkl").write_text("alike")
        print("loss:", x)
    """
    search(script, values=(3, 1, 2, 4, 5, 6, 7), max_concurrent=3)


def test_the_next_free_folder_is_each_trials_own(search):
    script = """
        folder = next(x for x in (Path(f"runs/exp{n}") for n in ["", *"2345"]) if not x.exists())
        if x < 4:
            meet("chosen")
            time.sleep(x / 20)
        (folder / "weights").mkdir(parents=True, exist_ok=True)
        print("train loss: 1")
        with open(folder / "results.txt", "a") as file:
            print(x, file=file)
        (folder / "last.pt").touch()
        print("loss:", sum(map(int, open(folder / "results.txt"))))
    """
    trials = search(script, values=(3, 1, 2, 4, 5), max_concurrent=3)
    assert [x["value"] for x in trials] == [3, 1, 2, 4, 5]


def test_a_file_of_its_own_name_stays_where_it_was_put(hpd, search):
    trials = search("""
        os.makedirs("models", exist_ok=True)
        Path(f"models/model-{x}.pt").write_text(str(x))
        print("loss:", x)
    """)
    assert sorted(x.read_text() for x in (hpd.work / "models").iterdir()) == ["1", "2", "3"]
    assert not any(Path(x["dir"], "files").exists() for x in trials)
    assert hpd.json("best", search.study["id"])["model"] == str(hpd.work / "models/model-1.pt")


def test_what_a_person_puts_at_the_path_in_mid_study_stays(hpd):
    script = """
        import hpd
        x = hpd.params()["x"]
        if x == 1:
            wait_for("go")
        print("loss:", x)
        open("best.pt", "w").write(str(x))
    """
    options = {"method": "grid", "parameters": {"x": [2, 1]}, "max_concurrent": 1}
    study = hpd.submit(script, metric={"name": "loss"}, **options)
    until(lambda: hpd.status(study)["counts"].get("completed"))
    hpd.write("best.pt", "the user's")
    hpd.touch("go")
    hpd.ctl("wait", study["id"])
    assert (hpd.work / "best.pt").read_text() == "the user's"


def test_a_clone_has_the_files_that_its_line_saved(hpd):
    script = """
        import hpd, pathlib
        start, rate = hpd.last_checkpoint(), hpd.params()["rate"]
        for step in range(int(start.name[5:]) + 1 if start else 1, 7):
            if step == 1:
                pathlib.Path("best.pt").write_text(str(rate))
                pathlib.Path("curve.csv").write_text(f"{rate}\\n")
            print(step, file=open("curve.csv", "a"))
            with hpd.checkpoint(step) as folder:
                (folder / "state").touch()
            hpd.report(step=step, score=rate, saved=float(pathlib.Path("best.pt").read_text()))
    """
    trials = hpd.study(script, **PAIR)
    clones = [x for x in trials if x["parent"]]
    assert clones
    for clone in clones:
        curve = Path(clone["dir"], "files/curve.csv").read_text().split()
        assert float(curve[0]) == clone["metrics"]["saved"]
        assert clone["metrics"]["saved"] == trials[clone["parent"]["trial"]]["metrics"]["saved"]


def test_a_single_job_writes_where_it_says(hpd):
    hpd.write("best.pt", "old")
    hpd.write("job.py", "open('best.pt', 'w').write('new')")
    hpd.ctl("submit", "--wait", "--", "python", "job.py")
    assert (hpd.work / "best.pt").read_text() == "new"


def test_the_rerun_line_leaves_the_file_at_the_path_alone(hpd, search):
    search("""
        Path("best.pt").write_text(str(os.getpid()))
        print("loss:", x)
    """)
    before, line = (hpd.work / "best.pt").read_text(), hpd.json("best", search.study["id"])["rerun"]
    hpd.run("sh", "-c", line)
    assert (hpd.work / "best.pt").read_text() == before
    assert (hpd.work / f"rerun-{search.study['id']}-1/files/best.pt").read_text() != before


def test_a_scripts_own_search_reads_what_its_trials_wrote(hpd):
    hpd.write("model-1.pt", "of an earlier run")
    hpd.write("best.pt", "the user's")
    script = """
        import json, optuna
        from pathlib import Path

        def objective(trial):
            x = [3, 1, 2][trial.number]
            for name in ("best.pt", f"model-{trial.number}.pt"):
                Path(name).write_text(str(x))
            return float(Path("best.pt").read_text())

        heard = {}
        note = lambda study, trial: heard.update({trial.value: Path("best.pt").read_text()})
        optuna.create_study().optimize(objective, n_trials=3, callbacks=[note])
        found = [Path(x).read_text() for x in ("best.pt", "model-1.pt")]
        Path("found.json").write_text(json.dumps([heard, found]))
    """
    hpd.write("search.py", script)
    hpd.ctl("submit", "--wait", "--", "python", "search.py")
    heard, found = json.loads(hpd.read("found.json"))
    assert (heard, found) == ({"3.0": "3", "1.0": "1", "2.0": "2"}, ["2", "1"])
    assert (hpd.work / "best.pt").read_text() == "2"


def test_wrapped_functions_behave_like_the_built_in_ones(search):
    search("""
        import inspect, io, pickle, traceback

        class Holder:
            opener, look = open, os.stat

        assert Holder().opener("train.py").read() and Holder().look("train.py")
        assert pickle.loads(pickle.dumps((open, os.remove))) == (io.open, os.remove)
        assert "encoding" in inspect.signature(open).parameters
        assert os.stat in os.supports_dir_fd
        try:
            open(Path("missing/file"), "w")
        except FileNotFoundError as error:
            assert error.filename == "missing/file"
            assert len(traceback.extract_tb(error.__traceback__)) == 1
            print("loss:", x)
    """)


def test_a_path_with_a_nul_is_refused_as_usual_and_leaves_no_record(search):
    script = r"""
        import shutil, subprocess

        for name in ("a\0b", b"a\0b", Path("a\0b/c")):
            for call in (
                *(lambda path, mode=mode: open(path, mode) for mode in ("w", "a", "x", "r")),
                *(os.mkdir, os.remove, os.listdir, os.stat, shutil.rmtree),
                lambda path: os.symlink("train.py", path),
                lambda path: subprocess.run(["test", "-f", path]),
            ):
                try:
                    call(name)
                except ValueError as error:
                    assert "null" in str(error)
                else:
                    raise AssertionError(f"{call} took {name!r}")
        print("loss:", x)
    """
    trial, _ = search(script, values=(1, 2))
    study = Path(trial["dir"]).parents[1]
    records = [study / "files.ledger", *study.glob("inputs/*/written")]
    assert not any(b"/a\0" in x.read_bytes() for x in records)
