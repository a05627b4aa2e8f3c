"""Whatever a file holds, it is refused or gives a study that can be stored, sampled and run."""

import json

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpd.protocol.command import render
from hpd.protocol.dependencies import params_from
from hpd.protocol.errors import Refusal
from hpd.protocol.space import value_at
from hpd.protocol.spec import StudySpec

quick = settings(
    max_examples=200,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def words(text):
    return st.sampled_from(text.split())


def jumble(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=12).map("".join)


numbers = st.integers(-9, 9) | st.integers() | st.floats() | words("1e-5 1e300 5e-324 -700")
anything = st.recursive(
    st.none() | st.booleans() | numbers | st.text(st.characters(), max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            words("a name goal target gpus cpus memory value values min max parameters"),
            inner,
            max_size=3,
        )
    ),
    max_leaves=6,
)
ranges = st.fixed_dictionaries(
    {"min": numbers, "max": numbers},
    optional={
        "q": numbers,
        "distribution": words("int_uniform q_log_uniform inv_log_uniform log_uniform_values"),
    },
)
normals = st.fixed_dictionaries(
    {"distribution": words("normal q_log_normal")},
    optional=dict.fromkeys(("mu", "sigma", "q"), numbers),
)
betas = st.fixed_dictionaries(
    {"distribution": words("beta q_beta")}, optional=dict.fromkeys("abq", numbers)
)
rules = st.fixed_dictionaries(
    {"type": words("hyperband asha median")},
    optional=dict.fromkeys(("min_iter", "max_iter", "s", "eta"), numbers),
)
populations = st.fixed_dictionaries(
    {"interval": st.just(1)},
    optional={
        **dict.fromkeys(("population", "quantile", "resample"), numbers),
        **dict.fromkeys(("factors", "mutate", "initial"), anything),
    },
) | (numbers | anything).map(lambda each: {"interval": 1, "initial": [{"a": each}]})
formulas = jumble(*"ap029.+-*/%(), #\\é", "1e308", "**", "min(", "round(", "log(")
dependents = st.fixed_dictionaries(
    {"formula": formulas | anything},
    optional={"when": st.dictionaries(words("a p b"), anything, max_size=2) | anything},
)
commands = jumble("t", " ", "\n", "\\", "'", '"', "#", "$", "${", "}", "${p}", "${args}", "~/")
keys = words(
    "name command program method metric parameters run_cap seed resources timeout checkpoints"
)
studies = st.one_of(
    rules.map(lambda each: {"command": "t", "metric": "loss", "early_terminate": each}),
    (ranges | normals | betas | anything).map(
        lambda each: {"command": "t", "parameters": {"p": each}}
    ),
    st.tuples(populations, ranges | normals | betas | st.just([1, "x"])).map(
        lambda each: {
            "command": "t",
            "metric": "loss",
            "pbt": each[0],
            "parameters": {"a": each[1]},
        }
    ),
    st.tuples(dependents, ranges | normals | anything).map(
        lambda each: {"command": "t ${p}", "parameters": {"p": each[0], "a": each[1]}}
    ),
    commands.map(lambda each: {"command": each, "parameters": {"p": 1}}),
    st.dictionaries(keys, anything, max_size=2).map(lambda each: {"command": "t"} | each),
)
documents = st.binary() | jumble(
    *"[]{},'\"\n\t \\|>?#=.a1%", ": ", "- ", "&a ", "*a", "<<", "!", "%ff", "---", "command"
)


def check(read, text, name):
    try:
        spec = read(text, name).spec
    except Refusal as refusal:
        message = str(refusal).encode()
    else:
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=StudySpec) == spec
        for position in (0, 0.5, 1):
            params = params_from(spec.parameters, lambda _, x, at=position: value_at(x, at))
            msgspec.msgpack.encode(params)
            json.dumps(params, allow_nan=False)
            argv = render(spec.command, params, trial_dir="d", params_file="f", env={})
            assert b"\0" not in "".join(argv).encode()
        return
    assert message.startswith(name.encode())


@pytest.mark.parametrize("name", ["s.json", "s.yaml"])
@quick
@given(study=studies)
def test_any_study_is_refused_or_usable(read, name, study):
    check(read, json.dumps(study), name)


@pytest.mark.parametrize("name", ["s.json", "s.yaml", "s.toml"])
@quick
@given(text=documents)
def test_any_text_is_refused_or_usable(read, name, text):
    check(read, text, name)
