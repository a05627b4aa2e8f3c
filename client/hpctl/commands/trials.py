"""`hpctl trials` lists a study's trials."""

import os
import time

from hpctl import queries
from hpctl.terminal import metric_columns, phrases
from hpctl.terminal.output import print_json, print_table, remark, say, study_command
from hpd.protocol.hardware import LOCAL
from hpd.protocol.units import format_duration, format_size
from hpd.protocol.views import StudyView, TrialView

_MAX_SERIES, _MAX_NAME_LENGTH = 4, 40


@study_command
def trials(study: str, as_json: bool) -> None:
    """List a study's trials.

    A number in parentheses is only the last report of a trial that has not completed.

    \b
    Examples:
      hpctl trials spam
      hpctl trials spam --json | jq '.[].value'
    """
    view = queries.study(study)
    found = queries.trials(view.id)
    if as_json:
        print_json(found)
    elif not found:
        say(f"{phrases.title(view)} has no trials yet.")
    else:
        metrics = [metric.name for metric in view.metrics]
        others = metric_columns.other_series(view.metrics, found)
        shown = others[:_MAX_SERIES]
        metrics += [phrases.first_line(name, _MAX_NAME_LENGTH) or "" for name in shown]
        header = ["TRIAL", "MEMBER", "PARENT", "STATE", *metrics, "STEP", "TIME", "START"]
        header += ["NODE", "GPUS", "PEAK", "RETRIED", "CHANGED", "PARAMS", "REASON"]
        has_nodes = any(x.node != LOCAL for trial in found for x in trial.attempts)
        print_table(header, (_row(view, trial, shown, has_nodes) for trial in found))
        if left_out := len(others) - len(shown):
            remedy = f"See: hpctl trials {view.id} --json"
            remark(f"The table leaves out {left_out} more series. {remedy}")


def _row(study: StudyView, trial: TrialView, series: list[str], has_nodes: bool) -> list[object]:
    values = metric_columns.result_or_last_report(trial, study.metrics)
    values += [metric_columns.last_report(trial, name) for name in series]
    form = "{}" if trial.state == "completed" else "({})"
    last = trial.attempts[-1] if trial.attempts else None
    changed = dict.fromkeys(path for attempt in trial.attempts for path in attempt.code_changed)
    return [
        trial.number,
        trial.member,
        phrases.parent(trial),
        trial.state,
        *(None if x is None else form.format(phrases.value(x)) for x in values),
        trial.step,
        last and last.started and format_duration((last.ended or time.time()) - last.started),
        last and last.start,
        last.node if last and has_nodes else None,
        last and ",".join(map(str, last.gpus)),
        format_size(last.gpu_peak) if last and last.gpu_peak else None,
        ",".join(str(x.outcome) for x in trial.attempts[:-1] if x.outcome != "paused"),
        ",".join(os.path.basename(path) for path in changed),
        phrases.pairs(trial.params),
        phrases.first_line(trial.reason, 200),
    ]
