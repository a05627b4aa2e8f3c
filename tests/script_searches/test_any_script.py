"""Scripts that combine ordinary habits end as they do under plain Python.

Each seed writes one script. `scripts/long-tests -k any_script` tries many more.
"""

import random
import textwrap
from typing import NamedTuple

import pytest


class Habit(NamedTuple):
    above: str = ""
    inside: str = ""  # the objective, which has `trial`, its `n`, and its value `x`
    result: str = "0"  # what the script prints afterwards
    callback: str = ""
    keeps_last: bool = False  # a file ends as that of the last trial to run
    shows_late: bool = False  # a trial may finish before an earlier one is found to have changed it


#: Their objectives leave the script's memory alone.
READING = [
    Habit("open('loads', 'a').write('once\\n')", result="open('loads').read()"),
    Habit(
        "shutil.rmtree('out', ignore_errors=True); os.makedirs('out')",
        "Path(f'out/{n}.pt').write_text(str(x))",
        "sorted(os.listdir('out'))",
    ),
    Habit(
        "open('rows.csv', 'w').write('n,x\\n')",
        "with open('rows.csv', 'a') as rows: rows.write(f'{n},{x}\\n')",
        "len(open('rows.csv').readlines())",
    ),
    Habit(
        inside="""
        is_new = not os.path.exists('sheet.csv')
        with open('sheet.csv', 'a') as sheet: sheet.write('n,x\\n' * is_new + f'{n},{x}\\n')
        """,
        result="open('sheet.csv').readline()",
    ),
    Habit("log = open('log.txt', 'w'); print('start', file=log)", "print(n, file=log)"),
    Habit(
        "logging.basicConfig(filename='run.log', level='INFO'); logging.info('set up')",
        "logging.getLogger('mine').info('trial %d', n)",
    ),
    Habit(
        inside="Path('ckpt.pt').write_text(str(x)); nap(); x = float(Path('ckpt.pt').read_text())",
        result="Path('ckpt.pt').read_text()",
        keeps_last=True,
    ),
    Habit(
        "Path('init.pt').write_text('0')",
        "Path('init.pt').write_text(str(x))",
        "Path('init.pt').read_text()",
        keeps_last=True,
    ),
    Habit(inside="os.mkdir(f'trial-{n}'); open(f'trial-{n}/done', 'x').close()"),
    Habit(
        inside="""
        shutil.rmtree('work', ignore_errors=True); os.makedirs('work')
        Path(f'work/{n}').write_text('1')
        """,
        result="os.listdir('work')",
        keeps_last=True,
    ),
    Habit(inside="Path('tmp.bin').write_text(str(n)); nap(); os.remove('tmp.bin')"),
    Habit(
        inside="""
        if n == 0 or x < trial.study.best_value: Path('top.pt').write_text(str(x))
        """,
        result="Path('top.pt').read_text()",
    ),
    Habit(
        inside="Path('model.bin').write_text(str(x))",
        callback="if study.best_trial.number == done.number: shutil.copy('model.bin', 'kept.bin')",
        result="Path('kept.bin').read_text()",
        keeps_last=True,
    ),
    Habit(
        inside="""
        if not os.path.exists('cache.dat'): Path('cache.dat').write_text('.' * 2000)
        assert len(Path('cache.dat').read_text()) == 2000
        """
    ),
    Habit("table = np.arange(300_000.0)", "assert table[1000:].sum() > 0"),
    Habit("texts = [{'id': i} for i in range(5000)]", "assert sorted(texts, key=len)[0]"),
    Habit("chance = np.random.default_rng(0)", "chance.random(); random.random()"),
    Habit("square = functools.lru_cache(lambda v: v * v)", "square(n)"),
    Habit(
        "Path('data.txt').write_text('abc'); data = open('data.txt')",
        "data.seek(0); nap(); assert data.read() == 'abc'",
    ),
    Habit(inside="trial.set_user_attr('n', [n])", result="study.best_trial.user_attrs['n']"),
    Habit("heard = []", callback="heard.append(done.number)", result="sorted(heard)"),
    Habit("atexit.register(lambda: open('exits', 'a').write('once\\n'))"),
    Habit("scratch = tempfile.TemporaryDirectory()", result="os.path.isdir(scratch.name)"),
]
CHANGING = [
    Habit(
        "best = 99",
        "global best\nif x < best: best = x; Path('best.json').write_text(str(x))",
        "best, Path('best.json').read_text()",
    ),
    Habit("seen = []", "seen.append(n)", "seen"),
    Habit("by_number = {}", "by_number[n] = x", "by_number"),
    Habit("late = {}", "if n == 3: late['at'] = n", "late", shows_late=True),
    Habit("folds = np.zeros(200_000)", "folds[n * 9000 + 5000] = x", "folds.sum()"),
    Habit("few = np.zeros(9)", "few[n] = x", "few.tolist()"),
    Habit("args = argparse.Namespace(x=0)", "args.x = x", "args"),
    Habit(
        "packed = gzip.open('../%d.gz' % os.getpid(), 'wt')",
        "print(n, file=packed)",
        "packed.close(), gzip.open(packed.name).read()",
    ),
    Habit(
        "archive = zipfile.ZipFile('../%d.zip' % os.getpid(), 'w')",
        "archive.writestr(str(n), 'x')",
        "archive.close(), zipfile.ZipFile(archive.filename).namelist()",
    ),
    Habit(
        inside="with zipfile.ZipFile('all.zip', 'a') as z: z.writestr(str(n), 'x')",
        result="sorted(zipfile.ZipFile('all.zip').namelist()), os.remove('all.zip')",
    ),
    Habit(
        "db = sqlite3.connect(':memory:'); db.execute('CREATE TABLE t (n)')",
        "db.execute('INSERT INTO t VALUES (?)', [n])",
        "db.execute('SELECT * FROM t').fetchall()",
    ),
    Habit(
        "os.makedirs('runs')",
        """
        run = f'runs/exp{len(os.listdir("runs"))}'; os.makedirs(run, exist_ok=True)
        Path(run, 'model').write_text(str(n)); trial.set_user_attr('run', run)
        """,
        "[Path(t.user_attrs['run'], 'model').read_text() for t in study.trials],"
        "sorted(t.user_attrs['run'] for t in study.trials)",
    ),
    Habit(
        "Path('helper.py').write_text('notes = []')",
        "import helper; helper.notes.append(n)",
        "__import__('helper').notes, shutil.rmtree('__pycache__', ignore_errors=True)",
    ),
    Habit("ids = itertools.count()", "next(ids)", "next(ids)"),
    Habit(
        """
        class Tracker:
            calls = 0
            def add(self): self.calls += 1
        tracker = Tracker()
        """,
        "tracker.add()",
        "tracker.calls",
    ),
    Habit(
        """
        def counter():
            total = 0
            def add(v):
                nonlocal total
                total += v
                return total
            return add
        add = counter()
        """,
        "add(n + 1)",
        "add(0)",
    ),
    Habit(
        "class Model: pass",
        "trial.set_user_attr('model', Model())",
        "type(study.best_trial.user_attrs['model']).__name__",
    ),
    Habit(
        inside="""
        record = float(Path('record').read_text()) if os.path.exists('record') else 99
        if x < record: Path('record').write_text(str(x))
        """,
        result="Path('record').read_text()",
        shows_late=True,
    ),
]
SCRIPT = """\
import argparse, atexit, functools, gzip, itertools, logging, os, random, shutil, sqlite3
import tempfile, time, zipfile
from pathlib import Path
import numpy as np, optuna
optuna.logging.set_verbosity(optuna.logging.ERROR)
nap = lambda: time.sleep(random.random() / 10)
{above}
def objective(trial):
    n, x = trial.number, trial.suggest_float("x", 0, 9)
{inside}
    nap()
    return x
def callback(study, done):
{callback}
    pass
study = optuna.create_study(storage={storage!r})
for x in {values}:
    study.enqueue_trial({{"x": x}})
for count in {counts}:
    study.optimize(objective, n_trials=count, callbacks=[callback])
    open("searches", "a").write("one\\n")
print([(t.number, t.value) for t in study.trials])
{result}
"""


def write_script(chance, habits):
    def lines(part, indent=""):
        texts = (textwrap.dedent(getattr(x, part)).strip() for x in habits)
        return textwrap.indent("\n".join(texts), indent)

    return SCRIPT.format(
        above=lines("above"),
        inside=lines("inside", "    "),
        callback=lines("callback", "    "),
        result="\n".join(f"print({x.result})" for x in habits),
        storage=chance.choice(
            [None] * 5 + ["sqlite:///../%d.db"] * ("Model" not in lines("above"))
        ),
        values=chance.sample([float(x) for x in range(1, 9)], 6),
        counts=chance.choice([[6], [6], [4, 2]]),
    ).replace("%d.db'", "%d.db' % os.getpid()")


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(x, marks=pytest.mark.long) for x in range(24, 200))]
)
def test_results_and_files_are_those_of_plain_python(hpd, job, seed):
    chance = random.Random(seed)
    changing = [CHANGING[(seed - seed // 4) % len(CHANGING)]] * bool(seed % 4)
    habits = chance.sample(READING, 8) + changing
    chance.shuffle(habits)
    script = write_script(chance, habits)
    # Side by side, a trial that starts again in place would then run after later ones.
    is_in_order = any(x.shows_late for x in habits) and any(x.keeps_last for x in habits)
    options = ["--max-concurrent=1"] * is_in_order
    assert job.run(script, *options) == job.plain(script), script
    assert job.files() == job.files("../plain"), script
    assert job.states() == ["completed"] * 6
    assert changing or "in place" not in job.notes, script


@pytest.mark.parametrize("habit", [x for x in CHANGING if x.shows_late], ids=lambda x: x.result[:9])
def test_a_change_that_shows_late_is_not_lost_side_by_side(hpd, job, habit):
    script = write_script(random.Random(0), [habit])
    assert job.run(script) == job.plain(script), script
