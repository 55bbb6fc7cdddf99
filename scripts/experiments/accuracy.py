"""Measure error and coverage against model calls, for LIME and the default estimator.

    python -m scripts.experiments.accuracy FOLDER [FOLDER ...] [--plot docs/images/accuracy.png]

Each FOLDER holds converged weights (see record.py). The constants are fitted on the first half of
its photos, so the second half is reported. Every call is charged, checks too. Samples that an
earlier run has kept are all used, however few --samples asks for.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import combinations
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from baylime_torch.bayes.constants import FITTED
from baylime_torch.bayes.guesses import meet
from baylime_torch.bayes.posterior import Posterior
from baylime_torch.bayes.proxy import fit_proxy
from baylime_torch.bayes.samples import kernel_weights
from scripts.experiments.claims import print_table
from scripts.experiments.recorded import (
    CHECKS,
    KERNEL_WIDTH,
    Case,
    error,
    explainer,
    half_of,
    lime_weights,
    off_by,
)

COUNTS = (64, 128, 256, 512, 1024)
MOST_REPEATS = 4
Groups = dict[str, list[Case]]


@cache
def fits(case: Case, calls: int, cells: bool, sigmoid: bool = True) -> list[Posterior]:
    """Return the fits without a prior from disjoint runs of so many calls, if any are recorded."""
    runs, geometry = case.paired(calls - CHECKS)
    runs = [replace(run, sigmoid=sigmoid, cells=run.cells if cells else None) for run in runs]
    return [fit_proxy(run, KERNEL_WIDTH, None, geometry) for run in runs[:MOST_REPEATS]]


def guided(fit: Posterior, guess: Tensor) -> Posterior:
    """Return a fit with a heat map's segment sums as its prior."""
    mean, covariance, _ = meet(fit.mean, fit.covariance, guess, FITTED)
    return replace(fit, mean=mean, covariance=covariance)


def gradcam(case: Case) -> Tensor:
    """Return the (S,) segment sums of the default prior."""
    return case.explained().prior.values[0]


def default(case: Case, calls: int, cells: bool = True) -> list[Posterior]:
    """Return the fits with Grad-CAM, or else as for a query-only model."""
    found = fits(case, calls, cells)
    return [guided(fit, gradcam(case)) for fit in found] if cells else found


def typical(cases: list[Case], runs: Callable[[Case], Iterable[Tensor]], sigmoid=True) -> float:
    """Return the median over photos of the mean error over runs."""
    errors = ([error(weights, case.truth(sigmoid)) for weights in runs(case)] for case in cases)
    return statistics.median(map(statistics.mean, errors))


def lime_error(cases: list[Case], calls: int, sigmoid: bool = True) -> float:
    """Return LIME's typical error."""
    return typical(cases, lambda case: map(lime_weights, case.random(calls, sigmoid)), sigmoid)


def over_lime(cases: list[Case], method: Callable[[Case], list[Posterior]], sigmoid=True) -> float:
    """Return a method's typical error over LIME's at 1,024 calls, on the same photos."""
    ours = typical(cases, lambda case: (fit.mean for fit in method(case)), sigmoid)
    return ours / lime_error(cases, 1024, sigmoid)


def coverage(cases: list[Case], method: Callable[[Case], list[Posterior]], sigmoid=True) -> str:
    """Return the coverage of all weights and of the five largest, allowing for the reference."""
    covered, largest = [], []
    for case in cases:
        truth = case.truth(sigmoid)
        for fit in method(case):
            std = fit.std.hypot(case.errors[int(not sigmoid)])
            covered.append((fit.mean - truth).abs() <= 1.96 * std)
            largest.append(covered[-1][truth.abs().topk(5).indices])
    return " / ".join(f"{100 * torch.cat(hits).double().mean():.1f}" for hits in (covered, largest))


def table(title: str, groups: Groups, counts: Iterable[int], cell: Callable) -> None:
    """Print `cell(cases, calls)` by model and count. A cell from fewer photos says how many."""
    rows = []
    for name, cases in groups.items():
        rows.append([f"{name} ({len(cases)})"])
        for calls in counts:
            some = [case for case in cases if case.explained().settings.n_samples >= calls]
            value = cell(some, calls) if some else ""
            fewer = f" ({len(some)})" * (0 < len(some) < len(cases))
            rows[-1].append((f"{value:.2f}" if isinstance(value, float) else value) + fewer)
    print_table([title, *(f"{calls:,}" for calls in counts)], rows)


def with_prior(guess: Callable[[Case, int], Tensor], cells: bool, cases: list[Case], calls: int):
    """Return the error with a prior over that with none."""

    def plain(case: Case) -> list[Posterior]:
        return fits(case, calls, cells)

    def helped(case: Case) -> list[Posterior]:
        return [guided(fit, guess(case, seed)) for seed, fit in enumerate(plain(case))]

    return over_lime(cases, helped) / over_lime(cases, plain)


def r2_miss(cases: list[Case], calls: int) -> str:
    """Return the median of the reported R² less the R² on new masks."""
    misses = []
    for case in cases:
        fit, new = fits(case, calls, True)[0], case.random(case.scores.shape[1])[0]
        kernel = kernel_weights(new.masks, KERNEL_WIDTH)
        residuals = new.outputs - new.masks.double() @ fit.mean - fit.intercept
        variance = new.outputs.cov(correction=0, aweights=kernel)
        misses.append(fit.r2 - float(1 - kernel @ residuals**2 / kernel.sum() / variance))
    return f"{statistics.median(misses):+.3f}"


def spread(cells: bool, cases: list[Case], calls: int) -> float | str:
    """Return the median over photos of how far two runs are apart, over the length of their sum."""
    runs = [[fit.mean for fit in fits(case, calls, cells)] for case in cases]
    if not (runs := [each for each in runs if len(each) > 1]):
        return ""
    gaps = ([float((a - b).norm() / (a + b).norm()) for a, b in combinations(r, 2)] for r in runs)
    return statistics.median(map(statistics.mean, gaps))


def plot(groups: Groups, path: Path) -> None:
    """Save error against calls, with a panel for each model."""
    figure = Figure(figsize=(3.2 * len(groups), 3.6), layout="constrained")
    all_axes = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    for axes, (name, cases) in zip(all_axes, groups.items(), strict=True):
        counts = [n for n in COUNTS if all(fits(case, n, True) for case in cases)]
        baseline = lime_error(cases, 1024)
        curve = [lime_error(cases, n) / baseline for n in COUNTS]
        axes.loglog(COUNTS, curve, ".-", color="0.4", label="LIME")
        for label, cells, colour in (
            ("Query-only", False, "#e69f00"),
            ("Default", True, "#0072b2"),
        ):
            curve = [over_lime(cases, partial(default, calls=n, cells=cells)) for n in counts]
            axes.loglog(counts, curve, ".-", color=colour, linewidth=2, label=label)
        axes.axhline(1, color="0.4", linestyle=":", linewidth=1)
        axes.set_xticks(COUNTS, [f"{count:,}" for count in COUNTS])
        axes.set_yticks(levels := [0.5, 1, 2, 4], map(str, levels))
        axes.minorticks_off()
        axes.set(title=name.partition(",")[0], xlabel="Model calls")
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[0].set_ylabel("Error, over LIME's at 1,024 calls")
    all_axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def report(groups: Groups) -> None:
    """Print every table of the models that have converged weights."""
    methods = {
        "default": (default, True),
        "query-only": (partial(default, cells=False), True),
        "log-odds, no prior": (partial(fits, cells=True, sigmoid=False), False),
    }
    rows = [[name, f"{lime_error(cases, 1024):.3f}"] for name, cases in groups.items()]
    print_table(["LIME's error", "1,024"], rows)
    for name, (method, sigmoid) in methods.items():
        for title, measure in (("Error over LIME's at 1,024", over_lime), ("Coverage", coverage)):
            table(
                f"{title}, {name}",
                groups,
                COUNTS if sigmoid else (128, 256),
                lambda cases, n, m=method, f=measure, s=sigmoid: f(cases, partial(m, calls=n), s),
            )
    guesses = {
        "Grad-CAM": lambda case, _: gradcam(case),
        "20% off": lambda case, seed: off_by(case.truth(), 0.2, seed + 8 * case.photo),
        "shuffled": lambda case, seed: case.truth().roll(17 + seed),
    }
    for name, guess in guesses.items():
        for cells in (True, False):
            title = f"Error with a prior over none: {name}{', query-only' * (not cells)}"
            table(title, groups, (64, 128, 256), partial(with_prior, guess, cells))
    table("Reported R² less that on new masks", groups, (128, 256), r2_miss)


def main() -> None:
    """Record what is missing, and print the tables."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--samples", type=int, default=1024, help="to record for each photo")
    parser.add_argument("--spread", nargs="+", default=[], help="timm names without a reference")
    parser.add_argument("--spread-photos", type=int, default=4)
    parser.add_argument("--plot", type=Path, help="the first folder's curves")
    given = parser.parse_args()
    groups: Groups = defaultdict(list)
    for folder in given.folders:
        for case in half_of(folder, second=True):
            case.explained(given.samples)
            fills = "haze" if case.fill == "haze" else "gray and blur"
            groups[f"{case.model.partition('.')[0]}, {fills}"].append(case)
    report(groups)
    if given.plot:
        plot({k: v for k, v in groups.items() if v[0].path.parent == given.folders[0]}, given.plot)

    some = next(iter(groups.values()))[: given.spread_photos]
    others = {
        model: [unrecorded(case, model, given.samples) for case in some] for model in given.spread
    }
    for cells in (True, False) if others else ():
        table(f"Spread between seeds, cells={cells}", others, (128, 256), partial(spread, cells))


def unrecorded(case: Case, model: str, count: int) -> Case:
    """Return a case's photo under another model, with that model's top class and samples."""
    with torch.no_grad():
        target = int(explainer(model).model.net(case.image()[None]).argmax())
    case = replace(case, model=model, target=target, fill="haze")
    case.explained(count)
    return case


if __name__ == "__main__":
    main()
