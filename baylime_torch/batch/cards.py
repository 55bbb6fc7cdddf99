"""One saved explanation as a report shows it: a few numbers and a small picture."""

import io
import math
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..base.files import write_atomically
from ..bayes.posterior import Weight
from ..results.explanation import load
from ..views.pictures import cuts_of, deepest_point, scaled
from ..views.plot import overlay
from ..views.values import Scene

_SIDE = 224  # pixels
_TOP = 5
_PER_IMAGE = ("seed", "input_digest", "versions")


@dataclass(frozen=True)
class Card:
    """What a report keeps of an explanation.

    Attributes:
        target: The class's index, or −1 for a target that is no class.
        label: Its name.
        confidence: Its probability, or a regression's value.
        fit: The held-out R²; NaN where the output never moved.
        certainty: 1 − ‖std‖ / ‖weights‖, at least 0: one minus the expected relative error.
        top: The largest weights.
        places: Where their numbers go on the heat map, as (x, y) in percent; None if out of view.
        segments: How many there are.
        model_calls: How many it took.
        seed: Of its masks.
        settings: Those that the images of one run share, as text.
    """

    target: int
    label: str
    confidence: float
    fit: float
    certainty: float
    top: list[Weight]
    places: list[tuple[int, int] | None]
    segments: int
    model_calls: int
    seed: int
    settings: frozenset[tuple[str, str]]

    @property
    def reliability(self) -> float:
        """The lower of fit and certainty. An undefined fit counts as zero."""
        return min(0 if math.isnan(self.fit) else self.fit, self.certainty)


def make_card(result: Path, picture: Path) -> Card | str:
    """Return a result's card, or why it cannot be read. Draw its picture, unless that exists."""
    try:
        explanation = load(result)
    except (ValueError, OSError) as error:
        return str(error)
    whole = explanation.scene()
    scene = scaled(whole, cuts_of(whole)[0], _SIDE)
    if not picture.exists():
        write_atomically(picture, _picture(scene))

    top, labels = explanation.top(_TOP), explanation.segment_labels.tolist()
    places: list[tuple[int, int] | None] = []
    margins = (_SIDE - np.array(scene.index.shape)) // 2
    for weight in top:
        inside = scene.index == labels.index(weight.segment)
        point = np.add(deepest_point(inside), margins) if inside.any() else None
        places.append(None if point is None else tuple((point[::-1] * 100 // _SIDE).tolist()))
    size, settings = float(explanation.weights.norm()), explanation.settings
    shared = {k: v for k, v in asdict(settings).items() if k not in _PER_IMAGE}
    return Card(
        target=explanation.target if isinstance(explanation.target, int) else -1,
        label=explanation.label,
        confidence=explanation.prediction,
        fit=explanation.r2,
        certainty=max(0, 1 - float(explanation.std.norm()) / size) if size else 0,
        top=top,
        places=places,
        segments=len(labels),
        model_calls=explanation.model_calls,
        seed=settings.seed,
        settings=frozenset((k, str(v)) for k, v in (shared | dict(settings.versions)).items()),
    )


def _picture(scene: Scene) -> bytes:
    """Return a JPEG of two squares: the photo and its heat map."""
    heat = (overlay(scene, abs(scene.finding.ranked[0].weight) or 1) * 255).astype(np.uint8)
    both = map(Image.fromarray, (scene.photo, heat))
    pair = [ImageOps.pad(picture, (_SIDE, _SIDE), color="white") for picture in both]
    buffer = io.BytesIO()
    Image.fromarray(np.hstack([*map(np.asarray, pair)])).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
