"""The preprocessing of a model that is loaded by name: its size, crop and normalisation."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ...base import limits

# Settings under the names of timm's `create_transform`, with `size` for (H, W). The
# `crop_mode` "fit" keeps proportions: the shorter side gets `size`, within the ratio `longest`.
Recipe = dict[str, Any]
Numbers = float | Sequence[float]


def from_options(
    size: int | Sequence[int] | None,
    crop: float | str | None,
    mean: Numbers | None,
    std: Numbers | None,
) -> Recipe:
    """Return what the user declared."""
    recipe: Recipe = {}
    if size is not None:
        sides = [limits.whole_number("size", n, 1, 2**16) for n in np.ravel(size).tolist()]
        if len(sides) not in (1, 2):
            raise ValueError(f"size is {size!r}. Give one side, or the height and the width.")
        recipe["size"] = sides[0], sides[-1]
        limits.check_pixels(recipe["size"])
    if crop == "none":
        recipe |= {"crop_pct": 1.0, "crop_mode": "squash"}
    elif crop is not None:
        if not isinstance(crop, Real) or not 0.05 <= float(crop) <= 1:
            raise ValueError(
                f"crop is {crop!r}. Give the share of the shorter side to keep, such as 0.875, or "
                '"none" to resize the whole image.'
            )
        recipe |= {"crop_pct": float(crop), "crop_mode": "center"}
    for name, given in (("mean", mean), ("std", std)):
        if given is not None:
            values = np.ravel(given).astype(float)
            if not (abs(values) <= 1).all() or (name == "std" and not (values > 0).all()):
                raise ValueError(f"{name} is {given!r}. Give it for pixels from 0 to 1, as 0.25.")
            recipe[name] = tuple(values.tolist())
    return recipe


def from_settings(settings: Mapping[str, Any], declared: Recipe) -> Recipe:
    """Return what the arguments of a training script say, where the user declared nothing."""

    def numbers(name: str, option: str) -> list[Any]:
        values = [] if option in declared else np.ravel(settings.get(name, [])).tolist()
        if not all(isinstance(value, Real) for value in values):
            raise ValueError(f"The checkpoint's {name} is not plain numbers. Give it as {option}.")
        return values

    named = ("crop_pct", "crop_mode", "interpolation")
    recipe = {
        n: settings[n] for n in named if isinstance(settings.get(n), Real | str) and settings[n]
    }
    # Elsewhere a lone "std" is as likely that of some noise.
    if {"crop_pct", "model"} & settings.keys() or {"mean", "std"} <= settings.keys():
        recipe |= from_options(None, None, *(numbers(n, n) or None for n in ("mean", "std")))
    for name in ("image_size", "img_size", "input_size", "val_crop_size"):
        if sides := numbers(name, "size")[-2:]:
            recipe["size"] = sides[0], sides[-1]
    if {"val_resize_size", "val_crop_size"} <= settings.keys():
        recipe["crop_pct"] = crop_share(settings["val_crop_size"], settings["val_resize_size"])
    return recipe | declared


def from_processor(processor: Any) -> Recipe:
    """Return the recipe that is nearest to a Hugging Face image processor."""
    settings = processor.to_dict()
    size, cropped = (
        settings.get("size") or {},
        settings.get("do_center_crop") and settings["crop_size"],
    )
    side = size.get("shortest_edge") or size.get("max_height")
    final = cropped or ({"height": side, "width": side} if side else size)
    share = (
        crop_share(final["height"], side or size["height"]) if cropped else settings.get("crop_pct")
    )
    normalises = settings.get("do_normalize", True)
    return {
        "size": (final["height"], final["width"]),
        "crop_pct": share or 1.0,
        "crop_mode": "squash" if not side else "center" if share else "fit",
        "longest": side and (size.get("longest_edge") or 0) / side,
        "mean": settings["image_mean"] if normalises else 0,
        "std": settings["image_std"] if normalises else 1,
        "interpolation": "bicubic" if settings.get("resample") == 3 else "bilinear",
    }


def crop_share(kept: int, resized: int) -> float:
    """Return the `crop_pct` with which timm, which rounds down, resizes to `resized`."""
    return kept / (resized + 1e-3)


def transform_of(recipe: Recipe, channels: int) -> Any:
    """Return the evaluation transform. For one channel it makes colour photos grey."""
    import timm
    from torchvision import transforms

    options = {name: value for name, value in recipe.items() if name not in ("size", "longest")}
    for name in ("mean", "std"):
        values = np.ravel(recipe[name]).tolist()
        if len(values) not in (1, 3, channels):
            raise ValueError(f"{name} has {len(values)} values, but the model takes {channels}.")
        if len(values) != channels:  # further channels get the average of those of a photo
            average = [sum(values) / len(values)] * channels
            values = (values + average)[:channels] if channels > 3 else average
        options[name] = tuple(values)
    transform = timm.data.create_transform((channels, *recipe.get("size", (1, 1))), **options)
    steps = transform.transforms if "size" in recipe else transform.transforms[-2:]
    if recipe.get("crop_mode") == "fit":
        height, width = recipe["size"]
        most = round(height * (recipe.get("longest") or 0))
        size, most = (
            (height, most if most > height else None)
            if height == width
            else ((height, width), None)
        )
        steps = [transforms.Resize(size, steps[0].interpolation, most), *steps[-2:]]
    grey = [transforms.Grayscale()] * (channels == 1)
    return transforms.Compose([*steps[:-2], *grey, *steps[-2:]])
