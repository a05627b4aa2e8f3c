"""Each example runs as its README says, and its best weights score the value that is shown."""

import shutil

import pytest

from tests.docs_and_examples.pages import blocks
from tests.support.bench import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("jq"), reason="the READMEs use jq")


def commands_of(example, bench):
    shutil.copytree(ROOT / "examples" / example, bench.work, dirs_exist_ok=True)
    project = [x for x in bench.work.rglob("*") if x.suffix in (".py", ".yaml")]
    assert [x for x in project if x.name != "study.yaml" and "hpd" in x.read_text()] == []
    return [code for _, code in blocks(f"examples/{example}/README.md", "sh")]


@pytest.mark.parametrize(
    ("block", "name"), [(0, "lightning"), pytest.param(1, "train", marks=pytest.mark.long)]
)
def test_lightning_with_hydra(offline, block, name):
    output = offline.run("sh", "-e", "-c", commands_of("lightning", offline)[block]).stdout
    values = [x["value"] for x in offline.json("trials", name) if x["state"] == "completed"]
    assert float(output.split()[-1]) == offline.json("best", name)["value"] == max(values) > 0.95


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_lora(hpd):
    """It downloads its model."""
    for code in commands_of("lora", hpd):
        output = hpd.run("sh", "-e", "-c", code).stdout
    best = hpd.json("best", "lora")
    assert float(output.split()[-1]) == pytest.approx(best["value"], rel=1e-4)
    assert len({trial["value"] for trial in hpd.json("trials", "lora")}) == 4
    adapter = hpd.read(f"{best['model']}/adapter_config.json")
    assert f'"r": {best["params"]["lora_r"]},' in adapter
