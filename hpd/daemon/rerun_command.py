"""Writes the shell line that runs a trial again without the daemon, and overwrites nothing."""

import json
import os
import shlex
from itertools import groupby

from hpd.agent.attempt_spec import config_variables, routes, sweep_file, with_runtime_on_path
from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.protocol.command import ENVVAR, macros_in, render
from hpd.protocol.spec import StudySpec
from hpd.trial.parameter_receipts import ADAPTED

_NEWLINE = '"${HPD_NEWLINE%.}"'  # a command's output loses the newlines at its end


def words(
    spec: StudySpec, trial: Trial, own: str, params_file: str, new: str = "", mark: str = ""
) -> list[str]:
    """`own` is the trial's folder, and `new` one to write to instead. The submitter's variables
    may be secrets, so each stays as `${NAME}`, between two `mark`s."""
    names = [x.removeprefix(ENVVAR) for x in macros_in(spec.command) if x.startswith(ENVVAR)]
    env = {name: f"{mark}${{{name}}}{mark}" for name in names}
    paths = {"trial_dir": new or own, "params_file": params_file, "config": spec.config_copy(own)}
    return render(spec.command, trial.params, **paths, env=env)


def line(study: Study, trial: Trial, cwd: str, own: str, params_file: str, runtime: str) -> str:
    """The line loads hpd's hooks, which redirect what the script saves to a new folder."""
    folder = f"rerun-{study.id}-{trial.shown_number}"
    variables = {"HPD_PARAMS": json.dumps(trial.params)} if trial.params else {}
    if study.spec.parameters:
        variables["WANDB_SWEEP_PARAM_PATH"] = sweep_file(params_file)
    if ADAPTED in study.record.notes:  # the hooks must fit the values to the script again
        variables["HPD_ROUTES"] = routes(study.spec)
    variables |= config_variables(study.spec, cwd, own)
    variables["HPD_REDIRECT_OUTPUT"] = "1"
    variables["HPD_TRIAL_DIR"] = f"\0$PWD\0/{folder}"
    variables["PYTHONPATH"] = f"{runtime}\0${{PYTHONPATH:+:$PYTHONPATH}}\0"
    command = words(study.spec, trial, own, params_file, folder, "\0")
    command = with_runtime_on_path(command, runtime)
    run = [*(f"{name}={_quoted(x)}" for name, x in variables.items()), *map(_quoted, command)]
    start = f"cd {_quoted(cwd)} && mkdir -p {folder} && : > {folder}/files.ledger"
    # No hook keeps a program other than Python from overwriting these.
    for path in map(_quoted, study.record.contested_paths):
        start += f" && {{ [ ! -e {path} ] || cp -a --backup=t -t {folder} -- {path}; }}"
    text = f"{start} && {' '.join(run)}"
    return "HPD_NEWLINE=$(printf '\\n.') && " * (_NEWLINE in text) + text


def _quoted(word: str) -> str:
    """Quotes a word for the shell, which will expand only the parts between NULs."""
    parts = enumerate(word.split("\0"))
    return "".join(f'"{x}"' if at % 2 else _printable(x) for at, x in parts) or "''"


def _printable(text: str) -> str:
    """Quoted for any POSIX shell, in characters that a terminal shows as they are."""
    lines = (groupby(line, str.isprintable) for line in text.split("\n"))
    return _NEWLINE.join("".join(_quoted_run("".join(run)) for _, run in runs) for runs in lines)


def _quoted_run(text: str) -> str:
    if text.isprintable():
        return shlex.quote(text)
    escapes = "".join(f"\\{byte:03o}" for byte in os.fsencode(text))
    return f"\"$(printf '{escapes}')\""
