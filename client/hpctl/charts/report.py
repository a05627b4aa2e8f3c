"""Reads a study, draws each section that suits it, and writes the page."""

from hpctl import queries
from hpctl.charts import ancestry, curves, importance, page, parallel_coordinates, timeline
from hpctl.charts.best_so_far_and_pareto import draw_best_so_far, draw_pareto_front
from hpctl.charts.figures import Section
from hpctl.charts.ranking import Ranking
from hpctl.export import study_data
from hpctl.export.output_file import OutputFile, Path, Written


def write(study: str, path: Path, force: bool) -> Written:
    remedy = "Give a name that ends in .html. `hpctl export` writes .csv and .db."
    target = OutputFile(path, (".html", ".htm"), remedy, force)
    data = study_data.read(study)
    view, signature = data.study, page.signature(data.study).encode()
    with target.replacing(lambda start: signature in start) as temporary:
        notes = draw(data, temporary)
    return Written(view.id, view.name, target.path, "html", len(data.trials), notes)


def draw(data: study_data.StudyData, path: Path) -> list[str]:
    """Writes the page, and returns notes on what it leaves out."""
    ranking = Ranking(data)
    sections = _sections(ranking) if data.trials else []
    with open(path, "w", encoding="utf-8", newline="") as file:
        page.write(ranking, sections, file)
    return [f"{x.title}: {' '.join(x.omissions)}" for x in sections if x.omissions]


def _sections(ranking: Ranking) -> list[Section]:
    """A section that makes no sense for this kind of study is None, and is left out."""
    sections = [
        draw_best_so_far(ranking),
        draw_pareto_front(ranking),
        curves.draw(ranking),
        ancestry.draw_family_tree(ranking),
        ancestry.draw_schedule(ranking),
        importance.draw(ranking),
        parallel_coordinates.draw(ranking),
        timeline.draw(ranking.data, queries.pool().cards),
    ]
    return [section for section in sections if section]
