"""The one way to ask a model: rows ─ render ▶ inputs ─ run ▶ raw outputs ─ read ▶ scores."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..base import limits
from ..base.devices import is_out_of_memory, send
from ..base.progress import progress_bar
from ..models.forward import Forward

CALLS_PER_PASS = 3  # what a forward and a backward pass cost, in forward passes
_SMALLER = "The batch had {} inputs. If the model takes only fewer, give batch_size."

# From a batch of rows, which are masks as a rule, to the model's inputs.
Render = Callable[[Tensor], Any]
# From the raw outputs for so many inputs to their (N, T) scores.
Read = Callable[[Any, int], Tensor]


@dataclass(eq=False)
class Ledger:
    """What the games about one input have cost, and what they had to give up.

    Attributes:
        most_rows: The largest batch that memory is known to allow.
        calls: Inputs put through the model; one with a backward pass counts three.
        compiled: Whether any of them went through compiled code.
        notes: Why each faster way was given up.
    """

    most_rows: int = limits.MAX_SAMPLES
    calls: int = 0
    compiled: bool = False
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        """Keep a reason, once."""
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True, eq=False)
class Game:
    """A batch of rows in, scores out. A variant made by `replace` shares the ledger."""

    forward: Forward
    render: Render
    read: Read
    batch_size: int
    ledger: Ledger = field(default_factory=Ledger)

    @property
    def rows_at_once(self) -> int:
        """The batch size, or what running out of memory has left of it."""
        return min(self.batch_size, self.ledger.most_rows)

    def __call__(self, rows: Tensor, progress: bool | None = False) -> Tensor:
        """Return the (N, T) scores of all rows, on the CPU.

        Nothing is copied from the device until the end, so a GPU's queue never drains.
        """
        rows = send(rows, self.forward.device)
        scores: Tensor | None = None
        done = 0
        with progress_bar(len(rows), "masks", progress) as bar:
            while scores is None or done < len(rows):
                batch = rows[done : done + self.rows_at_once]
                try:  # any other shape than the full batch's would be compiled anew
                    result = self.evaluate(self.render(batch), len(batch) == self.rows_at_once)
                except Exception as error:
                    if len(batch) > 1 and not is_out_of_memory(error):
                        error.add_note(_SMALLER.format(len(batch)))
                    if len(batch) == 1 or not is_out_of_memory(error):
                        raise
                    self.ledger.most_rows = len(batch) // 2
                    continue
                if scores is None:
                    # One block for all: small tensors kept between large ones fragment the heap.
                    scores = result.new_empty(len(rows), result.shape[1])
                scores = scores.to(torch.promote_types(scores.dtype, result.dtype))
                scores[done : done + len(batch)] = result
                done += len(batch)
                bar.update(len(batch))
        return scores.cpu()

    def evaluate(self, inputs: Any, compiled: bool = False) -> Tensor:
        """Return the (N, T) scores of one batch of inputs, where the model leaves them."""
        count, size = len(inputs), self.forward.fixed_batch
        if size and count != size:
            padded = torch.cat([inputs, inputs[:1].expand(-count % size, *inputs.shape[1:])])
            return torch.cat([self.evaluate(part) for part in padded.split(size)])[:count]
        scores = self.read(self.forward(inputs, compiled), count)
        self.ledger.calls += count * (CALLS_PER_PASS if scores.requires_grad else 1)
        if compiled and self.forward.compiled:
            self.ledger.compiled = not self.forward.compiled.failure
        return scores


def masking(shown: Tensor, hidden: Tensor, index: Tensor, forward: Forward) -> Render:
    """Return a function from (B, S) bool masks to (B, C, …) inputs for one way to run.

    Args:
        shown: (C, …) the image.
        hidden: (C, …) its fill, which equals it outside the segments.
        index: (…) each pixel's segment, or −1.
        forward: Gives the device, the dtype and the layout.
    """
    axis, device = -1 if forward.channels_last else 0, forward.device
    shown, hidden = (
        send(x, device, forward.dtype or shown.dtype).movedim(0, axis).contiguous()
        for x in (shown, hidden)
    )
    index, dtype = send(index, device).clamp_min(0).unsqueeze(axis), shown.dtype
    # Choosing by bits is as exact as torch.where, which a CPU does not vectorise.
    bits = getattr(torch, f"int{8 * dtype.itemsize}")
    base, change = hidden.view(bits), shown.view(bits) ^ hidden.view(bits)

    def render(masks: Tensor) -> Tensor:
        keep = masks.to(bits).neg().gather(1, index.reshape(1, -1).expand(len(masks), -1))
        batch = (keep.view(-1, *index.shape) & change).bitwise_xor_(base).view(dtype)
        return batch.movedim(-1, 1) if forward.channels_last else batch

    return render
