"""Puts a report together as one HTML document. Users' text only ever becomes text nodes."""

import base64
import hashlib
import json
from importlib.resources import files
from xml.etree.ElementTree import Element, SubElement, tostring

import msgspec
from plotly.offline import get_plotlyjs

import hpd
from hpctl.charts import summary
from hpctl.charts.drawing import Section
from hpctl.charts.ranking import Standings
from hpd.protocol.terminal_text import lines, one_line
from hpd.protocol.views import StudyView


def mark(study: StudyView) -> str:
    """By this, a later run knows the file for a report of the same study."""
    return f"hpctl report of study {study.id}, submitted at {study.submitted}."


def render(standings: Standings, sections: list[Section]) -> str:
    study = standings.taken.study
    scripts = [get_plotlyjs() if any(x.charts for x in sections) else "", _asset("page.js")]
    root = Element("html", lang="en")
    head, body = _add(root, "head"), _add(root, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="generator", content=mark(study))
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "meta", content=_policy(scripts)).set("http-equiv", "Content-Security-Policy")
    _add(head, "title", f"{one_line(study.name)} · hpd report")
    _add(head, "link", rel="icon", href="data:,")
    _add(head, "style", _asset("page.css"))

    _heading(body, standings, sections)
    for section in sections:
        _section(body, section)
    if standings.trials:
        _table(body)
    _add(
        body, "footer", f"Written by hpd {hpd.__version__} at {summary.moment(standings.taken.at)}."
    )
    _add(body, "div", id="tip", hidden="")

    charts = {section.id: section.charts for section in sections if section.charts}
    content = msgspec.to_builtins({"charts": charts, "table": summary.table(standings)})
    data = json.dumps(content, allow_nan=False, separators=(",", ":"))
    _add(body, "script", data.replace("<", "\\u003c"), type="application/json", id="content")
    for script in scripts:
        _add(body, "script", script)
    return f"<!DOCTYPE html>\n{tostring(root, encoding='unicode', method='html')}\n"


def _policy(scripts: list[str]) -> str:
    """The browser itself refuses any request, and any script but these."""
    digests = (base64.b64encode(hashlib.sha256(x.encode()).digest()).decode() for x in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    return (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'"
    )


def _heading(body: Element, standings: Standings, sections: list[Section]) -> None:
    study, header = standings.taken.study, _add(body, "header")
    _add(header, "h1", one_line(study.name))
    _add(header, "span", study.state, kind=f"state {study.state}")
    _add(header, "span", f"study {study.id}", kind="quiet")
    if sections:
        links = _add(body, "nav")
        for id, title in [*((x.id, x.title) for x in sections), ("trials", "Trials")]:
            _add(links, "a", title, href=f"#{id}")
    _add(_add(body, "noscript"), "p", "The charts need JavaScript.", kind="warning")
    for warning in summary.warnings(standings):
        _add(body, "p", warning, kind="warning")
    cards = _add(body, "div", kind="cards")
    if best := summary.about_best(standings):
        _card(cards, *best)
    _card(cards, "Study", summary.about_study(standings))
    if failures := summary.failures(standings):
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
    bar = _add(element, "div", kind="bar")
    _add(bar, "h2", section.title)
    if len(section.charts) > 1:
        menu = _add(bar, "select", title="What to show")
        for chart in section.charts:
            _add(menu, "option", one_line(chart.name))
    if section.charts and section.has_scale:
        _add(_add(bar, "label"), "input", type="checkbox").tail = " log scale"
    _add(element, "p", section.caption, kind="quiet")
    if section.thinned:
        _add(element, "p", f"Thinned out. {section.thinned}", kind="thinned")
    if section.charts:
        plot = _add(_add(element, "div", kind="scrolls"), "div", kind="plot")
        plot.set("style", f"height: {section.charts[0].height}px")


def _table(body: Element) -> None:
    element = _add(body, "section", id="trials")
    bar = _add(element, "div", kind="bar")
    _add(bar, "h2", "Trials")
    _add(bar, "input", type="search", placeholder="Filter", title="Filter")
    _add(element, "p", kind="quiet")
    _add(_add(element, "div", kind="scrolls"), "table")
    _add(element, "button", "Show more", id="more")


def _add(
    parent: Element, tag: str, text: str = "", /, kind: str = "", **attributes: str
) -> Element:
    element = SubElement(parent, tag, attributes | ({"class": kind} if kind else {}))
    element.text = text
    return element


def _asset(name: str) -> str:
    return files("hpctl.charts").joinpath(name).read_text(encoding="utf-8")
