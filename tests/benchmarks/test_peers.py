"""The benchmark's own workings. No speed is judged here."""

import sys

import pytest

from benchmarks.peers import contenders
from benchmarks.peers.table import Figure, markdown
from benchmarks.peers.work import Run, TrialRecord, Work, read_records
from benchmarks.search_quality import win_rate
from tests.support.bench import ROOT


def test_the_command_runs_each_contender_and_prints_a_table(bench):
    options = ["--only=hpd,fork,optuna-subprocess", "--repeats=1", "--scale=0.02"]
    output = bench.run(sys.executable, "-m", "benchmarks.peers", "empty", *options, cwd=ROOT).stdout
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("|")][2:]
    names = [row[1] for row in rows]
    assert names == ["hpd", "Optuna with subprocesses", "a bare fork with exit hooks"]
    assert all(float(row[2].removesuffix(" /s").replace(",", "")) > 0 for row in rows)


def test_ray_is_not_started_without_a_namespace(tmp_path, monkeypatch):
    for name in ("unshare", "nsenter"):
        (tmp_path / name).write_text("#!/bin/sh\necho Operation not permitted >&2; exit 1")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(contenders.Unavailable, match=r"namespace.*not permitted"):
        contenders.ray_tune(Work(2), "reuse")


@pytest.mark.parametrize(
    ("records", "fault"),
    [
        (["a 1 - 0 0 1", "b 2 - 0 1 2"], "Of 3 trials, 2 ran"),
        (["a 1 - 0 0 1", "b 2 - 0 1 2", "b 3 - 0 2 3"], "Of 3 trials, 2 ran"),
        (["a 1 - 0 0 1", "b 2 - 0 1 2", "c 1 - 0 2 3"], "shared one"),
        (["a 1 - 0 0 9", "b 2 - 0 1 9", "c 3 - 0 2 9"], "at once"),
    ],
)
def test_a_run_that_did_other_work_is_refused(tmp_path, records, fault):
    (tmp_path / "records").write_text("\n".join(records))
    with pytest.raises(SystemExit, match=fault):
        read_records(tmp_path, 3, isolated=True)


@pytest.mark.parametrize("phase", [0, 1, 2])
def test_the_steady_cost_leaves_out_the_start_however_the_slots_are_phased(phase):
    ends = sorted(100 + 4 * turn + slot * phase for turn in range(3) for slot in range(2))
    records = [TrialRecord("", pid, "-", 0, end, end) for pid, end in enumerate(ends)]
    assert Run(0, 200, records).cost() == 2


def test_targets_are_judged_by_the_medians():
    targets = {"slow": ("at most", 1 / 60), "fast": ("at most", 2), "absent": ("at most", 1)}
    samples = {"hpd": [1, 10, 1000], "slow": [700], "fast": [4]}
    table = markdown([Figure("work", "ms", targets, samples, {"absent": "why"})], {})
    assert table.splitlines()[2:] == [
        "| work | hpd | 10.0 ms | 1.00 to 1,000 (3) |  |  |  |",
        "|  | slow | 700 ms | (1) | 1/70.0 | at most 1/60 | met |",
        "|  | fast | 4.00 ms | (1) | 2.50x | at most 2x | MISSED |",
        "|  | absent | skipped: why |  |  | at most 1x | not measured |",
    ]


def test_the_lower_value_wins_a_comparison_of_searches():
    assert win_rate({"f": [1, 2]}, {"f": [3, 4, 5]}) == pytest.approx((1, 1, 1))
    even = win_rate({"f": list(range(50))}, {"f": list(range(50))})
    assert 0.35 < even.low < even.estimate == 0.5 < even.high < 0.65
