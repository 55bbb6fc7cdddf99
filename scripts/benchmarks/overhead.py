"""Time everything around the model, from a JPEG to the result, beside an older checkout.

python -m scripts.benchmarks.overhead OLD_CHECKOUT FOLDER [--rounds 2]

The model is almost free, and gets 8 samples on one thread. Each round is a new process that meets
each photo once, so nothing that is kept for a photo's size is reused.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
from torch import nn

from scripts.timing import seconds, timed


def milliseconds(checkout, photos):
    """Return the mean time of `prepare` and of the whole explanation, with that checkout's code."""
    sys.path.insert(0, str(checkout))
    import baylime_torch as bl

    if not Path(bl.__file__).is_relative_to(checkout):
        raise SystemExit(f"{checkout} holds no baylime_torch.")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = nn.AvgPool2d(1, 32), nn.Conv2d(3, 8, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 10)).eval()
    model = bl.Classifier(net, preprocess=timm.data.create_transform(224), returns="logits")
    explainer = bl.BayLime(model, device="cpu", progress=False)
    explainer.explain(photos[0], n_samples=8)
    times = []
    for photo in photos[1:]:
        preparing, image = timed(lambda photo=photo: explainer.prepare(photo))
        rest = seconds(lambda image=image: explainer.explain(image, n_samples=8))
        times.append((preparing, preparing + rest))
    return 1000 * np.mean(times, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("old", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    photos = sorted(f for f in arguments.folder.iterdir() if f.suffix.lower() in (".jpg", ".jpeg"))
    checkouts = [arguments.old.resolve(), Path(__file__).resolve().parents[2]]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        rounds = [
            [pool.submit(milliseconds, checkout, photos).result() for checkout in checkouts]
            for _ in range(arguments.rounds)
        ]
    for name, old, new in zip(("prepare", "JPEG to result"), *np.min(rounds, 0), strict=True):
        print(f"{name}: {old:.1f} ms before, {new:.1f} ms now, ratio {new / old:.2f}")


if __name__ == "__main__":
    main()
