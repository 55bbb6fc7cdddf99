"""Measure the explorer's export time and file size. They do not depend on the model.

python -m scripts.benchmarks.explorer
"""

import torch
from skimage import data

import baylime_torch as bl
from scripts.timing import timed


def model(batch):
    eye = batch[:, 0, 70:110, 60:100].mean((1, 2))
    return torch.stack([20 * eye, 10 * batch[:, 1, 150:].mean(1).amax(1)], 1)


def main():
    x = torch.from_numpy(data.chelsea()[40:264, 110:334].copy()).permute(2, 0, 1) / 255
    explainer = bl.BayLime(model, prior=x[0], progress=False)
    explainer.explain(x, segments=4, n_samples=8).explore()  # imports
    for segments, samples in ((60, 512), (60, 4096), (250, 1024), (1000, 512), (1000, 4096)):
        ex = explainer.explain(x, segments=f"grid:{segments}", n_samples=samples)
        seconds, explorer = timed(ex.explore)
        page = explorer.html
        fits = page.count('"r2":')
        print(
            f"{len(ex.weights)} segments, {samples} samples: {fits} fits, {seconds:.1f} s, "
            f"{len(page.encode()) / 1000:.0f} kB"
        )


if __name__ == "__main__":
    main()
