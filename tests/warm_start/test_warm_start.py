"""A warm trial can't be told from plain Python. Each probe runs both ways, and must agree."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.bench import until

PROBES = {
    "identity": """
        import inspect, os, sys, lib
        print(sys.argv, getattr(sys, "orig_argv", 0), sys.path, sys.flags, sys.executable)
        print(__name__, __file__, __package__, __doc__, __spec__ and __spec__.name)
        print(sorted(globals()), type(__loader__), type(__builtins__))
        print(sys.modules["__main__"].__dict__ is globals(), [x.function for x in inspect.stack()])
        print(os.getcwd(), oct(os.umask(0)), sys.getrecursionlimit())
        print(open("/proc/self/cmdline").read().split("\\0"))
    """,
    "descriptors": """
        import os, sys, lib
        print(sorted(os.listdir("/proc/self/fd")), repr(sys.stdin.read()))
        for stream in sys.stdin, sys.stdout, sys.stderr:
            print(stream, stream.isatty(), stream.seekable(), stream.errors, stream.line_buffering)
    """,
    "signals": """
        import os, signal, subprocess, lib
        print([(n, signal.getsignal(n)) for n in sorted(signal.valid_signals())])
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1))
        print(subprocess.run(["false"]).returncode)
        os.kill(os.getpid(), signal.SIGINT)
    """,
    "machinery": """
        import gc, multiprocessing, random, sys, threading, warnings, lib
        print(gc.isenabled(), gc.get_threshold(), warnings.filters, sys.gettrace(), sys.excepthook)
        print(threading.active_count(), threading.current_thread().name)
        print(multiprocessing.current_process().name, multiprocessing.parent_process())
        print(random.seed.__qualname__, type(sys.argv), hasattr(sys, "ps2"))
    """,
    "traceback": "import lib\ndef f(): raise ValueError('x')\nf()",
    "syntax error": "import lib\ndef f(:",
    "exit status": "import sys, lib; sys.exit(42)",
    "exit message": "import lib; raise SystemExit('bye')",
    "exit with names gone": "import lib; del __file__, __cached__; raise SystemExit(3)",
    "exit with no names": "import lib\ntry: raise SystemExit(3)\nfinally: globals().clear()",
    "unclosed database": """
        import lib, sqlite3
        db = sqlite3.connect("result-main.db"); db.execute("PRAGMA journal_mode = WAL")
        db.execute("CREATE TABLE t (x)")
    """,
    "last hook of an extension": """
        import ctypes, lib
        ctypes.pythonapi.Py_AtExit(ctypes.cast(ctypes.CDLL(None).abort, ctypes.c_void_p))
    """,
    "output that can't be flushed": """
        import sys, lib
        sys.stdout = open("/dev/full", "w"); print("lost")
    """,
    "order of leaving": """
        import atexit, threading, lib
        class Last:
            def __del__(self): print("finalised", LABEL)
        LABEL, last = "with its globals", Last()
        atexit.register(print, "the script's hook")
        threading.Thread(target=lambda: threading.main_thread().join() or print("thread")).start()
    """,
    "unclosed files": """
        import ctypes, lib
        text = open("result-text", "w"); text.write("text")
        lib.kept = open("result-kept", "wb"); lib.kept.write(b"held by a library")
        libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(b"result-c", b"w")))
    """,
    "unclosed archives": """
        import gzip, lib
        lib.kept = gzip.GzipFile("result.gz", "wb", mtime=0); lib.kept.write(b"needs its trailer")
    """,
    "suspended generator": """
        import lib
        def rows():
            try: yield 1
            finally: print("cleaned up", LABEL)
        LABEL = "with its globals"
        reader = rows(); next(reader)
    """,
    "suspended asynchronous generator": """
        import lib
        async def rows():
            try: yield 1
            finally: print("cleaned up", LABEL)
        LABEL = "with its globals"
        reader = rows(); list(reader.__anext__())
    """,
    "daemon thread in the middle of a write": """
        import os, select, threading, lib
        out, into = os.pipe()
        threading.Thread(target=open(into, "wb").write, args=[bytes(2**20)], daemon=True).start()
        select.select([out], [], [])
    """,
    "frozen by the script": """
        import gc, lib
        lib.kept = open("result-kept", "w"); lib.kept.write("held by a library"); gc.freeze()
    """,
    "failure that a hook lets go of": """
        import sys, lib
        def hook(*_): del sys.last_value, sys.last_traceback
        sys.excepthook = hook; raise ValueError
    """,
    "own output stream": """
        import sys, lib
        class Stream:
            def write(self, text, put=sys.stdout.write): put(text)
            def flush(self): self.write("flushed ")
        sys.stdout = Stream()
    """,
    "lazy module": """
        import importlib.util as u, sys, lib
        spec = u.find_spec("this"); spec.loader = u.LazyLoader(spec.loader)
        sys.modules["this"] = lib.kept = u.module_from_spec(spec); spec.loader.exec_module(lib.kept)
    """,
    "variables before imports": """
        import os
        from os import environ
        print(os.environ.get("SETTING"))
        VALUE = "literal"
        environ["SETTING"] = VALUE
        os.environ.setdefault("SETTING", "ignored")
        import lib
        os.environ["SETTING"] = "too late"
        print(lib.SETTING, os.environ["SET_BY_LIB"])
    """,
    "variables set by an own module": "import settings\nimport lib\nprint(lib.SETTING)",
    "optional import": """
        try:
            import missing
        except ImportError:
            missing = None
        import lib
        print(missing)
    """,
    "optional name": """
        try:
            from typing import NoSuchThing
        except ImportError:
            NoSuchThing = None
        import lib
    """,
    "warning filters": """
        import warnings
        warnings.filterwarnings("ignore", category=UserWarning)
        import warns, lib
        print(warnings.filters, warnings.filterwarnings.__name__)
    """,
    "deprecated import": "import os\nimport warns, lib",
    "path entry that is already there": """
        import os, sys
        sys.path.append(os.getcwd() + "/site-packages")
        import lib
        print(sys.path)
    """,
    "generator of an own module": "import lib, rows; lib.kept = rows.read(); next(lib.kept)",
    "path entry": """
        import sys
        from pathlib import Path
        sys.path.insert(0, str(Path(__file__).resolve().parent / "vendored"))
        import other, lib
        print(other.WHERE, sys.path)
    """,
    "relative path entry": """
        import os, sys, lib
        sys.path.insert(0, ".")
        os.chdir("vendored")
        import other
        print(other.WHERE)
    """,
    "relative path entry that an import has used": """
        import os, sys
        sys.path.insert(0, ".")
        import select, json, lib
        os.chdir("vendored")
        import other
        print(other.WHERE)
    """,
    "path entry that is made later": """
        import os, shutil, sys, lib
        sys.path.insert(0, os.path.abspath("made"))
        shutil.copytree("vendored", "made")
        import other
        print(other.WHERE, shutil.rmtree("made"))
    """,
    "seeded by a library": "import lib, seeds, random; print(random.random())",
    "spawned children": """
        import multiprocessing, lib
        def double(x): return 2 * x
        if __name__ == "__main__":
            pool = multiprocessing.get_context("spawn").Pool(1)
            print(pool.map(double, [1, 2]))
            pool.close(); pool.join()
    """,
}
WARNS = """
    import warnings
    warnings.warn("a remark")
    warnings.warn("an old module", DeprecationWarning, stacklevel=2)
    warnings.simplefilter("always", BytesWarning)
"""
LIB = """
    import atexit, os
    SETTING = os.environ.get("SETTING")
    os.environ["SET_BY_LIB"] = "yes"
    atexit.register(print, "the library's hook")
    with open(os.environ["IMPORTS"], "a") as log:
        log.write("imported" + " by a trial" * ("HPD_TRIAL" in list(os.environ)) + "\\n")
"""


@pytest.fixture
def lab(hpd):
    hpd.write("site-packages/lib.py", LIB)
    hpd.write("site-packages/other.py", "WHERE = 'installed'")
    hpd.write("site-packages/seeds.py", "import random; random.seed(1)")
    hpd.write("site-packages/warns.py", WARNS)
    hpd.write("rows.py", "def read():\n try: yield 1\n finally: print('cleaned up')")
    hpd.write("vendored/other.py", "WHERE = 'vendored'")
    hpd.write("settings.py", "import os\nos.environ.update({'SETTING': 'from settings'})")
    hpd.env |= {"PYTHONPATH": str(hpd.work / "site-packages"), "IMPORTS": str(hpd.work / "imports")}
    hpd.env |= {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}  # as hpd would set them
    return hpd


def take_results(lab):
    found = {path.name: path.read_bytes() for path in lab.work.glob("result*")}
    for name in found:
        (lab.work / name).unlink()
    return found


def assert_alike(lab, *command, start="warm"):
    plain = lab.run(*command, status=None, stderr=subprocess.STDOUT)
    expected = plain.stdout, plain.returncode, take_results(lab)
    job = lab.json("submit", "--wait", "--", *command, status=int(plain.returncode != 0))
    (attempt,) = lab.trials(job)[0]["attempts"]
    assert (lab.log(job), attempt["exit_status"], take_results(lab)) == expected
    assert attempt["start"] == start
    return attempt


def other_pythons(in_ci="3.9"):
    """The oldest that trials support, and the newest, where PATH or pyenv has them."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser() / "versions"
    for version in ("3.9", "3.13"):
        found = [*pyenv.glob(f"{version}.*/bin/python"), shutil.which(f"python{version}")]
        marks = [] if found[0] else [pytest.mark.skip(reason=f"no Python {version} here")]
        marks += [] if version == in_ci else [pytest.mark.long]
        yield pytest.param([found[0], "probe.py"], id=version, marks=marks)


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(["python", "probe.py"], id="script"),
        pytest.param(["python", "-m", "probe"], id="module", marks=pytest.mark.long),
        *other_pythons(in_ci=None),
    ],
)
def test_probes_agree_with_plain_python(lab, command):
    for name, probe in PROBES.items():
        print("probe:", name)
        lab.write("probe.py", probe)
        assert_alike(lab, *command, "--flag", "two words")
        # All but the spawned child found the library already imported.
        assert lab.read("imports").count("by a trial") == (name == "spawned children")


@pytest.mark.parametrize(
    "command",
    [
        "python -u -B -W error -X utf8 package/probe.py",
        "python -P ./package/probe.py",
        "python -m package.probe",
        "python -O -m package",
        "env SETTING=given python link.py",
    ],
)
def test_interpreter_options_and_packages_agree_with_plain_python(lab, command):
    lab.write("package/__init__.py", "print('the package')")
    lab.write("package/__main__.py", PROBES["identity"])
    (lab.work / "link.py").symlink_to(lab.write("package/probe.py", PROBES["identity"]))
    assert_alike(lab, *command.split(), "-m", "x")
    assert "by a trial" not in lab.read("imports")


def test_long_arguments_get_past_an_import_that_sets_a_socket_timeout(lab):
    lab.write("site-packages/impatient.py", "import socket; socket.setdefaulttimeout(30)")
    lab.write("probe.py", "import impatient, sys; print(sum(map(len, sys.argv)))")
    assert_alike(lab, "python", "probe.py", *["x" * 100_000] * 4)


def test_imports_are_spared_full_collections_and_keep_their_collector_settings(lab):
    heavy = """
        import gc
        SEEN = gc.isenabled(), gc.get_threshold()
        before = gc.get_stats()[2]["collections"]
        kept = [[] for _ in range(500_000)]
        print(gc.get_stats()[2]["collections"] - before, file=open("full", "a"))
        gc.set_threshold(5000)
        gc.disable()
    """
    lab.write("site-packages/heavy.py", heavy)
    shown = "heavy.SEEN, gc.isenabled(), gc.get_threshold(), gc.callbacks"
    lab.write("probe.py", f"import gc, heavy; print({shown})")
    assert_alike(lab, "python", "probe.py")
    plain, warm = map(int, lab.read("full").split())
    assert plain > warm == 0


def test_imports_are_done_once_and_own_code_only_in_trials(lab):
    lab.write("site-packages/noisy.py", "print('printed on import')")
    lab.write("helpers.py", "import noisy\nprint('own code', file=open('own', 'a'))")
    study = lab.submit("import lib, helpers", wait=True, run_cap=4)
    assert (lab.read("imports"), lab.read("own").count("own code")) == ("imported\n", 4)
    assert lab.log(study) == "printed on import\nthe library's hook\n"


def test_imports_after_an_unknown_line_are_left_to_the_trial(lab):
    study = lab.submit(
        "import os, sys\nos.environ['SETTING'] = sys.argv[1]\nimport lib\nprint(lib.SETTING)",
        wait=True,
        method="grid",
        parameters={"x": [1, 2]},
    )
    assert [lab.log(study, number).split()[0] for number in (0, 1)] == ["--x=1", "--x=2"]


def test_a_star_import_may_replace_a_value_that_was_known(lab):
    lab.write("local.py", "VALUE = 'local'")
    script = "import os\nVALUE = 'default'\nfrom local import *\nos.environ['SETTING'] = VALUE"
    lab.write("probe.py", f"{script}\nimport lib\nprint(lib.SETTING)")
    assert_alike(lab, "python", "probe.py")


def test_a_new_study_never_gets_imports_from_before_it_was_submitted(lab):
    for value in "ab":
        lab.write("site-packages/other.py", f"WHERE = '{value * ord(value)}'")
        assert lab.log(lab.submit("import other; print(other.WHERE)", wait=True))[0] == value


@pytest.mark.parametrize("change", ["edit", "kill"])
def test_a_template_outlasts_an_edit_and_is_replaced_after_its_death(lab, change):
    script = "import os\nos.environ['SETTING'] = '{}'\nimport lib\nprint(lib.SETTING)\nimport gate"
    lab.write("gate.py", "wait_for('go')")
    lab.env["PYTHONDONTWRITEBYTECODE"] = "1"  # a new __pycache__ would pass for an installation
    study = lab.submit(script.format("old"), run_cap=2, max_concurrent=1)
    until(lambda: lab.log(study))
    if change == "edit":
        lab.write("train.py", script.format("new"))
    else:
        (template,) = lab.titled("hpd template")
        template.kill()
        until(lambda: not template.is_running())
    lab.touch("go")
    lab.ctl("wait", study["id"])
    assert [x["start"] for x in lab.trials(study)[1]["attempts"]] == ["warm"]
    assert lab.log(study, 1).startswith("old")
    assert lab.read("imports") == "imported\n" * (1 if change == "edit" else 2)


def test_slow_imports_before_an_unsafe_one_stay_warm(lab):
    lab.write("site-packages/slow.py", "import time; time.sleep(0.6)")
    lab.write("site-packages/unsafe.py", "log = open('shared.log', 'a')")
    study = lab.submit("import slow, lib, unsafe", wait=True, run_cap=3)
    assert {trial["attempts"][0]["start"] for trial in lab.trials(study)} == {"warm"}
    assert lab.read("imports") == "imported\n" * 2
    assert "shared.log open" in study["notes"][0]


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)", "initialises CUDA"),
        ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", "thread"),
        ("log = open('shared.log', 'a')", "keeps .*shared.log open"),
        ("import os; os.getenv('HPD_TRIAL')", "reads HPD_TRIAL"),
        ("import os; ENV = os.environ.copy()", "a copy of the environment"),
        ("import json, os; ENV = json.dumps({**os.environ})", "a copy of the environment"),
        ("import tempfile; DIR = tempfile.mkdtemp(dir='.')", "keeps .*tmp.* for itself"),
        ("import os; os.mkdir(f'scratch-{os.getpid()}')", "keeps scratch-"),
        ("import tempfile as t; D = t.TemporaryDirectory(); F = [D.name + '/x']", "for itself"),
        ("import os; DIR = f'/tmp/work-{os.getpid()}'", "keeps /tmp/work-"),
        ("import os, pathlib; C = {'dir': pathlib.Path('w', str(os.getpid()))}", "keeps w/"),
        ("import random, time; R = random.Random(time.time())", "seeds a generator"),
        ("import os, random; random.seed(os.urandom(8))", "seeds a generator"),
        ("import numpy, time; numpy.random.seed(int(time.time()))", "seeds a generator"),
        ("import numpy, os; R = numpy.random.default_rng(os.getpid())", "seeds a generator"),
        ("import sys; print(sys.argv[1:])", "reads the command's arguments"),
        ("import os; os.umask(0o007)", "changes the umask"),
        ("import settings", "settings.py, which is your own code"),
        ("raise OSError('broken')", "importing unsafe raises OSError"),
        ("import ctypes; ctypes.string_at(0)", "exited"),
    ],
)
def test_an_import_that_cannot_be_forked_makes_trials_cold(
    lab, stand_in_libraries, library, reason
):
    lab.env["LD_LIBRARY_PATH"] = str(stand_in_libraries)
    lab.write("site-packages/unsafe.py", library)
    lab.write("probe.py", "import unsafe; print('ran')")
    job = lab.json("submit", "--wait", "--", "python", "probe.py", "x", status=None)
    assert re.search(reason, lab.trials(job)[0]["attempts"][0]["cold_reason"])
    plain = lab.run("python", "probe.py", "x", status=None, stderr=subprocess.STDOUT)
    assert lab.log(job) == plain.stdout


def test_loading_cuda_without_initialising_it_stays_warm(lab, stand_in_libraries):
    lab.env["LD_LIBRARY_PATH"] = str(stand_in_libraries)
    lab.write("site-packages/loads.py", "import ctypes; ctypes.CDLL('libcuda.so.1')")
    assert lab.study("import loads")[0]["attempts"][0]["start"] == "warm"


@pytest.mark.parametrize("folder", [".", "src"])
def test_an_own_module_with_a_standard_name_wins_as_usual(lab, folder):
    lab.write(f"{folder}/selectors.py", "MINE = True")
    lab.write(
        "probe.py", "import sys; sys.path.insert(0, 'src'); import selectors as s; print(s.MINE)"
    )
    assert_alike(lab, "python", "probe.py", start="cold")


def test_an_import_that_reads_the_cards_gets_a_template_for_each(bench):
    bench.start("--simulate-gpus=2x8GiB")
    bench.write("site-packages/peek.py", "import os; CARDS = os.getenv('CUDA_VISIBLE_DEVICES')")
    trials = bench.study(
        "import os, peek; assert peek.CARDS == os.environ['CUDA_VISIBLE_DEVICES']",
        run_cap=6,
        resources={"gpu_memory": "exclusive"},
        env={"PYTHONPATH": "site-packages"},
    )
    runs = {(t["state"], t["attempts"][0]["start"], *t["attempts"][0]["gpus"]) for t in trials}
    assert runs == {("completed", "warm", 0), ("completed", "warm", 1)}


@pytest.mark.parametrize("command", [["python", "probe.py"], *other_pythons(in_ci=None)])
def test_each_trial_has_a_librarys_temporary_folder_to_itself(lab, command):
    lab.write("site-packages/scratch.py", "import tempfile; DIR = tempfile.TemporaryDirectory()")
    (temporary := lab.work.parent / "tmp").mkdir()
    lab.env["TMPDIR"] = str(temporary)
    lab.write("probe.py", "import os, scratch; os.mkdir(scratch.DIR.name + '/mine')")
    trials = lab.study(command=list(map(str, command)), run_cap=2, max_concurrent=1)
    assert [(t["state"], t["attempts"][0]["start"]) for t in trials] == [("completed", "warm")] * 2
    assert not list(temporary.iterdir())


def test_torch_works_and_leaves_as_in_plain_python(lab):
    lab.env["OMP_NUM_THREADS"] = "2"
    script = """
        import atexit, ctypes, sys, torch, lib
        if __name__ == "__main__":
            torch.manual_seed(0)
            print(torch.get_num_threads(), (torch.rand(600, 600) @ torch.rand(600, 600)).sum())
            for method in ("fork", "spawn"):
                loader = torch.utils.data.DataLoader(
                    range(4), 2, shuffle=True, num_workers=1, multiprocessing_context=method
                )
                print(list(loader))
            text = open("result-text", "w"); text.write("never closed")
            libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_void_p
            libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(b"result-c", b"w")))
            atexit.register(print, "the script's hook")
            sys.exit(3)
    """
    lab.write("probe.py", script)
    assert_alike(lab, "python", "probe.py")


def test_each_trial_has_fresh_random_state(lab):
    library = """
        import random, numpy, torch
        RNG, NEW, OLD = random.Random(), numpy.random.default_rng(), numpy.random.RandomState()
        (CHILD,), FIXED, TORCH = NEW.spawn(1), numpy.random.default_rng(1), torch.Generator()
        TORCH.seed()
    """
    lab.write("site-packages/own_generator.py", library)
    study = lab.submit(
        """
        import json, multiprocessing, random, tempfile, numpy.random, own_generator, torch
        draws = [random.random(), numpy.random.rand(), torch.rand(1).item(), tempfile.mktemp()]
        draws += [own_generator.RNG.random(), multiprocessing.current_process().authkey.hex()]
        from own_generator import NEW, OLD, CHILD, FIXED, TORCH
        draws += [x.random() for x in (NEW, OLD, CHILD, *NEW.spawn(1))]
        draws += [torch.rand(1, generator=TORCH).item(), FIXED.random()]
        print(json.dumps(draws))
        """,
        wait=True,
        run_cap=3,
    )
    assert {trial["attempts"][0]["start"] for trial in lab.trials(study)} == {"warm"}
    draws = [json.loads(lab.log(study, number)) for number in range(3)]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [3] * 11 + [1]


def test_seeds_that_a_library_sets_are_kept(lab):
    lab.write(
        "site-packages/fixes.py", "import numpy, torch; numpy.random.seed(1); torch.manual_seed(1)"
    )
    lab.write("probe.py", "import fixes, numpy, torch; print(numpy.random.rand(), torch.rand(1))")
    assert_alike(lab, "python", "probe.py")


def test_an_import_that_computes_on_threads_makes_trials_cold_rather_than_hang(lab):
    lab.env["OMP_NUM_THREADS"] = "2"
    lab.write("site-packages/computes.py", "import torch; torch.ones(2000, 2000).exp()")
    lab.write("probe.py", "import computes, torch; print(torch.ones(2000, 2000).exp().mean())")
    assert "thread pool" in assert_alike(lab, "python", "probe.py", start="cold")["cold_reason"]
