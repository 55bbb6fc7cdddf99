"""What the consistency and robustness scripts share: responses to masks, and fits of them."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from baylime_torch.bayes.estimators import estimate
from baylime_torch.bayes.prior import Prior, Shapes
from baylime_torch.evaluation.peers import Job, paper_prior
from baylime_torch.metrics.removals import Removals
from scripts.experiments.recorded import KERNEL_WIDTH, Case, explainer, half_of, lime_weights

METHODS = (
    "lime",
    "baylime_non_informative",
    "baylime_partial",
    "baylime_full",
    "baylime_learned_trust",
    "baylime_no_prior",
    "baylime",
)


@dataclass(frozen=True, eq=False)
class Study:
    """A case with its priors: Grad-CAM as a shape, and in the output's units."""

    case: Case
    shapes: Shapes | None
    full: Prior

    def weights(self, method: str, count: int, repeat: int, width: float = KERNEL_WIDTH) -> Tensor:
        """Return a method's (S,) weights from `count` samples of the design that it draws."""
        proxy = method in ("baylime", "baylime_no_prior")
        runs, geometry = self.case.paired(count) if proxy else (self.case.random(count), None)
        if method == "lime":
            return lime_weights(runs[repeat], width)
        prior = {
            "baylime": self.shapes,
            "baylime_learned_trust": self.shapes,
            "baylime_partial": Prior(self.full.mean, self.full.precision),
            "baylime_full": self.full,
        }.get(method)
        estimator = "proxy" if proxy else "linear"
        return estimate(estimator, runs[repeat], width, prior, geometry).mean


def parser(description: str) -> argparse.ArgumentParser:
    """Return the options that both scripts take."""
    result = argparse.ArgumentParser(description=description.splitlines()[0])
    result.add_argument("folder", type=Path, help="made by record.py; its second half is used")
    result.add_argument("--model", default="resnet18.a1_in1k")
    result.add_argument("--samples", type=int, default=1024, help="to record for each photo")
    result.add_argument("--plot", type=Path)
    return result


def studies(args: argparse.Namespace) -> Iterator[Study]:
    """Yield a study for each photo."""
    for case in half_of(args.folder, second=True):
        if case.model == args.model:
            lime = replace(explainer(case.model), fill=case.fill)
            image = lime.prepare(case.image(), segments=case.segments)
            with lime.playing(image, [case.target]) as game:
                full = paper_prior(Job(lime, Removals(game, "probability"), 0, 0), full=True)
            yield Study(case, case.explained(args.samples).prior, full)


def cell(mean: float, low: float, high: float) -> str:
    """Return a mean and its interval for a table."""
    return f"{mean:.3f} [{low:.3f}, {high:.3f}]"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
    print()
