"""A shell script that replaces PYTHONPATH keeps hpd's hooks."""

import pytest


@pytest.mark.parametrize(
    "command",
    [["bash", "exports.sh"], ["sh", "prefix.sh"], ["sh", "-c", "PYTHONPATH=lib python train.py"]],
    ids=["exported", "for one command", "in a line"],
)
def test_its_python_finds_both_the_scripts_folders_and_the_hooks(hpd, command):
    hpd.write("lib/mine.py", "")
    hpd.write("exports.sh", 'export A=1 PYTHONPATH="$PWD/lib"\npython train.py')
    hpd.write("prefix.sh", "PYTHONPATH=lib python train.py")
    script = "import sys, mine; assert 'hpd.trial.integrations' in sys.modules"
    study = hpd.submit(script, command=command, wait=True)
    assert study["notes"] == []
