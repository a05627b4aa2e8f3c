"""The `pbt` key, and which parameters it may change."""

import re
from pathlib import Path

import msgspec
import pytest

from hpd.protocol.parameter_name_heuristics import looks_fixed
from hpd.protocol.spec import FloatRange, Parameter, Pbt, StudySpec
from hpd.trial.constants import POSITIONING

HEAD = "command: x\nmetric: loss\nparameters: {lr: {min: 0.0, max: 1.0}}\n"
LR = Parameter(("lr",), FloatRange(0.0, 1.0))


def study(parameters, settings=""):
    return (
        f"command: x\nmetric: loss\nparameters: {{{parameters}}}\npbt: {{interval: 5, {settings}}}"
    )


def mutated(loaded):
    return [parameter.name for parameter in loaded.spec.pbt.mutations]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pbt: {interval: 100}", Pbt(8, 100, [LR])),
        ("method: PBT\nrun_cap: 4\npbt: {interval: 1e3}", Pbt(4, 1000, [LR])),
        ("pbt: {interval: 1}\nearly_terminate: off", Pbt(8, 1, [LR])),
        (
            "pbt: {population: 2, interval: 4, quantile: 0.5, resample: 0, factors: [0.5, 2], "
            "mutate: lr, initial: [{lr: 1}, {}]}",
            Pbt(2, 4, [LR], 0.5, 0.0, (0.5, 2.0), [{"lr": 1.0}, {}]),
        ),
    ],
)
def test_the_settings_reach_the_daemon_whole(read, text, expected):
    loaded = read(HEAD + text)
    spec = msgspec.msgpack.decode(msgspec.msgpack.encode(loaded.spec), type=StudySpec)
    assert (spec.method, spec.pbt, spec.run_cap, loaded.notes) == ("pbt", expected, None, [])


def test_the_documented_example_loads_without_notes(read):
    page = (Path(__file__).parents[2] / "docs/study-files.md").read_text()
    (example,) = (x for x in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL) if "pbt:" in x)
    loaded = read(example)
    assert (mutated(loaded), loaded.notes) == (["learning_rate", "weight_decay"], [])


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("run_cap: 20\npbt: {population: 4, interval: 1}", "run_cap: this has no effect"),
        ("pbt: {interval: 1, quantile: 0}", "no member ever copies"),
    ],
)
def test_a_setting_that_does_nothing_gets_a_note(read, text, note):
    (found,) = read(HEAD + text).notes
    assert note in found


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: pbt", "method: PBT needs an `interval`"),
        ("pbt: {population: 4}", "pbt: PBT needs an `interval`"),
        ("pbt: true", "Write its settings, such as"),
        ("pbt: {interval: 1}\nmethod: bayes", "does not go with `method: bayes`"),
        ("early_terminate: asha\npbt: {interval: 1}", "does not go with PBT"),
        ("run_cap: 1\npbt: {interval: 1}", "run_cap: found 1. Write a population of 2 to"),
        ("perturbation_interval: 5", "Did you mean `pbt.interval`?"),
        ("population: 5", "`population` belongs under `pbt`"),
        ("pbt: {intreval: 1}", "Did you mean `interval`?"),
        ("pbt: {perturbation_interval: 1}", "Did you mean `interval`?"),
        ("pbt: {quantile_fraction: 0.2}", "Did you mean `quantile`?"),
        ("pbt: {resample_probability: 0.2}", "Did you mean `resample`?"),
        ("pbt: {hyperparam_mutations: {}}", "Did you mean `mutate`?"),
        ("pbt: {interval: 0}", "at least 1"),
        ("pbt: {interval: 5m}", "a whole number"),
        ("pbt: {interval: 1, population: 1}", "a population of 2 to"),
        ("pbt: {interval: 1, quantile: 25}", "at least 0 and at most 0.5"),
        ("pbt: {interval: 1, resample: -0.1}", "at least 0 and at most 1"),
        ("pbt: {interval: 1, factors: 1.2}", "such as [0.8, 1.2]"),
        ("pbt: {interval: 1, factors: [0, 2]}", "above 0"),
        ("pbt: {interval: 1, mutate: []}", "a list of parameters' names"),
        ("pbt: {interval: 1, mutate: {lr: [1, 2]}}", "ranges go under `parameters`"),
        ("pbt: {interval: 1, mutate: [LR]}", "no parameter 'LR'. Did you mean `lr`?"),
        ("pbt: {interval: 1, initial: {lr: 1}}", "a mapping for each member"),
        ("pbt: {interval: 1, initial: [{beta: 1}]}", "Add it under `parameters`"),
        ("pbt: {interval: 1, population: 2, initial: [{}, {}, {}]}", "Raise `population`"),
    ],
)
def test_a_bad_setting_is_refused_at_its_line(refused, text, message):
    refusal = refused(HEAD + text)
    assert refusal.startswith("s.yaml:4: ")
    assert message in refusal


@pytest.mark.parametrize("metric", ["", "metric: [loss, val_loss]"])
def test_pbt_needs_exactly_one_metric(refused, metric):
    assert "Name exactly one" in refused(f"command: x\npbt: {{interval: 1}}\n{metric}")


def test_what_a_checkpoint_depends_on_is_held_fixed_with_one_note(read):
    loaded = read(study("lr: [1, 2], batch_size: [8, 16], layers: [1, 2], width: 4, tag: a"))
    (note,) = loaded.notes
    assert mutated(loaded) == ["lr"]
    assert "batch_size, layers are held fixed" in note
    assert "`pbt.mutate`" in note


def test_no_way_round_is_offered_where_there_is_none(read):
    (note,) = read(study("lr: [1, 2], num_train_epochs: [1, 2]")).notes
    assert "num_train_epochs is held fixed" in note
    assert "mutate" not in note


def test_mutate_overrules_the_names_and_takes_groups(read):
    parameters = "lr: [1, 2], batch_size: [8, 16], opt: {parameters: {a: [1, 2], b: 3}}"
    loaded = read(study(parameters, "mutate: [opt, batch_size, opt.a]"))
    assert (mutated(loaded), loaded.notes) == (["batch_size", "opt.a"], [])


@pytest.mark.parametrize(
    ("parameters", "settings", "message"),
    [
        ("lr: 1", "", "nothing to mutate, as no parameter varies"),
        ("layers: [1, 2]", "", "nothing to mutate, as layers must stay fixed"),
        ("lr: 1", "mutate: [lr]", "lr is a constant"),
        ("opt: {parameters: {lr: [1, 2]}}", "mutate: [lr]", "Did you mean `opt.lr`?"),
        *((f"{x}: [1, 2]", f"mutate: [{x}]", "can't change during") for x in POSITIONING),
    ],
)
def test_what_cannot_be_mutated_is_refused(refused, parameters, settings, message):
    assert message in refused(study(parameters, settings))


def test_names_tell_what_is_fixed():
    fixed = (
        "batch-size bs hidden_size n_layer num_heads d_model embed_dim lora_r max_seq_length seed "
        "optimizer optimizer.name lr_scheduler_type model_name_or_path activation fp16 "
        "train.max_steps decay.layers"
    )
    free = (
        "lr learning_rate head_lr optimizer.lr weight_decay hidden_dropout_prob momentum h0 "
        "adam_beta1 max_grad_norm label_smoothing warmup_steps step_size batch_norm_momentum "
        "length_penalty entropy_coef layers.temperature"
    )
    assert [x for x in (*fixed.split(), *POSITIONING) if not looks_fixed(x, 0.5)] == []
    assert [x for x in free.split() if looks_fixed(x, 0.5)] == []


def test_some_words_name_a_size_only_for_integers(read):
    loaded = read(study("max_tokens: [64, 128], token_mask: [0.1, 0.2], block_steps: [1, 2]"))
    assert mutated(loaded) == ["token_mask", "block_steps"]


@pytest.mark.parametrize(
    ("domain", "written", "value"),
    [
        ("{min: 0.0, max: 1.0}", "1", 1.0),
        ("{min: 1, max: 4}", "4.0", 4),
        ("{min: 0.0, max: 1.0, q: 0.1}", "0.3", 0.3),
        ("{min: 16, max: 64, q: 16}", "32", 32),
        ("{distribution: log_uniform, min: -6.907755278982137, max: 0}", "1", 1.0),
        ("{distribution: normal}", "-7", -7.0),
        ("{distribution: q_normal, q: 2}", "-8", -8),
        ("{distribution: beta}", "0", 0.0),
        ("[0.5, 1.0]", "1", 1.0),
        ("[no, epoch]", "no", "no"),
        ("[null, {a: [1]}]", "{a: [1]}", {"a": [1]}),
    ],
)
def test_an_initial_value_gets_the_type_of_its_domain(read, domain, written, value):
    loaded = read(study(f"p: {domain}", f"initial: [{{p: {written}}}]"))
    assert repr(loaded.spec.pbt.initial) == repr([{"p": value}])


@pytest.mark.parametrize(
    ("domain", "written", "message"),
    [
        ("{min: 0.0, max: 1.0}", "2", "a number from 0 to 1"),
        ("{min: 1, max: 4}", "5", "a whole number from 1 to 4"),
        ("{min: 1, max: 4}", "1.5", "a whole number"),
        ("{min: 16, max: 64, q: 16}", "20", "a multiple of 16 from 16 to 64"),
        ("{distribution: log_normal}", "0", "a number above 0"),
        ("{distribution: beta}", "1.5", "from 0 to 1"),
        ("[0, 1]", "true", "one of 0, 1"),
        ("[adam, sgd]", "adamw", 'one of "adam", "sgd"'),
    ],
)
def test_an_initial_value_outside_its_domain_is_refused(refused, domain, written, message):
    refusal = refused(study(f"p: {domain}", f"initial: [{{p: {written}}}]"))
    assert refusal.startswith("s.yaml:4: pbt.initial[0].p: ")
    assert message in refusal


def test_initial_values_of_a_group_are_dotted_or_nested(read, refused):
    group = "opt: {parameters: {lr: [1, 2]}}"
    loaded = read(study(group, "initial: [{opt.lr: 1}, {opt: {lr: 2}}]"))
    assert loaded.spec.pbt.initial == [{"opt.lr": 1}, {"opt.lr": 2}]
    assert "given twice" in refused(study(group, "initial: [{opt.lr: 1, opt: {lr: 2}}]"))
