"""`hpctl init` drafts from Hydra configs, config files and packages, and the drafts run."""

import json
import re
import shlex

import pytest
import yaml

from hpctl.init.study_yaml import draft
from hpctl.submission import submit_request
from hpd.protocol.errors import Refusal
from tests.client import init_projects as projects

HYDRA = """
import hydra
@hydra.main(version_base=None, config_path=".", config_name="config")
def main(cfg):
    {}
main()
"""
XGBOOST, EVALS = "import xgboost; xgboost.train(", "a, evals=[(a, 'train'), (b, 'valid')]"


def uncommented(text):
    """With each offer taken, and the command changed as its comment says."""
    added = "".join(re.findall(r"add( .*) to the command\n", text))
    if added:
        command = json.dumps(yaml.safe_load(text)["command"] + added)
        text = re.sub(r"(?m)^command: .*", lambda _: f"command: {command}", text)
    return re.sub(r"(?m)^  # (?=[\w./@-]+: )", "  ", text)


class Drafted:
    def __init__(self, made):
        self.text, self.notes = made.text, made.notes
        study = yaml.safe_load(re.sub(r"\b(\d)e-", r"\1.0e-", made.text))
        self.command, self.config = study["command"], study.get("config")
        self.metric = " ".join(study.get("metric", {}).values())
        self.searched = study["parameters"] or {}
        self.offered = re.findall(r"(?m)^  # ([\w./@-]+): ", made.text)


@pytest.fixture
def init(bench, monkeypatch):
    """Drafts for a command. The draft must load, also with all that it offers."""
    monkeypatch.chdir(bench.work)
    monkeypatch.setenv("PATH", f"{bench.work}/bin:{bench.env['PATH']}")

    def init(files, command):
        for name, text in files.items():
            bench.write(name, text)
            if name.startswith("bin/"):
                (bench.work / name).chmod(0o755)
        made = draft(shlex.split(command))
        for text in (uncommented(made.text), made.text):
            bench.write("study.yaml", text)
            submit_request.of_file("study.yaml", {})
        return Drafted(made)

    return init


def run_with_all_offers(hpd, trials):
    text = uncommented(hpd.read("study.yaml")).replace(
        "run_cap: 20", f"run_cap: {trials}\nseed: 1\nmethod: random"
    )
    hpd.write("all.yaml", text)
    study = hpd.json("submit", "all.yaml", "--wait")
    ended = hpd.trials(study)
    assert [x["state"] for x in ended] == ["completed"] * trials, ended
    return ended


def test_hydra_groups_are_choices_and_their_own_keys_depend_on_them(offline, init):
    made = init(projects.STRUCTURED_HYDRA, "-m lab.run")
    assert not (offline.work / "trained").exists()
    assert (made.command, made.metric, made.notes) == ("python -m lab.run", "result maximize", [])
    assert made.searched == {
        "dataset": ["moons"],
        "optimizer": ["adam", "sgd"],
        "optimizer.lr": {"min": 1e-4, "max": 0.5, "log": True},
        "optimizer.momentum": {"min": 0.8, "max": 0.99, "when": {"optimizer": "sgd"}},
        "dataset.batch_size": [16, 32, 64],
        "activation": ["relu", "gelu"],
    }
    assert made.offered == ["optimizer.eps", "dataset.noise", "epochs", "dropout"]
    trials = run_with_all_offers(offline, 4)
    assert {x["params"]["optimizer"] for x in trials} == {"adam", "sgd"}
    for trial in trials:
        given = trial["params"]
        step = given["optimizer.lr"] * given.get("optimizer.momentum", 1)
        assert trial["value"] == pytest.approx(1 - step / given["epochs"])


def test_hydra_composes_with_the_commands_own_config_name_and_overrides(init):
    command = "python -m lab.run --config-name large optimizer=sgd optimizer.momentum=0"
    made = init(projects.STRUCTURED_HYDRA, command)
    assert made.command == command
    assert made.searched["optimizer.lr"] == {"min": 5e-3, "max": 0.5, "log": True}
    assert not {"optimizer", "optimizer.momentum"} & {*made.searched, *made.offered}
    assert "# epochs: [20, 40, 80]  # default 40" in made.text


def test_a_group_inside_a_choice_exists_only_with_that_choice(offline, init):
    files = {
        "train.py": HYDRA.format("print('val_loss:', cfg.net.get('head', {}).get('gain', 0))"),
        "config.yaml": "defaults: [model@net: mlp]",
        "model/mlp.yaml": "defaults: [head: linear]",
        "model/cnn.yaml": "betas: [0.9]",
        "model/head/linear.yaml": "gain: 1.5",
        "model/head/cosine.yaml": "",
    }
    assert init(files, "train.py").searched == {
        "model@net": ["cnn", "mlp"],
        "model/head@net.head": {"values": ["linear"], "when": {"model@net": "mlp"}},
    }
    trials = run_with_all_offers(offline, 4)
    assert {x["params"]["model@net"] for x in trials} == {"cnn", "mlp"}
    assert [x["value"] for x in trials] == [x["params"].get("net.head.gain", 0) for x in trials]


def test_the_lightning_hydra_template_gets_its_checkpoints_metric(init):
    made = init(projects.LIGHTNING_HYDRA, "src/train.py experiment=wide")
    assert made.metric == "val/loss minimize"
    assert "also reports val/acc, test/acc" in made.text
    assert made.searched == {
        "data.batch_size": [8, 16, 32],
        "model.optimizer.lr": {"min": 1e-4, "max": 0.01, "log": True},
        "model.optimizer.weight_decay": {"min": 0, "max": 0.1},
        "model.hidden_size": [16, 32, 64],
    }
    assert not {"trainer", "callbacks", "experiment"} & {*made.offered}


@pytest.mark.parametrize(
    ("body", "arguments", "remedy"),
    [
        ("print(cfg.data)", "", "hpctl init train.py -- data=VALUE"),
        ("pass", "rate=1", "Could not override 'rate'"),
        ("pass", "-m lr=1,2", "hpctl submit --wait -- python train.py -m lr=1,2"),
    ],
)
def test_a_hydra_command_that_could_not_run_as_a_trial_is_refused(init, body, arguments, remedy):
    files = {"train.py": HYDRA.format(body), "config.yaml": "lr: 0.1\ndata: ???"}
    with pytest.raises(Refusal, match=re.escape(remedy)):
        init(files, f"train.py {arguments}")


def test_a_result_that_is_computed_from_a_score_has_no_known_goal(init):
    body = "print(f'train loss: {cfg.lr}'); val_acc = 1; return 1 - val_acc"
    made = init({"train.py": HYDRA.format(body), "config.yaml": "lr: ???"}, "train.py")
    assert (made.metric, list(made.searched)) == ("result minimize", ["lr"])
    assert made.notes == ["The name result does not say which way is better. Check its `goal`."]


@pytest.mark.parametrize(
    ("body", "metric"),
    [
        ("print('val_loss:', 1); x = m[cfg.optimized_metric]; return x", "result maximize"),
        ("x = -m[cfg.optimized_metric]; return x", "result minimize"),
        ("self.log('val/acc_best', 1); return m[cfg.optimized_metric]", "val/acc_best maximize"),
    ],
)
def test_a_metric_that_is_only_returned_is_the_result(init, body, metric):
    files = {"train.py": HYDRA.format(body), "config.yaml": "optimized_metric: val/acc_best"}
    assert init(files, "train.py").metric == metric


def test_the_template_has_no_result_until_its_optimized_metric_is_set(init):
    script = HYDRA.format("Keep(monitor='val/acc'); return m.get(cfg.get('optimized_metric'))")
    made = init({"train.py": script, "config.yaml": "lr: 0.1"}, "train.py")
    assert made.metric == "val/acc maximize"


def test_a_hydra_function_that_passes_on_no_value_has_no_result(init):
    script = """
import hydra
def fit(cfg):
    print(f"train loss: {cfg.lr}")
def main(cfg):
    return fit(cfg)
hydra.main(version_base=None, config_path=".", config_name="config")(main)()
"""
    made = init({"train.py": script, "config.yaml": "lr: 0.1"}, "train.py")
    assert (made.config, made.metric) == (None, "train loss minimize")
    assert list(made.searched) == ["lr"]


@pytest.mark.parametrize("start", ["sft.py", "accelerate launch --config_file=cards.yaml sft.py"])
def test_a_trl_script_gets_its_files_defaults_and_lora(init, start):
    made = init(projects.TRL | {"cards.yaml": "lr: 1"}, f"{start} --config sft.yaml")
    assert made.command.endswith(f"{start} --config ${{config}}")
    assert (made.config, made.metric) == ("sft.yaml", "eval_loss minimize")
    assert made.searched == {
        "lora_r": [4, 8, 16],
        "lora_alpha": {"formula": "4 * lora_r"},
        "lora_dropout": {"min": 0, "max": 0.2},
        "learning_rate": {"min": 2e-5, "max": 2e-3, "log": True},
        "per_device_train_batch_size": [1, 2, 4],
        "weight_decay": {"min": 0, "max": 0.1},
        "eval_strategy": "epoch",
    }
    assert "log: true}  # default 2e-4\n" in made.text


@pytest.mark.parametrize(
    ("change", "arguments", "lora"),
    [
        (("use_peft: true", ""), "", []),
        (("use_peft: true", ""), "--use_peft", ["lora_r", "lora_alpha", "lora_dropout"]),
        (("bf16", "use_rslora: true\nbf16"), "", ["lora_r", "lora_dropout"]),
        (("", ""), "--lora_r 4", ["lora_dropout"]),
        (("", ""), "--lora-alpha=4", ["lora_r", "lora_dropout"]),
    ],
)
def test_lora_is_searched_only_where_it_takes_effect(init, change, arguments, lora):
    files = {"bin/trl": "", "sft.yaml": projects.TRL["sft.yaml"].replace(*change)}
    made = init(files, f"trl sft --config=sft.yaml {arguments}")
    assert [name for name in made.searched if "lora" in name] == lora


def test_grpo_is_judged_by_its_reward_and_keeps_its_batch(init):
    made = init(projects.TRL | {"bin/trl": ""}, "trl grpo --config sft.yaml")
    assert made.metric == "reward maximize"
    assert "  # per_device_train_batch_size: 2\n" in made.text


def test_axolotl_is_known_by_its_file_even_in_a_clone_of_its_source(init):
    files = {"bin/axolotl": "from axolotl.cli import main", "src/axolotl/cli.py": "def ("}
    made = init(files | {"qlora.yml": projects.AXOLOTL}, "axolotl train qlora.yml")
    assert (made.command, made.metric) == ("axolotl train ${config}", "eval_loss minimize")
    assert made.searched["lora_alpha"] == {"formula": "lora_r // 2"}
    numbers = [x for x, y in yaml.safe_load(projects.AXOLOTL).items() if type(y) in (int, float)]
    assert sorted([*made.searched, *made.offered]) == sorted(numbers)
    full = re.sub(r"(adapter|val_set_size): .*", r"\1:", projects.AXOLOTL)
    made = init({"full.yml": full}, "uv run axolotl train full.yml")
    assert (made.metric, "lora_r" in made.searched) == ("train_loss minimize", False)


def test_llama_factory_gets_the_lora_rank_that_its_file_leaves_out(init):
    files = {"bin/llamafactory-cli": "", "sft.yaml": projects.LLAMA_FACTORY}
    made = init(files, "llamafactory-cli train sft.yaml")
    assert (made.searched["lora_rank"], "lora_alpha" in made.text) == ([4, 8, 16], False)
    assert made.metric == "train_loss minimize"
    assert "Have sft.yaml evaluate on held-out data" in made.notes[0]
    made = init({}, "llamafactory-cli train sft.yaml val_size=0.1 eval_strategy=epoch lora_rank=2")
    assert (made.metric, "lora_rank" in made.searched) == ("eval_loss minimize", False)


def test_a_lightning_cli_gets_its_files_values_and_its_classes_others(init):
    made = init(projects.LIGHTNING_CLI, "main.py fit -c fit.yaml --data.batch_size 4")
    assert (made.config, made.metric) == ("fit.yaml", "val/loss minimize")
    assert made.searched == {
        "model.lr": {"min": 3e-4, "max": 0.03, "log": True},
        "model.hidden_size": [8, 16, 32],
        "model.dropout": {"min": 0, "max": 0.5},
    }
    assert "model.input_size" not in made.text  # it is linked to another
    made = init({"last.yaml": "model: {lr: 0.1}"}, "main.py fit -c fit.yaml -c last.yaml")
    assert made.command == "python main.py fit -c ${config} -c last.yaml"
    assert "model.lr" not in made.text
    made = init({}, "main.py")
    assert (made.command, made.metric) == ("python main.py fit", "val/acc maximize")
    assert made.searched["model.lr"] == {"min": 1e-3, "max": 0.1, "log": True}


def test_every_number_of_a_forest_is_searched_or_offered(init):
    made = init(projects.FOREST, "forest.py")
    assert made.searched["max_depth"] == {"min": 3, "max": 12}
    assert made.searched["min_samples_leaf"] == {"min": 1, "max": 20}
    declared = re.findall(r'"--(\w+)"', projects.FOREST["forest.py"])
    assert sorted([*made.searched, *made.offered]) == sorted(declared)
    assert not {"n_jobs", "random_state"} & made.searched.keys()


def test_only_a_default_of_none_is_offered_as_null(init):
    script = "p.add_argument('--gpu', type=int); p.add_argument('--jobs', type=int, default=f())"
    made = init({"train.py": script}, "train.py")
    assert "  # gpu: null\n  # jobs: 1  # a guess" in made.text


@pytest.mark.parametrize(
    "command",
    [
        "-m boost",
        "boost",
        "uv run boost",
        "uv run --with a.py --module boost",
        "nice python -um boost",
        "python -m torch.distributed.run --standalone -m boost",
    ],
)
def test_a_package_is_read_with_its_own_modules_and_its_default_config(init, command):
    made = init(projects.BOOSTING | {"bin/boost": "from boost.cli import main"}, command)
    assert made.command.endswith("boost --config ${config}")
    assert (made.config, made.metric) == ("params.toml", "valid/rmse minimize")
    assert made.searched["xgboost.eta"] == {"min": 0.03, "max": 1, "log": True}
    assert made.searched["xgboost.subsample"] == {"min": 0.5, "max": 1}
    assert "  # default 5; add --rounds=${rounds} to the command\n" in made.text


@pytest.mark.parametrize(
    ("opening", "arguments"), [("sys.argv[1]", "conf/params.json"), ("'conf/params.json'", "")]
)
def test_a_json_file_gives_each_trial_its_values(offline, init, opening, arguments):
    script = f"""
import json, sys
config = json.load(open({opening}))
print(f"val_loss={{config['lora']['alpha'] / config['lora']['r'] + config['lr']}}")
"""
    config = json.dumps({"lr": 1e-4, "lora": {"r": 8, "alpha": 16}, "weights": [1] * 500})
    made = init({"train.py": script, "conf/params.json": config}, f"train.py {arguments}")
    assert made.searched["lora.alpha"] == {"formula": "2 * lora.r"}
    assert len(made.offered) == 10
    for trial in run_with_all_offers(offline, 2):
        assert trial["value"] == 2 + trial["params"]["lr"]


def test_an_alias_follows_its_anchor_and_options_beside_the_file_are_placed(init):
    script = "".join(
        f"p.add_argument('--lora-{name}', type=int, default={default})\n"
        for name, default in {"r": 8, "alpha": 16}.items()
    )
    config = "lr: &rate 0.01\nhead: {lr: *rate}\na: &block {dropout: 0.1}\nb: *block"
    files = {"train.py": script, "run.yaml": config}
    made = init(files, "train.py --config run.yaml")
    assert made.command.split()[2:4] == ["--lora-r=${lora-r}", "--lora-alpha=${lora-alpha}"]
    assert made.searched["lora-alpha"] == {"formula": "2 * lora-r"}
    assert made.searched["b.dropout"] == {"formula": "a.dropout"}
    assert "head.lr" not in made.text


MERGING = """
import argparse, yaml
p = argparse.ArgumentParser()
p.add_argument("--config", default="run.yaml")
p.add_argument("--lr", type=float, default=0.01)
p.add_argument("--gain", type=float, default=4.0)
p.add_argument("--batch-size", type=int)
p.add_argument("--seed", type=int)
p.set_defaults(verbose=False)
a = p.parse_args()
c = yaml.safe_load(open(a.config))
"""


def test_an_option_whose_default_would_overrule_its_key_is_placed(offline, init):
    script = "c.update({k: v for k, v in vars(a).items() if v is not None})\n"
    script += "print('val_loss', c['lr'] * c['gain'] * c['batch_size'])"
    files = {"train.py": MERGING + script, "run.yaml": "{lr: 0.5, gain: 1.5, batch_size: 8}"}
    made = init(files, "train.py")
    assert made.command == "python train.py --lr=${lr} --config ${config}"
    assert "lr: {min: 1e-3, max: 0.1, log: true}  # default 0.01\n" in made.text
    assert made.offered == ["gain", "seed"]
    for trial in run_with_all_offers(offline, 2):
        given = trial["params"]
        assert trial["value"] == given["lr"] * given["gain"] * given["batch_size"]


@pytest.mark.parametrize(
    ("merging", "key", "default"),
    [
        ("c['learning_rate'] = a.lr", "learning_rate", "0.01"),
        ("c['optim']['lr'] = a.lr", "optim.lr", "0.01"),
        ("c = c | vars(a)", "lr", "0.01"),
        ("c = {**vars(a), **c}", "lr", "0.05"),
        ("vars(a).update(c)", "lr", "0.05"),
        ("for k in c: setattr(a, k, c[k])", "lr", "0.05"),
    ],
)
def test_the_default_that_holds_is_quoted(init, merging, key, default):
    config = f"test:\n  lr: 1\n{key}: 0.05".replace("m.", "m:\n  ")
    made = init({"train.py": MERGING + merging, "run.yaml": config}, "train.py")
    assert f"--lr=${{{key}}}" in made.command.split()
    assert re.search(rf"  {key}: .*# default (.*)", made.text)[1] == default
    assert f" {key}:" not in init({}, "train.py --config run.yaml --lr 1").text


def test_the_keys_of_a_files_bases_are_offered_where_the_copy_can_take_them(init):
    files = {
        "train.py": "p.add_argument('--config')",
        "conf/runs/a.yaml": "{_base_: [../b.yaml, ../c.yaml], scheduler: null, head: {wd: 0.1}}",
        "conf/b.yaml": "{lr: 0.5, wd: 0.1, sizes: [4], scheduler: {gamma: 0.9}, net: {gain: 2}}",
        "conf/c.yaml": "{_base_: runs/a.yaml, lr: 0.01}",
    }
    made = init(files, "train.py --config conf/runs/a.yaml")
    assert (list(made.searched), made.offered) == (["head.wd", "lr"], ["net.gain"])
    assert made.searched["lr"] == {"min": 1e-3, "max": 0.1, "log": True}


def test_an_option_that_needs_a_macro_is_offered_with_it(init):
    script = """
p.add_argument('--lr', type=float, default=0.1)
p.add_argument('-k', type=int, default=3)
fit = commands.add_parser('fit')
fit.add_argument('--seed', type=int, default=0)
"""
    made = init({"train.py": script}, "train.py")
    assert made.command == "python train.py --lr=${lr} fit"
    assert "# k: {min: 1, max: 6}  # default 3; add -k ${k} to the command, before fit" in made.text
    assert "# seed: 0  # add --seed=${seed} to the command\n" in made.text


@pytest.mark.parametrize(
    ("use", "name"), [("ElasticNet()", "alpha"), ("svm.SVC()", "gamma"), ("StepLR()", None)]
)
def test_a_scale_is_known_by_its_name_or_by_the_class_that_takes_it(init, use, name):
    files = {"train.py": f"open('hyp.yaml'); {use}", "hyp.yaml": "{lr0: 1, alpha: 1.0, gamma: 1.0}"}
    decades = {"min": 0.1, "max": 10, "log": True}
    assert init(files, "train.py").searched == dict.fromkeys(filter(None, ["lr0", name]), decades)


@pytest.mark.parametrize("runner", ["uv run --extra gpu", "env A=1 poetry run"])
def test_a_console_script_is_found_before_a_runner_has_installed_it(init, runner):
    files = projects.BOOSTING | {"pyproject.toml": "[project.scripts]\nfit = 'boost.cli:main'"}
    made = init(files | {"bin/poetry": ""}, f"{runner} fit -c params.toml")
    assert (made.command, made.metric) == (f"{runner} fit -c ${{config}}", "valid/rmse minimize")


def test_files_of_data_and_of_other_tools_are_not_taken_for_the_config(init):
    script = "p.add_argument('data'); p.add_argument('--lr', type=float); print('loss:', 1)"
    files = {"train.py": script, "rows.json": '[{"x": 1}]', "ds.json": '{"lr": 1}'}
    made = init(files, "train.py rows.json --deepspeed_config ds.json")
    assert (made.config, list(made.searched)) == (None, ["lr"])


@pytest.mark.parametrize(
    ("code", "metric"),
    [
        ("w.add_scalar('Loss/train', a, 1); w.add_scalar('Loss/val', b, 1)", "Loss/val minimize"),
        ("for part in ('train', 'val'): w.add_scalar(part + '/f1', a)", "val/f1 maximize"),
        ("w.add_scalars('loss', {'train': a, 'valid': b})", "loss/valid minimize"),
        ("mlflow.log_metric('lr', a); mlflow.log_metric(key='auc', value=b)", "auc maximize"),
        ("mlflow.log_metrics({'step': 1, 'val_mae': b})", "val_mae minimize"),
        ("self.log('val_acc', a); Stop(monitor='val_gain', mode='max')", "val_gain maximize"),
        ("self.log('val_acc', a); Keep(monitor='step', mode='max')", "val_acc maximize"),
        ("self.log('val_acc', a); Keep(monitor='train_loss')", "val_acc maximize"),
        ("def validation_step(self): self.log_dict({'mse': a}); print('acc:', a)", "mse minimize"),
        ("self.log('accuracy is low'); print('loss:', a)", "loss minimize"),
        ("print('val_loss', a)", "val_loss minimize"),
        ("log.info('epoch %d val f1 %.4f', a, b)", "val f1 maximize"),
        ("print('saved to', a, 'time', b)", ""),
        ("try: f()\n    except OSError as e: print('error', e)", ""),
        (f"{XGBOOST}dict(eval_metric=['auc', 'merror']), {EVALS})", "valid-merror minimize"),
        (f"{XGBOOST}{{'objective': 'binary:logistic'}}, {EVALS})", "valid-logloss minimize"),
        (f"{XGBOOST}{{}}, {EVALS}, verbose_eval=False)", ""),
        (f"{XGBOOST}{{}}, {EVALS}); print('test mae:', a)", "test mae minimize"),
        ("import xgboost; XGBRegressor().fit(eval_set=[a, b])", "validation_1-rmse minimize"),
    ],
)
def test_the_metric_is_found_in_a_module_that_the_script_imports(init, code, metric):
    files = {
        "scripts/train.py": "from lab.steps import run as go\ngo()",
        "src/lab/steps/__init__.py": "from ..inner import run",
        "src/lab/inner.py": f"def run():\n    {code}\ndef unused(): self.log('val_auc', 1)",
    }
    assert init(files, "scripts/train.py").metric == metric


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("-m lab.trian", "no module lab.trian"),
        ("sft.yaml", "hpctl init -- python train.py --config sft.yaml"),
        ("bash train.sh", "write a study file"),
        ("axolotl train stf.yaml", "stf.yaml is not a readable file"),
        ("axolotl train sft.yaml", "Cannot read sft.yaml as YAML"),
    ],
)
def test_a_command_that_cannot_be_read_is_refused(init, command, remedy):
    with pytest.raises(Refusal, match=re.escape(remedy)):
        init({"sft.yaml": "lr: [1"}, command)


def test_the_command_line_takes_a_module_or_a_whole_command(bench):
    for name, text in projects.BOOSTING.items():
        bench.write(name, text)
    by_module = bench.json("init", "-o-", "-m", "boost", "--", "--rounds", "2")
    assert by_module == bench.json("init", "-o-", "--", "python", "-m", "boost", "--rounds", "2")
    assert "python -m boost --config ${config} --rounds 2\n" in by_module["text"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("project", "command"),
    [
        ("LIGHTNING_HYDRA", "src/train.py"),
        ("LIGHTNING_CLI", "main.py fit --config fit.yaml"),
        ("LIGHTNING_CLI", "main.py fit --trainer.max_epochs 1"),
        ("TRL", "sft.py --config sft.yaml"),
        ("FOREST", "forest.py"),
        ("BOOSTING", "-m boost"),
    ],
)
def test_drafts_run_with_the_real_libraries(offline, init, project, command):
    init(getattr(projects, project), command)
    if project == "TRL":
        offline.run("python", "make_model.py")
    first, second = run_with_all_offers(offline, 2)
    assert first["params"] != second["params"]
    assert None not in (first["value"], second["value"])
