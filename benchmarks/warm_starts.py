"""Sets what a warm trial costs against a cold one, for each library and kind of command."""

import argparse
import json
import statistics
import sys
from itertools import pairwise

from benchmarks import harness
from benchmarks.warm_start_projects import PROJECTS, Project, lend_libraries

ENV = {
    **dict.fromkeys(["DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1"),
    **dict.fromkeys(["MLFLOW_DISABLE_TELEMETRY", "MLFLOW_ALLOW_FILE_STORE"], "true"),
    "MLFLOW_TRACKING_URI": "mlruns",
    "UV_OFFLINE": "1",
    "UV_PYTHON": sys.executable,
}
#: The first trial shows what else to import, and the second waits for that.
LEARNING = 2


def seconds_a_trial(workspace: harness.Workspace, command: str, count: int, warm: bool) -> float:
    """The median time from the end of one trial to the end of the next."""
    study = {"command": command, "run_cap": count, "max_concurrent": 1, "warm_start": warm}
    attempts = [x for trial in workspace.study(None, **study) for x in trial["attempts"]]
    if [x["start"] for x in attempts] != ["warm" if warm else "cold"] * count:
        sys.exit(f"{command} did not start as it should: {json.dumps(attempts)}")
    ends = [x["ended"] for x in attempts][(LEARNING - 1) * warm :]
    return statistics.median(later - end for end, later in pairwise(ends))


def compare(name: str, project: Project, repeats: int) -> list[str]:
    with harness.daemon("--gpus=none", env=ENV) as workspace:
        for file, text in project.files.items():
            (path := workspace.folder / file).parent.mkdir(exist_ok=True)
            path.write_text(text)
            path.chmod(0o755)
        if "pyproject.toml" in project.files:
            workspace.run("uv", "sync")
            lend_libraries(workspace.folder / ".venv")
        cold = seconds_a_trial(workspace, project.command, 1 + repeats, warm=False)
        warm = seconds_a_trial(workspace, project.command, LEARNING + 3 * repeats, warm=True)
    return [f"`{name}`: {project.work}", f"{cold:.2f} s", f"{warm:.3f} s", f"{warm / cold:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(PROJECTS)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.rows) - PROJECTS.keys():
        parser.error(f"there is no row {min(unknown)}")
    harness.compile_packages()
    rows = [compare(name, PROJECTS[name], options.repeats) for name in options.rows or PROJECTS]
    print(harness.markdown_table(["a trial of", "cold", "warm", "ratio"], rows))


if __name__ == "__main__":
    main()
