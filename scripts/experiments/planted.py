"""Check the default estimator on planted models whose exact weights are known.

    python -m scripts.experiments.planted          # error and coverage against LIME
    python -m scripts.experiments.planted --cost   # fit time and memory

Each model depends on at most 15 segments, so its weights follow from enumerating those and
counting the rest.
"""

import argparse
import math
import multiprocessing
import resource
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baylime_torch.bayes.proxy import fit_proxy
from baylime_torch.bayes.samples import Cells, Geometry, Rivals, Samples, log_kernel, most_fitted
from baylime_torch.games.designs import paired_masks, random_masks
from scripts.experiments.recorded import error, lime_weights
from scripts.timing import seconds

ACTIVE = 15
CLAMP = 28.0
COUNTS = (256, 1024, 16384)

# Log-odds from an additive term and an interaction term, each of about unit variance.
KINDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "interactions": lambda additive, joint: 2 * additive + 1.2 * joint,
    "additive": lambda additive, joint: 2.5 * additive - 1,
    "saturated": lambda additive, joint: 9 + 1.5 * additive + 0.7 * joint,
    "hard": lambda additive, joint: CLAMP * (additive + 0.4 * joint - 0.3).sign(),
    "linear probability": lambda additive, joint: (0.5 + 0.45 * additive / additive.max()).logit(),
    "constant": lambda additive, joint: 1 + 0 * additive,
}


@dataclass(frozen=True, eq=False)
class Planted:
    """A model given by a table of log-odds over every mask of its active segments."""

    size: int
    active: Tensor
    table: Tensor

    @classmethod
    def make(cls, kind: str, size: int, seed: int) -> "Planted":
        """Return a model whose active segments and interactions lie anywhere in the image."""
        rng = torch.Generator().manual_seed(seed)
        count = min(ACTIVE, size)
        z = all_masks(count).double()
        effects = torch.randn(count, generator=rng).double() * 0.85 ** torch.arange(count)
        joint = torch.zeros(len(z), dtype=torch.float64)
        for order in (2, 2, 2, 2, 3, 3, 4):
            members = torch.randperm(count, generator=rng)[:order]
            joint += torch.randn((), generator=rng) * z[:, members].prod(1)
        additive, joint = ((term - term.mean()) / term.std() for term in (z @ effects, joint))
        return cls(size, torch.randperm(size, generator=rng)[:count], KINDS[kind](additive, joint))

    def samples(self, masks: Tensor) -> Samples:
        """Return the model's answers to (N, S) masks."""
        codes = masks[:, self.active].long() @ 2 ** torch.arange(len(self.active))
        return Samples(masks, self.table[codes], True, tuple(self.table[[-1, 0]].tolist()))

    def geometry(self) -> Geometry:
        """Return the segments laid out on a square grid."""
        side = math.ceil(math.sqrt(self.size))
        index = torch.arange(self.size)
        centres = (torch.stack([index // side, index % side], 1).double() + 0.5) / side
        return Geometry(centres, torch.full((self.size,), 1 / self.size, dtype=torch.float64))

    def weights(self, width: float) -> Tensor:
        """Return the (S,) exact weights. The idle segments share one, that of their count."""
        z = all_masks(len(self.active)).double()
        idle = torch.arange(self.size - len(self.active) + 1).double()
        ways = -(idle + 1).lgamma() - (idle.flip(0) + 1).lgamma()
        shown = torch.arange(len(self.active) + 1)[:, None] + idle
        mass = (log_kernel(shown, self.size, width) + ways).flatten().softmax(0).view_as(shown)
        by_count = z.sum(1).long()
        total = mass.sum(1)[by_count]
        given = mass / mass.sum(1, keepdim=True).clamp_min(1e-300)
        mean = given @ idle
        variance = (given * (idle - mean[:, None]) ** 2).sum(1)
        x = torch.cat([torch.ones(len(z), 1), z, mean[by_count, None]], 1)
        gram = x.T @ (total[:, None] * x)
        gram[-1, -1] += total @ variance[by_count] if len(idle) > 1 else 1
        y = self.table.sigmoid()
        solution = torch.linalg.solve(gram, x.T @ (total * (y - y[0])))
        return solution[-1].repeat(self.size).index_copy(0, self.active, solution[1:-1])


def all_masks(size: int) -> Tensor:
    """Return all 2^S masks, (2^S, S) bool."""
    return (torch.arange(2**size)[:, None] >> torch.arange(size) & 1).bool()


def compare(kind: str, size: int, width: float, count: int, seeds: int) -> str:
    """Return the median error, LIME's, and the coverage of all weights and of the five largest."""
    ours, theirs, covered, largest = [], [], [], []
    for seed in range(seeds):
        model = Planted.make(kind, size, 1000 + seed)
        truth = model.weights(width)
        samples = model.samples(paired_masks(count, size, seed))
        posterior = fit_proxy(samples, width, geometry=model.geometry())
        if not truth.any():
            return f"exact, σ ≤ {posterior.std.max():.0e}" if not posterior.mean.any() else "wrong"
        ours.append(error(posterior.mean, truth))
        theirs.append(
            error(lime_weights(model.samples(random_masks(count, size, seed)), width), truth)
        )
        low, high = posterior.interval()
        covered.append((low <= truth) & (truth <= high))
        largest.append(covered[-1][truth.abs().topk(5).indices])
    shares = (f"{torch.cat(hits).double().mean():.0%}" for hits in (covered, largest))
    return f"{statistics.median(ours):.3f} ({statistics.median(theirs):.3f}), {' / '.join(shares)}"


def print_accuracy(seeds: int) -> None:
    """Print the table of errors and coverage."""
    cases = [("interactions", size, width) for size in (15, 60, 200) for width in (0.1, 0.25, 2)]
    cases += [("saturated", size, 0.25) for size in (15, 60, 200)]
    cases += [(kind, 60, 0.25) for kind in ("additive", "hard", "linear probability", "constant")]
    cases += [("interactions", 60, width) for width in (0.05, 0.01)]
    print("Error (LIME's), coverage of all weights / of the five largest\n")
    print("| Model | Segments | Width |", " | ".join(f"{n:,} calls" for n in COUNTS), "|")
    print("|---" * (3 + len(COUNTS)) + "|")
    for case in cases:
        cells = [compare(*case, n, seeds if n <= 1024 else max(1, seeds // 4)) for n in COUNTS]
        print("|", " | ".join(map(str, (*case, *cells))), "|", flush=True)


def cost(size: int, count: int, cells: bool) -> tuple[float, float]:
    """Return a fit's median time in seconds, and the megabytes it adds to the process's peak."""
    model = Planted.make("interactions", size, 0)
    samples, geometry = model.samples(paired_masks(count, size, 0)), model.geometry()
    if cells:  # 7 x 7 of them, with 8 channels. Their values do not bear on the cost.
        values = torch.rand(min(count, most_fitted(size, True)), 49, 8).half()
        rivals = Rivals(torch.arange(7), values[:, 0].log_softmax(1))
        samples = replace(samples, rivals=rivals, cells=Cells((7, 7), values[0], 1.0, values))
        geometry = replace(geometry, overlaps=torch.rand(49, size).double())
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    times: list[float] = []
    while sum(times) < 0.5:
        times.append(seconds(lambda: fit_proxy(samples, 0.25, geometry=geometry)))
    added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return statistics.median(times), added / 1024  # Linux counts kilobytes.


def print_cost() -> None:
    """Print the table of fit times and memory."""
    cases = [(60, 256), (60, 512), (60, 1024), (60, 20_000), (1000, 1024), (1000, 20_000)]
    print(f"{torch.get_num_threads()} threads\n")
    print("| Segments | Samples | One cell: ms | MB | 49 cells: ms | MB |\n" + "|---" * 6 + "|")
    # A peak never falls, so each case has a process of its own.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for size, count in cases:
            costs = [pool.submit(cost, size, count, cells).result() for cells in (False, True)]
            cells = " | ".join(
                f"{1000 * time:,.0f} | {megabytes:,.0f}" for time, megabytes in costs
            )
            print(f"| {size:,} | {count:,} | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cost", action="store_true", help="measure fit time and memory instead")
    parser.add_argument("--seeds", type=int, default=12, help="models a cell; a quarter at 16,384")
    arguments = parser.parse_args()
    if arguments.cost:
        print_cost()
    else:
        print_accuracy(arguments.seeds)
