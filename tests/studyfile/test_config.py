"""`config` is checked at submit, against the command and the parameters."""

import json

import pytest

from hpd.protocol.spec import Config

FILE = """
learning_rate: 1e-5
lora_r: 8
use_lora: true
adam_beta1: 0.9
top_k: 5
fp16: false
min_lr: 0.0
encoder_dropout: 0.1
gradient_accumulation_steps: 1
model: {init_args: {depth: 2}, layers: [1, 2]}
optim: {momentum: 0.9}
extra: !include extra.yaml
"""
HYDRA = "defaults: [optimizer: adam, override /data/set@d: a, _self_]\nlr: 1"


@pytest.fixture
def study(tmp_path):
    def study(*names, command="python train.py", file=FILE, config="c.yaml", **keys):
        (tmp_path / config).write_text(file)
        parameters = {name: [1, 2] for name in names}
        keys = {"command": command, "config": config, "parameters": parameters, **keys}
        return json.dumps({"method": "grid", **keys})

    return study


@pytest.mark.parametrize(
    ("command", "words", "keeps_path"),
    [
        ("train", [], True),
        ("train c.yaml", ["${config}"], True),
        ("train --config=./c.yaml other/c.yaml", ["--config=${config}", "other/c.yaml"], True),
        ("train -c ${config}", ["-c", "${config}"], False),
        ("train ${config} --lora_r ${lora_r}", ["${config}", "--lora_r", "${lora_r}"], False),
    ],
)
def test_only_macros_put_parameters_on_the_command_line(read, study, command, words, keeps_path):
    loaded = read(study("lora_r", command=command))
    assert (loaded.spec.command[1:], loaded.notes) == (words, [])
    assert loaded.spec.config == Config("c.yaml", keeps_path)


def test_a_program_alone_gets_no_arguments(read, study):
    assert read(study("lora_r", command=None, program="t.py")).spec.command[2:] == ["t.py"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("lerning_rate", "learning_rate"),
        ("learning-rate", "learning_rate"),
        ("learningRate", "learning_rate"),
        ("lr", "learning_rate"),
        ("lora.r", "lora_r"),
        ("lora_rank", "lora_r"),
        ("lroa_r", "lora_r"),
        ("gradient_acumulaton_step", "gradient_accumulation_steps"),
        ("optim.momentun", "optim.momentum"),
        ("momentum", "optim.momentum"),
        ("optimizer.momentum", "optim.momentum"),
        ("model.depth", "model.init_args.depth"),
        ("optim.learning_rate", "learning_rate"),
    ],
)
def test_a_near_miss_is_refused_with_the_name_that_was_meant(refused, study, typed, meant):
    assert f"has no {typed}. Did you mean `{meant}`?" in refused(study(typed))


@pytest.mark.parametrize(
    "name",
    [
        *("lora_alpha", "lora_lr", "use_dora", "adam_beta2", "top_p", "bf16", "max_lr", "mode"),
        *("decoder_dropout", "optim.nesterov", "scheduler.gamma", "optim.init_args.eps"),
    ],
)
def test_a_new_name_is_added_with_a_note(read, study, name):
    (note,) = read(study(name)).notes
    assert f"c.yaml has no {name}," in note


def test_a_note_names_the_aliases_that_do_not_follow(read, study):
    file = "lr: &lr 1\nrate: *lr\nbase: &base {size: 1}\ntrain: {<<: *base}"
    (note,) = read(study("base.size", file=file)).notes
    assert "add `train.size: {formula: base.size}`" in note
    assert read(study("lr", "train.size", file=file)).notes == []
    assert read(study("base.size", "train.size", file=file)).notes == []


@pytest.mark.parametrize("words", ["--momentum ${momentum}", "-m=${momentum}", "${args}"])
def test_a_name_that_the_command_passes_is_no_near_miss(read, study, words):
    (note,) = read(study("momentum", command=f"t c.yaml {words}")).notes
    assert "has no momentum," in note


@pytest.mark.parametrize(
    "words",
    ["top_k fit", "--plot optim.momentum c.yaml", "--plot optim.momentum --all", "top_k ${top_k}"],
)
def test_a_name_among_the_words_need_not_be_an_override(read, study, words):
    assert read(study("top_k", "optim.momentum", command=f"t {words}")).notes == []


def test_a_name_is_no_near_miss_of_another_parameter(read, study):
    (note,) = read(study("optim.momentum", "model.momentum")).notes
    assert "has no model.momentum," in note


@pytest.mark.parametrize(
    ("names", "keys", "text"),
    [
        (["model.layers.2"], {}, "model.layers is a list of 2 in c.yaml"),
        (["extra.size"], {}, "extra is '!include extra.yaml' in c.yaml"),
        (["model.layers.0", "model.layers[0]"], {}, "sets the same value"),
        (["lora_r"], {"command": "t c.yaml --lora-r 4"}, "gives lora_r a fixed value"),
        (["lora_r"], {"command": "t c.yaml lora_r=4"}, "gives lora_r a fixed value"),
        (["optim.momentum"], {"command": "t --eval optim.momentum .5"}, "a fixed value"),
        (["use_lora"], {"command": "t c.yaml --opts top_k 1 use_lora False"}, "a fixed value"),
        (["lora_r"], {"command": "t c.yaml lora_r 4"}, "gives lora_r a fixed value"),
        (["lr"], {"command": "t --out runs/${lr}"}, "Did you mean `learning_rate`"),
        (["optimizer"], {"file": HYDRA}, "Leave `config` out"),
        (["optimizer"], {"file": HYDRA, "command": "t ${args_no_hyphens}"}, "Leave `config` out"),
        (["optimizer.lr"], {"file": HYDRA}, "Leave `config` out"),
        (["data/set@d"], {"file": HYDRA}, "data/set is a Hydra config group"),
        (["model.lr"], {"file": "defaults: [_self_, model: small]"}, "after its `_self_`"),
        ([], {"config": "c.ini"}, "ending in .yaml, .yml, .json, .toml"),
        ([], {"file": "#" * 300_000}, "up to 256 KiB"),
        ([], {"config": "c.toml", "file": "", "parameters": {"a": [1, None]}}, "TOML has no null"),
    ],
)
def test_what_could_not_take_effect_is_refused(refused, study, names, keys, text):
    assert text in refused(study(*names, **keys))


def test_the_file_and_the_key_must_be_there(refused):
    assert "s.yaml:2: config: c.yaml is not a readable" in refused("command: t\nconfig: c.yaml")
    assert "Add the key: `config: " in refused("command: t ${config}")


def test_a_parameter_may_be_named_config(read):
    assert read("command: t ${config}\nparameters: {config: a}").spec.command == ["t", "${config}"]
