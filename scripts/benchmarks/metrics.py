"""Time the metrics beside Quantus on the same work, and check that the answers agree.

python -m scripts.benchmarks.metrics PHOTOS [--device cuda]
"""

import argparse

import numpy as np
import quantus
import torch

import baylime_torch as bl
from baylime_torch.audit.sources import find_images
from scripts.experiments import claims
from scripts.timing import timed

PER_SIDE, RUNS = 8, 100


def best_of(work, rounds: int) -> list[tuple[float, np.ndarray]]:
    """Return each function's best seconds and its result, taking them in turn."""
    best = [(np.inf, None)] * len(work)
    for _ in range(rounds):
        for at, function in enumerate(work):
            lap, result = timed(function)
            best[at] = min(best[at][0], lap), np.array(result)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--photos", type=int, default=4, help="Quantus takes them as one batch")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--device")
    args = parser.parse_args()

    model = bl.load_classifier(args.model, device=args.device)
    explainers = [bl.BayLime(model, device=args.device, precision=p) for p in ("float32", "auto")]
    device = explainers[0].runs_on
    net = model.net.to(device).eval()
    paths = [item.path for item in find_images([args.folder])[: args.photos]]
    x = torch.stack([explainers[0].prepare(path).input for path in paths])
    with torch.no_grad():
        targets = net(x.to(device)).argmax(1).cpu().numpy()
    side = x.shape[-1]
    steps = torch.arange(side) * PER_SIDE // side
    cells = steps[:, None] * PER_SIDE + steps
    maps = torch.randn(len(x), 1, side, side, generator=torch.Generator().manual_seed(0))

    def theirs(metric, **options):
        metric = metric(disable_warnings=True, normalise=False, **options)
        return lambda: metric(net, x.numpy(), targets, maps.numpy(), softmax=True, device=device)

    def ours(score):
        def run(explainer):
            return [
                score(explainer, image, heat, target=int(target), segments=cells, preprocessed=True)
                for image, heat, target in zip(x, maps, targets, strict=True)
            ]

        return [lambda explainer=explainer: run(explainer) for explainer in explainers]

    def drops(*given, **options):
        values = bl.metrics.deletion(*given, fill="gray", **options).values.numpy()
        return values[0] - values[1:]

    regions = {"patch_size": side // PER_SIDE, "regions_evaluation": PER_SIDE**2}
    subsets = {"nr_runs": RUNS, "subset_size": x[0].numel() // 5, "return_aggregate": False}
    tasks = {
        "deletion": [
            theirs(quantus.RegionPerturbation, perturb_baseline=0.0, **regions),
            *ours(drops),
        ],
        "faithfulness_correlation": [
            theirs(quantus.FaithfulnessCorrelation, perturb_baseline=0.0, **subsets),
            *ours(bl.metrics.faithfulness_correlation),
        ],
        "complexity": [
            theirs(quantus.Complexity),
            *[lambda: [*map(bl.metrics.complexity, maps)]] * 2,
        ],
        "sparseness": [
            theirs(quantus.Sparseness),
            *[lambda: [*map(bl.metrics.sparseness, maps)]] * 2,
        ],
    }
    for explainer in explainers:  # makes its tuned copy of the model
        bl.metrics.sufficiency(explainer, x[0], maps[0], segments=cells, preprocessed=True)
    rows = []
    for name, work in tasks.items():
        rounds = args.rounds * (1 if name in ("deletion", "faithfulness_correlation") else 20)
        (peer, expected), (full, got), (fast, _) = best_of(work, rounds)
        # The two draw their own random subsets, Quantus's of pixels and ours of segments.
        gap = "" if name == "faithfulness_correlation" else f"{np.abs(got - expected).max():.0e}"
        ratios = [f"{peer / seconds:.2f}×" for seconds in (full, fast)]
        rows.append([name, f"{1000 * peer / len(x):.1f}", *ratios, gap])
    print(f"{args.model} on {device}, {torch.get_num_threads()} threads, {len(x)} photos\n")
    header = [
        "Metric",
        "Quantus, ms a photo",
        "Ours, float32",
        "Ours, default",
        "Largest difference",
    ]
    claims.print_table(header, rows)


if __name__ == "__main__":
    main()
