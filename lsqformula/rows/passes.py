"""Several computations sharing their passes over a lazy source.

Refitting five folds takes five times the arithmetic, but need not read the data five times. Each
computation runs until it asks for a pass. When all are waiting, one pass serves them all. Threads
only hold each computation's place: one runs at a time, so results repeat.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from lsqformula.data.sources.base import LazySource
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import LsqError

T = TypeVar("T")


class _Pass(NamedTuple):
    source: LazySource
    task: Callable[[Frame], Any]
    merge: Callable[[Any, Any], Any]


class _Finished(NamedTuple):
    result: Any


class _Computation(threading.Thread):
    """Sends out each pass that it needs and waits for the result. At last it sends its own."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        super().__init__(name="lsqformula", daemon=True)
        self.compute = compute
        self.sent: SimpleQueue[_Pass | _Finished | BaseException] = SimpleQueue()
        self.received: SimpleQueue[Any] = SimpleQueue()

    def run(self) -> None:
        try:
            self.sent.put(_Finished(self.compute()))
        except BaseException as error:
            self.sent.put(error)

    def resume(self, result: Any) -> _Pass | _Finished:
        """Run until the next pass is needed."""
        if self.ident is None:
            self.start()
        else:
            self.received.put(result)
        if isinstance(sent := self.sent.get(), BaseException):
            raise sent
        return sent


def reduce(source: LazySource, task: Callable[[Frame], T], merge: Callable[[T, T], T]) -> T:
    """`source.reduce`, sharing the pass if this is one of several computations."""
    thread = threading.current_thread()
    if not isinstance(thread, _Computation):
        return source.reduce(task, merge)
    thread.sent.put(_Pass(source, task, merge))
    if isinstance(result := thread.received.get(), BaseException):
        raise result
    return result


def together(computations: Sequence[Callable[[], T]], lazy: bool = True) -> list[T]:
    """The result of each computation, from as many passes as the longest one needs.

    Rows that are not `lazy` have no passes to share, so the computations then run in turn.
    """
    if not lazy or len(computations) < 2:
        return [compute() for compute in computations]
    threads = [_Computation(compute) for compute in computations]
    try:
        states = [thread.resume(None) for thread in threads]
        while asked := {i: state for i, state in enumerate(states) if isinstance(state, _Pass)}:
            source = next(iter(asked.values())).source
            served = {i: one for i, one in asked.items() if one.source is source}
            tasks, merges = zip(*(one[1:] for one in served.values()))
            results = reduce(source, partial(_run_all, tasks), partial(_merge_all, merges))
            for i, result in zip(served, results):
                states[i] = threads[i].resume(result)
        return [state.result for state in states if isinstance(state, _Finished)]
    finally:
        for thread in threads:
            thread.received.put(SystemExit())  # ends any that an error left waiting
            if thread.ident is not None:
                thread.join()


def _run_all(tasks: Sequence[Callable[[Frame], Any]], frame: Frame) -> list[Any]:
    """Each task's result. An error travels as a result, so that only its own task gets it."""
    results: list[Any] = []
    for task in tasks:
        try:
            results.append(task(frame))
        except LsqError as error:
            results.append(error)
    return results


def _merge_all(
    merges: Sequence[Callable[[Any, Any], Any]], a: list[Any], b: list[Any]
) -> list[Any]:
    return [
        x if isinstance(x, LsqError) else y if isinstance(y, LsqError) else merge(x, y)
        for merge, x, y in zip(merges, a, b)
    ]
