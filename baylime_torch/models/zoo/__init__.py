"""Loading a model by name, with its preprocessing and class names."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...base import defaults
from ...base.devices import checked_device
from ...base.files import PathLike
from ..classifier import Classifier
from ..imports import imported
from . import hugging_face, recipes, timm_models, torchvision_models
from .checkpoints import Checkpoint, read_checkpoint
from .labels import read_labels
from .recipes import Numbers, Recipe
from .shared import Order, channels_of

_LOADERS = {
    "timm": timm_models.load,
    "torchvision": torchvision_models.load,
    "hf": hugging_face.load,
}


def load_classifier(
    spec: str = defaults.MODEL,
    *,
    weights: PathLike | None = None,
    labels: Sequence[str] | PathLike | None = None,
    task: str | None = None,
    returns: str | None = None,
    device: str | torch.device | None = None,
    size: int | Sequence[int] | None = None,
    crop: float | str | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
) -> Classifier:
    """Return a pretrained model, in evaluation mode, with its preprocessing and class names.

    It may be a classifier, a detector, a segmentation model, an embedding model or CLIP.

    Args:
        spec: "timm:NAME", "torchvision:NAME" or "torchvision:NAME.WEIGHTS", "hf:REPO_OR_FOLDER",
            or "module:factory" for a function of your own that returns a `Classifier`, a timm
            network, or a network that takes whole images with pixels from 0 to 1.
        weights: A local state dict or training checkpoint to use instead of a download. The
            classes and channels follow it, and so does the preprocessing, where it records one.
        labels: Class names, or a UTF-8 file with one per line, in order or numbered. For CLIP
            they are the prompts.
        task: As in `Classifier`, where it differs from the model's own. "embedding" takes a
            classifier's head off.
        returns: As in `Classifier`.
        device: Where the network goes. By default a GPU, if there is one.
        size: The input's side, or its (H, W), where it differs from the model's own. For a
            model that keeps an image's proportions, one number is the shorter side.
        crop: The share of the shorter side that a centre crop keeps, or "none" for the whole image.
        mean: Subtracted from pixels from 0 to 1: one value, or one for each channel.
        std: What they are then divided by.
    """
    source, _, name = spec.rpartition(":") if ".py:" in spec else spec.partition(":")
    if not source or not name:
        raise ValueError(
            f"Unknown model {spec!r}. Write timm:NAME, torchvision:NAME, hf:REPO or "
            f"module:factory, such as {defaults.MODEL}."
        )
    home = checked_device(device)
    declared = recipes.from_options(size, crop, mean, std)
    state = None if weights is None else read_checkpoint(Path(weights).expanduser())
    recipe = declared
    for settings in (state.data_settings, state.settings) if state else ():
        recipe = recipes.from_settings(settings, recipe)
    names = read_labels(Path(labels)) if isinstance(labels, str | os.PathLike) else labels
    order = Order(name, state, recipe, names, task)
    # Building a network draws its initial weights from the global generator.
    with torch.random.fork_rng([]), torch.inference_mode(False):
        if source in _LOADERS:
            model = _LOADERS[source](order)
            model.net.eval().to(home)
        else:
            model = _own(spec, state, recipe, declared)
            if isinstance(model.net, nn.Module) and (device is not None or home.type == "cuda"):
                model.net.to(home)
    changes = {"labels": names, "task": task, "returns": returns, "name": spec}
    return replace(model, **{k: v for k, v in changes.items() if v is not None})  # type: ignore[arg-type]


def _own(spec: str, state: Checkpoint | None, recipe: Recipe, declared: Recipe) -> Classifier:
    with imported(spec, "model") as found:
        built: Any = found if isinstance(found, Classifier | nn.Module) else found()
    if hasattr(built, "pretrained_cfg"):  # its head may have been replaced
        model = timm_models.describe(built, recipe, "auto")
    elif hasattr(getattr(built, "transform", None), "batch_images"):  # torchvision's detectors
        model = Classifier(built, preprocess=torchvision_models.for_detector(built, declared))
    else:
        model = built if isinstance(built, Classifier) else Classifier(built)
        if declared and model.preprocess is not None:
            raise ValueError(f"{spec} has its own preprocess. Leave out size, crop, mean and std.")
        if "crop_pct" in declared and "size" not in declared:
            raise ValueError(f"{spec} has no input size of its own. Give size along with crop.")
        if declared:
            plain = {"mean": 0, "std": 1, "crop_pct": 1.0, "crop_mode": "squash"}
            preprocess = recipes.transform_of(plain | declared, channels_of(model.net))
            model = replace(model, preprocess=preprocess)
    if state:
        state.load_into(model.net)
    return model
