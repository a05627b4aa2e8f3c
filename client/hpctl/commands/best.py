"""`hpctl best` shows a study's best trial."""

from hpctl import queries
from hpctl.terminal import phrases
from hpctl.terminal.output import print_fields, print_json, print_table, say, study_command
from hpd.protocol.terminal_text import one_line


@study_command
def best(study: str, as_json: bool) -> None:
    """Show the best trial, its model, and how to rerun it.

    With several objectives, it is the best on the first, and the Pareto front follows.

    \b
    Examples:
      hpctl best spam
      hpctl best spam --json | jq -r '.checkpoint // .model'
    """
    view = queries.study(study)
    trial = queries.best(view.id)
    if as_json:
        print_json(trial)
        return
    edited = ", ".join(map(one_line, trial.edited_since))
    see_ancestry = f"these are its last parameters; see: hpctl ancestry {view.id}"
    assumed = f"assumed to be the lowest. If higher is better, see: hpctl trials {view.id}"
    print_fields(
        ("trial", f"{trial.number} of {phrases.title(view)}"),
        ("value", phrases.score(view, trial)),
        ("goal", assumed if trial.goal_is_assumed else None),
        ("tie", phrases.tie(trial)),
        ("params", "\n".join(one_line(f"{name}={x}") for name, x in trial.params.items())),
        ("checkpoint", trial.checkpoint),
        ("model", phrases.model(trial)),
        ("folder", trial.dir),
        ("code", edited and f"has changed since this trial ran: {edited}"),
        ("rerun", trial.rerun),
        ("schedule", trial.parent and see_ancestry),
    )
    if len(view.metrics) > 1:
        say("\nPareto front:")
        print_table(
            ["TRIAL", *(metric.name for metric in view.metrics), "PARAMS"],
            (
                [x.number, *map(phrases.value, x.values or []), phrases.pairs(x.params)]
                for x in trial.pareto_front
            ),
        )
