"""Keeping torch's work in the thread that asks for it."""

import functools
from contextlib import AbstractContextManager

from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)  # finding the libraries takes milliseconds


def one_thread() -> AbstractContextManager[object]:
    """Limit this thread's torch operations to one core: for good, or for a `with` block.

    OpenMP's limit belongs to the calling thread, whereas `torch.set_num_threads` reaches others.
    """
    import torch

    torch.get_num_threads()  # torch sets a new thread's limit at first use, over any earlier one
    return _controller().select(user_api="openmp").limit(limits=1)
