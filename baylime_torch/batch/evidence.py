"""The segments that speak most for an image's class, and what they show."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..bayes.effects import score_weights
from ..results.explanation import Explanation

_MOST = 5  # segments of one image
_LEAST = 0.25  # of the image's largest effect
_LEVELS = 4  # of each colour channel
_EDGES = np.array([4, 12, 32, 64])  # steps of brightness between neighbours, out of 255
HEAT_SIDE = 16


@dataclass(frozen=True, eq=False, slots=True)
class Evidence:
    """An image's K influential segments, the strongest first.

    Attributes:
        segments: (K,) labels.
        effects: (K,) weights in log-odds, or in a regression's units.
        places: (K, 2) centres as (x, y), from 0 to 1.
        contents: (K, D) unit vectors: what each shows, less the mean of the image's segments.
        by_features: Whether `contents` are the network's features, and not the appearance.
        heat: Every segment's effect, as a small square map.
    """

    segments: NDArray[np.int64]
    effects: NDArray[np.float32]
    places: NDArray[np.float16]
    contents: NDArray[np.float16]
    by_features: bool
    heat: NDArray[np.float32]


def effects_of(explanation: Explanation) -> NDArray[np.float32]:
    """Return every segment's effect, which a saturated probability does not hide."""
    width = explanation.settings.kernel_width
    return score_weights(explanation.samples, width, explanation.weights).float().numpy()


def evidence_of(explanation: Explanation, effects: NDArray[np.float32]) -> Evidence:
    """Return an explanation's evidence, given all its effects."""
    index = explanation.partition.index.numpy()
    order = np.argsort(-effects, kind="stable")[:_MOST]
    rounding = 1e-5 * float(explanation.samples.scores.abs().max())
    chosen = order[effects[order] > max(_LEAST * effects.max(), rounding)]
    # Sampled at about 64 points a side, a volume's slices lie under one another.
    steps = tuple(slice(None, None, max(1, n // 64)) for n in index.shape)
    coarse = index[steps]
    if explanation.features is None:
        contents = _appearance(explanation.photo.numpy(), index, len(effects))
    else:
        contents = explanation.features.float().numpy()
    # Only as much of the mean is taken away as a segment has, lest unlike ones share its absence.
    usual = contents.mean(0)
    held = (contents[chosen] @ usual / max(usual @ usual, 1e-24)).clip(0, 1)
    apart = contents[chosen] - np.outer(held, usual)
    heat = np.append(effects, np.float32(0))[coarse].reshape(-1, *coarse.shape[-2:]).mean(0)
    places = [
        _centre(coarse == at) if (coarse == at).any() else _centre(index == at) for at in chosen
    ]
    return Evidence(
        segments=explanation.segment_labels.numpy()[chosen],
        effects=effects[chosen],
        places=np.array(places, np.float16).reshape(-1, 2),
        contents=(apart / np.linalg.norm(apart, axis=1, keepdims=True).clip(1e-12)).astype(
            np.float16
        ),
        by_features=explanation.features is not None,
        heat=np.asarray(Image.fromarray(heat).resize((HEAT_SIDE,) * 2, Image.Resampling.BOX)),
    )


def _centre(inside: NDArray[np.bool_]) -> tuple[float, float]:
    *_, rows, columns = inside.nonzero()
    return (columns.mean() + 0.5) / inside.shape[-1], (rows.mean() + 0.5) / inside.shape[-2]


def _appearance(photo: NDArray[np.uint8], index: NDArray[np.int64], size: int) -> NDArray:
    """Return each segment's histograms of colour and of edges, as square roots of shares.

    The cosine of two such vectors is then Bhattacharyya's overlap of the histograms. Edges count
    half, so that two flat colours are not alike.
    """
    red, green, blue = np.moveaxis(photo // (256 // _LEVELS), -1, 0)
    grey = (photo[..., 0].astype(np.int16) + photo[..., 1] + photo[..., 2]) // 3
    level = np.searchsorted(_EDGES, np.arange(256)).astype(np.uint8)
    down, across = (level[np.abs(grey - np.roll(grey, 1, axis))] for axis in (-2, -1))
    count, rows = len(_EDGES) + 1, index.ravel() + 1
    histograms = [
        np.bincount(rows * bins + kinds.ravel(), minlength=(size + 1) * bins).reshape(-1, bins)[1:]
        for kinds, bins in (
            ((red * _LEVELS + green) * _LEVELS + blue, _LEVELS**3),
            (down * count + across, count**2),
        )
    ]
    colours, edges = (counts / counts.sum(1, keepdims=True) for counts in histograms)
    return np.sqrt(np.hstack([colours, edges / 2]))
