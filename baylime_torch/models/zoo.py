"""Loading a model by name, with its preprocessing and class names."""

import contextlib
import difflib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..base import defaults
from ..base.devices import checked_device
from ..base.files import PathLike
from . import recipes
from .checkpoints import Checkpoint, read_checkpoint
from .classifier import Classifier
from .imports import imported
from .labels import read_labels
from .recipes import Numbers, Recipe
from .state import first_convolution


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

    Args:
        spec: "timm:NAME", "torchvision:NAME" or "torchvision:NAME.WEIGHTS", "hf:REPO_OR_FOLDER",
            or "module:factory" for a function of your own that returns a `Classifier`, a timm
            network, or a network that takes whole images with pixels from 0 to 1.
        weights: A local state dict or training checkpoint to use instead of a download. The
            classes and channels follow it, and so does the preprocessing, where it records one.
        labels: Class names, or a UTF-8 file with one per line, in order or numbered.
        task: As in `Classifier`, where it differs from the model's own.
        returns: Likewise.
        device: Where the network goes. By default a GPU, if there is one.
        size: The input's side, or its (H, W), where it differs from the model's own.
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
    recipe = recipes.from_settings(state.settings if state else {}) | declared
    names = read_labels(Path(labels)) if isinstance(labels, str | os.PathLike) else labels
    loaders = {"timm": _timm, "torchvision": _torchvision, "hf": _hugging_face}
    # Building a network draws its initial weights from the global generator.
    with torch.random.fork_rng([]), torch.inference_mode(False):
        if source in loaders:
            model = loaders[source](name, state, recipe)
        else:
            model = _own(spec, state, recipe, declared)
        if source in loaders:
            model.net.eval().to(home)
        elif isinstance(model.net, nn.Module) and (device is not None or home.type == "cuda"):
            model.net.to(home)
    changes = {"labels": names, "task": task, "returns": returns, "name": spec}
    return replace(model, **{k: v for k, v in changes.items() if v is not None})  # type: ignore[arg-type]


def _timm(name: str, state: Checkpoint | None, recipe: Recipe) -> Classifier:
    import timm

    known = timm.list_pretrained()
    if ":" not in name and (name not in known if "." in name else not timm.is_model(name)):
        raise _unknown("timm", name, known)
    options: dict[str, Any] = {}
    if ":" not in name:
        config = timm.get_pretrained_cfg(name)
        heads = config.classifier if isinstance(config.classifier, tuple) else (config.classifier,)
        if state and (head := state.find(f"{heads[0]}.weight")) is not None:
            options["num_classes"] = len(head)
        if (
            config.fixed_input_size
            and recipe.get("size", config.input_size[1:]) != config.input_size[1:]
        ):
            options["img_size"] = recipe["size"]
    with _fetching(f"timm:{name}"):
        net = timm.create_model(name, pretrained=state is None, **options)
    if state:
        _fit_channels(net, state)
        state.load_into(net)
    if not net.num_classes:
        raise ValueError(f"timm:{name} has no classifier head. Choose a fine-tuned variant.")
    model = _timm_classifier(net, recipe, "logits")
    names = state and state.settings.get("label_names")
    return replace(model, labels=names) if names else model


def _timm_classifier(net: Any, recipe: Recipe, returns: str) -> Classifier:
    import timm

    data = timm.data.resolve_model_data_config(net)
    own = {"size": tuple(data.pop("input_size")[1:]), **data}
    labels = net.pretrained_cfg.get("label_names")
    if net.num_classes != net.pretrained_cfg.get("num_classes"):
        labels = None
    elif labels is None and (subset := timm.data.infer_imagenet_subset(net)):
        info = timm.data.ImageNetInfo(subset)
        labels = [info.index_to_description(index) for index in range(net.num_classes)]
    preprocess = recipes.transform_of(own | recipe, _channels(net))
    return Classifier(net, preprocess=preprocess, labels=labels, returns=returns)


def _channels(net: Any) -> int:
    # TResNet stacks blocks of pixels before its first convolution.
    stacks = any(
        type(module).__name__ == "SpaceToDepth" for module in getattr(net, "modules", list)()
    )
    return 3 if stacks else first_convolution(net)[0] or 3


def _fit_channels(net: nn.Module, state: Checkpoint) -> None:
    """Give the first convolution of a network that was just built the checkpoint's channels."""
    for name, first in net.named_modules():
        if isinstance(first, nn.Conv2d):
            saved = state.find(f"{name}.weight")
            if saved is not None and saved.ndim == 4 and saved.shape[1] != first.weight.shape[1]:
                first.in_channels = saved.shape[1]
                shape = len(first.weight), saved.shape[1], *first.kernel_size
                first.weight = nn.Parameter(first.weight.new_empty(shape))
            return


def _torchvision(name: str, state: Checkpoint | None, recipe: Recipe) -> Classifier:
    from torchvision import models

    architecture, _, tag = name.partition(".")
    known = models.list_models(models)
    if architecture.lower() not in known:
        raise _unknown("torchvision", architecture, known)
    versions = models.get_model_weights(architecture).__members__
    if (tag.upper() or "DEFAULT") not in versions:
        raise _unknown("torchvision", name, [f"{architecture}.{v}" for v in versions])
    version = versions[tag.upper() or "DEFAULT"]
    labels = version.meta["categories"]
    if state is None:
        with _fetching(f"torchvision:{name}"):
            net = models.get_model(architecture, weights=version)
    else:
        options: dict[str, Any] = {}
        if architecture in ("inception_v3", "googlenet"):  # as their pretrained builders set them
            auxiliary = any(".aux" in f".{key.lower()}" for key in state.state)
            options = {"transform_input": True, "aux_logits": auxiliary, "init_weights": False}
        elif architecture.startswith("vit"):
            options = {"image_size": recipe.get("size", version.meta["min_size"])[0]}
        with torch.device("meta"):
            keys = models.get_model(architecture, **options).state_dict() if _meta_ok(name) else {}
        head = state.find(next(reversed(keys), "fc.bias"))
        classes = len(labels if head is None else head)
        labels = labels if classes == len(labels) else None
        net = models.get_model(architecture, num_classes=classes, **options)
        _fit_channels(net, state)
        state.load_into(net)
    preprocess = version.transforms()
    if recipe or _channels(net) != 3:
        side = preprocess.crop_size[0]
        own = {"size": (side, side), "mean": preprocess.mean, "std": preprocess.std}
        own["crop_pct"] = recipes.crop_share(side, preprocess.resize_size[0])
        own["interpolation"] = preprocess.interpolation.value
        preprocess = recipes.transform_of(own | recipe, _channels(net))
    return Classifier(net, preprocess=preprocess, labels=labels, returns="logits")


def _meta_ok(name: str) -> bool:
    return not name.startswith("regnet")  # it computes its widths with tensors; its head is fc


def _hugging_face(name: str, state: Checkpoint | None, recipe: Recipe) -> Classifier:
    try:
        import transformers
    except ImportError:
        raise ValueError("hf: models need the 'hf' extra: pip install transformers.") from None
    auto = transformers.AutoModelForImageClassification

    def source(file: str) -> str:
        """Return the folder of the weights, if it has this file, and else the model's name."""
        return str(state.path.parent) if state and state.path.with_name(file).is_file() else name

    with _fetching(f"hf:{name}"):
        options = {"trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(source("config.json"), **options)
        processor = transformers.AutoImageProcessor.from_pretrained(
            source("preprocessor_config.json"), **options
        )
        if state is None:
            net, report = auto.from_pretrained(name, output_loading_info=True, **options)
    if state:
        net, report = _hugging_face_from(state, auto, config)
    if report["missing_keys"]:
        raise ValueError(
            f"hf:{name} has no trained weights for {sorted(report['missing_keys'])[0]}, so its "
            "predictions would be random. Choose a model fine-tuned for image classification."
        )
    if recipe or _channels(net) != 3:
        processor = recipes.transform_of(recipes.from_processor(processor) | recipe, _channels(net))
    tasks = {"multi_label_classification": "multilabel", "regression": "regression"}
    task = tasks.get(net.config.problem_type, "multiclass")
    labels = net.config.id2label
    return Classifier(net, preprocess=processor, labels=labels, task=task, returns="logits")


def _hugging_face_from(state: Checkpoint, auto: Any, config: Any) -> tuple[Any, dict[str, Any]]:
    """Load through transformers, which renames the keys of its own older files."""
    heads = (state.find(f"classifier.{part}") for part in ("weight", "1.weight"))
    head = next((head for head in heads if head is not None), None)
    if head is not None and len(head) != config.num_labels:
        config.num_labels = len(head)
    with torch.device("meta"):
        empty = auto.from_config(config)
    net, report = type(empty).from_pretrained(
        None,
        config=config,
        state_dict=state.unwrapped(empty.state_dict())[0],
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    for kind in ("mismatched", "missing", "unexpected"):
        if report[f"{kind}_keys"]:
            raise state.misfit(f"{kind}: {sorted(report[f'{kind}_keys'])[0]}")
    return net, report


def _own(spec: str, state: Checkpoint | None, recipe: Recipe, declared: Recipe) -> Classifier:
    with imported(spec, "model") as found:
        built: Any = found if isinstance(found, Classifier | nn.Module) else found()
    if hasattr(built, "pretrained_cfg"):  # its head may have been replaced
        model = _timm_classifier(built, recipe, "auto")
    else:
        model = built if isinstance(built, Classifier) else Classifier(built)
        if declared and model.preprocess is not None:
            raise ValueError(f"{spec} has its own preprocess. Leave out size, crop, mean and std.")
        if "crop_pct" in declared and "size" not in declared:
            raise ValueError(f"{spec} has no input size of its own. Give size along with crop.")
        if declared:
            plain = {"mean": 0, "std": 1, "crop_pct": 1.0, "crop_mode": "squash"}
            preprocess = recipes.transform_of(plain | declared, _channels(model.net))
            model = replace(model, preprocess=preprocess)
    if state:
        state.load_into(model.net)
    return model


def _unknown(source: str, name: str, known: Iterable[str]) -> ValueError:
    near = [f"{source}:{match}" for match in difflib.get_close_matches(name, list(known))]
    hint = f"Did you mean {' or '.join(near)}?" if near else f"See list_models() in {source}."
    return ValueError(f"Unknown model '{source}:{name}'. {hint}")


@contextlib.contextmanager
def _fetching(spec: str) -> Iterator[None]:
    """Say which model a library failed to download or build. Their errors have many types."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ValueError(
            f"Cannot load the model {spec}: {cause}. Check its name and the connection, or give "
            "local weights."
        ) from error
