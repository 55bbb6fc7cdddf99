"""Everything that was observed for one target of one image, before any fit."""

import functools
import importlib.metadata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..bayes.prior import Prior, Shapes
from ..bayes.samples import Cells, Geometry, Samples
from ..image.frame import Frame
from ..image.segments import Segments

_LIBRARIES = ("baylime_torch", "torch", "torchvision", "timm", "captum", "scikit-image", "numpy")


@dataclass(frozen=True)
class Settings:
    """What an explanation was made with. The same settings give the same result on one machine.

    Attributes:
        model: The model's name.
        weights_digest: A checksum of its weights.
        input_digest: A checksum of the preprocessed image.
        task: What the outputs were read as: a `Classifier`'s task, or "function".
        returns: "logits", "probabilities" or "values"; for a detector, what scores its boxes.
        output: What the weights explain: "probability", "log_odds" or "value".
        fill: The fill's name, or "custom".
        kernel_width: w in the kernel exp(−D² / 2w²).
        estimator: "proxy" or "linear".
        design: How the masks were drawn: "paired" or "random".
        seed: Of the masks.
        n_samples: How many masks.
        stopped: What ended the sampling: "n_samples", "top_settled", "tolerance" or "cap".
        device: Where the masked images went through the model.
        precision: The dtype that they went in.
        tuned: Whether a folded private copy ran, and not the model itself.
        compiled: Whether that copy was compiled.
        batch_size: The batch size at the end.
        versions: Of this package and the libraries that bear on the result.
        notes: Why each faster way to run, or the automatic prior, was given up.
    """

    model: str
    weights_digest: str
    input_digest: str
    task: str
    returns: str
    output: str
    fill: str
    kernel_width: float
    estimator: str
    design: str
    seed: int
    n_samples: int
    stopped: str
    device: str
    precision: str
    tuned: bool
    compiled: bool
    batch_size: int
    versions: Mapping[str, str]
    notes: tuple[str, ...] = ()


class Class(NamedTuple):
    """One of a model's classes."""

    number: int
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    """What a fit needs, and what a plot shows besides it. It holds no model.

    Attributes:
        target: A class's index; or a `Contrast`, `Box`, `Pixels` or `SimilarTo` with nothing left
            open and indices for its labels; or a function.
        label: Its name.
        prediction: Its probability for the whole image, or its value.
        photo: (H, W, 3) or (D, H, W, 3) uint8: what the model saw.
        partition: The segments.
        samples: The masks and the model's answers.
        prior: As resolved for these segments.
        model_calls: Images put through the model; one with a backward pass counts three.
        settings: How it was made.
        predicted_class: The model's top class, where classes exclude each other.
        true_class: The image's own class, if an audit knew it.
        features: (S, C) float16: the network's features under each segment, if an audit saw them.
        frame: Where `photo` lies in the user's image. A file of format version 1 has none.
    """

    target: Any
    label: str
    prediction: float
    photo: Tensor
    partition: Segments
    samples: Samples
    prior: Prior | Shapes | None
    model_calls: int
    settings: Settings
    predicted_class: Class | None = field(default=None, kw_only=True)
    true_class: Class | None = field(default=None, kw_only=True)
    features: Tensor | None = field(default=None, kw_only=True)
    frame: Frame | None = field(default=None, kw_only=True)


def geometry_of(segments: Segments, cells: Cells | None = None) -> Geometry:
    """Return the segments' places and sizes, free of the image's resolution."""
    centres, areas = segments.centres / max(segments.index.shape), segments.areas
    return Geometry(centres, areas / areas.sum(), segments.overlaps(cells.grid) if cells else None)


@functools.cache
def library_versions() -> Mapping[str, str]:
    """Return the installed version of this package and of each library that it runs on."""
    found = {}
    for name in _LIBRARIES:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found
