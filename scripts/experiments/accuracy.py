"""Measure error against model calls, for LIME, the paper's modes and the default estimator.

    python -m scripts.experiments.accuracy FOLDER [--plot docs/images/accuracy.png]

FOLDER holds recorded responses and converged weights (see recorded.py). The estimator was
tuned on the first half of the photos, so the second half is reported. A model is run only for
Grad-CAM, whose three calls are taken out of the budget.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

import timm
import torch
from matplotlib.figure import Figure
from torch import Tensor

import baylime_torch as bl
from baylime_torch.bayes.estimators import estimate
from baylime_torch.bayes.posterior import Posterior
from baylime_torch.bayes.prior import Prior, Shapes
from baylime_torch.bayes.samples import kernel_weights
from baylime_torch.games.game import CALLS_PER_PASS
from baylime_torch.metrics import kendall_w
from scripts.experiments.recorded import BLOCK, KERNEL_WIDTH, Case, error, lime_weights, load_cases

COUNTS = (64, 128, 256, 384, 512, 1024, 4096)
REFERENCE_ERROR = 0.05  # Of the converged weights themselves, relative to their length.

# From a case, a number of calls, a repeat and whether the output is a probability, to weights.
Method = Callable[[Case, int, int, bool], Tensor]


@cache
def explainer(model: str) -> bl.BayLime:
    """Return an explainer that computes Grad-CAM for a timm model."""
    net = timm.create_model(model, pretrained=True).eval()
    return bl.BayLime(net, prior="gradcam", precision="float32", progress=False)


@cache
def gradcam(case: Case) -> Shapes:
    """Return the package's Grad-CAM prior for a case."""
    lime = explainer(case.model)
    image = lime.prepare(case.image(), segments=case.segments)
    return lime.record(image, [case.target], n_samples=8)[0].prior


def direction(case: Case) -> Tensor:
    """Return Grad-CAM's (S,) segment sums, scaled to length 1."""
    return torch.nn.functional.normalize(gradcam(case).values[0], dim=0)


@cache
def proxy(case: Case, count: int, repeat: int, sigmoid: bool, cam: bool) -> Posterior:
    """Return the default estimator's posterior from `count` model calls in all."""
    samples = case.samples(count, repeat, sigmoid=sigmoid).first(count - cam * CALLS_PER_PASS)
    return estimate("proxy", samples, KERNEL_WIDTH, gradcam(case) if cam else None, case.geometry)


def lime(case: Case, count: int, repeat: int, sigmoid: bool = True) -> Tensor:
    """Return LIME's weights."""
    return lime_weights(case.samples(count, repeat, paired=False, sigmoid=sigmoid))


def linear(prior: Callable[[Case], Prior | Shapes] | None) -> Method:
    """Return the paper's estimator, on random masks, with a prior made from Grad-CAM."""

    def weights(case: Case, count: int, repeat: int, sigmoid: bool) -> Tensor:
        samples = case.samples(count, repeat, paired=False, sigmoid=sigmoid)
        if prior is None:
            return estimate("linear", samples, KERNEL_WIDTH, None, None).mean
        samples = samples.first(count - CALLS_PER_PASS)
        return estimate("linear", samples, KERNEL_WIDTH, prior(case), None).mean

    return weights


def methods(tuning: list[Case], sigmoid: bool) -> dict[str, Method]:
    """Return every method. The paper's given μ₀ scale, λ and α are medians over `tuning`."""
    scale = statistics.median(float(direction(c) @ c.truth(sigmoid)) for c in tuning)
    misses = ((c.truth(sigmoid) - scale * direction(c)).square().mean() for c in tuning)
    lam = 1 / statistics.median(map(float, misses))

    def noise(case: Case) -> float:
        samples = case.samples(1024, paired=False, sigmoid=sigmoid)
        residuals = samples.outputs - samples.masks.double() @ case.truth(sigmoid)
        return float(residuals.var() * kernel_weights(samples.masks, KERNEL_WIDTH).mean())

    alpha = 1 / statistics.median(map(noise, tuning))
    return {
        "LIME": lime,
        "BayLIME, non-informative": linear(None),
        "BayLIME, partial": linear(lambda case: Prior(scale * direction(case), lam)),
        "BayLIME, full": linear(lambda case: Prior(scale * direction(case), lam, alpha)),
        "BayLIME, learned trust": linear(gradcam),
        "Default, no prior": lambda *arguments: proxy(*arguments, cam=False).mean,
        "Default, Grad-CAM": lambda *arguments: proxy(*arguments, cam=True).mean,
    }


def repeats(count: int) -> range:
    """Return the disjoint repeats that are measured at a count."""
    return range(min(8, 4096 // max(count, BLOCK)))


def summary(cases: list[Case], values: Iterable[float]) -> float:
    """Return the median over photos, then the geometric mean over models and fills."""
    groups = defaultdict(list)
    for case, value in zip(cases, values, strict=True):
        groups[case.model, case.fill].append(value)
    return statistics.geometric_mean(map(statistics.median, groups.values()))


def typical_error(cases: list[Case], method: Method, count: int, sigmoid: bool = True) -> float:
    """Return the summary of each case's mean error over the repeats."""

    def mean_error(case: Case) -> float:
        runs = (method(case, count, repeat, sigmoid) for repeat in repeats(count))
        return statistics.mean(error(weights, case.truth(sigmoid)) for weights in runs)

    return summary(cases, map(mean_error, cases))


def print_table(title: str, header: Iterable[str], rows: dict[str, Iterable[str]]) -> None:
    """Print a Markdown table whose first column holds the rows' names."""
    header = ["", *header]
    print(f"\n{title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def error_curves(cases: list[Case], tuning: list[Case], sigmoid: bool) -> dict[str, list[float]]:
    """Print and return each method's error at each count."""
    curves = {
        name: [typical_error(cases, method, count, sigmoid) for count in COUNTS]
        for name, method in methods(tuning, sigmoid).items()
    }
    rows = {name: [f"{value:.3f}" for value in curve] for name, curve in curves.items()}
    baseline = curves["LIME"][COUNTS.index(1024)]
    for name in ("Default, no prior", "Default, Grad-CAM"):
        rows[f"{name} ÷ LIME at 1,024"] = [f"{value / baseline:.2f}" for value in curves[name]]
    title = f"Error of the {'probability' if sigmoid else 'log-odds'} weights, by model calls"
    print_table(title, (f"{count:,}" for count in COUNTS), rows)
    return curves


def coverage(cases: list[Case], count: int, allowance: float, sigmoid: bool, cam: bool) -> str:
    """Return the coverage by 95% intervals of all weights and of the five largest."""
    covered, largest = [], []
    for case in cases:
        truth = case.truth(sigmoid)
        for repeat in repeats(count):
            fit = proxy(case, count, repeat, sigmoid, cam=cam)
            std = (fit.std**2 + allowance**2 * truth.square().mean()).sqrt()
            covered.append((fit.mean - truth).abs() <= 1.96 * std)
            largest.append(covered[-1][truth.abs().topk(5).indices])
    return " / ".join(f"{100 * torch.cat(hits).double().mean():.1f}" for hits in (covered, largest))


def print_coverage(cases: list[Case]) -> None:
    """Print the coverage on each model."""
    columns = {"128": (128, 0.0), "256": (256, 0.0), "1,024": (1024, 0.0)}
    columns["1,024, allowing for the reference's error"] = (1024, REFERENCE_ERROR)
    kinds = {"no prior": (True, False), "Grad-CAM": (True, True), "log-odds": (False, False)}
    rows = {
        f"{model.partition('.')[0]}, {name}": [
            coverage([case for case in cases if case.model == model], *column, *kind)
            for column in columns.values()
        ]
        for name, kind in kinds.items()
        for model in sorted({case.model for case in cases})
    }
    print_table("Coverage in %, of all weights / of the five largest", columns, rows)


def print_consistency(cases: list[Case]) -> None:
    """Print Kendall's W of the signed weights over four disjoint repeats."""
    runs: dict[str, Callable[[Case, int], Tensor]] = {
        "LIME, 256": lambda case, repeat: lime(case, 256, repeat),
        "LIME, 1,024": lambda case, repeat: lime(case, 1024, repeat),
        "Default, 256": lambda case, repeat: proxy(case, 256, repeat, True, cam=False).mean,
        "With Grad-CAM, 256": lambda case, repeat: proxy(case, 256, repeat, True, cam=True).mean,
    }
    values = [
        summary(cases, (kendall_w([run(case, repeat) for repeat in range(4)]) for case in cases))
        for run in runs.values()
    ]
    print_table("Consistency", runs, {"Kendall's W": [f"{value:.3f}" for value in values]})


def print_priors(cases: list[Case]) -> None:
    """Print the error with misleading priors, and with a perfect one, over that with none."""

    def shuffled(values: Tensor) -> Tensor:
        return values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]

    def elsewhere(case: Case) -> Tensor:
        others = [c for c in cases if c.model == case.model and c.photo != case.photo]
        other = next((c for c in others if c.photo > case.photo), others[0])
        return direction(other).repeat(2)[: len(case.truth())]

    def method(shape: Callable[[Case], Tensor] | None) -> Method:
        def weights(case: Case, count: int, repeat: int, _: bool) -> Tensor:
            prior = shape and Shapes(("map",), shape(case)[None])
            samples = case.samples(count, repeat)
            return estimate("proxy", samples, KERNEL_WIDTH, prior, case.geometry).mean

        return weights

    shapes: dict[str, Callable[[Case], Tensor]] = {
        "Grad-CAM, shuffled": lambda case: shuffled(direction(case)),
        "Grad-CAM, negated": lambda case: -direction(case),
        "Grad-CAM of another photo": elsewhere,
        "Converged weights, shuffled": lambda case: shuffled(case.truth()),
        "Converged weights": Case.truth,
    }
    plain = {count: typical_error(cases, method(None), count) for count in (128, 256, 1024)}
    rows = {
        name: [f"{typical_error(cases, method(shape), n) / plain[n]:.3f}" for n in plain]
        for name, shape in shapes.items()
    }
    print_table("Error with a prior ÷ error with none", (f"{n:,}" for n in plain), rows)


def print_checks(cases: list[Case]) -> None:
    """Print how well R² predicts the fit on new masks, and what rounding does to the weights."""

    def r2_miss(case: Case, count: int) -> float:
        fit, new = proxy(case, count, 0, True, cam=False), case.samples(4096, paired=False)
        kernel = kernel_weights(new.masks, KERNEL_WIDTH)
        residuals = new.outputs - new.masks.double() @ fit.mean - fit.intercept
        variance = new.outputs.cov(correction=0, aweights=kernel)
        return fit.r2 - float(1 - kernel @ residuals**2 / kernel.sum() / variance)

    def shift(case: Case, count: int) -> float:
        samples = case.samples(count)
        noise = torch.randn(count, generator=torch.Generator().manual_seed(case.photo))
        noisy = replace(samples, scores=samples.scores + 0.02 * noise)
        moved = estimate("proxy", noisy, KERNEL_WIDTH, None, case.geometry).mean
        return error(moved, proxy(case, count, 0, True, cam=False).mean)

    checks: dict[str, Callable[[Case, int], float]] = {
        "Reported R² − R² on 4,096 new masks": r2_miss,
        "The size of that difference": lambda case, count: abs(r2_miss(case, count)),
        "Change in the weights from noise of 0.02 in log-odds": shift,
    }
    counts = (128, 256, 512, 1024)
    rows = {
        name: [f"{statistics.median(check(case, n) for case in cases):.4f}" for n in counts]
        for name, check in checks.items()
    }
    print_table("Medians over cases", (f"{n:,}" for n in counts), rows)


def plot(panels: dict[str, dict[str, list[float]]], path: Path) -> None:
    """Save error against calls, one panel for each output."""
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    colours = ("black", "#999999", "#e69f00", "#cc79a7", "#009e73", "#56b4e9", "#0072b2")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
        for (name, curve), colour in zip(curves.items(), colours, strict=True):
            width = 1.1 if name.startswith("BayLIME") else 2.2
            axes.loglog(COUNTS, curve, ".-", color=colour, linewidth=width, label=name)
        baseline = curves["LIME"][COUNTS.index(1024)]
        axes.axhline(baseline, color="black", linestyle=":", linewidth=1, label="LIME at 1,024")
        ticks = [count for count in COUNTS if count.bit_count() == 1]
        axes.set_xticks(ticks, [f"{count:,}" for count in ticks])
        axes.set_yticks(levels := [0.05, 0.1, 0.2, 0.4, 0.8], map(str, levels))
        axes.minorticks_off()
        axes.set(title=title, xlabel="Model calls")
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[0].set_ylabel("Error against converged weights")
    figure.legend(
        *all_axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    """Print every table."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plot", type=Path, default=Path("accuracy.png"), help="where to save it")
    arguments = parser.parse_args()
    everything = load_cases(arguments.folder)
    half = len({case.photo for case in everything}) // 2
    tuning = [case for case in everything if case.photo < half]
    cases = [case for case in everything if case.photo >= half]

    panels = {
        "Probability": error_curves(cases, tuning, sigmoid=True),
        "Log-odds": error_curves(cases, tuning, sigmoid=False),
    }
    plot(panels, arguments.plot)
    print_coverage(cases)
    print_consistency(cases)
    print_priors(cases)
    print_checks(cases)


if __name__ == "__main__":
    main()
