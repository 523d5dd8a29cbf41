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

_lock = threading.Lock()
_holders = 0
_limiter: Any = None
_local = threading.local()


def thread_count() -> int:
    """The cores this process may use, or LSQFORMULA_THREADS."""
    if chosen := os.environ.get("LSQFORMULA_THREADS"):
        return max(1, int(chosen))
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _controller() -> Any:
    return ThreadpoolController()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Hold BLAS to one thread. The setting is process-wide, so the last holder restores it."""
    global _holders, _limiter
    with _lock:
        if not _holders:
            _limiter = _controller().limit(limits=1, user_api="blas")
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limiter.restore_original_limits()


@contextmanager
def _keeping_warning_filters() -> Iterator[None]:
    """pandas swaps the filters inside some calls, and threads that overlap leave a copy behind."""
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


def fold(
    task: Callable[[T], R], items: Iterable[T], merge: Callable[[R, R], R], *, serial: bool = False
) -> R:
    """Merge `task(item)` over one or more items, left to right, with few results in flight."""
    if isinstance(items, list) and len(items) == 1:
        return task(items[0])
    threads = 1 if serial or getattr(_local, "working", False) else thread_count()
    total: list[R] = []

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
    """The merge that collects lists in order."""
    return first + second


def each(task: Callable[[T], R], items: Sequence[T], *, serial: bool = False) -> list[R]:
    """`task(item)` for every item, in order."""
    return fold(lambda item: [task(item)], items, extend, serial=serial) if items else []


def slices(stop: int, size: int, start: int = 0) -> list[slice]:
    """Cut a range into equal consecutive slices of at most `size`; an empty range gives one."""
    if stop - start <= size:
        return [slice(start, stop)]
    count = -((start - stop) // size)
    count += count % 2 * (size > 1)  # so that pairs of threads finish together
    edges = [start + (stop - start) * i // count for i in range(count + 1)]
    return [slice(edges[i], edges[i + 1]) for i in range(count)]


class cached_property(Generic[T]):
    """`functools.cached_property` without the lock that Python 3.11 shares among all instances.

    That lock would make fits in different threads wait on each other's passes.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._name] = self._compute(instance)
        return value
