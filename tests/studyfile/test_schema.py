"""The JSON Schema agrees with the loader. The docs' tests hold their study files to it too."""

import jsonschema
import pytest
import yaml

from hpctl.studyfile.schema import study_schema
from tests.support.bench import ROOT

VALIDATOR = jsonschema.Draft7Validator(study_schema())
START = "command: python train.py\n"
RANGE = "metric: loss\nparameters: {lr: {min: 1e-5, max: 1}}\n"


def test_it_is_a_schema():
    jsonschema.Draft7Validator.check_schema(study_schema())


@pytest.mark.parametrize("example", ["digits", "text"])
def test_the_examples_suit_it(example):
    VALIDATOR.validate(yaml.safe_load((ROOT / "examples" / example / "study.yaml").read_text()))


@pytest.mark.parametrize(
    "text",
    [
        "entity: lab\nproject: p\ndescription: d\nprogram: train.py\nseed:",
        "metric: [loss, {name: acc, goal: max, summary: best}]\nmethod: nsga2",
        "metric: {name: loss, target: 1e-3}\nmethod: tpe",
        "parameters: {a: 1, b: null, c: [1, x], d: {value: [1]}, e: {parameters: {f: {mu: 0}}}}",
        "parameters: {a: [1, 2], b: {formula: 2 * a, when: {a: [1]}}, c: {value: 1, when: {b: 2}}}",
        "parameters: {a: {values: [1, 2], probabilities: [0.5, 0.5]}}",
        "parameters: {a: {distribution: q_log_uniform_values, min: 8, max: 64, q: 8}}",
        "resources: {gpus: 2, gpu_memory: 6.5 GiB, cpus: 0.5, memory: 512m, ranks: 1}",
        "resources: {gpu_memory: exclusive, memory: auto}\npriority: -1\nrun_cap: 1e3",
        "timeout: 1h30m\nstall_timeout: off\nwarm_start: no",
        "timeout: 90\nstall_timeout: 1.5 hours\ncheckpoints: {keep_best: all, max_size: 50GB}",
        f"{RANGE}early_terminate: asha",
        f"{RANGE}early_terminate: {{type: hyperband, max_iter: 27, s: 2, eta: 3, strict: true}}",
        f"{RANGE}pbt: {{interval: 5, mutate: lr, factors: [0.5, 2], initial: [{{lr: 1}}]}}",
        "on_end: notify-send done",
        "on_end: [sleep, 1]",
    ],
)
def test_both_accept(read, text):
    read(START + text)
    VALIDATOR.validate(yaml.safe_load(START + text))


@pytest.mark.parametrize(
    "text",
    [
        "command: []",
        *(
            START + text
            for text in [
                "run_cpa: 3",
                "run_cap: 0",
                "run_cap: many",
                "method: baies",
                "metric: {goal: maximize}",
                "metric: {name: loss, goal: lowest}",
                "parameters: {lr: {low: 1, high: 2}}",
                "parameters: {lr: []}",
                "parameters: {a: [1, 2], b: {value: 1, when: a}}",
                "parameters: {a: {formula: [1]}}",
                "parameters: {g: {parameters: {lr: {distribution: gauss}}}}",
                "resources: {gpus: 0.5}",
                "resources: {memory: 6}",
                "timeout: soon",
                f"{RANGE}early_terminate: {{type: asha, eta: 1}}",
                f"{RANGE}pbt: {{population: 4}}",
                "on_end: {run: this}",
                "on_end: []",
            ]
        ),
    ],
)
def test_both_refuse(refused, text):
    refused(text)
    assert not VALIDATOR.is_valid(yaml.safe_load(text))
