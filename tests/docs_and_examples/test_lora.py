"""The LoRA example runs as its README says. It downloads its model."""

import shutil

import pytest

from tests.docs_and_examples.pages import blocks
from tests.support.bench import ROOT

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


def test_the_best_adapter_loads_and_scores_the_value_shown(hpd):
    shutil.copytree(ROOT / "examples/lora", hpd.work, dirs_exist_ok=True)
    assert all("hpd" not in hpd.read(name) for name in ("sft.py", "sft.yaml"))
    for _, code in blocks("examples/lora/README.md", "sh"):
        output = hpd.run("sh", "-e", "-c", code).stdout
    best = hpd.json("best", "lora")
    assert float(output.split()[-1]) == pytest.approx(best["value"], rel=1e-4)
    assert len({trial["value"] for trial in hpd.json("trials", "lora")}) == 4
    adapter = hpd.read(f"{best['model']}/adapter_config.json")
    assert f'"r": {best["params"]["lora_r"]},' in adapter
