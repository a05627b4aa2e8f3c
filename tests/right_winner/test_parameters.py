"""A searched parameter takes effect, or the study stops. A script that has no fault runs on."""

import json
import os
import textwrap

import pytest

import hpctl

LR = {"lr": [0.25, 0.5]}
PARSER = """
import argparse, os, sys
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=1)
"""
DECLARED = "parser.add_argument('--lr', type=float, default=9)\n"
PLAIN = PARSER + DECLARED + "print(f'loss={parser.parse_args().lr}')"
DROPS = PARSER + "args, _ = parser.parse_known_args()\n"
#: A night's training, which only hpd ends.
NIGHT = "import time; time.sleep(600)"
UNPLACED = ["python", "train.py"]


@pytest.fixture
def submit(hpd, monkeypatch):
    """Submits a grid over a script, in a folder of its own."""
    for name in os.environ.keys() - hpd.env.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, value in {**hpd.env, "HPD_HOME": str(hpd.home)}.items():
        monkeypatch.setenv(name, value)

    def submit(name, script, files=(), **keys):
        for path, text in {"train.py": script, **dict(files)}.items():
            hpd.write(f"{name}/{path}", text)
        monkeypatch.chdir(hpd.work / name)
        study = {"name": name, "command": "python train.py", "parameters": LR, "metric": "loss"}
        return hpctl.submit({**study, "method": "grid", "warm_start": False, **keys})

    return submit


def ended(study):
    return study.wait(timeout=60, progress=False, check=False)


def case(script, **keys):
    return {"script": script, **keys}


def wrapped(text, script=PLAIN, **files):
    files = {"run.sh": text + "\necho done", **{f"{x}.py": y for x, y in files.items()}}
    return case(script, command="bash run.sh", files=files)


FAULTS = {
    "dropped": (case(DROPS + NIGHT), "no option --lr"),
    "dropped for its spelling": (
        case(
            PARSER + "parser.add_argument('--lr-x')\nargs, _ = parser.parse_known_args()\n" + NIGHT,
            parameters={"lr_x": LR["lr"]},
        ),
        "the nearest is --lr-x",
    ),
    "dropped and shown": (
        case(
            PARSER + "args, rest = parser.parse_known_args(sys.argv[1:])\n"
            "if rest: print('ignoring', rest)\n" + NIGHT
        ),
        "no option --lr",
    ),
    "dropped by two parsers": (
        case(DROPS + "parser.parse_known_args()[0]\nprint('train_loss=1')\n" + NIGHT),
        "no option --lr",
    ),
    "dropped by a helper's caller": (
        case(PARSER + "def get(): return parser.parse_known_args()\na, b = get()\nprint('loss=1')"),
        "no option --lr",
    ),
    "abbreviation": (
        case(PARSER + "parser.add_argument('--lr_decay')\nparser.parse_args()\nprint('loss=1')"),
        "the nearest is --lr_decay",
    ),
    "never placed": (case(PLAIN + "\n" + NIGHT, command=UNPLACED), "Add ${args}"),
    "never read": (case("print('loss=1')", command=UNPLACED), "never reads it"),
    "never read, warm": (case("print('loss=1')", command=UNPLACED, warm_start=True), "never reads"),
    "own list": (case(PLAIN.replace("parse_args()", "parse_args([])")), "never given"),
    "overruled": (case(PLAIN, command="python train.py ${args} --lr 3"), "overrules"),
    "wrapper forgets": (wrapped("python train.py"), '"$@"'),
    "wrapper hands on": (wrapped('python train.py "$@"', DROPS + "print('loss=1')"), "no option"),
    "placed by name": (case(DROPS + NIGHT, command="python train.py --rate ${lr}"), "--rate"),
    "also in a name": (
        case(DROPS + NIGHT, command="python train.py --out runs/${lr} ${args}"),
        "no option --lr",
    ),
    "click": (
        case(
            "import click\n@click.command()\n@click.option('--lr', default=9.0)\n"
            "def main(lr): print(f'loss={lr}')\nmain()",
            command=UNPLACED,
        ),
        "Add ${args}",
    ),
}


def test_a_parameter_without_effect_stops_the_study_and_is_named(submit):
    studies = {name: submit(name, **keys) for name, (keys, _) in FAULTS.items()}
    for name, study in studies.items():
        status = ended(study)
        assert (name, status.state, status.best) == (name, "failed", None)
        assert "parameter lr" in status.reason, name
        assert FAULTS[name][1] in status.reason, name


SOUND = {
    "second parser": case(
        DROPS + "print('loss=7')\n" + DECLARED + "print(f'loss={parser.parse_args().lr}')"
    ),
    "parser of a later import": case(
        DROPS + "import rest", files={"rest.py": PLAIN}, warm_start=True
    ),
    "pre-parser with a longer name": case(
        PARSER + "parser.add_argument('--lr_file')\n"
        "assert parser.parse_known_args()[0].lr_file is None\n" + PLAIN
    ),
    "subcommand": case(
        PARSER + "fit = parser.add_subparsers().add_parser('fit')\n"
        "fit.add_argument('--lr')\nprint(f'loss={parser.parse_args().lr}')",
        command="python train.py fit",
    ),
    "leftovers, late": case(
        PARSER + "args, rest = parser.parse_known_args()\nprint('loss=7')\n"
        "print('loss=' + dict(x.split('=') for x in rest)['--lr'])"
    ),
    "leftovers, at once": case(
        PARSER + "args, rest = parser.parse_known_args()\nprint('loss=' + rest[0][5:])"
    ),
    "leftovers for a program": case(
        PARSER + "import subprocess\nargs, rest = parser.parse_known_args()\n"
        "subprocess.run(['sh', '-c', 'echo loss=${0#*=}'] + rest)"
    ),
    "by hand": case("import sys; lr = sys.argv[1][5:]\n" + DROPS + "print(f'loss={lr}')"),
    "params, late": case(
        DROPS + "print('loss=7')\nimport hpd\nprint(f'loss={hpd.params()[\"lr\"]}')"
    ),
    "variable": case(
        PARSER + DECLARED + "import json\nparser.parse_args()\n"
        "print('loss=%s' % json.loads(os.environ['HPD_PARAMS'])['lr'])",
        command=UNPLACED,
    ),
    "file": case(
        PARSER + DECLARED + "import json\nparser.add_argument('file')\n"
        "print('loss=%s' % json.load(open(parser.parse_args().file))['lr'])",
        command="python train.py ${args_json_file}",
    ),
    "constant dropped": case(
        PLAIN.replace("parse_args()", "parse_known_args()[0]"), parameters={**LR, "note": "x"}
    ),
    "stages": wrapped(
        'python first.py "$@"\npython train.py "$@"', first=DROPS + "print('loss=7')"
    ),
    "wrapper takes it": wrapped('python train.py\necho "loss=${1#*=}"'),
    "another spelling": case(
        PLAIN.replace("'--lr'", "'--learning-rate', dest='lr'"),
        parameters={"learning_rate": LR["lr"]},
    ),
    "spawned worker": case(
        PARSER + DECLARED + "import multiprocessing\nif __name__ == '__main__':\n"
        "    lr = parser.parse_args().lr\n"
        "    worker = multiprocessing.get_context('spawn').Process()\n"
        "    worker.start(); worker.join(); print(f'loss={lr}')\n"
        "else: parser.parse_args([])"
    ),
    "one of an option's values": case(
        PARSER + "parser.add_argument('--rates', nargs=2, action='append')\n"
        "print('loss=' + parser.parse_args().rates[0][0])",
        command="python train.py --rates ${lr} 1 --rates 2 3",
    ),
    "ranks": case(PLAIN, resources={"ranks": 2}),
}


def check_sound(submit, cases):
    studies = {name: submit(name, **keys) for name, keys in cases.items()}
    for name, study in studies.items():
        assert (name, ended(study).reason) == (name, None)
        assert (name, [x.values for x in study.trials()]) == (name, [[0.25], [0.5]])


def test_a_parameter_may_arrive_by_any_route_and_late(submit):
    check_sound(submit, SOUND)


def test_a_parameter_may_be_for_some_configurations_only(submit):
    script = """
        parser.add_argument("--optimizer")
        if parser.parse_known_args()[0].optimizer == "sgd":
            parser.add_argument("--momentum", type=float)
        print("loss=%s" % getattr(parser.parse_known_args()[0], "momentum", 1))
    """
    parameters = {"optimizer": ["adam", "sgd"], "momentum": [0.5, 0.75]}
    study = submit("some", PARSER + textwrap.dedent(script), parameters=parameters)
    assert ended(study).state == "completed"
    assert sorted(x.values for x in study.trials()) == [[0.5], [0.75], [1], [1]]


VALUES = {
    "depth": None,
    "norm": None,
    "layers": [64, 32],
    "size": [3, 4],
    "tag": ["a b", "c"],
    "whole": [1, 2],
    "drop_rate": -1e-05,
    "bias": False,
}
SHOWS = {
    "argparse": """
        import argparse, json
        parser = argparse.ArgumentParser()
        parser.add_argument("--depth", type=int, default=3)
        parser.add_argument("--norm", default="batch", choices=["batch"], required=True)
        parser.add_argument("--layers", type=int, nargs="+")
        parser.add_argument("--size", type=int, nargs=2)
        parser.add_argument("--tag", action="append")
        parser.add_argument("--whole", type=json.loads)
        parser.add_argument("--drop-rate", type=float)
        parser.add_argument("--bias", type=type(True))  # submit refuses a plain `bool`
        print(json.dumps(vars(parser.parse_args())))
    """,
    "typer": """
        import json, typer
        def main(
            depth: int = 3, norm: str = typer.Option(), layers: list[int] = [],
            size: tuple[int, int] = (0, 0), tag: list[str] = [], whole: str = "",
            drop_rate: float = 0, bias: bool = True,
        ):
            print(json.dumps({**locals(), "whole": json.loads(whole)}))
        typer.run(main)
    """,
    "omegaconf": """
        import argparse, json
        from omegaconf import OmegaConf
        rest = argparse.ArgumentParser().parse_known_args()[1]
        print(json.dumps(OmegaConf.to_container(OmegaConf.from_dotlist(rest))))
    """,
    "hydra": """
        import hydra, json, omegaconf
        names = "depth norm layers size tag whole drop_rate bias".split()
        hydra.core.config_store.ConfigStore.instance().store("c", dict.fromkeys(names, 0))
        @hydra.main(config_name="c", version_base=None)
        def main(cfg):
            print(json.dumps(omegaconf.OmegaConf.to_container(cfg)))
        main()
    """,
}


def test_null_and_lists_arrive_as_written_also_in_a_rerun(submit, hpd):
    macros = [(name, "args") for name in ("argparse", "typer", "omegaconf")]
    macros += [("argparse", "args_no_equals"), ("hydra", "args_no_hyphens")]
    parameters = {name: {"value": x} for name, x in VALUES.items()}
    studies = [
        submit(
            f"{name} {macro}",
            "print('loss=1')" + textwrap.dedent(SHOWS[name]),
            command=f"python train.py ${{{macro}}}",
            parameters=parameters,
        )
        for name, macro in macros
    ]
    for study in studies:
        assert ended(study).state == "completed", study.logs(0)
        assert json.loads(study.logs(0).splitlines()[1]) == VALUES, study.name
    again = hpd.run("sh", "-c", studies[0].best().rerun).stdout
    assert json.loads(again.splitlines()[1]) == VALUES


@pytest.mark.long
def test_launchers_and_libraries_own_parsers_raise_no_alarm(submit):
    fields = (
        "import dataclasses, transformers\n@dataclasses.dataclass\nclass A:\n    {}: float = 9\n"
        "a, _ = transformers.HfArgumentParser(A).parse_args_into_dataclasses("
        "return_remaining_strings=True)\nprint('loss=%s' % dataclasses.astuple(a))"
    )
    check_sound(
        submit,
        {
            "torchrun": case(
                PLAIN.replace("'--lr'", "'--r', dest='lr'"),
                command="torchrun --nproc_per_node 1 train.py",
                parameters={"r": LR["lr"]},
            ),
            "dataclass": case(fields.format("lr")),
            "fire": case(DROPS + "import fire\nfire.Fire(lambda lr: print(f'loss={lr}'))"),
        },
    )
    for name, keys in {
        "misnamed field": case(fields.format("rate")),
        "dropped under torchrun": case(DROPS + NIGHT, command="torchrun train.py"),
    }.items():
        assert "no option --lr" in ended(submit(name, **keys)).reason
