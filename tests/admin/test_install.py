"""hpd as users install it, away from this checkout."""

import shutil
import sys
import sysconfig
import venv

import pytest

from tests.support.bench import ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_hpd_runs_a_script_from_another_environment(bench, tmp_path, source):
    copy, tool, user = (tmp_path / name for name in ("copy", "tool", "user"))
    shutil.copytree(ROOT, copy, True, shutil.ignore_patterns(".*", "__pycache__"))
    pip = [sys.executable, "-m", "pip"]
    if source == "wheel":
        bench.run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "copy"]):
            bench.run(*git, *command)
        package = f"git+file://{copy}"
    for folder in (tool, user):
        venv.create(folder, symlinks=True)
    # The dependencies are borrowed, so that the test needs no index. A folder that is named in a
    # .pth file has its own .pth files ignored, so the checkout's editable install stays out.
    (packages,) = tool.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = ["install", "--no-deps", "--no-build-isolation", "--ignore-installed", package]
    bench.run(tool / "bin/python", "-m", "pip", *install)
    shutil.rmtree(copy)

    bench.env["PATH"] = f"{user}/bin:{tool}/bin:/usr/bin:/bin"
    where = bench.run(tool / "bin/python", "-c", "import hpd; print(hpd.__file__)").stdout
    assert where.startswith(str(tool))
    unit = "from hpd.admin import service as s; print(s.Service(s.Home.current()).text())"
    assert f'ExecStart="{tool}/bin/python"' in bench.run(tool / "bin/python", "-c", unit).stdout
    bench.start()
    trials = bench.study(
        f"import sys, hpd; assert sys.prefix == '{user}'; hpd.report(y=hpd.params()['x'])",
        metric={"name": "y", "goal": "minimize"},
        parameters={"x": {"min": 0.0, "max": 1.0}},
        run_cap=3,
    )
    assert [(t["value"], t["attempts"][0]["start"]) for t in trials] == [
        (t["params"]["x"], "warm") for t in trials
    ]
