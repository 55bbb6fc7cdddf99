"""Measure each kind of target: its time over the bare model's, and its fidelity beside Grad-CAM's.

    python -m scripts.benchmarks.targets time PHOTO [--samples 256] [--kinds Box]
    python -m scripts.benchmarks.targets fidelity PHOTO... [--samples 256]

The peer is pytorch-grad-cam (`pip install grad-cam`), which is given the same score.
"""

import argparse
from dataclasses import replace
from functools import partial

import torch
from PIL import ImageOps
from torch import nn

import baylime_torch as bl
from scripts.benchmarks.peers import best_bare
from scripts.timing import best_seconds

RESNET = "timm:resnet18.a1_in1k"


class EveryCell(nn.Module):
    """A pretrained classifier as a segmentation model: its head is applied to each cell."""

    def __init__(self, net):
        super().__init__()
        self.body, self.head = nn.Sequential(*[*net.children()][:-2]), net.fc

    def forward(self, x):
        return {"out": self.head(self.body(x).movedim(1, -1)).movedim(-1, 1)}


def segmenter():
    model = bl.load_classifier(RESNET)
    return replace(model, net=EveryCell(model.net).eval(), task="segmentation")


def energy(logits):
    return logits.logsumexp(1)


def mirrored(photo):
    return bl.SimilarTo(ImageOps.mirror(bl.read_image(photo)))


def kinds(side):
    """Return each kind's model, its target for a photo, and the peer's layer."""
    resnet = partial(bl.load_classifier, RESNET)
    return {
        "Contrast": (resnet, lambda _: bl.Contrast(), "layer4"),
        "function": (resnet, lambda _: energy, "layer4"),
        "Pixels": (segmenter, lambda _: bl.Pixels(), "body.7"),
        "SimilarTo": (
            partial(bl.load_classifier, "hf:facebook/dinov2-small"),
            mirrored,
            "layer.11.norm1",
        ),
        "Box": (
            partial(bl.load_classifier, "hf:facebook/detr-resnet-50", size=side),
            lambda _: bl.Box(),
            "input_projection",
        ),
    }


def peer(layer, model, x, target):
    from pytorch_grad_cam import GradCAM
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    def as_map(output):
        side = round((output.shape[1] - 1) ** 0.5)
        return output if output.ndim == 4 else output[:, 1:].mT.unflatten(2, (side, side))

    layers = [module for name, module in model.named_modules() if name.endswith(f".{layer}")]
    with GradCAM(model, layers[:1], as_map) as cam:
        return torch.from_numpy(cam(x.requires_grad_(), [ClassifierOutputTarget(target)])[0])


def time_over_bare(explainer, photo, target, samples):
    made = [explainer.explain(photo, target=target, n_samples=4)]
    bare = best_bare(
        explainer.model.net, explainer.prepare(photo).input, explainer.runs_on, samples
    )

    def explain():
        made.append(explainer.explain(photo, target=target, n_samples=samples))

    ours, least = best_seconds([explain, lambda: bare(made[-1].model_calls)], 2)
    return f"{ours:.2f} s in {made[-1].settings.precision}, bare {least:.2f} s: {ours / least:.2f}"


def fidelity(explainer, photos, target_for, layer, samples):
    explainers, metric = (
        {"ours": "baylime", "peer": partial(peer, layer)},
        "insertion_minus_deletion",
    )
    table = []
    for photo in photos:
        found = bl.evaluate(
            explainer,
            [photo],
            explainers=explainers,
            metrics=[metric],
            target=target_for(photo),
            n_samples=samples,
        )
        if errors := [row.error for row in found.rows if row.error]:
            raise SystemExit(errors[0])
        table.append([row.scores[metric] for row in found.rows])
    ours, theirs = torch.tensor(table).T
    ahead = f"ahead on {int((ours > theirs).sum())} of {len(ours)}"
    return f"ours {ours.nanmean():.3f}, pytorch-grad-cam {theirs.nanmean():.3f}; {ahead}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["time", "fidelity"])
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--kinds", nargs="+", default=list(kinds(0)), choices=list(kinds(0)))
    parser.add_argument("--side", type=int, default=800, help="the shorter side of DETR's input")
    arguments = parser.parse_args()
    photos, samples = arguments.photos, arguments.samples
    for kind in arguments.kinds:
        load, target_for, layer = kinds(arguments.side)[kind]
        explainer = bl.BayLime(load(), progress=False)
        if arguments.measure == "time":
            line = time_over_bare(explainer, photos[0], target_for(photos[0]), samples)
        else:
            line = fidelity(explainer, photos, target_for, layer, samples)
        print(f"{kind}: {line}", flush=True)


if __name__ == "__main__":
    main()
