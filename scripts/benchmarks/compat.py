"""Compare `baylime_torch.compat.lime_image` with the `lime` package, both at their defaults.

python -m scripts.benchmarks.compat speed FOLDER       # any folder of photos
python -m scripts.benchmarks.compat accuracy FOLDER    # as made by experiments/record.py
"""

import argparse
import contextlib
import io
from functools import partial
from pathlib import Path

import numpy as np
import torch
from lime import lime_image as theirs

import baylime_torch as bl
from baylime_torch.bayes import selection
from baylime_torch.compat import lime_image as ours
from baylime_torch.compat import queries
from scripts.experiments.recorded import KERNEL_WIDTH, MEAN, STD, half_of
from scripts.timing import timed


def network(net: torch.nn.Module, batch: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        x = (torch.from_numpy(batch).permute(0, 3, 1, 2) / 255 - MEAN) / STD
        return net(x).softmax(1).numpy()


def nearly_free(batch: np.ndarray) -> np.ndarray:
    step = batch.shape[1] // 7
    pixels = torch.from_numpy(batch[:, ::step, ::step].reshape(len(batch), -1, 7)) / 64
    return pixels.mean(1).softmax(1).numpy()


def speed(folder: Path, count: int) -> None:
    paths = sorted(p for p in folder.iterdir() if p.suffix.lower() in (".png", ".jpg", ".jpeg"))
    resnet = partial(network, bl.load_classifier("timm:resnet18.a1_in1k").net.eval())
    print("| classifier_fn | Pixels | lime, s | ours, s | ratio |\n|---|---|---|---|---|")
    functions = {"ResNet-18": resnet, "Nearly free": nearly_free}
    for name, side in (("ResNet-18", 224), ("Nearly free", 224), ("Nearly free", 28)):
        photos = [np.array(bl.read_image(path).resize((side, side))) for path in paths[:count]]
        seconds = np.zeros(2)
        for at, photo in enumerate([photos[0], *photos]):
            for column, module in enumerate((theirs, ours)):
                explain = module.LimeImageExplainer(random_state=0).explain_instance
                with contextlib.redirect_stderr(io.StringIO()):  # lime's progress bar
                    lap, _ = timed(
                        partial(explain, photo, functions[name], num_samples=1000 if at else 20)
                    )
                seconds[column] += lap * bool(at)  # the first warms up
        slow, fast = seconds / len(photos)
        print(f"| {name} | {side}² | {slow:.2f} | {fast:.2f} | {slow / fast:.2f} |")


def accuracy(folder: Path, count: int) -> None:
    """Give each side's fit the recorded float32 probabilities for its own kind of masks."""
    base = theirs.LimeImageExplainer().base
    cases = [c for c in half_of(folder, second=True) if c.model == "resnet18.a1_in1k"][:count]
    print(f"{len(cases)} cases\n| Samples | lime | ours | 95% intervals cover |\n|---|---|---|---|")
    for n in (256, 1000):
        errors, covered = [], []
        for case in cases:
            truth, size = case.truth().double(), len(case.truth())
            random, (runs, geometry) = case.random(n)[0], case.paired(n - 1, n)
            masks = torch.cat([torch.ones_like(random.masks[:1]), runs[0].masks])
            distances = queries.distances(random.masks, "cosine")
            x, y = random.masks.long().numpy(), random.outputs.float().numpy()[:, None]
            pairs = base.explain_instance_with_data(x, y, distances, 0, size)[1]
            outputs = torch.cat([runs[0].end_outputs[:1], runs[0].outputs]).float().double()
            _, fit = selection.fit_default(masks, outputs, KERNEL_WIDTH, geometry, "none", size)
            both = torch.stack([torch.tensor([w for _, w in sorted(pairs)]), fit.mean])
            errors.append((both - truth).norm(dim=1) / truth.norm())
            low, high = fit.interval()
            covered.append((low < truth) & (truth < high))
        lime, new = torch.stack(errors).quantile(0.5, 0)
        print(f"| {n} | {lime:.2f} | {new:.2f} | {torch.cat(covered).double().mean():.0%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "accuracy"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, help="By default 2 for speed and 12 for accuracy.")
    args = parser.parse_args()
    run, photos = (speed, 2) if args.what == "speed" else (accuracy, 12)
    run(args.folder, args.photos or photos)
