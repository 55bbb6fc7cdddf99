"""The target that a command's options ask for."""

from collections.abc import Mapping
from typing import Any

from ..games.targets import Box, Contrast, Pixels, SimilarTo, Target

KINDS = ("against", "box", "mask", "similar_to")


def target_of(options: Mapping[str, Any], label: str | None = None) -> Target:
    """Return the target for one image, whose own class, if it has one, is `label`."""
    label = label or options["target"]
    given = {kind: options[kind] for kind in KINDS if options.get(kind) is not None}
    if len(given) > 1 or (label and "similar_to" in given):
        flags = [f"--{name.replace('_', '-')}" for name in [*given, "target"][:2]]
        raise ValueError(f"{' and '.join(flags)} ask for different things. Give one of them.")
    if "against" in given:
        return Contrast(label, given["against"])
    if "box" in given:
        return Box(given["box"].split(","), label)
    if "mask" in given:
        return Pixels(given["mask"], label)
    return SimilarTo(given["similar_to"]) if given else label
