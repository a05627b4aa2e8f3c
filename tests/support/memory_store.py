"""Keeps only what the scheduler asks to have saved, encoded as the database does."""

from collections import defaultdict

from msgspec import msgpack

from hpd.model import actions
from hpd.model.checkpoint import OutputIndex, Outputs
from hpd.model.study import Study
from hpd.model.study_record import StudyRecord
from hpd.model.trial import Trial


class MemoryStore:
    def __init__(self):
        self.specs, self.studies = {}, {}
        self.trials, self.outputs, self.tables = (defaultdict(dict) for _ in range(3))

    def take(self, action):
        match action:
            case actions.SaveSpec(study, spec):
                self.specs[study] = spec
            case actions.SaveStudy(study, record, source, policy):
                parts = (StudyRecord, record), (type(source), source), (type(policy), policy)
                self.studies[study] = [(kind, msgpack.encode(x)) for kind, x in parts]
            case actions.SaveTrial(trial):
                self.trials[trial.study][trial.number] = msgpack.encode(trial)
            case actions.SaveOutputs(study, trial, outputs):
                self.outputs[study][trial] = outputs and msgpack.encode(outputs)
            case actions.SavePolicyTable(study, name, table):
                self.tables[study][name] = table and dict(table)

    def trial(self, study, number):
        return msgpack.decode(self.trials[study][number], type=Trial)

    def study(self, id):
        parts = (msgpack.decode(blob, type=kind) for kind, blob in self.studies[id])
        outputs = {n: msgpack.decode(x, type=Outputs) for n, x in self.outputs[id].items() if x}
        study = Study(id, self.specs[id], *parts, OutputIndex(outputs))
        study.policy.tables.update({name: dict(x) for name, x in self.tables[id].items() if x})
        for number in sorted(self.trials[id]):
            study.admit(self.trial(id, number))
        return study

    def live_studies(self):
        return [study for study in map(self.study, self.studies) if not study.record.end]

    def differences(self, study):
        """What a restart would lose. Measurements that each reading changes are left out."""
        parts = (msgpack.decode(blob, type=kind) for kind, blob in self.studies[study.id])
        record, source, policy = parts
        record.footprint.load = study.record.footprint.load
        outputs = {n: msgpack.encode(x) for n, x in study.outputs.by_trial.items()}
        tables = {name: x for name, x in study.policy.tables.items() if x}
        idle = {**study.waiting, **study.paused}
        same = {
            "spec": self.specs[study.id] == study.spec,
            "record": (record, source, policy) == (study.record, study.source, study.policy),
            "outputs": outputs == {n: x for n, x in self.outputs[study.id].items() if x},
            "tables": tables == {name: x for name, x in self.tables[study.id].items() if x},
            "trials": all(_is_same(self.trials[study.id][n], x) for n, x in idle.items()),
        }
        return [name for name, is_same in same.items() if not is_same]


def _is_same(stored, trial):
    """NaN equals itself, and a field that holds its default may or may not be encoded."""
    live = msgpack.encode(trial)
    return stored == live or len({repr(msgpack.decode(x, type=Trial)) for x in (stored, live)}) == 1
