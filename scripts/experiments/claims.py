"""What the consistency and robustness scripts share: responses to masks, and fits of them.

A folder of recorded responses (see recorded.py) costs only a Grad-CAM for each crop. For any other
folder of photos the responses are made here, at 2 × --masks model calls a photo.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import baylime_torch as bl
from baylime_torch.audit.sources import find_images
from baylime_torch.bayes.estimators import estimate
from baylime_torch.bayes.prior import Prior, Shapes
from baylime_torch.evaluation.peers import Job, paper_prior
from baylime_torch.games.designs import paired_masks, random_masks
from baylime_torch.games.images import ImageGame
from baylime_torch.metrics.removals import Removals
from baylime_torch.priors.sources import compute_prior
from baylime_torch.results.record import geometry_of
from scripts.experiments.recorded import BLOCK, KERNEL_WIDTH, Case, lime_weights, load_cases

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
        samples = self.case.samples(count, repeat, paired=proxy)
        if method == "lime":
            return lime_weights(samples, width)
        prior = {
            "baylime": self.shapes,
            "baylime_learned_trust": self.shapes,
            "baylime_partial": Prior(self.full.mean, self.full.precision),
            "baylime_full": self.full,
        }.get(method)
        estimator = "proxy" if proxy else "linear"
        return estimate(estimator, samples, width, prior, self.case.geometry).mean


def parser(description: str) -> argparse.ArgumentParser:
    """Return the options that both scripts take."""
    result = argparse.ArgumentParser(description=description.splitlines()[0])
    result.add_argument("folder", type=Path, help="recorded responses, or any photos")
    result.add_argument("--model", default="timm:resnet50.tv_in1k")
    result.add_argument("--photos", type=int, default=24, help="how many, from the first")
    result.add_argument("--masks", type=int, default=32 * BLOCK, help="of each design, for photos")
    result.add_argument("--plot", type=Path)
    return result


def studies(args: argparse.Namespace) -> Iterator[Study]:
    """Yield a study for each photo and, where responses are recorded, each fill."""
    explainer = bl.BayLime(bl.load_classifier(args.model), progress=False)
    name = args.model.removeprefix("timm:")
    if (args.folder / f"{name}.npz").exists():
        for case in load_cases(args.folder):
            if case.model == name and case.photo < args.photos:
                image = explainer.prepare(case.image(), segments=case.segments, preprocessed=True)
                with explainer.playing(image.with_fill(case.fill), [case.target]) as game:
                    study = _study(explainer, game, case)
                yield study
        return
    for number, item in enumerate(find_images([args.folder])[: args.photos]):
        with explainer.playing(explainer.prepare(item.path)) as game:
            study = _study(explainer, game, _record(game, args, number, item.path))
        yield study


def _study(explainer: bl.BayLime, game: ImageGame, case: Case) -> Study:
    shapes = compute_prior("auto", game, 0)
    return Study(
        case, shapes, paper_prior(Job(explainer, Removals(game, "probability"), 0, 0), full=True)
    )


def _record(game: ImageGame, args: argparse.Namespace, number: int, path: Path) -> Case:
    segments = game.image.segments
    masks = torch.stack(
        [draw(args.masks, len(segments), 0) for draw in (random_masks, paired_masks)]
    )
    return Case(
        model=args.model,
        photo=number,
        path=path,
        fill=game.image.fill_name,
        target=game.aims[0].target,
        segments=segments.index,
        geometry=geometry_of(segments),
        masks=masks,
        scores=game.scores(masks.flatten(0, 1)).view(2, -1),
        weights=torch.full((2, len(segments)), torch.nan),
    )


def cell(mean: float, low: float, high: float) -> str:
    """Return a mean and its interval for a table."""
    return f"{mean:.3f} [{low:.3f}, {high:.3f}]"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
    print()


def by_photo(values: Tensor, photos: list[int]) -> Tensor:
    """Average (cases, …) values over the fills of each photo, which are not independent."""
    numbers = torch.tensor(photos)
    return torch.stack([values[numbers == number].nanmean(0) for number in numbers.unique()])
