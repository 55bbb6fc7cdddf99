"""Do the intervals hold on models that decide by a rule about a few of 60 segments?

python -m scripts.experiments.rules
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

from baylime_torch.bayes.proxy import fit_proxy
from baylime_torch.games.designs import paired_masks
from scripts.experiments.claims import print_table
from scripts.experiments.planted import Planted, all_masks

SIZE, COUNTS = 60, range(2, 9)
# From how many of the n deciding segments are shown, to whether the class is there.
RULES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "all of n": lambda shown, n: shown == n,
    "any of n": lambda shown, n: shown > 0,
    "half of n": lambda shown, n: 2 * shown >= n,
    "all but one of n": lambda shown, n: shown >= n - 1,
    "an odd number of n": lambda shown, n: shown % 2 == 1,
}


def coverage(rule: str, count: int, n_samples: int, seeds: int) -> float:
    """Return the share of the deciding segments' 95% intervals that hold their weight."""
    table, hits = 16 * RULES[rule](all_masks(count).sum(1), count).double() - 8, []
    for seed in range(seeds):
        deciding = torch.randperm(SIZE, generator=torch.Generator().manual_seed(seed))[:count]
        model = Planted(SIZE, deciding, table)
        samples = model.samples(paired_masks(n_samples, SIZE, seed))
        fit = fit_proxy(samples, 0.25, geometry=model.geometry())
        hits.append(((fit.mean - model.weights(0.25)).abs() <= 1.96 * fit.std)[deciding])
    return float(torch.cat(hits).double().mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--samples", type=int, nargs="+", default=[128, 256, 512, 1024])
    given = parser.parse_args()
    rows = [
        [rule]
        + [
            f"{min(coverage(rule, n, count, given.seeds) for n in COUNTS):.0%}"
            for count in given.samples
        ]
        for rule in RULES
    ]
    print_table(["The least coverage, for n from 2 to 8", *map(str, given.samples)], rows)
