"""Trials take turns where a program that is not Python uses a path that they all write."""

from pathlib import Path

import pytest

from hpd.trial.files.external_program_paths import named_by
from tests.support.bench import until

SCRIPTS = {
    "the shell writes it": """
        echo "${1#*=}" > model.txt
        sleep 0.4
        echo "loss: $(cat model.txt)"
    """,
    "Python writes it": """
        python train.py "$1"
        sed 's/^/loss: /' model.txt
    """,
    "Python writes it, and the shell tests for it": """
        python train.py "$1"
        if [ -f model.txt ]; then sed 's/^/loss: /' model.txt; fi
    """,
    "another program writes it": """
        awk -v "${1#--}" -f train.awk
        sleep 0.4
        sed 's/^/loss: /' model.txt
    """,
}


@pytest.mark.parametrize("is_there", [False, True])
@pytest.mark.parametrize("who", SCRIPTS)
def test_trials_take_turns_and_keep_their_versions(hpd, search, who, is_there):
    if is_there:
        hpd.write("model.txt", "the user's")
    hpd.write("train.awk", 'BEGIN { print x > "model.txt" }')
    hpd.write("run.sh", SCRIPTS[who])
    trials = search("Path('model.txt').write_text(f'{x}\\n')", command="sh run.sh ${args}")
    assert [x["value"] for x in trials] == [3, 1, 2]
    assert [Path(x["dir"], "files/model.txt").read_text() for x in trials] == ["3\n", "1\n", "2\n"]
    assert hpd.read("model.txt") == ("the user's" if is_there else "1\n")
    (note,) = [x for x in search.study["notes"] if "take turns" in x]
    assert "model.txt" in note
    assert "$HPD_TRIAL_DIR/model.txt" in note


@pytest.mark.parametrize("writing", ['print x > "score.txt"', 'f = "score.txt"; print x > f'])
def test_a_program_that_replaces_the_users_file_takes_turns(hpd, search, writing):
    hpd.write("score.txt", "0")
    hpd.write("train", f"#!/usr/bin/awk -f\nBEGIN {{ x = substr(ARGV[1], 3); {writing} }}").chmod(
        0o755
    )
    hpd.write("run.sh", './train "${1#--}"; sleep 0.4; printf "loss: "; cat score.txt')
    assert [x["value"] for x in search("", command="sh run.sh ${args}")] == [3, 1, 2]
    assert hpd.read("score.txt") == "0"


def test_why_names_the_path(hpd):
    hpd.write("run.sh", "echo $1 > model.txt; until [ -e go ]; do sleep 0.05; done; cat model.txt")
    parameters = {"loss": [1, 2, 3]}
    study = hpd.submit(command="sh run.sh loss=${loss}", method="grid", parameters=parameters)
    until(lambda: "take turns at model.txt" in hpd.ctl("why", study["id"]).stdout)
    hpd.touch("go")
    hpd.ctl("wait", study["id"])


def test_an_ordinary_wrapper_runs_side_by_side(hpd, search):
    hpd.write("data.txt", "rows")
    wrapper = """
        OUT=out
        mkdir -p $OUT logs
        [ -f copy.txt ] || cp data.txt copy.txt
        wc -l data.txt > "$HPD_TRIAL_DIR/count.txt"
        python train.py "$1" --out $OUT 2>&1 | tee logs/train.txt
        echo "$1" >> done.txt
    """
    hpd.write("run.sh", wrapper)
    script = """
        Path("out/best.pt").write_text(str(x))
        meet("saved")
        print("loss:", Path("out/best.pt").read_text())
    """
    trials = search(script, command="sh run.sh ${args}")
    assert [(x["value"], len(x["attempts"])) for x in trials] == [(3, 1), (1, 1), (2, 1)]


PREPARING = (
    "mkdir -p data; echo x >> made.txt; for i in 1 2 3; do echo $i; sleep 0.2; done > data/rows"
)


@pytest.mark.parametrize("by", ["the shell", "Python"])
def test_what_another_program_makes_if_it_is_missing_is_made_once_and_whole(hpd, search, by):
    guard = f"if [ ! -d data ]; then {PREPARING}; fi\n" * (by == "the shell")
    hpd.write("run.sh", guard + 'python train.py "$1"')
    script = f"""
        if not os.path.exists("data"):
            os.system({PREPARING!r})
        assert len(Path("data/rows").read_text().split()) == 3
        meet("training")
        print("loss:", x)
    """
    search(script, command="sh run.sh ${args}")
    assert hpd.read("made.txt") == "x\n"


def test_waiting_for_another_trial_counts_towards_no_timeout(hpd):
    """The first trial prepares until it times out. The other then has all of its own time."""
    hpd.write("run.sh", "[ -f data ] || { echo $HPD_TRIAL >> began; sleep 600; touch data; }")
    study = hpd.submit(command="sh run.sh", run_cap=2, timeout="3s")
    hpd.ctl("wait", study["id"], status=None)
    attempts = [hpd.trials(study)[int(x)]["attempts"][0] for x in hpd.read("began").split()]
    first, second = attempts
    assert second["started"] < first["ended"]
    assert second["ended"] - first["ended"] > 2


def test_a_file_that_a_started_program_writes_is_read_back(search):
    script = """
        os.system(f"echo {x} > raw.txt; sort -o score.txt raw.txt")
        print("loss:", Path("score.txt").read_text())
    """
    assert [x["value"] for x in search(script)] == [3, 1, 2]


@pytest.mark.parametrize("at_once", [1, 3])
def test_a_folder_that_the_shell_clears_is_put_back(hpd, search, at_once):
    hpd.write("out/model.pt", "the user's")
    hpd.write("out/notes.txt", "the user's")
    hpd.write("run.sh", 'rm -rf out; mkdir out; python train.py "$1"')
    script = """
        Path("out/model.pt").write_text(str(x))
        print("loss:", Path("out/model.pt").read_text())
    """
    trials = search(script, command="sh run.sh ${args}", max_concurrent=at_once)
    assert [Path(x["dir"], "files/out/model.pt").read_text() for x in trials] == ["3", "1", "2"]
    assert [x.read_text() for x in (hpd.work / "out").iterdir()] == ["the user's"] * 2
    hpd.run("sh", "-c", hpd.json("best", search.study["id"])["rerun"])
    assert hpd.read(f"rerun-{search.study['id']}-1/out/model.pt") == "the user's"


def test_a_persons_edit_of_a_file_that_the_shell_reads_is_left_alone(hpd):
    hpd.write("rows.txt", "a\n")
    hpd.write("run.sh", "wc -l rows.txt; echo >> began; until [ -e go ]; do sleep 0.05; done")
    study = hpd.submit(command="sh run.sh", run_cap=2)
    until(lambda: len(hpd.read("began")) == 2)
    hpd.write("rows.txt", "a\nb\n")
    hpd.touch("go")
    assert not any("turns" in x for x in hpd.json("wait", study["id"])["notes"])
    assert hpd.read("rows.txt") == "a\nb\n"


def test_two_studies_take_turns_with_each_other(hpd):
    hpd.write("run.sh", SCRIPTS["the shell writes it"])
    options = {"command": "sh run.sh ${args}", "method": "grid", "metric": "loss"}
    studies = [hpd.submit(parameters={"x": x}, **options) for x in ([1, 2, 3], [4, 5, 6])]
    for study in studies:
        hpd.ctl("wait", study["id"])
    assert [x["value"] for study in studies for x in hpd.trials(study)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("D=out; cp $D/a.pt ${E:-kept}/", {"out/a.pt", "kept"}),
        ("cd sub && ./score --model=m.bin < in.txt", {"sub/m.bin", "sub/in.txt"}),
        ("CUDA=1 timeout 5 python a.py b.pt > log.txt", set()),
        ("timeout 5 sh -c './train -o m.bin' <<< text", {"m.bin"}),
        ('[ -f a.zip ] || curl -o a.zip $URL; echo "$(cat b)"', {"b"}),
        ("if [ -f a.zip ]; then echo cached; else curl -o a.zip $URL; fi", set()),
        ("[ -f m.bin ] && rm m.bin; ./train -o m.bin", {"m.bin"}),
        ("./train -o m.bin; [ -f m.bin ] || exit", {"m.bin"}),
        ("[ -d out ] || mkdir out; ./score out", {"out"}),
        ("rm -f out/*.pt $UNKNOWN/x", {"out"}),
        ("sort all.csv; echo 1 >> all.csv  # cat other.txt", set()),
    ],
)
def test_the_paths_that_a_shell_line_names(line, names):
    assert named_by(["bash", "-c", line], "/p", {}).used.keys() == {f"/p/{x}" for x in names}


@pytest.mark.parametrize("python", ["python", "python3.12", "python3.13t"])
def test_what_any_python_names_takes_no_turns(python):
    assert not named_by([python, "train.py", "--out", "model.txt"], "/p", {}).used
