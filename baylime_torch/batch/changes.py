"""What differs between two audits of the same images."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..bayes.effects import differing, student_interval
from ..results.explanation import Explanation
from .cards import Card
from .evidence import effects_of
from .patterns import Pattern

_GONE = 0.25  # of its evidence: a pattern that keeps less went, and one that had less is new
# A change matters if it is this much of the larger share, and of the image's effects.
_RELATIVE, _ABSOLUTE = 0.2, 0.05
_SAME_PICTURE = 4  # the mean difference of two pictures' levels, out of 255, from decoding alone


@dataclass(frozen=True)
class Change:
    """One image in both audits.

    Attributes:
        before: Its card in the first.
        after: Its card in the second.
        segments: Those whose weights differ beyond their intervals, the largest difference
            first. None if the two cannot be compared.
        largest: The weight after minus the weight before, for the first of those.
        obstacle: Why the two cannot be compared.
    """

    before: Card
    after: Card
    segments: tuple[int, ...] | None
    largest: float = 0
    obstacle: str = ""

    @property
    def prediction_changed(self) -> bool:
        """Whether the two models are known to predict different classes."""
        old, new = self.before.predicted, self.after.predicted
        return bool(old and new) and old != new


@dataclass(frozen=True, repr=False)
class Shift:
    """How a pattern of either audit fares in both.

    Two models' features cannot be compared, but their effects on the same segments can.

    Attributes:
        pattern: As it was found.
        found: In which audit: "before" or "after".
        images: How many of its images both audits explain for its class, on the same segments.
        reclassified: How many of its images have another prediction in the other audit.
        before: The mean share of an image's positive effects that lies on it, in the first.
        after: The same, in the second.
        low: The lower end of the 95% interval of `after` − `before`, over images.
        high: The upper end.
    """

    pattern: Pattern
    found: str
    images: int
    reclassified: int
    before: float = math.nan
    after: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def verdict(self) -> str:
        """One of "went", "shrank", "grew", "new", "no clear change" and "not comparable"."""
        if self.images < 2:
            if 2 * self.reclassified <= len(self.pattern.members):
                return "not comparable"
            return "went" if self.found == "before" else "new"
        if abs(self.after - self.before) < max(_ABSOLUTE, _RELATIVE * max(self.before, self.after)):
            return "no clear change"
        if self.high < 0:
            return "went" if self.after < _GONE * self.before else "shrank"
        if self.low > 0:
            return "new" if self.before < _GONE * self.after else "grew"
        return "no clear change"

    @property
    def size(self) -> float:
        """How much evidence moved, in whole images' worth; zero unless the change is clear."""
        if self.verdict in ("no clear change", "not comparable"):
            return 0
        moved = abs(self.after - self.before) if self.images > 1 else self.pattern.evidence
        return moved * len(self.pattern.members)

    def __repr__(self) -> str:
        p = self.pattern
        shares = f", from {self.before:.0%} to {self.after:.0%} of its images' positive effects"
        return f"{p.label}, pattern {p.rank} {self.found} ({p.place}): {self.verdict}" + shares * (
            self.images > 1
        )


def paired(before: Sequence[Card], after: Sequence[Card]) -> list[tuple[Card, Card]]:
    """Return the cards of the same images: by content or else by name, of one class if possible."""
    names = dict(c for card in before for c in (card.predicted, card.true, card.subject) if c)
    for number, name in (c for card in after for c in (card.predicted, card.subject) if c):
        if number >= 0 and names.get(number, name) != name:
            raise ValueError(
                f"The two audits name their classes differently: class {number} is "
                f"{names[number]!r} and then {name!r}. Audit both models with the same labels."
            )
    images: list[Callable[[Card], Hashable]] = [
        lambda card: (card.name, card.input),
        lambda card: card.input,
        lambda card: card.name,
    ]
    pairs: dict[Card, Card] = {}
    for image in images:
        for same_class in (True, False):
            taken = set(pairs.values())
            waiting: dict[object, list[Card]] = defaultdict(list)
            for card in reversed([card for card in after if card not in taken]):
                waiting[image(card), same_class and card.subject].append(card)
            for card in before:
                if card not in pairs and (own := waiting[image(card), same_class and card.subject]):
                    pairs[card] = own.pop()
    return [(card, pairs[card]) for card in before if card in pairs]


def change_of(cards: tuple[Card, Card], old: Explanation, new: Explanation) -> Change:
    """Return how an image's two explanations differ."""
    obstacles = {
        "they explain another class or target": cards[0].subject != cards[1].subject,
        "their pictures or segments differ": not _same_segments(old, new),
        "they explain another --output": cards[0].output != cards[1].output,
    }
    if any(obstacles.values()):
        return Change(*cards, None, obstacle=next(filter(obstacles.get, obstacles)))
    differences = (new.weights - old.weights) * differing(old.posterior, new.posterior)
    order = differences.abs().argsort(descending=True, stable=True)[: differences.count_nonzero()]
    segments = tuple(old.segment_labels[order].tolist())
    return Change(*cards, segments, float(differences[order[:1]].sum()))


def shares_on(
    groups: Sequence[Sequence[int]], own: Explanation, other: Explanation
) -> list[tuple[float, float]] | None:
    """Return the share of each explanation's positive effects that lies on each group of segments.

    None means that their segments differ. A pattern is then favoured by its own audit, whose
    segments follow its outline.
    """
    if not _same_segments(own, other):
        return None
    old, new = (effects_of(explanation).clip(0) for explanation in (own, other))
    held = (np.isin(own.segment_labels.numpy(), group) for group in groups)
    return [(old[at].sum() / (old.sum() or 1), new[at].sum() / (new.sum() or 1)) for at in held]


def shift_of(
    pattern: Pattern, found: str, shares: Sequence[tuple[float, float]], reclassified: int
) -> Shift:
    """Return a pattern's shift, given its images' shares in its own audit and in the other."""
    if len(shares) < 2:
        return Shift(pattern, found, len(shares), reclassified)
    before, after = torch.tensor(shares).double().T[[0, 1] if found == "before" else [1, 0]]
    ends = student_interval(after - before)[1:]
    means = float(before.mean()), float(after.mean())
    return Shift(pattern, found, len(shares), reclassified, *means, *ends)


def distinct(
    before: Sequence[Pattern], after: Sequence[Pattern], pairs: Sequence[tuple[Card, Card]]
) -> Iterator[Pattern]:
    """Yield the later patterns, but for those that mostly lie on one earlier pattern's segments."""
    earlier = {new.file: old.file for old, new in pairs}
    owners = {(m.file, s): p.rank for p in before for m in p.members for s in m.segments}
    for pattern in after:
        ranks = [owners.get((earlier.get(m.file, ""), m.segments[0]), 0) for m in pattern.members]
        if 2 * np.bincount(ranks)[1:].max(initial=0) <= len(ranks):
            yield pattern


def _same_segments(old: Explanation, new: Explanation) -> bool:
    if not old.segments.equal(new.segments):
        return False
    return bool((old.photo.short() - new.photo).abs().float().mean() < _SAME_PICTURE)
