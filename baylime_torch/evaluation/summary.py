"""The results of a comparison: rows, means with paired intervals, ranks and files."""

import math
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from ..audit.sources import SITE_MARK
from ..base.files import PathLike, write_atomically
from ..metrics.fidelity import Curve
from ..metrics.suite import METRICS
from ..views import figures
from ..views.tables import csv_text, printable
from . import plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AGREEMENT, SENSITIVITY = "agreement", "sensitivity"
LOCALISATION = {"iou": True, "distance": False}
_HIGHER = {name: m.higher_is_better for name, m in METRICS.items()}
_HIGHER |= {SENSITIVITY: False} | LOCALISATION
_FAILURES_SHOWN = 10


@dataclass(frozen=True, eq=False)
class Row:
    """One explainer on one image. An image that could not be run has one row, with no explainer."""

    image: str
    explainer: str = ""
    target: int | None = None
    label: str = ""
    seconds: float | None = None
    model_calls: int | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    curves: Mapping[str, Curve] = field(default_factory=dict, repr=False)
    error: str = ""


class Standing(NamedTuple):
    """One explainer on one metric, with 95% bootstrap intervals over images.

    Attributes:
        rank: From 1 for the best mean. One that scored on fewer images ranks below the rest.
        images: How many it has a score on.
        difference: Its score minus the first explainer's, on the images that both have one on.
    """

    metric: str
    explainer: str
    rank: int
    images: int
    mean: float
    low: float
    high: float
    difference: float
    difference_low: float
    difference_high: float


def mean_interval(values: ArrayLike) -> tuple[float, float, float]:
    """Return the mean of the values that are not NaN, and its 95% bootstrap interval.

    The percentile interval is far too narrow for a few values, so it is widened about the mean
    by √(n / (n − 1)) · t / z, with t and z the 97.5% points of Student's and the normal law.
    """
    kept = np.asarray(values, dtype=float)
    kept = kept[~np.isnan(kept)]
    if len(kept) < 2:
        return float(kept[0]) if len(kept) else math.nan, math.nan, math.nan
    rng = np.random.default_rng(0)
    result = stats.bootstrap(
        (kept,), np.mean, n_resamples=2000, batch=250, method="percentile", random_state=rng
    )
    n, mean = len(kept), kept.mean()
    widening = math.sqrt(n / (n - 1)) * stats.t.ppf(0.975, n - 1) / stats.norm.ppf(0.975)
    low, high = mean + widening * (np.array(result.confidence_interval) - mean)
    return float(mean), float(low), float(high)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """What `evaluate` returns. Printed, it is a table."""

    rows: tuple[Row, ...]
    metrics: tuple[str, ...]
    removal: str | None = None

    @cached_property
    def by_explainer(self) -> dict[str, list[Row]]:
        """Each explainer's rows, in one order of images."""
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            if row.explainer:
                groups.setdefault(row.explainer, []).append(row)
        return groups

    @cached_property
    def summary(self) -> dict[str, dict[str, Standing]]:
        """The standings, by metric and explainer."""
        return {metric: self._standings(metric) for metric in self.metrics}

    def _standings(self, metric: str) -> dict[str, Standing]:
        groups = self.by_explainer
        table = np.array([[r.scores.get(metric, np.nan) for r in rows] for rows in groups.values()])
        counts = [int(np.isfinite(scores).sum()) for scores in table]
        means = [mean_interval(scores) for scores in table]
        sign = -1 if _HIGHER.get(metric, True) else 1
        # Otherwise an explainer would gain by giving up on the hard images.
        keys = [(-n, sign * mean[0]) for n, mean in zip(counts, means, strict=True)]
        ranks = [1 + sum(k < key for k in keys) if key[0] else len(keys) for key in keys]
        return {
            name: Standing(metric, name, rank, count, *mean, *mean_interval(scores - table[0]))
            for name, rank, count, mean, scores in zip(
                groups, ranks, counts, means, table, strict=True
            )
        }

    def cost(self, explainer: str) -> tuple[float, float]:
        """Return an explainer's median seconds and model calls for one image."""
        done = [(r.seconds, r.model_calls) for r in self.by_explainer[explainer] if not r.error]
        seconds, calls = np.median(np.array(done or [(None, None)], dtype=float), axis=0)
        return float(seconds), float(calls)

    def plot(self, path: PathLike | None = None, *, show: bool = False) -> "Figure":
        """Return a figure of each metric's paired differences, and of the costs."""
        panels = {
            self._title(metric): {name: s[-3:] for name, s in standings.items()}
            for metric, standings in self.summary.items()
        }
        costs = {name: self.cost(name) for name in self.by_explainer}
        return figures.deliver(plots.differences(panels, costs), path, show)

    def plot_curves(self, path: PathLike | None = None, *, show: bool = False) -> "Figure":
        """Return a figure of each explainer's mean deletion and insertion curves."""
        curves = {name: [r.curves for r in rows] for name, rows in self.by_explainer.items()}
        return figures.deliver(plots.curves(curves), path, show)

    def save(self, folder: PathLike) -> None:
        """Write per_image.csv, summary.csv, summary.txt and plots/ in a folder."""
        columns = "image", "explainer", "target", "label", "seconds", "model_calls"
        rows = (
            [*(getattr(r, c) for c in columns), *map(r.scores.get, self.metrics), r.error]
            for r in self.rows
        )
        costs = {name: self.cost(name) for name in self.by_explainer}
        standings = ([*s, *costs[s.explainer]] for by in self.summary.values() for s in by.values())
        tables = {
            "per_image.csv": csv_text([*columns, *self.metrics, "error"], rows),
            "summary.csv": csv_text([*Standing._fields, *columns[-2:]], standings),
        }
        for name, text in tables.items():
            write_atomically(Path(folder, name), text.encode("utf-8-sig"))
        write_atomically(Path(folder, "summary.txt"), f"{self}\n".encode())
        write_atomically(Path(folder, "plots", SITE_MARK), b"")  # no later run takes them as input
        self.plot(Path(folder, "plots", "metrics.png"))
        if any(row.curves for row in self.rows):
            self.plot_curves(Path(folder, "plots", "curves.png"))

    def __repr__(self) -> str:
        if not self.by_explainer:
            return "\n".join(self._failures())
        first, rows = next(iter(self.by_explainer.items()))
        lead, *others = self.metrics
        order = sorted(self.summary[lead].values(), key=lambda standing: standing.rank)
        main = [
            ["", "explainer", self._title(lead), f"minus {first}", "images", "seconds", "calls"]
        ]
        for s in order:
            seconds, calls = self.cost(s.explainer)
            cells = [_spread(*s[4:7]), _spread(*s[-3:]) if s.explainer != first else ""]
            cells += [str(s.images), f"{seconds:.2f}", f"{calls:.0f}"]
            blank = ["failed", *[""] * 4]
            main.append([str(s.rank), s.explainer, *(blank if math.isnan(calls) else cells)])
        lines = [f"Means over images (n = {len(rows)}), with 95% bootstrap intervals."]
        own = "black for deletion, blur for insertion and gray for the rest"
        lines += [f"Scored with the fill: {self.removal or own}.", ""]
        lines += _aligned(main)
        for start in range(0, len(others), 4):
            shown = others[start : start + 4]
            table = [["explainer", *map(self._title, shown)]]
            table += [[s.explainer, *(self._cell(m, s.explainer) for m in shown)] for s in order]
            lines += ["", *_aligned(table)]
        if others:
            lines += ["", f"(n) is the rank. * The paired difference from {first} leaves out zero."]
        return "\n".join([*lines, *self._failures()])

    def _title(self, metric: str) -> str:
        return f"{metric} {'↑' if _HIGHER[metric] else '↓'}" if metric in _HIGHER else metric

    def _cell(self, metric: str, explainer: str) -> str:
        s = self.summary[metric][explainer]
        if metric not in _HIGHER or not s.images:  # to agree with the first is no merit
            return _spread(s.mean)
        return f"{s.mean:.4g} ({s.rank}){'*' * (s.difference_low > 0 or s.difference_high < 0)}"

    def _failures(self) -> list[str]:
        lines = []
        for name, rows in self.by_explainer.items():
            if errors := Counter(row.error for row in rows if row.error):
                cause = textwrap.shorten(errors.most_common(1)[0][0], 200)
                lines.append(f"{name} failed on {errors.total()} of {len(rows)} images: {cause}")
            if blank := sum(not r.error and all(map(math.isnan, r.scores.values())) for r in rows):
                lines.append(
                    f"{name} has no score on {blank} of {len(rows)} images: its weights are zero."
                )
        skipped = [
            f"{row.image} was left out: {row.error}" for row in self.rows if not row.explainer
        ]
        if len(skipped) > _FAILURES_SHOWN:
            skipped[_FAILURES_SHOWN:] = [f"So were {len(skipped) - _FAILURES_SHOWN} more images."]
        return ["", *map(printable, lines + skipped)] if lines or skipped else []


def _spread(mean: float, low: float = math.nan, high: float = math.nan) -> str:
    if math.isnan(mean):
        return "-"
    return f"{mean:.3f}" if math.isnan(low) else f"{mean:.3f} [{low:.3f}, {high:.3f}]"


def _aligned(table: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
