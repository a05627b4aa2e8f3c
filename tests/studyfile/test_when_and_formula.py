"""What `when` and `formula` mean in a study file, and what is refused at submit."""

import json

import pytest

from hpd.protocol.absent_arguments import without_absent
from hpd.protocol.command import render
from hpd.protocol.grid import grid_point, grid_size

OTHERS = """
command: t
run_cap: 9
parameters:
  opt: [adam, sgd, no]
  lora.r: [8, 16]
  batch-size: 16
  lambda: 0.5
  g: {parameters: {layers.0: 3}}
  depth: {min: 0, max: 3}
"""
MORE = """\
  lr: {min: 0.0, max: 0.1}
  momentum: {values: [0.9, 0.99], when: {opt: sgd}}
"""


def points(spec):
    return [grid_point(spec.parameters, n) for n in range(grid_size(spec.parameters))]


@pytest.mark.parametrize(
    ("formula", "value"),
    [
        ("2 * lora.r", 16),
        ("2.0*lora.r", 16.0),
        ("64 / batch-size", 4),
        ("lora.r / batch-size", 0.5),
        ("batch-size-lora.r - -1", 9),
        ("1 - lambda", 0.5),
        ("-2 ** g.layers.0 + (1 + 2) * 7 // 2 % 6", -4),
        ("2 ** -1 + 1e-1", 0.6),
        ("max(1, min(lora.r, 4, 5))", 4),
        ("round(sqrt(lora.r)) + int(2.9) + ceil(lambda) + floor(lambda) + abs(-1)", 7),
        ("round(log(lora.r, 2) + log2(4) + log10(10) + exp(0) + 0.123, 1)", 7.1),
        ("float(lora.r)", 8.0),
        ("2 \N{MULTIPLICATION SIGN} lora.r \N{MINUS SIGN} 1", 15),
        ("later + 1", 25),
    ],
)
def test_a_formula_has_its_value_and_ints_stay_ints(read, formula, value):
    text = f"{OTHERS}  p:\n    formula: {formula}\n  later: {{formula: 3 * lora.r}}"
    loaded = read(text)
    assert repr(points(loaded.spec)[0]["p"]) == repr(value)
    assert loaded.notes == []


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("2 * lora.rr", "no parameter 'lora.rr'. Did you mean `lora.r`?"),
        ("2 * r", "Did you mean `lora.r`?"),
        ("p + 1", "this is a cycle: p needs p"),
        ("9**9**9", "too large a number"),
        ("2 ** (8 * lora.r)", "too large a number where lora.r is 8"),
        ("1e999", "too large"),
        ("round(5, -10**18)", "outside the domain of round"),
        ("1 / (lora.r - 16)", "divides by zero where lora.r is 16"),
        ("1 % depth", "divides by zero where depth is 0"),
        ("log(lr)", "outside the domain of log where lr is 0.0"),
        ("(-lora.r) ** 0.5", "outside the domain of **"),
        ("2 * opt", "needs numbers, and has no value where opt is 'adam'"),
        ("lora.r ^ 2", "For a power, write **"),
        ("2 * ${lora.r}", "bare name"),
        ("0,5 * lr", "Decimals take a point"),
        ("math.sqrt(lr)", "Did you mean `sqrt`?"),
        ("min(lr)", "min takes 2 or more"),
        ("__import__('os').mkdir('ran')", "is not arithmetic"),
        ("open(1)", "there is no function 'open'"),
        ("1 if lr > 0 else 2", "is not arithmetic"),
        ("lr#2", "is not arithmetic"),
        ("2j", "is not arithmetic"),
        ("", "is not arithmetic"),
        pytest.param("-" * 400 + "1", "levels deep", id="signs"),
        pytest.param("(" * 240 + "1" + ")" * 240, "is not arithmetic", id="brackets"),
        pytest.param("1+" * 400 + "1", "longer than 500", id="long"),
    ],
)
def test_a_bad_formula_is_refused_at_its_line(refused, tmp_path, formula, message):
    refusal = refused(f"{OTHERS}{MORE}  p: {{formula: {json.dumps(formula)}}}")
    assert refusal.startswith("s.yaml:13: parameters.p")
    assert message in refusal
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("p: {value: 1, when: {optt: sgd}}", "Did you mean `opt`?"),
        ("p: {value: 1, when: {opt: [adam, SGD]}}", 'Write one of "adam", "sgd", "no"'),
        ("p: {value: 1, when: {opt: []}}", "found an empty list"),
        ("p: {value: 1, when: {depth: 4}}", "a whole number from 0 to 3"),
        ("p: {value: 1, when: {lr: 0.1}}", "lr is continuous"),
        ("p: {value: 1, when: opt == sgd}", "such as {optimizer: sgd}"),
        ("p: {value: 1, when: }", "found nothing"),
        ("p: {when: {opt: sgd}}", "gives no values"),
        ("p: {value: 1, when: {opt: adam, momentum: 0.9}}", "never hold together"),
        ("p: {value: 1, when: {f: 9}}\n  f: {formula: 2 * lora.r}", "f is never 9"),
        ("p: {value: 1, when: {f: 2}}\n  f: {formula: p}", "p needs f, which needs p"),
        ("p: {when: {depth: 1}, parameters: {a: {value: 1, when: {depth: 2}}}}", "rules this out"),
        ("p: {formula: max(1, depth)}", "Put it in quotes"),
        ("p: {formula: depth, min: 1}", "does not go with `formula`"),
        ("p: 2 * lora.r", "To compute it, write {formula: ...}"),
        ("p.seed: {formula: depth / 2}", "a seed must be a whole number"),
    ],
)
def test_what_could_not_work_as_meant_is_refused(refused, text, message):
    refusal = refused(f"{OTHERS}{MORE}  {text}")
    assert refusal.startswith("s.yaml:13: parameters.p")
    assert message in refusal


@pytest.mark.parametrize(
    ("when", "exists"),
    [
        ("{opt: no}", lambda x: x["opt"] == "no"),
        ("{opt: [sgd, adam], depth: 2.0}", lambda x: x["opt"] != "no" and x["depth"] == 2),
        ("{g: {layers.0: 3}, lora.r: 8}", lambda x: x["lora.r"] == 8),
        ("{total: [16, 32]}", lambda x: x["lora.r"] * x["depth"] in (16, 32)),
    ],
)
def test_a_group_exists_only_where_its_condition_holds(read, when, exists):
    group = f"p: {{when: {when}, parameters: {{a: [1, 2], b: {{formula: p.a * 2}}}}}}"
    found = points(read(f"{OTHERS}  {group}\n  total: {{formula: lora.r * depth}}").spec)
    assert all(("p" in x) == exists(x) for x in found)
    assert {str(x.get("p")) for x in found} == {"None", "{'a': 1, 'b': 2}", "{'a': 2, 'b': 4}"}


def test_a_condition_makes_a_formula_safe(read):
    found = points(read(f"{OTHERS}  p: {{formula: 6 / depth, when: {{depth: [1, 2, 3]}}}}").spec)
    assert {(x["depth"], x.get("p")) for x in found} == {(0, None), (1, 6), (2, 3), (3, 2)}


def test_true_is_not_one(read):
    found = points(read("command: t\nparameters: {a: [1, true], b: {value: 0, when: {a: 1}}}").spec)
    assert repr(found) == "[{'a': 1, 'b': 0}, {'a': True}]"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("t ${args}", "t|--opt=adam"),
        ("t ${args_json}", 't|{"opt": "adam"}'),
        ("t --m ${m} data --opt ${opt}", "t|data|--opt|adam"),
        ("t --fp16 --m=${m} -m${m} -m ${g.a}", "t|--fp16"),
        ("t ${opt} ${m} m=${m} ++g.a=${g.a} --g ${g} --k ${d.k}", "t|adam"),
        ("t --betas ${m} ${g.a} --sizes 1 ${m}", "t|--sizes|1"),
        ("t --set m=${m} --set m=${m} o=${opt} --set m=${m}", "t|--set|o=adam"),
        ("t --out runs/${opt}-${m} --tag ${m}x '' $${m}", "t|--out|runs/adam-|--tag|x||${m}"),
        ("""sh -c 't --m "${m}" -o ${opt} --m=${m}; t -m ${m}'""", "sh|-c|t -o adam; t"),
    ],
)
def test_an_absent_parameter_leaves_the_command_with_its_option(read, command, words):
    spec = read(f"""
        command: {json.dumps(command)}
        parameters:
          opt: [adam, sgd]
          m: {{value: 0.9, when: {{opt: sgd}}}}
          d: {{value: {{k: 1}}, when: {{opt: sgd}}}}
          g: {{parameters: {{a: 1}}, when: {{opt: sgd}}}}
        """).spec
    adam, sgd = sorted(points(spec), key=len)
    found = render(without_absent(spec, adam), adam, trial_dir="", params_file="", env={})
    assert "|".join(found) == words
    assert without_absent(spec, sgd) == spec.command


def test_a_formula_names_a_key_that_hydra_is_to_add(read):
    spec = read("command: t\nparameters: {+k: 3, double: {formula: 2 * k}}").spec
    assert points(spec) == [{"+k": 3, "double": 6}]


def test_a_formula_is_absent_where_its_operand_is(read):
    spec = read("""
        command: t
        method: grid
        parameters:
          double: {formula: 2 * rest}
          rest: {formula: 1 - m}
          opt: [adam, sgd]
          m: {value: 0.75, when: {opt: sgd}}
        """).spec
    sgd = {"opt": "sgd", "m": 0.75, "rest": 0.25, "double": 0.5}
    assert sorted(points(spec), key=len) == [{"opt": "adam"}, sgd]


PBT = """
command: t
metric: loss
parameters:
  lr: {min: 0.1, max: 1.0}
  head_lr: {formula: 10 * lr}
  decay: [true, false]
  rate: {min: 0.1, max: 1.0, when: {decay: true}}
  scale: [1, 2]
  max_steps: {formula: 100 * scale}
pbt:
  interval: 1
"""


def test_pbt_holds_fixed_what_would_change_a_parameter_that_must_not(read):
    loaded = read(PBT)
    assert [each.name for each in loaded.spec.pbt.mutations] == ["lr", "decay", "rate"]
    assert "scale is held fixed" in loaded.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mutate: [head_lr]", "head_lr follows from its formula"),
        ("mutate: [scale]", "from a parameter that depends on it"),
        ("initial: [{head_lr: 1}]", "head_lr follows from its formula"),
        ("initial: [{rate: 0.5}]", 'exists only with {"decay": [true]}'),
        ("initial: [{rate: 0.5, decay: false}]", 'exists only with {"decay": [true]}'),
    ],
)
def test_pbt_refuses_what_it_could_not_set(refused, text, message):
    assert message in refused(f"{PBT}  {text}")
