"""Puts a report together as one HTML document. Users' text only ever becomes text nodes."""

import base64
import hashlib
from importlib.resources import files
from typing import TextIO
from xml.etree.ElementTree import Element, ElementTree, SubElement

import msgspec
from plotly.offline import get_plotlyjs

import hpd
from hpctl.charts import summary
from hpctl.charts.figures import Section
from hpctl.charts.ranking import Ranking
from hpd.protocol.terminal_text import lines, one_line
from hpd.protocol.views import StudyView


def signature(study: StudyView) -> str:
    """By this, a later run knows the file for a report of the same study."""
    return f"hpctl report of study {study.id}, submitted at {study.submitted}."


def write(ranking: Ranking, sections: list[Section], file: TextIO) -> None:
    study = ranking.data.study
    scripts = [get_plotlyjs() if any(x.charts for x in sections) else "", _asset("page.js")]
    root = Element("html", lang="en")
    head, body = _add(root, "head"), _add(root, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="generator", content=signature(study))
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    policy = _add(head, "meta", content=_security_policy(scripts))
    policy.set("http-equiv", "Content-Security-Policy")
    _add(head, "title", f"{one_line(study.name)} · hpd report")
    _add(head, "link", rel="icon", href="data:,")
    _add(head, "style", _asset("page.css"))

    _heading(body, ranking, sections)
    for section in sections:
        _section(body, section)
    if ranking.trials:
        _table(body)
    read_at = summary.local_time(ranking.data.read_at)
    _add(body, "footer", f"Written by hpd {hpd.__version__} at {read_at}.")
    _add(body, "div", id="tip", hidden="")

    charts = {section.id: section.charts for section in sections if section.charts}
    content = msgspec.json.encode({"charts": charts, "table": summary.table(ranking)})
    # With `<` escaped, no text of a user's can close the script element.
    content = content.replace(b"<", rb"\u003c")
    _add(body, "script", content.decode(), type="application/json", id="content")
    for script in scripts:
        _add(body, "script", script)
    file.write("<!DOCTYPE html>\n")
    ElementTree(root).write(file, encoding="unicode", method="html")
    file.write("\n")


def _security_policy(scripts: list[str]) -> str:
    """Has the browser refuse any request, and any script but these."""
    digests = (base64.b64encode(hashlib.sha256(x.encode()).digest()).decode() for x in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    return (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'"
    )


def _heading(body: Element, ranking: Ranking, sections: list[Section]) -> None:
    study, header = ranking.data.study, _add(body, "header")
    _add(header, "h1", one_line(study.name))
    _add(header, "span", study.state, css_class=f"state {study.state}")
    _add(header, "span", f"study {study.id}", css_class="quiet")
    if sections:
        links = _add(body, "nav")
        for id, title in [*((x.id, x.title) for x in sections), ("trials", "Trials")]:
            _add(links, "a", title, href=f"#{id}")
    _add(_add(body, "noscript"), "p", "The charts need JavaScript.", css_class="warning")
    for warning in summary.warnings(ranking):
        _add(body, "p", warning, css_class="warning")
    cards = _add(body, "div", css_class="cards")
    if best := summary.about_best(ranking):
        _card(cards, *best)
    _card(cards, "Study", summary.about_study(ranking))
    if failures := summary.failures(ranking):
        _card(body, "Failures", failures)


def _card(parent: Element, title: str, fields: summary.Fields) -> None:
    card = _add(parent, "section")
    _add(card, "h2", title)
    rows = _add(card, "dl")
    for name, value in fields:
        if value:
            _add(rows, "dt", one_line(name))
            _add(rows, "dd", lines(value))


def _section(body: Element, section: Section) -> None:
    element = _add(body, "section", id=section.id)
    bar = _add(element, "div", css_class="bar")
    _add(bar, "h2", section.title)
    if len(section.charts) > 1:
        menu = _add(bar, "select", title="What to show")
        for chart in section.charts:
            _add(menu, "option", one_line(chart.name))
    if section.charts and section.has_log_switch:
        _add(_add(bar, "label"), "input", type="checkbox").tail = " log scale"
    _add(element, "p", section.caption, css_class="quiet")
    if section.omissions:
        _add(element, "p", f"Thinned out. {' '.join(section.omissions)}", css_class="thinned")
    if section.charts:
        plot = _add(_add(element, "div", css_class="scrolls"), "div", css_class="plot")
        plot.set("style", f"height: {section.charts[0].height}px")


def _table(body: Element) -> None:
    element = _add(body, "section", id="trials")
    bar = _add(element, "div", css_class="bar")
    _add(bar, "h2", "Trials")
    _add(bar, "input", type="search", placeholder="Filter", title="Filter")
    _add(element, "p", css_class="quiet")
    _add(_add(element, "div", css_class="scrolls"), "table")
    _add(element, "button", "Show more", id="more")


def _add(
    parent: Element, tag: str, text: str = "", /, css_class: str = "", **attributes: str
) -> Element:
    element = SubElement(parent, tag, attributes | ({"class": css_class} if css_class else {}))
    element.text = text
    return element


def _asset(name: str) -> str:
    return files("hpctl.charts").joinpath(name).read_text(encoding="utf-8")
