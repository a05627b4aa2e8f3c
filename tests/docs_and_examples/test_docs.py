"""The examples in the docs work as they are written."""

import json
import re

import jsonschema
import pytest
import yaml

from hpctl.studyfile.schema import study_schema
from hpd.daemon import config
from hpd.protocol.home import Home
from tests.docs_and_examples.pages import PAGES, blocks
from tests.support.bench import Bench, until

#: For pages that don't show their script. It takes any arguments, and can join a population.
STAND_IN = """
import hpd, os, sys
[open(word).close() for word in sys.argv if word.endswith(".toml")]
if not hpd.last_checkpoint() and os.environ.get("RANK", "0") == "0":
    with hpd.checkpoint(1) as folder:
        (folder / "weights").touch()
    hpd.report(step=1, loss=0.5, eval_loss=0.5, eval_accuracy=0.5)
"""
SPAM = "command: python train.py\nmetric: loss\nmethod: grid\nparameters: {x: [1, 2]}"
_RUNNABLE = re.compile(r"(?:(?:hpctl .*|hpd start *(?:#.*)?)\n)+")


def is_run(language, code):
    """Blocks with other programs in them install things or really train."""
    return language == "yaml" or (language == "sh" and _RUNNABLE.fullmatch(code))


#: The commands of reports.md are run in tests/report, on a study with more to show.
FOLLOWED = [
    page
    for page in PAGES
    if page != "docs/reports.md" and any(is_run(*x) for x in blocks(page, "yaml", "sh"))
]


def example(page, language):
    return blocks(page, language)[0][1]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("docs"))
    bench.env["WANDB_MODE"] = "disabled"
    bench.start("--simulate-gpus=4x8GiB")
    bench.write("train.py", STAND_IN)
    bench.write("spam.yaml", SPAM)
    bench.ctl("submit", "spam.yaml", "--wait")
    yield bench
    bench.close()


@pytest.mark.parametrize("page", FOLLOWED)
def test_a_page_can_be_followed_from_top_to_bottom(shared, tmp_path, page):
    shared.work = tmp_path
    for script in ("train.py", "my_search.py"):
        shared.write(script, STAND_IN)
    cell = {"cell_type": "code", "metadata": {}, "source": STAND_IN}
    shared.write("analysis.ipynb", json.dumps({"nbformat": 4, "metadata": {}, "cells": [cell]}))
    found = blocks(page, "python", "toml", "yaml", "sh")
    studies = []
    for at, (language, code) in enumerate(found):
        named = re.match(r"# (\w+\.(?:py|toml|yaml))\n", code)
        if language in ("python", "toml") and named:
            shared.write(named[1], code)
        elif language == "yaml":
            name = named[1] if named else "study.yaml"
            if any("hpctl init" in earlier for _, earlier in found[at - 1 : at]):
                assert code == shared.read(name)
            jsonschema.validate(yaml.safe_load(code), study_schema())
            shared.write(name, re.sub(r"(run_cap|population): (?![1-4]\b)\d+", r"\1: 2", code))
            assert shared.json("submit", name, "--dry-run")["notes"] == []
            if not any(is_run(*x) and f"submit {name}" in x[1] for x in found[at + 1 :]):
                studies.append(shared.json("submit", name))
        elif is_run(language, code):
            shared.run("sh", "-e", "-c", code)
    for study in studies:
        assert shared.json("wait", study["id"])["best"]
    if page == "docs/on-end.md":
        assert shared.read("results.txt") == "spam completed 0.5\n"
        until((tmp_path / "trained").exists)


def test_the_api_example_reports(hpd):
    (trial,) = hpd.study(example("docs/trials.md", "python"), metric="loss")
    assert (trial["value"], trial["step"]) == (0.1, 9)


def test_the_printed_lines_are_read(hpd):
    (trial,) = hpd.study(command=["echo", example("docs/metrics.md", "text")])
    assert trial["metrics"] == {"loss": 0.31, "val/acc": 0.9, "eval.f1": 0.8}


def test_the_config_file_is_accepted(tmp_path):
    (tmp_path / "config.toml").write_text(example("docs/service.md", "toml"))
    assert config.load(Home(str(tmp_path))).gpus == "0,2"
