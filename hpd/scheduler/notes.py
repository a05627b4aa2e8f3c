"""Things that a study's owner should hear once."""

from hpd.model.actions import Action, SaveStudy
from hpd.protocol.attempts import Note
from hpd.protocol.machine import LOCAL, Machine
from hpd.scheduler.state import State, Study

_MOST_NOTES = 50


def add_note(study: Study, note: Note) -> list[Action]:
    notes = study.progress.notes
    if note.topic in notes or len(notes) >= _MOST_NOTES:
        return []
    notes[note.topic] = note.text
    return [SaveStudy(study)]


def note_unfitness(state: State, machine: Machine) -> list[Action]:
    actions = []
    for id in machine.unfit.keys() & state.studies.keys() if machine.node != LOCAL else ():
        text = f"Node {machine.node} was passed over, as it {machine.unfit[id]}."
        actions += add_note(state.studies[id], Note(f"unfit {machine.node}", text))
    return actions
