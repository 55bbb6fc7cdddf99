"""Measure how far precision and batch size move the weights: ‖w − w₃₂‖ / ‖w₃₂‖.

python -m scripts.experiments.precision FOLDER [--models SPEC ...] [--photos 6] [--samples 512]
"""

import argparse
from pathlib import Path
from statistics import median

import baylime_torch as bl

VARIANTS = {"auto": {}, "float32, batch 5": {"precision": "float32", "batch_size": 5}}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=["timm:resnet50.tv_in1k"])
    parser.add_argument("--photos", type=int, default=6)
    parser.add_argument("--samples", type=int, default=512)
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    arguments = parser.parse_args()
    files = [f for f in sorted(arguments.folder.iterdir()) if f.suffix.lower() != ".npz"]
    for spec in arguments.models:
        model = bl.load_classifier(spec)

        def explain(model=model, **options):
            explainer = bl.BayLime(model, **options)
            photos = files[: arguments.photos]
            return [explainer.explain(photo, n_samples=arguments.samples) for photo in photos]

        exact = explain(precision="float32")
        for name in arguments.variants:
            results = explain(**VARIANTS[name])
            pairs = list(zip(results, exact, strict=True))
            moves = [float((a.weights - b.weights).norm() / b.weights.norm()) for a, b in pairs]
            in_std = [float(((a.weights - b.weights) / b.std).abs().max()) for a, b in pairs]
            print(
                f"{spec}, {name}: median {median(moves):.2%}, worst {max(moves):.2%}; "
                f"largest move of a weight {max(in_std):.2f} of its standard deviation; "
                f"ran in {[result.settings.precision for result in results]}"
            )


if __name__ == "__main__":
    main()
