"""Record a reference folder: a model's converged LIME weights, and its answers to random masks.

    python -m scripts.experiments.record FOLDER TIMM_NAME [--photos PHOTOS] [--crops 0 1 2]

With --photos, the folder is made first, from the first 24 images there. recorded.py lists the
arrays. The converged weights are a plain least-squares fit, which owes nothing to the estimator.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch import Tensor

import baylime_torch as bl
from baylime_torch.base import defaults
from baylime_torch.bayes.samples import kernel_weights
from baylime_torch.games.designs import paired_masks, random_masks
from baylime_torch.image.segments import segment
from scripts.experiments.recorded import KERNEL_WIDTH, read_crop

CROPS, SIDE, MASKS = 24, 224, 4096


def make_folder(folder: Path, photos: Path) -> None:
    """Write the crops, their segments and the masks."""
    folder.mkdir(parents=True)
    maps = []
    for number, path in enumerate(sorted(photos.iterdir())[:CROPS]):
        crop = ImageOps.fit(Image.open(path).convert("RGB"), (SIDE, SIDE))
        crop.save(folder / f"{number:02}.png")
        maps.append(segment(torch.from_numpy(np.array(crop)), None, None).index.numpy())
    size = int(np.max(maps)) + 1
    np.savez_compressed(folder / "segments.npz", segments=maps)
    masks = [draw(MASKS, size, 0).numpy() for draw in (random_masks, paired_masks)]
    np.savez_compressed(folder / "masks.npz", masks=masks)


def least_squares(masks: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (T, S) weights of (N, T) outputs of paired masks, and their standard errors."""
    design = torch.cat([masks.double(), torch.ones(len(masks), 1)], 1)
    weighted = design * kernel_weights(masks, KERNEL_WIDTH)[:, None]
    influence = torch.linalg.solve(design.T @ weighted, weighted.T)
    weights = influence @ outputs
    by_pair = (influence[..., None] * (outputs - design @ weights)).unflatten(1, (-1, 2)).sum(2)
    return weights[:-1].T, by_pair.norm(dim=1)[:-1].T


def record(
    folder: Path, model: str, crops: Sequence[int], fills: Sequence[str], counts: tuple[int, int]
) -> None:
    """Write `<model>.npz`, from so many masks for the weights and so many for the responses."""
    net = timm.create_model(model, pretrained=True).eval()
    segments = np.load(folder / "segments.npz")["segments"]
    masks = torch.from_numpy(np.load(folder / "masks.npz")["masks"][0, : counts[1]])
    target = np.full(len(segments), -1)
    responses = np.full((len(segments), len(fills), 1, len(masks)), np.nan, np.float32)
    weights, errors = np.full((2, len(segments), len(fills), 2, masks.shape[1]), np.nan, np.float32)
    for crop in crops:
        for at, fill in enumerate(fills):
            explainer = bl.BayLime(net, fill=fill)
            image = explainer.prepare(read_crop(folder / f"{crop:02}.png"), segments=segments[crop])
            size = len(image.segments)
            many = paired_masks(counts[0], size, seed=2**31)
            with explainer.playing(image) as game:
                scores = game.scores(torch.cat([many, masks[:, :size]]))
                target[crop] = game.whole.argmax()
            responses[crop, at, 0], scores = scores[len(many) :, 0], scores[: len(many)]
            fitted = least_squares(many, torch.cat([scores.sigmoid(), scores], 1))
            weights[crop, at, :, :size], errors[crop, at, :, :size] = fitted
        arrays = {"target": target, "responses": responses, "weights": weights, "errors": errors}
        np.savez_compressed(folder / f"{model}.npz", fills=fills, **arrays)
        print(f"Recorded crop {crop}.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", help="a timm name")
    parser.add_argument("--photos", type=Path, help="make the folder from these photos")
    parser.add_argument("--crops", type=int, nargs="+", help="record only these")
    parser.add_argument("--fills", nargs="+", default=[defaults.FILL], choices=defaults.FILLS)
    parser.add_argument("--converged", type=int, default=32768, help="masks for the weights")
    parser.add_argument("--responses", type=int, default=MASKS, help="random masks, for LIME")
    given = parser.parse_args()
    if given.photos:
        make_folder(given.folder, given.photos)
    crops = given.crops or range(len(list(given.folder.glob("*.png"))))
    record(given.folder, given.model, crops, given.fills, (given.converged, given.responses))
