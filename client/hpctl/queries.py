"""The requests that several commands and the Python client send to the daemon.

`reference` is a study's id or name. A name can come to mean a newer study, so whoever asks
several questions looks the study up once and then uses its id.
"""

from hpd.protocol import messages
from hpd.protocol.connection import ask, collect
from hpd.protocol.views import BestView, PoolView, StudyView, TrialView


def study(reference: int | str) -> StudyView:
    return ask(messages.GetStudy(str(reference)), messages.Studies).studies[0]


def studies() -> list[StudyView]:
    pages = collect(messages.ListStudies(), messages.Studies)
    return [study for page in pages for study in page.studies]


def trials(reference: int | str) -> list[TrialView]:
    pages = collect(messages.ListTrials(str(reference)), messages.Trials)
    return [trial for page in pages for trial in page.trials]


def best(reference: int | str) -> BestView:
    return ask(messages.GetBest(str(reference)), messages.Best).best


def pool() -> PoolView:
    return ask(messages.GetPool(), messages.Pool).pool


def change(request: messages.Change) -> StudyView:
    """Has the daemon carry out the request, and returns the study as it is afterwards."""
    return ask(request, messages.Studies).studies[0]
