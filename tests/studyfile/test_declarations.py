"""All that is said of a key follows from its one declaration in hpd/protocol/spec.py."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from hpctl.submission import submit_request
from hpctl.submission.options import OPTIONS, read_options
from hpd.protocol.errors import Refusal
from tests.studyfile.generated import outdated
from tests.support.bench import ROOT

NEW_KEY = """\
    stamina: Annotated[int | None, Key(
        "Ends after so many trials. See [this](x.md).", least=1, is_option=True, synonyms="grit",
    )] = None
"""
USES_OF_IT = """
import json, hpctl
from click.testing import CliRunner
from hpctl.cli import cli
from hpctl.submission import submit_request
from hpctl.submission.options import read_options
from tests.studyfile.generated import outdated

def run(*words):
    return CliRunner().invoke(cli, words).output

print(json.dumps({
    "file": submit_request.of_file("good.yaml", {}).spec.stamina,
    "keyword": submit_request.of_file("good.yaml", read_options({"stamina": 7})).spec.stamina,
    "synonym": run("submit", "bad.yaml"),
    "flag": run("submit", "good.yaml", "--stamina=0"),
    "help": " ".join(run("submit", "--help").split()),
    "schema": json.loads(run("schema"))["properties"]["stamina"],
    "generated": "".join(text for _, text in outdated()),
}))
"""


def test_the_docs_tables_and_the_type_hints_are_current():
    assert [path.name for path, _ in outdated()] == [], "run scripts/study-keys"


def test_one_declaration_adds_a_key_everywhere(tmp_path):
    for folder in ("hpd", "client", "docs", "tests/studyfile"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    spec = tmp_path / "hpd/protocol/spec.py"
    spec.write_text(spec.read_text().replace("    judged_by:", NEW_KEY + "    judged_by:"))
    (tmp_path / "good.yaml").write_text("command: echo\nStamina: 5")
    (tmp_path / "bad.yaml").write_text("command: echo\ngrit: 5")
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{tmp_path}/client", "HPD_HOME": str(tmp_path)}
    found = json.loads(
        subprocess.check_output([sys.executable, "-c", USES_OF_IT], cwd=tmp_path, env=env)
    )
    assert (found["file"], found["keyword"]) == (5, 7)
    assert "Did you mean `stamina`?" in found["synonym"]
    assert "a whole number of at least 1" in found["flag"]
    assert "--stamina N Ends after so many trials. --" in found["help"]
    assert found["schema"]["description"] == "Ends after so many trials. See this."
    assert found["schema"]["anyOf"][0]["minimum"] == 1
    assert "| `stamina` | | Ends after so many trials." in found["generated"]
    assert "    stamina: int | None\n" in found["generated"]


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_gives_the_same_study_as_its_key(name):
    samples = {"size": "3GiB", "duration": "2h", "boolean": False, "command": "echo done"}
    value = samples.get(OPTIONS[name].syntax, 3)
    plain = {"command": "echo"}
    given = submit_request.of_mapping(plain, read_options({name: value})).spec
    assert given != submit_request.of_mapping(plain, {}).spec
    is_resource = name in given.resources.__struct_fields__
    key = {"resources": {name: value}} if is_resource else {name: value}
    assert given == submit_request.of_mapping(plain | key, {}).spec


def test_an_option_can_turn_off_what_the_file_sets():
    study = {"command": "echo", "stall_timeout": 5, "on_end": "echo"}
    spec = submit_request.of_mapping(
        study, read_options({"stall_timeout": "off", "on_end": ""})
    ).spec
    assert (spec.stall_timeout, spec.on_end) == (None, [])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("gpus", 0.5, "gpus: '0.5' is not a valid integer"),
        ("gpus", True, "gpus: 'True' is not a valid integer"),
        ("ranks", 0, "at least 1"),
        ("cpus", "nan", "above 0"),
        ("memory", 6, "such as 6GiB"),
        ("timeout", "soon", "a duration"),
        ("intercept", "perhaps", "true or false"),
        ("gpu", 1, "Did you mean gpus?"),
    ],
)
def test_a_bad_option_is_refused_with_its_remedy(name, value, message):
    with pytest.raises(Refusal) as caught:
        read_options({name: value})
    assert message in str(caught.value)
