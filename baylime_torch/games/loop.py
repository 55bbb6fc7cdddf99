"""The hot loop: rows in, model scores out, a batch at a time on the device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..models.forward import Forward

_PHOTO_PIXELS = 224 * 224


def automatic_batch_size(shape: torch.Size, device: torch.device) -> int:
    """Return a batch size for (C, …) inputs: what fits a CPU's cache, or keeps a GPU busy."""
    photos, most = (256, 2048) if device.type == "cuda" else (8, 256)
    return max(1, min(most, photos * _PHOTO_PIXELS // math.prod(shape[1:])))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that a smaller batch might work."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    )


def run_batches(
    score: Callable[[Tensor], Tensor],
    rows: Tensor,
    forward: Forward,
    batch_size: int,
    advance: Callable[[int], object],
) -> tuple[Tensor, int]:
    """Return the (N, T) scores of all rows, on the CPU, and the batch size that worked.

    Nothing is copied from the device until the end, so a GPU's queue never drains.

    Args:
        score: From a batch of rows on the device to their (B, T) scores.
        rows: (N, …) masks, or whatever else `score` takes.
        forward: The model that `score` calls.
        batch_size: Halved whenever memory runs out.
        advance: Told the size of each batch that has been started.
    """
    rows = rows.to(forward.device)
    scores: Tensor | None = None
    done = 0
    while scores is None or done < len(rows):
        batch = rows[done : done + batch_size]
        count = len(batch)
        if forward.compiled and count < batch_size:  # another shape would be compiled anew
            batch = torch.cat([batch, batch[:1].expand(batch_size - count, *batch.shape[1:])])
        try:
            result = score(batch)[:count]
        except Exception as error:
            if len(batch) == 1 or not is_out_of_memory(error):
                raise
            batch_size = len(batch) // 2
            continue
        if scores is None:
            # One block for all: small tensors kept between large ones fragment the heap.
            scores = result.new_empty(len(rows), result.shape[1])
        scores[done : done + count] = result
        done += count
        advance(count)
    return scores.cpu(), batch_size
