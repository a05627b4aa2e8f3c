"""The examples in the docs work as they are written."""

import re

import pytest

from hpd.daemon import config
from hpd.protocol.home import Home
from tests.support.bench import ROOT


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)[1]


@pytest.mark.parametrize("page", ["README.md", "docs/study-files.md"])
def test_the_study_files_are_accepted_without_a_note(bench, page):
    bench.start("--simulate-gpus=1x8GiB")
    bench.write("train.py", "")
    bench.write("study.yaml", example(page, "yaml"))
    assert bench.json("submit", "study.yaml", "--dry-run")["notes"] == []


def test_the_api_example_reports(hpd):
    (trial,) = hpd.study(example("docs/trials.md", "python"), metric="loss")
    assert (trial["value"], trial["step"]) == (0.1, 9)


def test_the_printed_lines_are_read(hpd):
    (trial,) = hpd.study(command=["echo", example("docs/trials.md", "text")])
    assert trial["metrics"] == {"loss": 0.31, "val/acc": 0.9, "eval.f1": 0.8}


def test_the_config_file_is_accepted(tmp_path):
    (tmp_path / "config.toml").write_text(example("docs/service.md", "toml"))
    assert config.load(Home(str(tmp_path))).gpus == "0,2"
