"""One saved explanation as a report keeps it: a few numbers, and a small picture beside them."""

import io
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..audit.folder import key
from ..base.errors import one_line
from ..base.files import write_atomically
from ..bayes.posterior import Weight
from ..games.targets import Box, Contrast, Pixels
from ..results.explanation import Explanation, load
from ..results.record import Class
from ..views.heat import Shading, layer_of, painted
from ..views.outlines import regions
from ..views.pictures import cuts_of, scale_limit, scaled
from ..views.values import Finding, Scene
from .evidence import Evidence, effects_of, evidence_of

SIDE = 224  # pixels
_STYLE = 3  # of the pictures; another number has them all drawn again
_TOP = 5
_SLIGHT = 0.2  # log-odds: five percentage points at a probability of one half
_PER_IMAGE = ("seed", "input_digest", "versions")


@dataclass(frozen=True, eq=False, slots=True)
class Card:
    """What a report keeps of an explanation.

    Attributes:
        name: Its image's.
        file: Its path in the folder.
        picture: The stem of its files on a site: a JPEG, and a script with its outlines.
        subject: The class that it explains. A target of no one class has the number −1.
        label: The target's name.
        rivals: For a contrast, its two classes' indices.
        true: The image's true class, if it is known.
        predicted: The model's class for it, if it is known.
        output: What the weights explain.
        confidence: The class's probability, or a regression's value.
        fit: The held-out R²; NaN where the output never moved.
        certainty: 1 − ‖std‖ / ‖weights‖, at least 0: one minus the expected relative error.
        best: The largest weight.
        top: The largest weights, or those of the largest effects if that is what is painted. Each
            comes with its effect.
        strength: The largest effect, with its sign.
        painted: What the picture shows: `output`, or the effects in log-odds if those weights
            are all negligible.
        limit: The weight at the ends of the picture's colour scale.
        evidence: What speaks for the class.
        segments: How many there are.
        model_calls: How many it took.
        seed: Of its masks.
        input: The checksum of its preprocessed image.
        settings: Those that the images of one run share, as text.
        contrast: For an error, the explanation of the predicted class against the true one.
    """

    name: str
    file: str
    picture: str
    subject: Class
    label: str
    rivals: tuple[int, int] | None
    true: Class | None
    predicted: Class | None
    output: str
    confidence: float
    fit: float
    certainty: float
    best: Weight
    top: list[tuple[Weight, float]]
    strength: float
    painted: str
    limit: float
    evidence: Evidence
    segments: int
    model_calls: int
    seed: int
    input: str
    settings: frozenset[tuple[str, str]]
    contrast: "Card | None" = None

    @property
    def reliability(self) -> float:
        """The lower of fit and certainty. An undefined fit counts as zero."""
        return min(0 if math.isnan(self.fit) else self.fit, self.certainty)

    @property
    def correct(self) -> bool | None:
        """Whether the model predicts the true class; None if either is unknown."""
        true, predicted = self.true, self.predicted
        return true.number == predicted.number if true and predicted else None


def make_card(folder: Path, file: str, name: str, picture: str, shelf: Path | None) -> Card | str:
    """Return a result's card, or why it cannot be read. With a shelf, draw its picture."""
    try:
        explanation = load(folder / file)
    except (ValueError, OSError) as error:
        return one_line(error)
    scene, effects = explanation.scene(), effects_of(explanation)
    card = _card_of(explanation, scene.finding, effects, name, file, picture)
    if shelf:
        marked = [weight.segment for weight, _ in card.top] + card.evidence.segments.tolist()
        values = None if card.painted == card.output else effects
        draw(scene, marked, card.limit, shelf / picture, values)
    return card


def picture_name(*made_from: object) -> str:
    """Return the stem of a picture's files, which changes with anything that it is drawn from."""
    return key(repr((_STYLE, *made_from)))


def _subject(explanation: Explanation) -> Class:
    target, label = explanation.target, explanation.label
    if isinstance(target, Box | Pixels):  # of one class, wherever it lies
        return Class(int(target.label or 0), re.sub(r"(.*) (at \(|over \d).*", r"\1", label))
    return Class(target if isinstance(target, int) else -1, label)


def _card_of(
    explanation: Explanation, finding: Finding, effects: NDArray, name: str, file: str, picture: str
) -> Card:
    size, settings = float(explanation.weights.norm()), explanation.settings
    shared = {k: v for k, v in vars(settings).items() if k not in _PER_IMAGE}
    target, effect_of = explanation.target, dict(zip(finding.names, effects.tolist(), strict=True))
    largest = float(np.abs(effects).max())
    saturated = settings.output == "probability" and finding.negligible and largest > _SLIGHT
    ranked = [(weight, effect_of[weight.segment]) for weight in finding.ranked]
    by_effect = sorted(ranked, key=lambda pair: -abs(pair[1]))
    return Card(
        name=name,
        file=file,
        picture=picture,
        subject=_subject(explanation),
        rivals=(target.a, target.b) if isinstance(target, Contrast) else None,  # type: ignore[arg-type]
        label=explanation.label,
        true=explanation.true_class,
        predicted=explanation.predicted_class,
        output=settings.output,
        confidence=explanation.prediction,
        fit=explanation.r2,
        certainty=max(0, 1 - float(explanation.std.norm()) / size) if size else 0,
        best=finding.ranked[0],
        top=(by_effect if saturated else ranked)[:_TOP],
        strength=by_effect[0][1],
        painted="log_odds" if saturated else settings.output,
        limit=largest if saturated else scale_limit(finding),
        evidence=evidence_of(explanation, effects),
        segments=len(explanation.partition),
        model_calls=explanation.model_calls,
        seed=settings.seed,
        input=settings.input_digest,
        settings=frozenset((k, str(v)) for k, v in (shared | dict(settings.versions)).items()),
    )


def draw(
    whole: Scene, marked: Sequence[int], limit: float, stem: Path, values: NDArray | None = None
) -> None:
    """Write a JPEG of two squares, the photo and its heat map, and the outlines of some segments.

    The outlines are a script, as a page that is opened from a disk may load no other data.
    A picture that is there already is left. Any `values` are painted in place of the weights.
    """
    if stem.with_suffix(".jpg").exists():
        return
    scene, labels = scaled(whole, cuts_of(whole)[0], SIDE), list(whole.finding.names)
    top, left = (round((SIDE - n) / 2) for n in scene.index.shape)
    index = np.full((SIDE, SIDE), -1)
    index[top : top + len(scene.index), left : left + scene.index.shape[1]] = scene.index
    found = regions(index, {labels.index(segment) for segment in marked})
    outlines = json.dumps({labels[at]: region[:3] for at, *region in found}, separators=(",", ":"))
    write_atomically(stem.with_suffix(".js"), f'outlined("{stem.name}",{outlines})'.encode())

    layer = layer_of(scene, "weights", limit) if values is None else Shading("", values, limit, "")
    heat = (painted(scene, layer) * 255).astype(np.uint8)
    pair = [
        ImageOps.pad(Image.fromarray(p), (SIDE, SIDE), color="white") for p in (scene.photo, heat)
    ]
    buffer = io.BytesIO()
    Image.fromarray(np.hstack([*map(np.asarray, pair)])).save(buffer, "JPEG", quality=85)
    write_atomically(stem.with_suffix(".jpg"), buffer.getvalue())
