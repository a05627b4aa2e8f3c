"""`python nb.ipynb` runs a notebook's code cells as one script."""

import json
import re
import textwrap

import pytest

from tests.snapshot.test_frozen_code import queue, release
from tests.warm_start.test_warm_start import other_pythons

COMMAND = "python nb.ipynb"


def write(bench, *codes, name="nb.ipynb", language="python"):
    """The first cell is text, so the code's are numbered from 2."""
    cells = [{"cell_type": "markdown", "source": "# A title"}]
    for code in codes:
        lines = textwrap.dedent(code).lstrip("\n").splitlines(keepends=True)
        tags = ["skip-execution"] * ("SKIPPED" in code)
        cells.append({"cell_type": "code", "source": lines, "metadata": {"tags": tags}})
    metadata = {"kernelspec": {"language": language}}
    return bench.write(name, json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4}))


def test_a_search_runs_the_cells_warm_and_leaves_the_file_alone(hpd):
    hpd.write(
        "site-packages/lib.py", "import os; A = os.getenv('A'); open('imports', 'a').write('x')"
    )
    path = write(
        hpd,
        "!pip install nothing-at-all\n%pip install more\n%matplotlib inline\n%env A=set",
        "%%time\nimport lib, hpd\nfrom IPython.display import HTML, clear_output",
        "x = hpd.params()['x']",
        "print(f'loss={x * 2}', lib.A)",
    )
    before = path.read_bytes(), path.stat().st_mtime_ns
    study = hpd.submit(
        command=COMMAND,
        metric="loss",
        method="grid",
        parameters={"x": [1, 2]},
        wait=True,
        env={"PYTHONPATH": "site-packages", "PYTHONDONTWRITEBYTECODE": "1"},
    )
    trials = hpd.trials(study)
    assert [(x["metrics"], x["attempts"][0]["start"]) for x in trials] == [
        ({"loss": 2}, "warm"),
        ({"loss": 4}, "warm"),
    ]
    assert (hpd.log(study, 0).split()[-1], hpd.read("imports")) == ("set", "x")
    (note,) = study["notes"]
    assert "skipped: nb.ipynb, cell 2, line 1; cell 2, line 2" in note
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before


def test_magics_and_shell_lines_do_what_they_would_in_jupyter(hpd):
    hpd.write("inner/there.py", "WORD = 'there'")
    hpd.write("tools.py", "import sys; TOOL = sys.argv[1]")
    write(
        hpd,
        "from __future__ import annotations\nname: Undefined = 'world'\nname?",
        """
        for n in range(1):
            !echo hello {name} $name \\
                {n}
        lines = !echo a; echo b; false
        display(lines)
        print('''
        %not a magic
        !nor this''', (7
        % 4), 1
        != 2)
        """,
        "%time total = sum([1, 2])  # a remark\ndouble = %time total * 2\nprint(double)",
        "%%capture unused\n%run tools.py hammer\nprint(TOOL)",
        "%%bash\npip install nothing-at-all\necho from bash",
        "%%html\n<b>only shown</b>",
        "raise SystemExit('SKIPPED')",
        "%%writefile written.py\nWORD = 'written'",
        "import written\n%cd inner\nimport there\nprint(written.WORD, there.WORD)",
        "get_ipython().run_line_magic('env', 'B={name}')\n!echo $B; basename $PWD",
    )
    hpd.write("written.py", "WORD = 'left from before'")
    study = hpd.submit(command=COMMAND, wait=True)
    assert re.sub(r"Wall time \S+ s", "timed", hpd.log(study)).splitlines() == [
        *("hello world world 0", "['a', 'b']", "", "%not a magic", "!nor this 3 True"),
        *("timed", "timed", "6", "hammer", "from bash", "written there", "world", "inner"),
    ]
    assert "Every trial runs these shell commands" in study["notes"][1]


@pytest.mark.parametrize("command", [["python"], *other_pythons()])
def test_a_traceback_names_the_cell_and_shows_it_as_submitted(hpd, command):
    path = write(
        hpd,
        "import inspect\ndef fail():\n    raise ValueError('no')",
        "print(inspect.getsource(fail))\nfail()",
    )
    studies = queue(hpd, [str(command[0]), "nb.ipynb"])
    path.unlink()
    (study,) = release(hpd, studies)
    assert [x for x in hpd.log(study).splitlines() if x.strip(" ~^")] == [
        "def fail():",
        "    raise ValueError('no')",
        "Traceback (most recent call last):",
        f'  File "{path}[cell 3]", line 2, in <module>',
        "    fail()",
        f'  File "{path}[cell 2]", line 3, in fail',
        "    raise ValueError('no')",
        "ValueError: no",
    ]
    assert hpd.trials(study)[0]["reason"] == "exit status 1: ValueError: no"


def test_a_spawned_child_has_the_cells_functions(hpd):
    write(
        hpd,
        "import multiprocessing as mp\ndef work(): print('in the child')",
        "if __name__ == '__main__': mp.get_context('spawn').Process(target=work).start()",
    )
    assert hpd.log(hpd.submit(command=COMMAND, wait=True, warm_start=False)) == "in the child\n"


def test_what_cannot_be_carried_over_is_refused_by_cell_and_line(hpd):
    def refusal(*words):
        return hpd.refusal("submit", "--", "python", *words, "nb.ipynb")

    for codes, words in [
        (["x = 1", "y = 2\n%store y"], "cell 3, line 2: hpd cannot run `%store y`"),
        (["%%sql\nselect 1"], "cell 2, line 1: hpd cannot run `%%sql`"),
        (["x = 1\n%%time"], "cell 2, line 2: `%%time` is not first"),
        (["%matplotlib\ndef f(:"], "cell 2, line 2: invalid syntax"),
        (["await f()"], "asyncio.run"),
        (["%%capture out\nprint(1)", "out.stdout"], "cell 2, line 1: hpd cannot capture"),
        ([], "has no code cells"),
    ]:
        write(hpd, *codes)
        assert words in refusal()
    write(hpd, "x <- 1", language="R")
    assert "written in R" in refusal()
    assert "Leave out -I" in refusal("-I")
    hpd.write("nb.ipynb", '{"worksheets": []}')
    assert "not a notebook of format 4" in refusal()
    assert hpd.json("ls") == []
