"""How often does sampling until the top k is settled stop on a wrong top k?

Replays the rule on recorded responses, whose converged weights carry about 5% error of their
own, and on planted models of 16 segments, whose weights are exact.

    python -m scripts.experiments.stopping FOLDER
"""

import argparse
import itertools
from pathlib import Path
from statistics import median

import torch

from baylime_torch import Tolerance, TopSettled
from baylime_torch.bayes.proxy import fit_proxy
from baylime_torch.bayes.samples import Samples, kernel_weights
from baylime_torch.bayes.stopping import FIRST_COUNT, next_count
from baylime_torch.games.designs import paired_masks
from scripts.experiments.recorded import KERNEL_WIDTH, half_of

CAP = 1024
RULES = [TopSettled(1), TopSettled(3), TopSettled(5), TopSettled(5, margin=0.1), Tolerance(0.03)]


def planted(seed, size=16):
    """Return samples of a random model with interactions, and its exact weights."""
    rng = torch.Generator().manual_seed(seed)
    slopes = torch.randn(size, generator=rng).double() * torch.linspace(1, 0.2, size)
    hidden = torch.randn(size, 12, generator=rng).double() / 2

    def log_odds(masks):
        return (masks.double() - 0.5) @ slopes + ((masks.double() - 0.5) @ hidden).relu().sum(1) - 5

    every = torch.tensor(list(itertools.product([False, True], repeat=size)))
    root = kernel_weights(every, KERNEL_WIDTH).sqrt()[:, None]
    design = torch.cat([every, torch.ones(len(every), 1)], 1) * root
    truth = torch.linalg.lstsq(design, log_odds(every).sigmoid()[:, None] * root).solution[:-1, 0]
    masks = paired_masks(CAP, size, seed)
    return (
        Samples(masks, log_odds(masks), True, tuple(log_odds(every[[-1, 0]]).tolist())),
        None,
        truth,
    )


def is_wrong(rule, posterior, truth):
    if isinstance(rule, Tolerance):  # the largest weight is outside its interval
        low, high = posterior.interval(rule.level)
        at = truth.abs().argmax()
        return not low[at] <= truth[at] <= high[at]
    sizes = truth.abs()[posterior.mean.abs().argsort(descending=True)]
    return bool(sizes[: rule.k].min() < sizes[rule.k :].max() - rule.margin * sizes.max())


def report(name, problems):
    counts = [FIRST_COUNT]
    while counts[-1] < CAP:
        counts.append(min(next_count(counts[-1]), CAP))
    stops = {rule: [] for rule in RULES}
    for samples, geometry, truth in problems:
        waiting = list(RULES)
        for count in counts:
            posterior = fit_proxy(samples.first(count), KERNEL_WIDTH, None, geometry)
            for rule in [rule for rule in waiting if rule.met(posterior)]:
                waiting.remove(rule)
                stops[rule].append((count, is_wrong(rule, posterior, truth)))
            if not waiting:
                break
    print(f"{name}: {len(problems)} runs")
    for rule, found in stops.items():
        used, wrong = zip(*found, strict=True) if found else ([0], [])
        print(f"  {rule}: met in {len(found)}, wrong in {sum(wrong)}, median {median(used):.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=["resnet18.a1_in1k"])
    parser.add_argument("--photos", type=int, help="how many cases, from the first")
    given = parser.parse_args()
    cases = [case for case in half_of(given.folder, second=True) if case.model in given.models]
    runs = ((case.paired(CAP, CAP), case.truth()) for case in cases[: given.photos])
    report("Recorded", [(samples[0], geometry, truth) for (samples, geometry), truth in runs])
    report("Planted", [planted(seed) for seed in range(100)])


if __name__ == "__main__":
    main()
