"""Things that a study's owner should hear once."""

from hpd.core.actions import Action, SaveStudy
from hpd.core.state import Study
from hpd.protocol.attempts import Note

_MOST_NOTES = 50


def add_note(study: Study, note: Note) -> list[Action]:
    notes = study.progress.notes
    if note.topic in notes or len(notes) >= _MOST_NOTES:
        return []
    notes[note.topic] = note.text
    return [SaveStudy(study)]
