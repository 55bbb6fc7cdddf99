"""What a model relies on for each class: the influential segments of all images, grouped."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from ..base.files import PathLike
from ..bayes.effects import student_interval
from ..results.record import Class
from .cards import Card
from .contents import read_cards, survey

_ALIKE = {"features": 0.3, "appearance": 0.4}  # the mean cosine down to which groups are joined
_TYPICAL = 0.75  # of a group's median likeness: segments that are less like it are left out
_MOST_CLUSTERED = 1500  # segments of a class; the rest join the groups that these form
_MOST_PATTERNS = 6  # of a class
_GATHERED = 0.15  # of the picture's side: a pattern whose centres scatter less has a place


class Member(NamedTuple):
    """An image that shows a pattern.

    Attributes:
        name: The image's.
        file: Its result's path in the folder.
        segments: Those that show the pattern, the strongest first.
        effect: The sum of their weights in log-odds, or in a regression's units.
        x: The strongest's centre, from 0 at the left to 1.
        y: The same, from 0 at the top.
        correct: Whether the model predicts its true class; None if that is unknown.
    """

    name: str
    file: str
    segments: tuple[int, ...]
    effect: float
    x: float
    y: float
    correct: bool | None


@dataclass(frozen=True, repr=False)
class Pattern:
    """Something that speaks for a class in several images.

    Attributes:
        target: The class's index; −1 for a target of no one class, such as a similarity.
        label: Its name.
        rank: By `evidence`; 1 is first within the class.
        members: Its images, the most typical first.
        share: Of the images that were explained for the class, those that are members.
        evidence: Of the effect of all the class's influential segments, the part that it carries.
        effect: The mean of its members' effects.
        low: The lower end of that mean's 95% interval over images.
        high: The upper end.
        grouped_by: The network's "features" or the segments' "appearance".
    """

    target: int
    label: str
    rank: int
    members: tuple[Member, ...]
    share: float
    evidence: float
    effect: float
    low: float
    high: float
    grouped_by: str

    @property
    def error_rate(self) -> float:
        """The share of errors among the members whose true class is known; NaN if none's is."""
        known = [member.correct for member in self.members if member.correct is not None]
        return known.count(False) / len(known) if known else math.nan

    @property
    def place(self) -> str:
        """Where it lies, such as "top left", or "no fixed place"."""
        points = np.array([(member.x, member.y) for member in self.members])
        middle = np.median(points, 0)
        if np.quantile(np.linalg.norm(points - middle, axis=1), 0.75) > _GATHERED:
            return "no fixed place"
        column, row = (middle * 3).astype(int).clip(0, 2)
        return f"{('top', '', 'bottom')[row]} {('left', '', 'right')[column]}".strip() or "centre"

    def __repr__(self) -> str:
        errors = "" if math.isnan(self.error_rate) else f", {self.error_rate:.0%} errors"
        return (
            f"{self.label}, pattern {self.rank}: {self.evidence:.0%} of the evidence, in "
            f"{len(self.members):,} images ({self.share:.0%}), effect {self.effect:+.2f} "
            f"({self.low:+.2f} to {self.high:+.2f}), {self.place}{errors}"
        )


def find_patterns(results: PathLike, *, progress: bool | None = None) -> list[Pattern]:
    """Return the patterns of a folder of `.baylime` files, by class and rank, as a report does."""
    return patterns_in(read_cards(survey(results), progress=progress)[0])


def by_class(cards: Iterable[Card]) -> dict[Class, list[Card]]:
    """Return the cards of each explained class, the class with the most first."""
    classes = defaultdict(list)
    for card in cards:
        classes[card.subject].append(card)
    return dict(sorted(classes.items(), key=lambda pair: (-len(pair[1]), pair[0])))


def patterns_in(cards: Sequence[Card]) -> list[Pattern]:
    """Return the patterns of some cards, by class and rank."""
    patterns = []
    for own in by_class(cards).values():
        spaces = defaultdict(list)
        for card in own:
            spaces[_space(card)].append(card)
        whole = sum(float(card.evidence.effects.sum()) for card in own)
        found = [
            _pattern(alike[0], members, len(own), whole)
            for alike in spaces.values()
            for members in _groups(alike)
        ]
        found.sort(key=lambda pattern: -pattern.evidence)
        patterns += [replace(p, rank=rank) for rank, p in enumerate(found[:_MOST_PATTERNS], 1)]
    return patterns


def _space(card: Card) -> tuple[str, str, int]:
    """Return what cards must share for their contents to be compared."""
    if not card.evidence.by_features:
        return "appearance", "", 0
    return "features", dict(card.settings)["weights_digest"], card.evidence.contents.shape[1]


def _groups(cards: Sequence[Card]) -> Iterator[list[Member]]:
    """Yield the members of the groups that carry the most, each of two images or more."""
    parts = [(card, at) for card in cards for at in range(len(card.evidence.effects))]
    if len(parts) < 2:
        return
    points = np.concatenate([card.evidence.contents for card in cards], dtype=np.float32)
    groups, likeness = _cluster(points, _ALIKE[_space(cards[0])[0]])
    effects = np.concatenate([card.evidence.effects for card in cards])
    carried, yielded = np.bincount(groups[groups >= 0], effects[groups >= 0]), 0
    for group in np.argsort(-carried, kind="stable"):
        inside = np.flatnonzero(groups == group)
        found: dict[Card, list[int]] = defaultdict(list)
        for card, at in (parts[i] for i in inside[np.argsort(-likeness[inside], kind="stable")]):
            found[card].append(at)
        if len(found) > 1:
            yield [_member(card, sorted(own)) for card, own in found.items()]
            if (yielded := yielded + 1) == _MOST_PATTERNS:
                return


def _cluster(points: NDArray, alike: float) -> tuple[NDArray, NDArray]:
    """Return each unit vector's group, or −1, and its mean cosine with that group's vectors.

    Groups are joined while their mean cosine is over `alike`, so their number is not set. A mark
    that is nearly the same in every image stays whole, and varied content falls into its kinds.
    """
    drawn = np.sort(np.random.default_rng(0).permutation(len(points))[:_MOST_CLUSTERED])
    sample = points[drawn]
    distances = squareform((1 - sample @ sample.T).clip(0), checks=False)
    own = hierarchy.fcluster(hierarchy.linkage(distances, "average"), 1 - alike, "distance") - 1
    means = np.zeros((own.max() + 1, points.shape[1]), points.dtype)
    np.add.at(means, own, sample / np.bincount(own)[own, None])
    blocks = np.array_split(points, math.ceil(len(points) / _MOST_CLUSTERED))
    # By the sum, so that a point goes to a group and not to a lone neighbour that is a bit closer.
    sizes, groups = np.bincount(own), []
    for cosines in (block @ means.T for block in blocks):
        pull = (cosines - alike) * sizes
        groups.append(np.where(pull.max(1) > 0, pull.argmax(1), -1))
    found = np.concatenate(groups)
    found[drawn] = own
    likeness = np.einsum("ij,ij->i", points, means[found])
    usual = ndimage.median(likeness[drawn], own + 1, np.arange(len(means)) + 1)
    return np.where(likeness >= _TYPICAL * np.take(usual, found), found, -1), likeness


def _member(card: Card, positions: list[int]) -> Member:
    evidence = card.evidence
    segments, (x, y) = evidence.segments[positions], evidence.places[positions[0]].tolist()
    effect = float(evidence.effects[positions].sum())
    return Member(card.name, card.file, tuple(segments.tolist()), effect, x, y, card.correct)


def _pattern(card: Card, members: list[Member], images: int, whole: float) -> Pattern:
    effects = torch.tensor([member.effect for member in members], dtype=torch.float64)
    shares = len(members) / images, float(effects.sum()) / whole
    mean = student_interval(effects)
    return Pattern(*card.subject, 0, tuple(members), *shares, *mean, _space(card)[0])
