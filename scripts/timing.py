"""The timer of every benchmark and experiment."""

import math
import time

import torch


def timed(work):
    """Return how many seconds `work()` takes, to the end of any GPU work, and its result."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - start, result


def seconds(work):
    """Return how many seconds `work()` takes."""
    return timed(work)[0]


def best_seconds(works, repeats=3):
    """Return each function's least seconds. They take turns, so that all meet the same noise."""
    best = [math.inf] * len(works)
    for _ in range(repeats):
        best = [min(least, seconds(work)) for least, work in zip(best, works, strict=True)]
    return best
