"""Turns samples into the Markdown table, and judges each target by the medians."""

import contextlib
import importlib.metadata
import operator
import os
import platform
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.harness import markdown_table

_TESTS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
_PACKAGES = ("torch", "transformers", "ray", "optuna")

Bound = tuple[str, float]


@dataclass
class Figure:
    """One quantity, for hpd and its peers."""

    title: str
    unit: str
    #: For a peer, a bound on hpd's figure over theirs. For hpd, a bound on its figure.
    targets: dict[str, Bound] = field(default_factory=dict)
    samples: dict[str, list[float]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def add(self, who: str, *values: float) -> None:
        self.samples.setdefault(who, []).extend(values)

    def lines(self, names: dict[str, str]) -> Iterator[list[str]]:
        ours = statistics.median(self.samples["hpd"]) if "hpd" in self.samples else None
        for who, values in self.samples.items():
            median = statistics.median(values)
            spread = f"{number(min(values))} to {number(max(values))}" if values[1:] else ""
            judged = None if ours is None else ours if who == "hpd" else ours / median
            ratio = "" if who == "hpd" or judged is None else self._ratio(judged)
            figures = [f"{number(median)} {self.unit}", f"{spread} ({len(values)})".strip()]
            yield [names.get(who, who), *figures, ratio, *self._verdict(who, judged)]
        for who, reason in self.skipped.items():
            yield [names.get(who, who), f"skipped: {reason}", "", "", *self._verdict(who, None)]

    def _ratio(self, ratio: float) -> str:
        return f"1/{number(1 / ratio)}" if 0 < ratio < 0.5 else f"{number(ratio)}x"

    def _verdict(self, who: str, judged: float | None) -> list[str]:
        if who not in self.targets:
            return ["", ""]
        test, bound = self.targets[who]
        shown = f"1/{1 / bound:g}" if bound < 0.5 else f"{bound:g}x"
        target = f"{test} {bound:g} {self.unit}" if who == "hpd" else f"{test} {shown}"
        if judged is None:
            return [target, "not measured"]
        return [target, "met" if _TESTS[test](judged, bound) else "MISSED"]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def markdown(figures: list[Figure], names: dict[str, str]) -> str:
    header = ["work", "contender", "median", "range (samples)", "hpd / this", "target", "result"]
    rows = (
        ["" if position else figure.title, *line]
        for figure in figures
        for position, line in enumerate(figure.lines(names))
    )
    return markdown_table(header, rows)


def machine() -> str:
    about = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(": ")[2] for line in about if line.startswith("model name")]
    versions = [f"Linux {platform.release()}", f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return (
        f"{len(os.sched_getaffinity(0))} of {os.cpu_count()} cores of "
        f"{models[0] if models else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; {', '.join(versions)}"
    )
