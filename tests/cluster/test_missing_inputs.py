"""What a node is asked to have, going by a study's command and by a failed trial's error."""

import os
import subprocess
import sys

import pytest

from hpd.agent.attempt_spec import Job
from hpd.cluster import missing_inputs
from hpd.protocol.hardware import AttemptId
from hpd.protocol.spec import Constant, Parameter, StudySpec, Submitter
from hpd.protocol.wire_structs import Exit

FILES = ["rows.csv", "my data/rows one.csv", "data/rows.csv", "results/old", "model/__init__.py"]
FILES += ["README.md", "env/lib/libsolver.so.2", "src/words.txt"]


@pytest.fixture
def home(tmp_path):
    """The project as it is on the daemon's machine."""
    home = tmp_path / "home"
    for name in [*FILES, "train.py", "src/go.py", "env/bin/python", "env/bin/solver", "tool"]:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).touch(0o755)
    (home / "tool").write_text(f"#!{home}/env/bin/python\n")
    (home / "run.sh").write_text("python train.py\n")
    return home


def job_of(home, *command, parameters=()):
    spec = StudySpec("s", list(command), parameters=list(parameters))
    env = {"PATH": f"{home}/env/bin:/bin", "LD_LIBRARY_PATH": f"{home}/env/lib"}
    env = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
    submitter = Submitter(str(home), env, 0o22, {})
    study = f"{home}/studies/1"
    places = {"trial_dir": f"{study}/trials/0", "params_file": "", "log": f"{study}/logs/0"}
    return Job(AttemptId(1, 0, 0), None, spec, {}, 0, submitter=submitter, **places)


def below(home, paths):
    return {os.path.relpath(x, home) for x in map(os.fsdecode, paths) if x.startswith(f"{home}/")}


def blame(home, script, *command):
    """The most exact of what is suspected, when the script fails on a bare node."""
    node = home.parent / "node"
    node.mkdir()
    run = subprocess.run([sys.executable, "-c", script], cwd=node, capture_output=True)
    assert run.returncode
    found = missing_inputs.named_by_error(
        job_of(home, *command), Exit(0, run.returncode, None, run.stderr)
    )
    return max(below(home, found), key=len, default=None)


@pytest.mark.parametrize(
    ("command", "needed", "made"),
    [
        (["bash", "run.sh"], {"run.sh", "env/bin/python"}, set()),
        (["sh", "-c", "cd src && python go.py"], {"env/bin/python"}, {"src"}),
        (["sh", "-c", "cd data && wc rows.csv"], set(), set()),
        (["./tool"], {"tool", "env/bin/python"}, set()),
        (["solver", "--data", "data", "--mode", "model"], {"env/bin/solver", "data"}, set()),
        (["solver", "--data_cache_dir=data", "--output=results"], {"env/bin/solver"}, set()),
        (["solver", "--output=results", "rows.csv"], {"env/bin/solver", "rows.csv"}, set()),
        (["solver", "--name=my_data", "results"], {"env/bin/solver"}, set()),
        (["sh", "-c", ". other/bin/activate; python train.py"], set(), set()),
        (["sh", "-c", "PATH=$PATH:x python train.py"], {"env/bin/python"}, set()),
        (["sh", "-c", "PYTHONPATH=$PYTHONPATH:x python train.py"], {"env/bin/python"}, set()),
    ],
)
def test_what_a_command_needs_is_foreseen(home, command, needed, made):
    assert [below(home, x) for x in missing_inputs.named_by_command(job_of(home, *command))] == [
        needed,
        made,
    ]


def test_a_parameter_may_name_the_data(home):
    job = job_of(home, "true", parameters=[Parameter(("data_dir",), Constant("data"))])
    assert below(home, missing_inputs.named_by_command(job)[0]) == {"data"}


@pytest.mark.parametrize(
    ("script", "blamed"),
    [
        ("import numpy; numpy.loadtxt('rows.csv')", "rows.csv"),
        ("import numpy; numpy.loadtxt('my data/rows one.csv')", "my data/rows one.csv"),
        ("raise SystemExit('Could not find data/rows.csv.')", "data/rows.csv"),
        ("import os; os.listdir('data')", "data"),
        ("try: open('rows.csv')\nexcept OSError as e: raise RuntimeError('no') from e", "rows.csv"),
        ("open('results/new.txt', 'w')", "results"),
        ("import os; os._exit(os.system('solver') >> 8)", "env/bin/solver"),
        ("raise RuntimeError('Parent directory results does not exist.')", "results"),
        ("import ctypes; ctypes.CDLL('libsolver.so.2')", "env/lib/libsolver.so.2"),
        ("import ctypes; ctypes.CDLL('/nowhere/libsolver.so.2')", None),
        ("raise ValueError('The rate is too high: see README.md.')", None),
        ("{}['model']", None),
        ("raise ValueError(\"column 'data' not found\")", None),
        ("open('model/typo.json')", None),
        ("open('nowhere/rows.csv')", None),
        ("open('a\\0b/c')", None),
    ],
)
def test_a_failure_on_a_bare_node_names_what_is_lacking_and_nothing_else(home, script, blamed):
    assert blame(home, script, "true") == blamed


@pytest.mark.parametrize(
    ("folder", "name", "blamed"), [("src", "words.txt", "src/words.txt"), ("data", "typo", None)]
)
def test_a_file_is_also_sought_where_a_shell_script_goes(home, folder, name, blamed):
    assert blame(home, f"open('{name}')", "sh", "-c", f"cd {folder} && python go.py") == blamed


@pytest.mark.parametrize(
    ("script", "blamed"),
    [
        ("import extra", "site/extra.py"),
        ("try: import extra\nexcept ImportError: raise RuntimeError('no')", "site/extra.py"),
        ("import train", None),
    ],
)
def test_a_module_is_lacking_if_the_interpreter_here_has_it(home, script, blamed):
    (home / "site").mkdir()
    (home / "site/extra.py").touch()
    command = "env", f"PYTHONPATH={home}/site", sys.executable, "src/go.py"
    assert blame(home, script, *command) == blamed


def test_a_frame_of_a_traceback_names_nothing_that_is_lacking(home):
    tail = f'  File "{home}/tool", line 3, in <module>\n    1 / 0\nZeroDivisionError: no\n'
    assert (
        missing_inputs.named_by_error(job_of(home, "true"), Exit(0, 1, None, tail.encode())) == []
    )


def test_only_links_that_leave_a_checkpoint_need_their_targets(home):
    checkpoint = home / "studies/1/trials/7/step-1"
    checkpoint.mkdir(parents=True)
    for path in (checkpoint / "weights", checkpoint.parent / "base"):
        path.touch()
    targets = ["weights", checkpoint / "weights", "../base", home / "data", "nowhere"]
    for number, target in enumerate(targets):
        (checkpoint / str(number)).symlink_to(target)
    (checkpoint / "indirect").symlink_to("3")
    found = missing_inputs.link_targets(str(checkpoint), f"{home}/studies/1/trials/0")
    assert below(home, found) == {"studies/1/trials/7/base", "data"}
