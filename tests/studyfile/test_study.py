"""A study's own keys."""

import re
from pathlib import Path

import pytest

from hpd.protocol.spec import Checkpoints, EarlyTerminate, Objective, Resources, StudySpec


def test_a_command_alone_is_a_study_named_after_its_file(read):
    loaded = read("command: x", "first.try.yaml")
    assert (loaded.spec, loaded.notes) == (StudySpec("first.try", ["x", "${args}"]), [])


def test_a_study_needs_something_to_run(refused):
    assert "nothing to run. Add a command" in refused("name: a")


def test_the_documented_example_loads_without_notes(read):
    page = (Path(__file__).parents[2] / "docs/study-files.md").read_text()
    loaded = read(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert (loaded.spec.run_cap, loaded.notes) == (20, [])


@pytest.mark.parametrize(
    ("text", "field", "value"),
    [
        ("name: 1.10", "name", "1.10"),
        ("Run-Cap: '20'", "run_cap", 20),
        ("runCap: 1e3", "run_cap", 1000),
        ("run_cap:", "run_cap", None),
        ("seed: 0", "seed", 0),
        ("priority: -3", "priority", -3),
        ("max_concurrent: 4", "max_concurrent", 4),
        ("timeout: 1h30m", "timeout", 5400),
        ("timeout: 90", "timeout", 90),
        ("warm_start: Off", "warm_start", False),
        ("entity: a\nproject: b\napiVersion: 1\ndescription: c", "method", "random"),
        ("metric: loss", "method", "bayes"),
        ("metric: loss\nmethod: TPE", "method", "bayes"),
        ("metric: loss\nmethod: CMA-ES", "method", "cmaes"),
        ("method: \uff47\uff52\uff49\uff44", "method", "grid"),
        ("method: qmc", "method", "qmc"),
        ("metric: Loss", "objectives", [Objective("Loss")]),
        (
            "metric: {name: acc, Goal: MAXIMISE, summary: Best, target: '0.9'}",
            "objectives",
            [Objective("acc", "maximize", "best", 0.9)],
        ),
        (
            "metric: [loss, {name: b, goal: max}]",
            "objectives",
            [Objective("loss"), Objective("b", "maximize")],
        ),
        (
            "resources: {gpus: 2, gpu_memory: 6GiB, cpus: 0.5, memory: 1 GB, ranks: 1}",
            "resources",
            Resources(2, 6 * 2**30, 0.5, 10**9, 1),
        ),
        ("checkpoints: {keep_best: 1, max_size: 2GiB}", "checkpoints", Checkpoints(1, 2**31)),
        ("checkpoints: {keep_best: All, max_size: auto}", "checkpoints", Checkpoints(10**9)),
        ("checkpoints: {}", "checkpoints", Checkpoints()),
        ("metric: loss\nearly_terminate: median", "early_terminate", EarlyTerminate("median", 1)),
        ("stall_timeout: 90m", "stall_timeout", 5400),
        ("stall_timeout: off", "stall_timeout", None),
        ("resources: {gpu_memory: Exclusive}", "resources", Resources(gpu_memory="exclusive")),
        ("parameters: {a: [1, 2]}\nmethod: grid", "run_cap", None),
        ("parameters: {a: [1, 2]}\nmetric: {name: loss, target: 0}", "run_cap", None),
        ("parameters: {a: 1}", "run_cap", None),
    ],
)
def test_a_key_is_read_as_people_type_it(read, text, field, value):
    loaded = read(f"command: x\n{text}")
    assert (getattr(loaded.spec, field), loaded.notes) == (value, [])


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("owner: me", "s.yaml:2: owner: unknown key, ignored."),
        ("checkpoints: {seed: 1}", "unknown key, ignored."),
        ("eta: 3", "unknown key, ignored."),
        ("metric: eval_accuracy", "is maximized, going by its name"),
        ("parameters: {a: [1, 2]}", "runs until it is cancelled"),
        ("parameters: {run_cap: 5}", "unindent it"),
    ],
)
def test_what_may_surprise_gets_one_note(read, text, note):
    (found,) = read(f"command: x\n{text}").notes
    assert note in found


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("paramters: {}", "paramters: unknown key. Did you mean `parameters`?"),
        ("nmae: a", "Did you mean `name`?"),
        ("metrics: [a]", "Did you mean `metric`?"),
        ("n_trials: 5", "Did you mean `run_cap`?"),
        ("direction: maximize", "Did you mean `metric.goal`?"),
        ("gpus: 2", "`gpus` belongs under `resources`"),
        ("resources: {gpu: 1}", "resources.gpu: unknown key. Did you mean `gpus`?"),
        ("resources: {max_concurrent: 2}", "belongs at the top level"),
        ("metric: {name: a, direction: max}", "metric.direction: unknown key. Did you mean `goal`"),
        ("checkpoints: {run_cap: 1}", "`run_cap` belongs at the top level"),
        ("metric: {goal: maximize}", "no `name`"),
        ("metric: {name: a, goal: maximze}", "Did you mean `maximize`?"),
        ("metric: [loss, loss]", "metric[1]: 'loss' is listed twice"),
        ("metric: [loss, {name: acc, target: 1}]", "one metric only"),
        ("method: gird", "Did you mean `grid`?"),
        ("keep_checkpoints_num: 1", "Did you mean `checkpoints.keep_best`?"),
        ("max_size: 1GiB", "`max_size` belongs under `checkpoints`"),
        ("checkpoints: 3", "keys such as keep_best, max_size"),
        ("checkpoints: {num_to_keep: 1}", "Did you mean `keep_best`?"),
        ("checkpoints: {keep_best: 0}", "always kept"),
        ("checkpoints: {keep_best: some}", "from 1, or `all`"),
        ("checkpoints: {max_size: 50}", "a size with its unit"),
        *((f"method: {name}", "needs a metric") for name in ("bayes", "gp", "cmaes", "nsga2")),
        ("method: cmaes\nmetric: [loss, val_loss]", "cmaes takes one metric"),
        ("name: ''", "a name of 1 to 200 characters"),
        ("run_cap: 0", "at least 1"),
        ("run_cap: 2.5", "a whole number"),
        ("run_cap: true", "a whole number"),
        ("seed: 4294967296", "at most 4294967295"),
        ("timeout: 1:30", "found '1:30'. Write a duration"),
        ("timeout: 0", "leave it out for no limit"),
        ("warm_start: maybe", "true or false"),
        ("resources: {gpus: 0.5}", "share a card"),
        ("resources: {cpus: 0}", "above 0"),
        ("resources: {memory: 6}", "a size with its unit"),
        ("resources: {memory: exclusive}", "Write auto or a size"),
        ("resources: {gpus: 0, gpu_memory: 1GiB}", "does not go with `gpus: 0`"),
    ],
)
def test_a_bad_key_is_refused_at_its_line(refused, text, message):
    refusal = refused(f"command: x\n{text}")
    assert refusal.startswith("s.yaml:2: ")
    assert message in refusal
