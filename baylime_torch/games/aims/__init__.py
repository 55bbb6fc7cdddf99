"""Settling what each target means on one image, and how it scores a batch's outputs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from ...base import limits
from ...models.classifier import find_target
from ..sight import Sight
from ..targets import Box, Contrast, Mistake, Pixels, SimilarTo, Target, Top, Unsaved
from .aim import Aim as Aim
from .aim import NothingFoundError as NothingFoundError
from .aim import brief
from .boxes import aim_at_box, detected
from .pixels import aim_at_pixels, segmented
from .values import aim_at_function, aim_at_similarity


def settle(targets: Sequence[Target] | Top, sight: Sight) -> list[Aim]:
    """Return what the targets mean for the model and the image in sight."""
    if isinstance(targets, Top):
        count, least = limits.whole_number("k", targets.k, 1, 2**31), targets.above
        wanted = (target for target, size in ranked(sight) if least is None or size > least)
        if not (targets := list(islice(wanted, count))):
            above = "" if least is None else f" above {least}"
            raise NothingFoundError(f"The model finds nothing{above} in this image.")
    plain = [target for target in targets if isinstance(target, int | float)]
    if sight.kind == "detection" and len(plain) == 4 and isinstance(targets, tuple):
        raise ValueError(f"Four numbers could be classes or a box. Give a list, or Box({targets}).")
    if not len(targets):
        raise ValueError("No target is given. Name at least one class.")
    aims = [_settle(target, sight) for target in targets if not isinstance(target, Mistake)]
    if aims and aims[0].readout.exclusive:
        top = int(sight.whole.argmax())
        truths = (target.truth(sight.names) for target in targets if isinstance(target, Mistake))
        wrong = [Contrast(top, true) for true in truths if true not in (None, top)]
        aims += [_contrast(c, sight) for c in wrong if all(aim.target != c for aim in aims)]
    return aims


def ranked(sight: Sight) -> Iterator[tuple[Target, float]]:
    """Yield what the model finds, best first, with its probability, score or share of pixels."""
    if sight.kind == "detection":
        yield from detected(sight, None, None)
    elif sight.kind == "segmentation":
        yield from segmented(sight)
    else:
        sizes = sight.whole.sigmoid() if sight.readout.has_odds else sight.whole
        for index in sight.whole.argsort(descending=True, stable=True).tolist():
            yield index, float(sizes[index])


def _settle(target: Any, sight: Sight) -> Aim:
    if isinstance(target, Unsaved):
        raise ValueError(
            f"The target was the function {target.name}, which a file does not hold. Give it "
            "again as target=."
        )
    if isinstance(target, Top | list | tuple):
        raise ValueError(
            "Top and a list stand for several targets. Give it alone as the target of explain."
        )
    if type(target) in _KINDS:
        return _KINDS[type(target)](target, sight)
    if callable(target):
        return aim_at_function(target)
    if sight.kind == "detection":
        return aim_at_box(Box(None, target), sight)
    if sight.kind == "segmentation":
        return aim_at_pixels(Pixels(None, target), sight)
    readout = sight.readout
    index = readout.find(sight.model, target, sight.whole)
    return Aim(index, sight.names[index], readout, lambda out: out.scores(readout)[:, index])


def _contrast(target: Contrast, sight: Sight) -> Aim:
    if sight.kind != "classes" or not sight.readout.has_odds:
        raise ValueError(
            "A contrast needs a classifier. For this model, give a function as target."
        )
    readout, names = sight.readout, sight.names
    named = [None if c is None else find_target(c, names) for c in (target.a, target.b)]
    others = (index for index, _ in ranked(sight) if index not in named)
    a, b = (next(others, -1) if index is None else index for index in named)
    assert isinstance(a, int) and isinstance(b, int)
    if a == b or -1 in (a, b):
        raise ValueError(f"Both sides of the contrast are {names[max(a, b)]!r}. Give two classes.")
    label = f"{brief(names[a])} rather than {brief(names[b])}"
    return Aim(Contrast(a, b), label, readout, lambda out: readout.contrast(out.table, a, b))


_KINDS: dict[type, Callable[[Any, Sight], Aim]] = {
    Contrast: _contrast,
    Box: aim_at_box,
    Pixels: aim_at_pixels,
    SimilarTo: aim_at_similarity,
}
