"""Limits of size, checked before any work that grows with them."""

import math
from collections.abc import Sequence
from numbers import Integral

MAX_PIXELS = 2**24  # of the model's input: 4,096² or 256³
MAX_SEGMENTS = 4096
MAX_SAMPLES = 200_000
MAX_MASK_CELLS = 50_000_000  # samples × segments


def whole_number(name: str, value: object, low: int, high: int) -> int:
    """Return `value` as an int, if it is one from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} is {value!r}. Give a whole number from {low:,} to {high:,}.")
    return int(value)


def check_pixels(size: Sequence[int]) -> None:
    """Refuse a model input that is empty or has too many pixels."""
    if not 0 < math.prod(size) <= MAX_PIXELS:
        raise ValueError(
            f"The model's input would be {' x '.join(map(str, size))} pixels; the limit is 1 to "
            f"{MAX_PIXELS:,}. Resize or crop the image."
        )


def check_segments(count: int) -> None:
    """Refuse more segments than a full covariance can be kept for."""
    if count > MAX_SEGMENTS:
        raise ValueError(
            f"There are {count:,} segments; the limit is {MAX_SEGMENTS:,}. Use larger segments."
        )


def most_samples(n_segments: int) -> int:
    """Return the largest sample count allowed for so many segments."""
    return min(MAX_SAMPLES, MAX_MASK_CELLS // n_segments)


def check_samples(count: object, n_segments: int = 1) -> int:
    """Return `count` as an int, if it is an allowed sample count for so many segments."""
    return whole_number("The number of samples", count, 2, most_samples(n_segments))


def check_seed(seed: object) -> int:
    """Return `seed` as an int, if torch's and NumPy's generators both take it."""
    return whole_number("seed", seed, 0, 2**64 - 1)


def check_kernel_width(width: float) -> float:
    """Return `width` as a float, if it is positive."""
    if not 0 < width < math.inf:
        raise ValueError(f"kernel_width is {width}. Give a positive number, such as 0.25.")
    return float(width)


def one_of(name: str, value: object, choices: Sequence[str]) -> None:
    """Refuse an option that is not among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")
