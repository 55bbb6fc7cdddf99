"""Rows of Hadamard matrices: masks over which every two segments are uncorrelated."""

import itertools
import math

import numpy as np


def hadamard_rows(count: int, size: int, seed: int) -> np.ndarray:
    """Return the first `count` rows of an endless sequence fixed by the seed, (count, S) bool.

    The rows come in blocks: those of Paley's matrix of the smallest order that is at least S,
    shuffled, with its columns shuffled and its rows and columns flipped at random. Any one row is
    uniform. In Sylvester's matrices the product of three columns is a fourth, so three segments
    that act together would pass for a bystander. In Paley's, it is only a little like any column.
    """
    prime = block_rows(size) - 1
    squares = np.zeros(prime, dtype=bool)
    squares[np.arange(1, prime) ** 2 % prime] = True
    rng = np.random.default_rng(seed)
    result = np.empty((count, size), dtype=bool)
    for start in range(0, count, prime + 1):
        columns, flips = rng.permutation(prime + 1)[:size], rng.random(size) < 0.5
        rows = rng.permutation(prime + 1)[: count - start, None]
        swaps = (rng.random(prime + 1) < 0.5)[: len(rows), None]
        paley = squares[(rows - columns) % prime] | (rows == prime) | (columns == prime)
        result[start : start + prime + 1] = paley ^ flips ^ swaps
    return result


def block_rows(size: int) -> int:
    """Return the least order from S on that is a multiple of 4 and one more than a prime."""
    orders = itertools.count(-(-size // 4) * 4, 4)
    return next(n for n in orders if all((n - 1) % d for d in range(3, math.isqrt(n) + 1)))
