"""Every fitted constant of the default estimator. scripts/experiments/constants.py refits them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    """Lengths between segments are in mean distances from a segment to the nearest other.

    Attributes:
        field: The width of what a cell is first taken to see, in cells.
        shared: The share of a cell's prior that looks at the whole image.
        first_noise: Of the linear fits that find the relevant segments.
        pooling: How much relevance a segment takes from its neighbours, over its own.
        smoothness: The variance that main effects share with their neighbours, over their own.
        smooth_length: How far that reaches.
        rate: How fast the radial covariance falls.
        triples: The variance of odd interactions, over that of main effects.
        pairs: The variance of neighbours' products, over that of other even interactions.
        noise: The variance that the process leaves unexplained.
        spread: A weight's variance, over the one that the process gives it.
        scale: The further variance that is shared out by squared weight, over that.
        locality: The power by which variances fall with the share of the error that cells leave.
        doubt: The variance of a good heat map's own error, over its misfit with the weights.
        distrust: The power by which that grows as their squared correlation falls.
    """

    field: float = 0.79
    shared: float = 0.051
    first_noise: float = 0.96
    pooling: float = 1.7
    smoothness: float = 1.3
    smooth_length: float = 2.7
    rate: float = 3.3
    triples: float = 0.84
    pairs: float = 1.6
    noise: float = 0.061
    spread: float = 0.75
    scale: float = 0.63
    locality: float = 0.62
    doubt: float = 0.3
    distrust: float = 4.0


FITTED = Constants()
