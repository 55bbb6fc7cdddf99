"""torchvision's classifiers, detectors and segmentation models."""

from typing import Any

from torch import nn

from ..classifier import Classifier
from . import recipes
from .checkpoints import Checkpoint
from .recipes import Recipe
from .shared import Order, channels_of, fetching, fit_channels, unknown


def load(order: Order) -> Classifier:
    """Return a model with the preprocessing and class names of its named or default weights."""
    from torchvision import models

    architecture, _, tag = order.name.lower().partition(".")
    kinds = models, models.detection, models.segmentation
    known = [name for kind in kinds for name in models.list_models(kind)]
    if architecture not in known:
        raise unknown("torchvision", architecture, known)
    versions = models.get_model_weights(architecture).__members__
    if (tag.upper() or "DEFAULT") not in versions:
        raise unknown("torchvision", order.name, [f"{architecture}.{v}" for v in versions])
    version = versions[tag.upper() or "DEFAULT"]
    labels = version.meta["categories"]
    if order.state is None:
        with fetching(f"torchvision:{order.name}"):
            net = models.get_model(architecture, weights=version)
    else:
        net, classes = _from_checkpoint(architecture, order.state, order.recipe, len(labels))
        labels = labels if classes == len(labels) else None
    if order.task == "embedding":
        heads = [name for name, module in net.named_modules() if isinstance(module, nn.Linear)]
        if not heads or architecture not in models.list_models(models):
            raise ValueError(f"torchvision:{order.name} has no linear head to take off.")
        net.set_submodule(heads[-1], nn.Identity())
        labels = None
    if architecture in models.list_models(models.detection):
        preprocess = for_detector(net, order.recipe)
    else:
        preprocess = _adapted(version.transforms(), order.recipe, channels_of(net))
    return Classifier(net, preprocess=preprocess, labels=labels, returns="logits")


def _from_checkpoint(
    architecture: str, state: Checkpoint, recipe: Recipe, classes: int
) -> tuple[nn.Module, int]:
    """Return the network as its pretrained builder makes it, and the checkpoint's class count."""
    from torchvision import models

    auxiliary = any(".aux" in f".{key.lower()}" for key in state.state)
    options: dict[str, Any] = {}
    if architecture in ("inception_v3", "googlenet"):
        options = {"transform_input": True, "aux_logits": auxiliary, "init_weights": False}
    elif architecture.startswith("vit"):
        side = models.get_model_weights(architecture).DEFAULT.meta["min_size"]
        options = {"image_size": recipe.get("size", side)[0]}
    elif architecture not in models.list_models(models):
        options = {"weights_backbone": None} | ({"aux_loss": True} if auxiliary else {})
    net = models.get_model(architecture, num_classes=classes, **options)
    for name, own in reversed([*net.named_parameters()]):  # a head's rows grow with its classes
        if (saved := state.find(name)) is not None and len(saved) != len(own):
            classes = max(classes * len(saved) // len(own), 1)
            net = models.get_model(architecture, num_classes=classes, **options)
            break
    if architecture.endswith(("rcnn_resnet50_fpn", "retinanet_resnet50_fpn")) and (
        state.find("bn1.num_batches_tracked") is None
    ):  # The backbone was frozen, and the builder then sets this for the COCO weights.
        for module in net.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = 0.0
    fit_channels(net, state)
    state.load_into(net)
    return net, classes


def _adapted(preset: Any, recipe: Recipe, channels: int) -> Any:
    if not recipe and channels == 3:
        return preset
    own = {"mean": preset.mean, "std": preset.std, "interpolation": preset.interpolation.value}
    side = getattr(preset, "crop_size", preset.resize_size)[0]
    if hasattr(preset, "crop_size"):
        own["crop_pct"] = recipes.crop_share(side, preset.resize_size[0])
    else:
        own["crop_mode"] = "fit"
    return recipes.transform_of(own | {"size": (side, side)} | recipe, channels)


def for_detector(net: Any, recipe: Recipe) -> Any:
    """Return the resizing that a detector would do itself, so that masks are no larger than needed.

    The detector also normalises. It is told of a size, a mean and a deviation in the recipe.
    """
    from torchvision import transforms

    own = net.transform
    if "crop_pct" in recipe and recipe.get("crop_mode") != "squash":
        raise ValueError("A torchvision detector takes whole images. Leave crop out.")
    own.image_mean = list(recipe.get("mean", own.image_mean))
    own.image_std = list(recipe.get("std", own.image_std))
    if "size" in recipe:
        height, width = recipe["size"]
        own.min_size, own.max_size = (height,), own.max_size * height // own.min_size[-1]
        if own.fixed_size or height != width:
            own.fixed_size = width, height
    if own.fixed_size:
        resize = transforms.Resize(own.fixed_size[::-1], antialias=False)
    else:
        resize = transforms.Resize(own.min_size[-1], max_size=own.max_size, antialias=False)
    return transforms.Compose([transforms.ToTensor(), resize])
