"""Tells which studies' trials must run alone, since a time depends on whatever runs beside it."""

from hpd.protocol.metric_name_heuristics import is_timed
from hpd.protocol.spec import StudySpec
from hpd.protocol.wire_structs import Note


def timed_metric(spec: StudySpec) -> str | None:
    """The objective that keeps each trial alone on its machine, unless the study asks to share."""
    if (spec.max_concurrent or 1) > 1 or isinstance(spec.resources.gpu_memory, int):
        return None
    return next((x.name for x in spec.objectives if is_timed(x.name)), None)


def note(spec: StudySpec) -> Note | None:
    if (name := timed_metric(spec)) is None:
        return None
    text = (
        f"{name} is a time or a speed, going by its name, so each trial runs alone on its machine, "
        "with no trial of any study beside it. To run trials side by side, which disturbs such "
        "a figure, set `max_concurrent` above 1."
    )
    return Note("timed", text)
