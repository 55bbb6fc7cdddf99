"""Refit the default estimator's constants, on the first half of each folder's photos.

    python -m scripts.experiments.constants FOLDER [FOLDER ...]

The fit is differentiable, so this is stochastic gradient descent on the constants' logarithms.
Each step takes one model with its cells, and two as if they were query-only. Copy what is printed
into baylime_torch/bayes/constants.py.
"""

import argparse
import math
import random
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from baylime_torch.bayes.constants import FITTED, Constants
from baylime_torch.bayes.guesses import meet
from baylime_torch.bayes.proxy import fit_proxy
from scripts.experiments.recorded import CHECKS, KERNEL_WIDTH, Case, half_of, off_by

INTERVALS = ("spread", "scale", "locality")
GUESSES = ("doubt", "distrust")
RECORDED = 256


def pinball(values: Tensor, share: float) -> Tensor:
    """Return a loss that is least where this share of the values is below zero."""
    return torch.maximum(share * values, (share - 1) * values).mean()


def losses(case: Case, cells: bool, constants: Constants) -> tuple[Tensor, Tensor, Tensor]:
    """Return the losses of the weights, of their intervals, and of the weights with a prior."""
    runs, geometry = case.paired(random.choice((128, 256)) - CHECKS, RECORDED)
    samples = random.choice(runs)
    samples = samples if cells else replace(samples, cells=None)
    fit = fit_proxy(samples, KERNEL_WIDTH, None, geometry, constants=constants)
    truth = case.truth()
    half_widths = 1.96 * (fit.covariance.diagonal() + case.errors[0] ** 2).sqrt()
    outside = ((fit.mean.detach() - truth).abs() / half_widths).log()
    # The five largest are what users read, and they miss together, so they aim higher.
    intervals = pinball(outside, 0.95) + pinball(outside[truth.abs().topk(5).indices], 0.975) / 2
    guess = off_by(truth, random.choice((0.1, 0.2, 0.4)), random.randrange(2**31))
    guess = random.choice((guess, case.explained().prior.values[0]))  # or Grad-CAM
    helped = meet(fit.mean.detach(), fit.covariance.detach(), guess, constants)[0]
    return (
        (fit.mean - truth).norm().log(),
        intervals,
        (helped - truth).norm().log(),
    )


def refit(cases: list[Case], steps: int, rate: float) -> Constants:
    """Return the constants after so many steps from the present ones."""
    logs = {
        name: torch.tensor(math.log(value), dtype=torch.float64, requires_grad=True)
        for name, value in asdict(FITTED).items()
    }
    groups = [name for name in logs if name not in INTERVALS + GUESSES], INTERVALS, GUESSES
    optimiser = torch.optim.Adam(logs.values(), rate, betas=(0.9, 0.99), eps=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    by_model = {case.model: [c for c in cases if c.model == case.model] for case in cases}
    with_cells = [
        group for group in by_model.values() if group[0].explained(RECORDED).samples.cells
    ]
    for _ in range(steps):
        optimiser.zero_grad()
        for cells in (True, False, False):
            case = random.choice(random.choice(with_cells if cells else [*by_model.values()]))
            found = losses(case, cells, Constants(**{k: v.exp() for k, v in logs.items()}))
            for loss, names in zip(found, groups, strict=True):
                share = loss if cells else loss / 2
                share.backward(inputs=[logs[name] for name in names], retain_graph=True)
        for names in groups:
            torch.nn.utils.clip_grad_norm_([logs[name] for name in names], 0.5)
        optimiser.step()
        schedule.step()
    return Constants(**{name: float(f"{log.detach().exp():.2g}") for name, log in logs.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--rate", type=float, default=0.04)
    given = parser.parse_args()
    random.seed(0)
    tuning = [case for folder in given.folders for case in half_of(folder, second=False)]
    print(refit(tuning, given.steps, given.rate))
