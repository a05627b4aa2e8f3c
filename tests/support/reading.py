"""Takes a trial's output through the shim's reader and the scheduler, with no processes."""

import os
import tempfile

from hpd.protocol import framing
from hpd.protocol.spec import FloatRange, Objective, Parameter, StudySpec
from hpd.protocol.wire_structs import Entry, Exit
from hpd.trial import codec
from hpd.trial.logfile import LogWriter
from hpd.trial.shim.journal import Journal
from hpd.trial.shim.output import Output
from hpd.trial.structs import Message
from tests.support.scheduling import Scheduler, cpu_machine


def entries_of(events, metric):
    """What a shim writes in its journal for these bytes of output, lines and messages."""
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(f"{folder}/journal", [metric])
        output = Output(LogWriter(f"{folder}/log"), journal)
        for event in events:
            if isinstance(event, Message):
                output.reports.take(event)
            else:
                chunk = f"{event}\n".encode() if isinstance(event, str) else event
                output.take(chunk, has_metrics=True)
        output.finish()
        journal.flush(everything=True)
        output.close()
        os.close(journal.fd)
        with open(f"{folder}/journal", "rb") as file:
            entries = [framing.decode(x, Entry) for x in codec.Unframer().feed(file.read())]
    return [*entries, Exit(0, 0, None, b"", unheard=output.unheard())]


def run_study(outputs, metric, goal="minimize", summary="last", **keys):
    """A trial for each output, one after another. Gives the study and the trials that ran."""
    scheduler, trials = Scheduler(cpu_machine(1)), []
    spec = StudySpec(
        "s",
        [],
        objectives=[Objective(metric, goal, summary)],
        parameters=[Parameter(("x",), FloatRange(0, 1))],
        run_cap=len(outputs),
        **keys,
    )
    study = scheduler.submit(spec)
    for launch, output in zip(scheduler.launches, outputs, strict=False):  # the first list grows
        trials.append(study.running[launch.attempt.trial])
        scheduler.write(launch.attempt, *entries_of([output.encode()], metric))
    return study, trials


def result_of(output, metric, **options):
    """The value of a trial that prints this, or else the reason why it fails."""
    phase = run_study([output], metric, **options)[1][0].phase
    return phase.values[0] if hasattr(phase, "values") else phase.reason
