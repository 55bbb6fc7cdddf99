"""Compare fills: does each find a flat tag, and how good are its explanations of photos?

python -m scripts.experiments.fills FOLDER [--model SPEC] [--samples 256] [--fills haze mean ...]
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import baylime_torch as bl
from baylime_torch.base import defaults

FILLS = (*defaults.FILLS, "halfway")
REMOVALS = ("black", "blur", "gray", "mean")
TAGS = {
    "yellow": (255, 255, 0),
    "blue": (40, 60, 200),
    "white": (255, 255, 255),
    "black": (0, 0, 0),
    "gray": (128, 128, 128),
}


def filled(image, fill):
    """Fill an image. "halfway" is haze without its change of brightness on gray segments."""
    if fill == "halfway":
        fill = (image.with_fill("blur").fill + image.with_fill("gray").fill) / 2
    return image.with_fill(fill)


def finds_tag(photo, colour, fill):
    """Whether a flat corner tag, which alone decides the class, is in the top three."""
    tagged = photo.clone()
    tagged[:40, :40] = torch.tensor(colour)

    def model(x):
        away = (x[..., 4:20, 4:20].cpu() - torch.tensor(colour).view(3, 1, 1) / 255).abs()
        # The rest of the photo has a small say, so that a blind fill ranks something else.
        return 5 - 60 * (away.mean((1, 2, 3)) - 0.05).relu() + x.std((1, 2, 3)).cpu()

    explainer = bl.BayLime(bl.Classifier(model, returns="logits"))
    result = explainer.explain(filled(explainer.prepare(tagged), fill), n_samples=128)
    on_tag = result.segments[4:20, 4:20].flatten().mode().values
    return any(w.segment == on_tag and w.certain and w.weight > 0.1 for w in result.top(3))


def insertion_minus_deletion(judge, image, result):
    """Return it for each kind of removal."""
    return [
        float(bl.metrics.insertion(judge, image, result, fill=removal))
        - float(bl.metrics.deletion(judge, image, result, fill=removal))
        for removal in REMOVALS
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--fills", nargs="+", default=FILLS, choices=FILLS)
    arguments = parser.parse_args()
    explainer = bl.BayLime(bl.load_classifier(arguments.model))
    files = [f for f in sorted(arguments.folder.iterdir()) if f.suffix != ".npz"]
    images = [explainer.prepare(file) for file in files]
    first = None
    for fill in arguments.fills:
        found = {
            name: sum(finds_tag(image.photo, colour, fill) for image in images[:8])
            for name, colour in TAGS.items()
        }
        results = [explainer.explain(filled(i, fill), n_samples=arguments.samples) for i in images]
        pairs = zip(images, results, strict=True)
        gaps = np.array([insertion_minus_deletion(explainer, *pair) for pair in pairs])
        first = gaps if first is None else first
        change = (gaps - first).mean(1)
        by_removal = {
            name: round(float(v), 3) for name, v in zip(REMOVALS, gaps.mean(0), strict=True)
        }
        print(
            f"{fill}: {gaps.mean():.3f} {by_removal}; against {arguments.fills[0]} "
            f"{change.mean():+.3f} ± {change.std(ddof=1) / len(change) ** 0.5:.3f}; "
            f"tags found on {len(images[:8])} photos {found}",
            flush=True,
        )


if __name__ == "__main__":
    main()
