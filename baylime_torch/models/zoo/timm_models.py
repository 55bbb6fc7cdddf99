"""timm's models."""

import re
from dataclasses import replace
from typing import Any

from ..classifier import Classifier
from . import recipes
from .recipes import Recipe
from .shared import Order, channels_of, fetching, fit_channels, unknown


def load(order: Order) -> Classifier:
    """Return a classifier or, if it has no head or none is wanted, an embedding model."""
    import timm

    name, state, recipe = order.name, order.state, order.recipe
    known = timm.list_pretrained()
    if ":" not in name and (name not in known if "." in name else not timm.is_model(name)):
        raise unknown("timm", name, known)
    options = _built_with(state.settings if state else {})
    if ":" not in name:
        config = timm.get_pretrained_cfg(name)
        heads = config.classifier if isinstance(config.classifier, tuple) else (config.classifier,)
        if state:
            head = state.find(f"{heads[0]}.weight")
            options["num_classes"] = 0 if head is None else len(head)
        if (
            config.fixed_input_size
            and recipe.get("size", config.input_size[1:]) != config.input_size[1:]
        ):
            options["img_size"] = recipe["size"]
    with fetching(f"timm:{name}"):
        net: Any = timm.create_model(name, pretrained=state is None, **options)
    if state:
        fit_channels(net, state)
        state.load_into(net)
    if order.task == "embedding":
        net.reset_classifier(0)
    elif order.task and not net.num_classes:
        raise ValueError(f"timm:{name} has no classifier head. Choose a fine-tuned variant.")
    model = describe(net, recipe, "logits")
    names: Any = state and state.settings.get("label_names")
    listed = isinstance(names, list | dict) and len(names) == net.num_classes > 0
    return replace(model, labels=names) if listed else model


def _built_with(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a training script's options that change a network but not its weights' shapes."""
    options = dict(kwargs) if isinstance(kwargs := settings.get("model_kwargs"), dict) else {}
    if settings.get("gp"):
        options["global_pool"] = settings["gp"]
    return {k: v for k, v in options.items() if not re.search("path|pretrained|cache", k)}


def describe(net: Any, recipe: Recipe, returns: str) -> Classifier:
    """Return a timm network with the preprocessing and class names of its configuration."""
    import timm

    data = timm.data.resolve_model_data_config(net)
    own = {"size": tuple(data.pop("input_size")[1:]), **data}
    labels = net.pretrained_cfg.get("label_names")
    if not net.num_classes or net.num_classes != net.pretrained_cfg.get("num_classes"):
        labels = None
    elif labels is None and (subset := timm.data.infer_imagenet_subset(net)):
        info = timm.data.ImageNetInfo(subset)
        labels = [info.index_to_description(index) for index in range(net.num_classes)]
    preprocess = recipes.transform_of(own | recipe, channels_of(net))
    return Classifier(net, preprocess=preprocess, labels=labels, returns=returns)
