"""Loading a model by name, with its preprocessing and class names."""

import difflib
import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..base import defaults
from ..base.devices import checked_device
from ..base.files import PathLike
from .classifier import Classifier
from .imports import imported
from .state import first_convolution

Weights = dict[str, Tensor]
_WRAPPERS = {"module", "_orig_mod", "model", "net", "network"}


def load_classifier(
    spec: str = defaults.MODEL,
    *,
    weights: PathLike | None = None,
    labels: Sequence[str] | PathLike | None = None,
    task: str | None = None,
    returns: str | None = None,
    device: str | torch.device | None = None,
) -> Classifier:
    """Return a pretrained model, in evaluation mode, with its preprocessing and class names.

    Args:
        spec: "timm:NAME", "torchvision:NAME" or "torchvision:NAME.WEIGHTS", "hf:REPO_OR_FOLDER",
            or "module:factory" for a function of your own that returns a `Classifier`, a timm
            network, or a network that takes whole images with pixels from 0 to 1.
        weights: A local state dict (safetensors or `torch.save`) to use instead of a download.
            The number of classes follows it.
        labels: Class names, or a UTF-8 file with one per line.
        task: As in `Classifier`, where it differs from the model's own.
        returns: Likewise.
        device: Where the network goes. By default a GPU, if there is one.
    """
    source, _, name = spec.rpartition(":") if ".py:" in spec else spec.partition(":")
    if not source or not name:
        raise ValueError(
            f"Unknown model {spec!r}. Write timm:NAME, torchvision:NAME, hf:REPO or "
            f"module:factory, such as {defaults.MODEL}."
        )
    home = checked_device(device)
    state = None if weights is None else _read_weights(Path(weights).expanduser())
    names = _read_labels(Path(labels)) if isinstance(labels, str | os.PathLike) else labels
    loaders = {"timm": _timm, "torchvision": _torchvision, "hf": _hugging_face}
    # Building a network draws its initial weights from the global generator.
    with torch.random.fork_rng([]), torch.inference_mode(False):
        model = (
            loaders[source](name, state and _unwrapped(state))
            if source in loaders
            else _own(spec, state)
        )
        if source in loaders:
            model.net.eval().to(home)
        elif isinstance(model.net, nn.Module) and (device is not None or home.type == "cuda"):
            model.net.to(home)
    changes = {"labels": names, "task": task, "returns": returns, "name": spec}
    return replace(model, **{k: v for k, v in changes.items() if v is not None})  # type: ignore[arg-type]


def _timm(name: str, state: Weights | None) -> Classifier:
    import timm

    known = timm.list_pretrained()
    if ":" not in name and (name not in known if "." in name else not timm.is_model(name)):
        raise _unknown("timm", name, known)
    options = {}
    if state is not None and ":" not in name:
        config = timm.get_pretrained_cfg(name)
        heads = config.classifier if isinstance(config.classifier, tuple) else (config.classifier,)
        if f"{heads[0]}.weight" in state:
            options["num_classes"] = len(state[f"{heads[0]}.weight"])
        first = state.get(f"{config.first_conv}.weight")
        if first is not None and first.shape[1] == 1:
            options["in_chans"] = 1
    try:
        net = timm.create_model(name, pretrained=state is None, **options)
    except Exception as error:
        raise _not_fetched(f"timm:{name}", error) from error
    _load_weights(net, state)
    if not net.num_classes:
        raise ValueError(f"timm:{name} has no classifier head. Choose a fine-tuned variant.")
    return _timm_classifier(net)


def _timm_classifier(net: Any) -> Classifier:
    import timm

    data = timm.data.resolve_model_data_config(net)
    if first_convolution(net)[0] == 1:
        data.update({key: (sum(data[key]) / len(data[key]),) for key in ("mean", "std")})
    labels = net.pretrained_cfg.get("label_names")
    if net.num_classes != net.pretrained_cfg.get("num_classes"):
        labels = None
    elif labels is None and (subset := timm.data.infer_imagenet_subset(net)):
        info = timm.data.ImageNetInfo(subset)
        labels = [info.index_to_description(index) for index in range(net.num_classes)]
    preprocess = timm.data.create_transform(**data)
    return Classifier(net, preprocess=preprocess, labels=labels, returns="logits")


def _torchvision(name: str, state: Weights | None) -> Classifier:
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
        try:
            net = models.get_model(architecture, weights=version)
        except OSError as error:
            raise _not_fetched(f"torchvision:{name}", error) from error
    else:
        options: dict[str, Any] = {}
        if architecture in ("inception_v3", "googlenet"):  # as their pretrained builders set them
            auxiliary = any(key.lower().startswith("aux") for key in state)
            options = {"transform_input": True, "aux_logits": auxiliary, "init_weights": False}
        elif architecture.startswith("vit"):
            options = {"image_size": version.meta["min_size"][0]}
        with torch.device("meta"):
            keys = models.get_model(architecture, **options).state_dict() if _meta_ok(name) else {}
        head = next(reversed(keys), "fc.bias")
        classes = len(state[head]) if head in state else len(labels)
        labels = labels if classes == len(labels) else None
        net = models.get_model(architecture, num_classes=classes, **options)
        _load_weights(net, state)
    return Classifier(net, preprocess=version.transforms(), labels=labels, returns="logits")


def _meta_ok(name: str) -> bool:
    return not name.startswith("regnet")  # it computes its widths with tensors; its head is fc


def _hugging_face(name: str, state: Weights | None) -> Classifier:
    try:
        import transformers
    except ImportError:
        raise ValueError("hf: models need the 'hf' extra: pip install transformers.") from None
    try:
        net, report = transformers.AutoModelForImageClassification.from_pretrained(
            name, output_loading_info=True, trust_remote_code=False
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise _not_fetched(f"hf:{name}", error) from error
    if report["missing_keys"] and state is None:
        raise ValueError(
            f"hf:{name} has no trained weights for {sorted(report['missing_keys'])[0]}, so its "
            "predictions would be random. Choose a model fine-tuned for image classification."
        )
    _load_weights(net, state)
    tasks = {"multi_label_classification": "multilabel", "regression": "regression"}
    task = tasks.get(net.config.problem_type, "multiclass")
    labels = net.config.id2label
    return Classifier(net, preprocess=processor, labels=labels, task=task, returns="logits")


def _own(spec: str, state: Weights | None) -> Classifier:
    with imported(spec, "model") as found:
        built: Any = found if isinstance(found, Classifier | nn.Module) else found()
    if hasattr(built, "pretrained_cfg"):
        built = _timm_classifier(built)
    model = built if isinstance(built, Classifier) else Classifier(built)
    _load_weights(model.net, state)
    return model


def _unknown(source: str, name: str, known: Iterable[str]) -> ValueError:
    near = [f"{source}:{match}" for match in difflib.get_close_matches(name, list(known))]
    hint = f"Did you mean {' or '.join(near)}?" if near else f"See list_models() in {source}."
    return ValueError(f"Unknown model '{source}:{name}'. {hint}")


def _not_fetched(spec: str, error: Exception) -> ValueError:
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    return ValueError(
        f"Cannot load the model {spec}: {cause}. Check its name and the connection, or give "
        "local weights."
    )


def _read_labels(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").rstrip().splitlines()]
    except (OSError, UnicodeError) as error:
        raise ValueError(f"Cannot read labels from {path}: {error}. Give a UTF-8 file.") from error


def _read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise ValueError(f"Cannot read weights from {path}: no such file. Check the path.")
    try:
        if path.suffix == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = "it holds more than tensors" if isinstance(error, pickle.UnpicklingError) else error
        raise ValueError(
            f"Cannot read weights from {path}: {cause}. Save model.state_dict() with "
            "safetensors or torch.save."
        ) from error
    for key in ("state_dict", "model_state_dict", "model"):  # a training checkpoint
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]  # type: ignore[assignment]
    if not isinstance(state, Mapping) or not all(isinstance(v, Tensor) for v in state.values()):
        raise ValueError(f"{path} is not a state dict. Save model.state_dict().")
    return dict(state)


def _unwrapped(state: Weights) -> Weights:
    """Return the weights without the names of wrappers, such as DataParallel's and Lightning's."""
    while len(heads := {key.partition(".")[0] for key in state}) == 1 and heads <= _WRAPPERS:
        state = {key.partition(".")[2]: value for key, value in state.items()}
    return state


def _load_weights(net: Any, state: Weights | None) -> None:
    if state is None:
        return
    if not isinstance(net, nn.Module):
        raise ValueError("Weights can be loaded only into an nn.Module. Leave them out.")
    try:
        net.load_state_dict(state if state.keys() & net.state_dict().keys() else _unwrapped(state))
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"The weights do not fit the model ({cause}…). Check its name.") from error
