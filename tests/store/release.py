"""Runs the first release from the repository's history, and has it make a study of each kind.

`python -m tests.store.release` stores such a home in homes/. That is done once, since the archive
stands for what users have on their disks.
"""

import json
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
from pathlib import Path

from tests.support.bench import ROOT, Bench, until

COMMIT = "c9e68c6"
ARCHIVE = Path(__file__).parent / f"homes/{COMMIT}.tar.xz"
#: Four trials wait at once, and each holds a whole card if its study has not been measured yet.
OPTIONS = ["--simulate-gpus=4x8GiB"]
#: The studies that are not over wait for a file of this name.
GATE = "upgraded"

SCRIPTS = {
    "train.py": """
        import hpd
        x, start = hpd.params()["x"], hpd.last_checkpoint()
        assert x > 0.2, "too small"
        print("from", start and (start / "weights").read_text())
        for step in range(int(start.name[5:]) + 1 if start else 1, 5):
            if (x, step) in ((7, 3), (9, 1)):
                wait_for("upgraded")
            with hpd.checkpoint(step) as folder:
                (folder / "weights").write_text(f"{x} {step}")
            hpd.report(step=step, loss=x / step, size=-x, other=float("nan"))
    """,
    # Its score is the sum of the rates that it was trained with.
    "climb.py": """
        import hpd, json
        start = hpd.last_checkpoint()
        done, score = json.loads((start / "state").read_text()) if start else (0, 0.0)
        for step in range(done + 1, 10):
            if step == 5:
                wait_for("pausing")
            score += hpd.params()["rate"]
            with hpd.checkpoint(step) as folder:
                (folder / "state").write_text(json.dumps([step, score]))
            hpd.report(step=step, score=score)
    """,
    "search.py": """
        import optuna, sys

        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            if trial.number >= 2:
                wait_for(sys.argv[1])
            trial.report(x + 1, 0)
            return x

        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
        study.optimize(objective, n_trials=6)
        print("values", sorted(trial.value for trial in study.trials))
    """,
}
PBT = {
    "command": "python climb.py",
    "metric": {"name": "score", "goal": "maximize"},
    "parameters": {"rate": {"min": 0.0, "max": 100.0}},
    "pbt": {
        "population": 2,
        "interval": 3,
        "quantile": 0.5,
        "resample": 0,
        "factors": [2],
        "initial": [{"rate": 2}, {"rate": 1}],
    },
}
HYPERBAND = {"early_terminate": {"type": "hyperband", "min_iter": 1, "eta": 2}}


def is_in_history():
    found = subprocess.run(["git", "-C", ROOT, "cat-file", "-e", COMMIT], capture_output=True)
    return found.returncode == 0


def install(bench):
    """Puts the release first on the bench's PATH. Returns a function that upgrades it in place."""
    folder = bench.home.parent / "release"
    venv.create(folder, symlinks=True)
    source, libraries = folder / "source", folder / "libraries"
    (folder / COMMIT).mkdir()
    tar = subprocess.check_output(["git", "-C", ROOT, "archive", COMMIT, "hpd", "client"])
    subprocess.run(["tar", "-xC", folder / COMMIT], input=tar, check=True)
    source.symlink_to(COMMIT)
    libraries.symlink_to(sysconfig.get_path("purelib"))
    (site_packages,) = folder.glob("lib/python*/site-packages")
    (site_packages / "hpd.pth").write_text(f"{source}\n{source}/client\n{libraries}\n")
    for name, module in (("hpd", "hpd.admin.cli"), ("hpctl", "hpctl.cli")):
        command = folder / "bin" / name
        command.write_text(f"#!{folder}/bin/python\nfrom {module} import main\nmain()\n")
        command.chmod(0o755)
    path = bench.env["PATH"]
    bench.env["PATH"] = f"{folder}/bin:/usr/bin:/bin"

    def upgrade():
        source.unlink()
        source.symlink_to(ROOT)
        bench.env["PATH"] = path

    return upgrade


def write_scripts(bench):
    for name, text in SCRIPTS.items():
        bench.write(name, text)


def grid(*values):
    return {"method": "grid", "parameters": {"x": list(values)}, "max_concurrent": 1}


def fill(bench):
    """Leaves nine studies over, one paused, and three running."""

    def submit(name, **keys):
        bench.submit(**{"name": name, "metric": "loss", "seed": 1, **keys})

    def wait_for_steps(name, *steps):
        until(lambda: tuple(x["step"] for x in bench.json("trials", name)) == steps)

    write_scripts(bench)
    submit("paused-pbt", **PBT)
    wait_for_steps("paused-pbt", 4, 3, 4)
    bench.ctl("pause", "paused-pbt")
    bench.touch("pausing")
    until(lambda: bench.json("status", "paused-pbt")["state"] == "paused")

    space = {"x": {"min": 0.3, "max": 1.0}, "kind": ["a", "b"], "n": {"min": 1, "max": 9}}
    bench.ctl("submit", "--name=job", "--", "echo", "a job")
    submit("sampler", method="bayes", parameters=space, run_cap=5, max_concurrent=1)
    submit("kept", **grid(0.1, 1, 2, 3, 4), checkpoints={"keep_best": "all"})
    submit("two-metrics", **grid(1, 2), metric=[{"name": "loss"}, {"name": "size"}])
    submit("pruner", **grid(2, 1, 8), **HYPERBAND)
    submit("pbt", **PBT)
    bench.ctl("submit", "--name=script", "--", "python", "search.py", "search.py")
    submit("failed", **grid(0.1))
    for name in ("job", "sampler", "kept", "two-metrics", "pruner", "pbt", "script", "failed"):
        bench.ctl("wait", name, status=int(name == "failed"))
    submit("cancelled", **grid(1, 7, 2))
    wait_for_steps("cancelled", 4, 2)
    bench.ctl("cancel", "cancelled")

    submit("running", **grid(1, 7, 2))
    submit("running-pruner", **grid(3, 2, 1, 9, 8, 0.5), **HYPERBAND)
    script = "python", "search.py", GATE
    bench.ctl("submit", "--name=running-script", "--max-concurrent=2", "--", *script)
    wait_for_steps("running", 4, 2)
    wait_for_steps("running-pruner", 4, 4, 4, None)
    until(lambda: [bool(x["params"]) for x in bench.json("trials", "running-script")] == [True] * 4)


def shown(bench):
    """What hpctl says of each study, by name, with the home's path left out."""
    found = {}
    for study in bench.json("ls"):
        id = study["id"]
        found[study["name"]] = answers = {"status": study, "trials": bench.json("trials", id)}
        if study["ended"]:
            answers["log"] = bench.ctl("logs", id).stdout
        if study["ended"] and study["best"]:
            answers["best"] = bench.json("best", id)
            # These name the installed version's runtime, and the scratch folder.
            del answers["best"]["rerun"], answers["best"]["cwd"]
    return json.loads(json.dumps(found).replace(str(bench.home), "HOME"))


def _without_owner_or_caches(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    name = member.name.rpartition("/")[2]
    return None if name in ("ballast", "hpd.log", "__pycache__") or ".pyc" in name else member


def main():
    if ARCHIVE.exists():
        sys.exit(f"{ARCHIVE} exists, and must stay as it is.")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        bench = Bench(Path(scratch))
        bench.env = {"PATH": "", "XDG_CONFIG_HOME": scratch, "XDG_RUNTIME_DIR": scratch}
        try:
            install(bench)
            bench.start(*OPTIONS)
            fill(bench)
            answers = Path(scratch, "shown.json")
            answers.write_text(json.dumps(shown(bench)))
            bench.run("hpd", "stop")
        finally:
            bench.close()  # which ends the running trials as a power cut would
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for path in (bench.home, answers):
                archive.add(path, path.name, filter=_without_owner_or_caches)


if __name__ == "__main__":
    main()
