"""Explaining a text model by dropping words."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
import torch
from torch import Tensor

from ..base import defaults, limits
from ..base.devices import on_cpu
from ..base.files import PathLike
from ..bayes.estimators import choose_estimator, estimate
from ..bayes.prior import Prior
from ..bayes.samples import Geometry, Samples
from ..games.designs import paired_masks
from .answers import ask
from .features import FeatureExplanation, check_prior

MAX_CHARACTERS = 1_000_000

# Emoji, and scripts that are written without spaces, go one visible character at a time.
_ALONE = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
    r"\p{Extended_Pictographic}\p{Regional_Indicator}]"
)
_LETTER = rf"(?:(?!{_ALONE})\w)"
_WORD = regex.compile(
    rf"(?={_ALONE})(?!\p{{P}})\X|{_LETTER}+(?:(?:['’\xad]|(?<=\d)[.,](?=\d)){_LETTER}+)*"
)

Span = tuple[int, int, int]


@dataclass(frozen=True, eq=False, repr=False)
class TextExplanation(FeatureExplanation):
    """How much keeping each word adds to the output. In a notebook it shows highlighted.

    Attributes:
        text: The explained text.
        spans: For each word in reading order: its start, its end, and the position of its weight.
    """

    text: str
    spans: tuple[Span, ...]

    def highlight(self, path: PathLike | None = None) -> str:
        """Return the text as HTML, each word coloured by its weight; with `path`, save a page."""
        from ..views.named import highlight

        return highlight(self._finding(), self.text, self.spans, path)

    def _repr_html_(self) -> str:
        return self.highlight()


@on_cpu()
def explain_text(
    predict: Any,
    text: str,
    n_samples: int | None = None,
    *,
    target: int | str | None = None,
    split: Callable[[str], Iterable[str]] | None = None,
    merge_repeats: bool = False,
    replacement: str = "",
    kernel_width: float = defaults.KERNEL_WIDTH,
    prior: Prior | None = None,
    seed: int = 0,
    batch_size: int = 64,
    labels: Sequence[str] | None = None,
    output: str | None = None,
    task: str | None = None,
    returns: str = "auto",
) -> TextExplanation:
    """Return a weight for each word of a text, with credible intervals.

    Words take the place of an image's segments, and a weight means what it does there.
    Punctuation, spaces and line breaks are never dropped.

    Args:
        predict: From a list of N strings to class scores, numbers or labels; or a fitted
            estimator.
        text: The text to explain.
        n_samples: How many masks: by default 1,024, or four a word if that is more. A short
            text takes no more than all its masks.
        target: A class index or name; None for the predicted class.
        split: From the text to its words, in order, in place of the built-in rule.
        merge_repeats: Give one weight to all occurrences of a word, in any case, and drop them
            together. By default each occurrence has its own.
        replacement: What stands in for a dropped word, such as "[MASK]".
        kernel_width: How fast a mask's weight falls as it drops more.
        prior: On the weights.
        seed: Of the masks.
        batch_size: The most texts in one call.
        labels, output, task, returns: As in `explain_point`.
    """
    if not isinstance(text, str) or not isinstance(replacement, str):
        raise ValueError("text and replacement must each be one string. Explain texts one by one.")
    limits.whole_number("The number of characters", len(text), 0, MAX_CHARACTERS)
    names, spans = _find_words(text, split, merge_repeats)
    size = len(names)
    if not 0 < size <= limits.MAX_SEGMENTS:
        raise ValueError(
            f"The text has {size:,} words; the limit is 1 to {limits.MAX_SEGMENTS:,}. Give another "
            "text, or use split= to cut it into other pieces, such as sentences."
        )
    if n_samples is None:
        n_samples = min(max(1024, 4 * size), limits.most_samples(size))
    n_samples = min(limits.check_samples(n_samples, size), 2**size)
    kernel_width = limits.check_kernel_width(kernel_width)
    check_prior(prior, size, "words")

    masks = paired_masks(n_samples, size, limits.check_seed(seed))
    asked = torch.cat([masks.new_ones(1, size), masks])
    render = _dropping(text, spans, replacement)
    answers = ask(predict, asked, render, batch_size, target, labels, output, task, returns)
    whole, sigmoid = float(answers.scores[0]), answers.output == "probability"
    samples = Samples(masks, answers.scores[1:], sigmoid, (whole,))
    places = torch.arange(size, dtype=torch.float64)[:, None] / size
    geometry = Geometry(places, places.new_full((size,), 1 / size))
    posterior = estimate(choose_estimator("auto", prior), samples, kernel_width, prior, geometry)
    prediction = float(answers.values[0])
    return TextExplanation(
        posterior,
        names,
        answers.label,
        answers.output,
        prediction,
        n_samples,
        answers.reading,
        text,
        spans,
    )


def _find_words(
    text: str, split: Callable[[str], Iterable[str]] | None, merge: bool
) -> tuple[tuple[str, ...], tuple[Span, ...]]:
    """Return each feature's name, and each word's span."""
    places = [m.span() for m in _WORD.finditer(text)] if split is None else _locate(text, split)
    features: dict[object, tuple[int, str]] = {}
    spans = []
    for start, end in places:
        word = text[start:end]
        position, _ = features.setdefault(
            word.casefold() if merge else start, (len(features), word)
        )
        spans.append((start, end, position))
    return tuple(name for _, name in features.values()), tuple(spans)


def _locate(text: str, split: Callable[[str], Iterable[str]]) -> list[tuple[int, int]]:
    places, end = [], 0
    for word in filter(str.strip, split(text)):
        if (start := text.find(word, end)) < 0:
            raise ValueError(
                f"split gave {word!r}, which is not next in the text. Keep words as written."
            )
        end = start + len(word)
        places.append((start, end))
    return places


def _dropping(
    text: str, spans: tuple[Span, ...], replacement: str
) -> Callable[[Tensor], list[str]]:
    """Return a function from masks to the text under each."""
    cuts = [0, *(cut for start, end, _ in spans for cut in (start, end)), len(text)]
    whole = np.array([text[a:b] for a, b in itertools.pairwise(cuts)], dtype=object)
    positions = np.array([position for _, _, position in spans])

    def render(masks: Tensor) -> list[str]:
        pieces = np.tile(whole, (len(masks), 1))
        pieces[:, 1::2][~masks.numpy()[:, positions]] = replacement
        return ["".join(row) for row in pieces.tolist()]

    return render
