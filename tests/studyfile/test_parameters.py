"""Values, distributions and groups."""

import math

import pytest

from hpd.protocol.spec import Beta, Choice, Constant, FloatRange, IntRange, Normal


def study(parameter, name="p"):
    return f"command: x\nrun_cap: 1\nparameters:\n  {name}: {parameter}\n"


@pytest.mark.parametrize(
    ("text", "domain"),
    [
        ("3", Constant(3)),
        ("null", Constant(None)),
        ("{value: }", Constant(None)),
        ("{value: [1e3, {1: a}]}", Constant([1000.0, {"1": "a"}])),
        ("[5]", Constant(5)),
        ("[1e-5, !!str 1e-5, 1.0e5, .5]", Choice([1e-5, "1e-5", 1e5, 0.5])),
        ("[010, 1_000, 0x10, 1:30, 2024-01-02]", Choice([10, 1000, 16, "1:30", "2024-01-02"])),
        ("[!!str 1, !!float 1]", Choice(["1", 1.0])),
        ("[no, epoch]", Choice(["no", "epoch"])),
        ("[yes, No]", Choice([True, False])),
        ("[on, off, auto]", Choice(["on", "off", "auto"])),
        ("[true, auto]", Choice([True, "auto"])),
        ("[true, 1, 1.0]", Choice([True, 1, 1.0])),
        ("{values: [a, b, c], probabilities: [0.25, 0, 0.75]}", Choice(["a", "c"], [0.25, 0.75])),
        ("{min: 1, max: 4}", IntRange(1, 4)),
        ("{Min: '1', MAX: '4', Log: yes}", IntRange(1, 4, log=True)),
        ("{min: 1, max: 4.0}", FloatRange(1.0, 4.0)),
        ("{min: 2.5, max: 2.5}", Constant(2.5)),
        ("{min: 1e-5, max: '1e-3', log: true}", FloatRange(1e-5, 1e-3, log=True)),
        ("{min: 16, max: 64, q: 16}", FloatRange(16.0, 64.0, q=16)),
        ("{min: 0.3, max: 0.9, step: 0.1}", FloatRange(0.3, 0.9, q=0.1)),
        ("{distribution: Uniform, min: 0, max: 1}", FloatRange(0.0, 1.0)),
        ("{distribution: int_uniform, min: 0, max: 1e3}", IntRange(0, 1000)),
        ("{distribution: q_uniform, min: 1, max: 9}", FloatRange(1.0, 9.0, q=1.0)),
        ("{distribution: log_uniform_values, min: 1, max: 9}", FloatRange(1.0, 9.0, True)),
        ("{distribution: inv_log_uniform_values, min: 1, max: 9}", FloatRange(1.0, 9.0, True)),
        (
            "{distribution: q_log_uniform_values, min: 8, max: 64, q: 8}",
            FloatRange(8.0, 64.0, True, 8),
        ),
        (
            "{distribution: log_uniform, min: -9, max: -2}",
            FloatRange(math.exp(-9), math.exp(-2), True),
        ),
        (
            "{distribution: inv_log_uniform, min: -9, max: -2}",
            FloatRange(math.exp(2), math.exp(9), True),
        ),
        ("{distribution: normal}", Normal(0.0, 1.0)),
        ("{distribution: q_normal, mu: 5, sigma: 2}", Normal(5.0, 2.0, q=1.0)),
        ("{distribution: q_log_normal, q: 2}", Normal(log=True, q=2)),
        ("[!!str False, !!str 16]", Choice(["False", "16"])),
        ("['007', '008']", Choice(["007", "008"])),
        ("{value: 'uniform(0, 1)'}", Constant("uniform(0, 1)")),
        ("[1-2, 1-3, normal]", Choice(["1-2", "1-3", "normal"])),
        ("[1, !!str 2-5]", Choice([1, "2-5"])),
        ("[{kind: clip, min: 0, max: 1}, 1]", Choice([{"kind": "clip", "min": 0, "max": 1}, 1])),
        ("{value: {min: 0, max: 1}}", Constant({"min": 0, "max": 1})),
        ("{distribution: beta}", Beta(1.0, 1.0)),
        ("{distribution: q_beta, a: 2, b: 0.5, q: 0.1}", Beta(2.0, 0.5, 0.1)),
    ],
)
def test_a_parameter_becomes_its_domain(read, text, domain):
    loaded = read(study(text))
    assert repr(loaded.spec.parameters[0].domain) == repr(domain)  # repr tells 1 from 1.0 and True
    assert loaded.notes == []


@pytest.mark.parametrize(
    ("text", "domain", "note"),
    [
        ("[a, b, a]", Choice(["a", "b"]), "'a' is listed more than once"),
        ("['False', x]", Choice(["False", "x"]), "p[0]: 'False' is text"),
        ("['true', x]", Choice(["true", "x"]), "write true without quotes"),
        ("['1e-5', '0.1']", Choice(["1e-5", "0.1"]), "p[0]: '1e-5' is text. For a number"),
        ("0.1, 0.01", Constant("0.1, 0.01"), "For a choice write [a, b]"),
        ("1e-5 to 1e-3", Constant("1e-5 to 1e-3"), "for a range {min: a, max: b}"),
        ("0,5", Constant("0,5"), "Decimals take a point"),
        ("[None, x]", Choice(["None", "x"]), "write null"),
        ("no", Constant(False), 'Write "no" in quotes'),
        ("{values: [a, b], probabilities: [1, 3]}", Choice(["a", "b"], [0.25, 0.75]), "up to 4"),
        ("{min: 0.5, max: 1.5, q: 1}", Constant(1), "every trial gets 1"),
        (
            "{distribution: q_log_uniform, min: 3.466, max: 5.545, q: 32}",
            FloatRange(32.0, 256.0, True, 32),
            "values run from 32.01 to 256",
        ),
    ],
)
def test_a_doubtful_parameter_gets_a_note(read, text, domain, note):
    loaded = read(study(text))
    assert repr(loaded.spec.parameters[0].domain) == repr(domain)
    assert len(loaded.notes) == 1
    assert note in loaded.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Indent its keys under it"),
        ("[]", "at least one value"),
        ("{values: 3}", "p.values: found 3. Write a list"),
        ("{lr: [1, 2]}", "under an inner `parameters` key"),
        ("{parameters: {}}", "group is empty"),
        ("{parameters: {a: 1}, value: 1}", "does not go with `parameters`"),
        ("{min: 1, max: 0.0001}", "min (1) is above max (0.0001). Swap them."),
        ("'False'", "Write false, with no quotes"),
        ("{values: [true, 'False']}", "p.values[1]: 'False' is text"),
        ("tune.loguniform(1e-5, 1e-3)", "no code in a study file is run"),
        ("trial.suggest_int('p', 1, 4)", "no code in a study file is run"),
        ("'lambda spec: 3'", "no code in a study file is run"),
        ("{min: 1, max: 3, help: x}", "p.help: unknown key. A parameter takes"),
        ("{values: [1, 2], if: {a: 1}}", "Did you mean `when`?"),
        ("{values: [0, {min: 0.1, max: 0.5}]}", "p.values[1]: this would be passed as it is"),
        ("[{name: sgd, lr: {values: [1, 2]}}, x]", "p[0].lr: this would be passed as it is"),
        ("[{value: 1, when: {a: 1}}, 2]", "p[0]: this would be passed as it is"),
        ("[range(1, 5)]", "p[0]: 'range(1' is text, and no range"),
        ("[a, 'uniform(0, 1)']", "is text, and no range"),
        ("[0, 1e-5..1e-3]", "is text, and no range"),
        ("[1-5]", "is text, and no range"),
        ("[1, 2, ..., 9]", "is text, and no range"),
        ("{min: 1}", "needs `max`"),
        ("{min: a, max: 2}", "p.min: found 'a'. Write a number"),
        ("{min: true, max: 2}", "p.min: found true"),
        ("{min:1, max:2}", "a space after the colon"),
        ("{mni: 1, max: 2}", "Did you mean `min`?"),
        ("{low: 1, high: 2}", "Did you mean `min`?"),
        ("{value: 1, values: [1]}", "does not go with `value`"),
        ("{min: 0, max: 1, log: true}", "bounds above 0"),
        ("{min: 1, max: 9, step: 2}", "min (1) is not one"),
        ("{min: 1, max: 9, q: 0}", "above 0"),
        ("{min: 1, max: 9, q: 10}", "no multiple of q (10)"),
        ("{min: 0, max: 1e200, q: 1e-200}", "cannot be rounded exactly"),
        ("{min: 0, max: 9223372036854775807}", "at most 9007199254740992"),
        ("{min: 0, max: .inf}", "finite"),
        ("[1, .nan]", "p[1]: .nan is not a finite number"),
        ("[1, 9223372036854775808]", "does not fit in 64 bits"),
        ("{distribution: int_uniform, min: 0.5, max: 2}", "a whole number"),
        ("{distribution: log_uniform, min: 1, max: 1000}", "distribution: log_uniform_values"),
        ("{distribution: log_uniform, min: 1e-5, max: 1e-2}", "distribution: log_uniform_values"),
        ("{distribution: log_uniform, min: -999, max: 0}", "out of range"),
        ("{distribution: unifrom, min: 1, max: 2}", "Did you mean `uniform`?"),
        ("{distribution: beta, a: 0}", "a number above 0"),
        ("{distribution: beta, b: 1e9}", "a number from 0.001 to 1000"),
        ("{distribution: beta, min: 0}", "does not go with `distribution: beta`"),
        ("{distribution: q_beta, q: 2}", "Give a smaller `q`"),
        ("{distribution: normal, sigma: 0}", "above 0"),
        ("{distribution: log_normal, mu: 1000}", "natural logarithm"),
        ("{values: [a, b], probabilities: [1]}", "there are 1 for 2 values"),
        ("{values: [a, b], probabilities: [2, -1]}", "none may be negative"),
        pytest.param("x" * 140_000, "too much to pass to a program", id="long"),
    ],
)
def test_a_bad_parameter_is_refused_at_its_line(refused, text, message):
    refusal = refused(study(text))
    assert refusal.startswith("s.yaml:4: parameters.p")
    assert message in refusal


@pytest.mark.parametrize("name", ["seed", "data_seed", "model.random_state"])
def test_a_seed_cannot_be_drawn_as_a_float(read, refused, name):
    assert "seed must be a whole number" in refused(study("{min: 1, max: 4e1}", name))
    assert read(study("{min: 1, max: 40}", name)).spec.parameters[0].domain == IntRange(1, 40)


def test_groups_nest_and_names_stay_as_typed(read):
    text = "command: x\nparameters: {On: 1, 010: 2, a.b: 3, g: {parameters: {LR: 4, min: 5}}}"
    paths = [each.path for each in read(text).spec.parameters]
    assert paths == [("On",), ("010",), ("a.b",), ("g", "LR"), ("g", "min")]


def test_a_dotted_name_cannot_shadow_a_group(refused):
    assert "both give" in refused("command: x\nparameters: {a.b: 1, a: {parameters: {b: 2}}}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{min: 0.1, max: 1}", "s.yaml:4: parameters.p: a grid cannot walk a continuous range"),
        ("{min: 0, max: 9007199254740992}", "the grid has more than"),
    ],
)
def test_a_grid_must_be_walkable(refused, text, message):
    assert message in refused(study(text) + "method: grid")
