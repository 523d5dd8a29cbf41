"""Threads for blocks of rows, with results in a fixed order so that they repeat."""

import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, Generic, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

_blas_lock = threading.Lock()
_local = threading.local()  # `working` is true in a thread that is running one of many tasks


def thread_count() -> int:
    """Return LSQFORMULA_THREADS, or else the number of cores that this process may use."""
    if chosen := os.environ.get("LSQFORMULA_THREADS"):
        return max(1, int(chosen))
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Hold BLAS to one thread, unless a caller or another thread does so already.

    The setting is process-wide, and only the thread that changed it can restore it.
    """
    if not _blas_lock.acquire(blocking=False):
        yield
        return
    try:
        with _controller().limit(limits=1, user_api="blas"):
            yield
    finally:
        _blas_lock.release()


@contextmanager
def _keeping_warning_filters() -> Iterator[None]:
    """Restore the warning filters after threads have run.

    pandas swaps the filters inside some calls, and threads that overlap can leave its copy behind.
    """
    filters: Any = warnings.filters
    before = list(filters)
    try:
        yield
    finally:
        if warnings.filters is not filters:
            warnings.filters, filters[:] = filters, before


def as_worker(task: Callable[[T], R], item: T) -> R:
    """Run a task that is already one of many, so it starts no threads of its own."""
    before = getattr(_local, "working", False)
    _local.working = True
    try:
        return task(item)
    finally:
        _local.working = before


def map_reduce(
    task: Callable[[T], R], items: Iterable[T], merge: Callable[[R, R], R], *, serial: bool = False
) -> R:
    """Run `task` on each of one or more items in threads, and merge the results left to right.

    The order is fixed, so floating-point sums repeat exactly with any number of threads. Items are
    drawn only as threads come free, so an iterator of partitions is never all in memory.
    """
    if isinstance(items, list) and len(items) == 1:
        return task(items[0])
    threads = 1 if serial or getattr(_local, "working", False) else thread_count()
    total: list[R] = []  # empty until the first result

    def add(result: R) -> None:
        total.append(merge(total.pop(), result) if total else result)

    if threads == 1:
        for item in items:
            add(task(item))
        return total[0]
    with single_threaded_blas(), _keeping_warning_filters():
        pool = ThreadPoolExecutor(threads, "lsqformula")
        try:
            pending: deque[Future[R]] = deque()
            for item in items:
                pending.append(pool.submit(as_worker, task, item))
                if len(pending) > threads + 1:
                    add(pending.popleft().result())
            while pending:
                add(pending.popleft().result())
        finally:
            pool.shutdown(cancel_futures=True)
    return total[0]


def extend(first: list[T], second: list[T]) -> list[T]:
    """Concatenate two lists. As a `merge`, this collects results in order."""
    return first + second


def each(task: Callable[[T], R], items: Sequence[T], *, serial: bool = False) -> list[R]:
    """Return `task(item)` for every item, in order, computed in threads."""
    return map_reduce(lambda item: [task(item)], items, extend, serial=serial) if items else []


def slices(stop: int, size: int, start: int = 0) -> list[slice]:
    """Cut a range into equal consecutive slices of at most `size`; an empty range gives one."""
    if stop - start <= size:
        return [slice(start, stop)]
    count = (stop - start + size - 1) // size
    if count % 2 and size > 1:
        count += 1  # so that pairs of threads finish together
    edges = [start + (stop - start) * i // count for i in range(count + 1)]
    return [slice(edges[i], edges[i + 1]) for i in range(count)]


class cached_property(Generic[T]):
    """`functools.cached_property` without the lock that Python 3.11 shares among all instances.

    That lock would make fits in different threads wait on each other's passes.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self._name = compute.__name__
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._name] = self._compute(instance)
        return value
