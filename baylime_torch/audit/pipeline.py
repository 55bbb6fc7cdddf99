"""Keeping the model busy while other threads and processes do the rest."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

from ..base.threads import one_thread

T = TypeVar("T")
_MOST_WORKERS = 8


def default_workers(processes: int = 1) -> int:
    """Return how many helpers each of so many processes on this machine should have."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(_MOST_WORKERS, (cores or 1) // processes))


def overlap(
    items: Iterable[T],
    before: Callable[[T], Any],
    model: Callable[[T, Any], Any],
    after: Callable[[T, Any], Any] | None,
    workers: int,
) -> Generator[tuple[T, Future[Any]], None, None]:
    """Yield each item, in order, with the future that holds its result or its error.

    Each stage gets what the one before returned. `model` runs in the caller's thread, and only
    while the caller waits, since it changes the model's mode and torch's random state for a
    while. The other two run in `workers` threads each, a bounded number of items ahead and behind.
    However it ends, what the model has finished still goes through `after`.
    """
    depth, source = workers + 1, iter(items)
    ahead: deque[tuple[T, Future[Any]]] = deque()
    behind: deque[tuple[T, Future[Any]]] = deque()
    broken: Exception | None = None
    with helpers(workers) as early, ThreadPoolExecutor(workers, initializer=one_thread) as late:
        while True:
            try:
                for item in itertools.islice(source, depth + 1 - len(ahead)):
                    ahead.append((item, early.submit(before, item)))
            except Exception as error:  # the items that came before it are still good
                broken, source = error, iter(())
            if not ahead:
                break
            item, ready = ahead.popleft()
            future: Future[Any] = Future()
            try:
                result = model(item, ready.result())
                if after is None:
                    future.set_result(result)
                else:
                    future = late.submit(after, item, result)
            except Exception as error:
                future.set_exception(error)
            behind.append((item, future))
            while behind and (behind[0][1].done() or len(behind) > depth):
                yield behind.popleft()
        yield from behind
    if broken:
        raise broken


@contextlib.contextmanager
def helpers(count: int, processes: bool = False) -> Iterator[Executor]:
    """Yield a pool that drops its queue on leaving. Processes take seconds to start."""
    pool: Executor = ThreadPoolExecutor(count, initializer=one_thread)
    if processes:  # a fork would inherit CUDA's and OpenMP's state without their threads
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leave Ctrl-C and the cores to the parent, and end with it even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["OMP_NUM_THREADS"] = "1"  # torch is not imported yet

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
