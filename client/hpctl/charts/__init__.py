"""Draws a study as one HTML file that needs no network."""

from hpctl.charts import ancestry, curves, importance, page, parallel, progress, timeline
from hpctl.charts.drawing import Section
from hpctl.charts.ranking import Standings
from hpctl.export import Written, snapshot
from hpctl.export.output_file import Path, Target
from hpd.protocol.connection import ask
from hpd.protocol.messages import GetPool, Pool


def write(study: str, path: Path, force: bool) -> Written:
    remedy = "Give a name that ends in .html. `hpctl export` writes .csv and .db."
    target = Target(path, (".html", ".htm"), remedy, force)
    taken = snapshot.take(study)
    view, mark = taken.study, page.mark(taken.study).encode()
    with target.draft(lambda start: mark in start) as draft:
        text, notes = draw(taken)
        with open(draft, "w", encoding="utf-8", newline="") as file:
            file.write(text)
    return Written(view.id, view.name, target.path, "html", len(taken.trials), notes)


def draw(taken: snapshot.Snapshot) -> tuple[str, list[str]]:
    """The page, and notes on what it leaves out."""
    standings = Standings(taken)
    sections = _sections(standings)
    notes = [f"{x.title}: {x.thinned}" for x in sections if x.thinned]
    return page.render(standings, sections), notes


def _sections(standings: Standings) -> list[Section]:
    """Those that make no sense for this kind of study are left out."""
    if not standings.trials:
        return []
    found = [
        progress.best_so_far(standings),
        progress.pareto_front(standings),
        curves.section(standings),
        ancestry.family(standings),
        ancestry.schedule(standings),
        importance.section(standings),
        parallel.section(standings),
        timeline.section(standings.taken, ask(GetPool(), Pool).pool.cards),
    ]
    return [section for section in found if section]
