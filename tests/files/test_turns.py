"""Trials take turns where a program that is not Python uses a path that they all write."""

from pathlib import Path

import pytest

from hpd.trial.files.programs import named_by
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


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("D=out; cp $D/a.pt ${E:-kept}/", {"out/a.pt", "kept"}),
        ("cd sub && ./score --model=m.bin < in.txt", {"sub/m.bin", "sub/in.txt"}),
        ("CUDA=1 timeout 5 python a.py b.pt > log.txt", {"5"}),
        ('[ -f a.zip ] || curl -o a.zip $URL; echo "$(cat b)"', {"b"}),
        ("rm -f out/*.pt $UNKNOWN/x", {"out"}),
        ("sort all.csv; echo 1 >> all.csv  # cat other.txt", set()),
    ],
)
def test_the_paths_that_a_shell_line_names(line, names):
    assert named_by(["bash", "-c", line], "/p", {}).used.keys() == {f"/p/{x}" for x in names}
