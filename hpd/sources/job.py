"""A single command, which may turn out to be a script that runs its own search."""

from hpd.model.search_controller import Controller
from hpd.model.study import Study
from hpd.model.trial import JOB, Trial
from hpd.protocol.wire_structs import Entry, Searching
from hpd.sources.sampler import Sampler
from hpd.sources.script import Script


class Job(Sampler, tag="job"):
    """If it is extended, it runs again as trials 1, 2 and so on."""

    def next_trial(self, study: Study) -> Trial | None:
        trial = super().next_trial(study)
        if trial and trial.number == 0:
            trial.number = JOB
        return trial

    def on_entry(self, study: Study, trial: Trial, entry: Entry) -> None:
        if isinstance(entry, Searching) and trial.number == JOB and trial.runs_on:
            study.source = Script(Controller(study.spec, trial.attempt.lease))
            study.record.created, study.record.counts = 0, {}  # it is no trial after all
            study.source.on_entry(study, trial, entry)
