"""Several computations sharing their passes over a lazy source.

Refitting five folds takes five times the arithmetic, but need not read the data five times. Each
computation runs until it asks for a pass. When all are waiting, one pass serves them all. Threads
only hold each computation's place: one runs at a time, so results repeat.

A lazy source, such as a folder of files, is read again for each pass. A pass runs a task on each
partition, the rows that are read at once, and joins the results with a merge.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from lsqformula.data.sources.frames import Frame, Source
from lsqformula.errors import LsqError

T = TypeVar("T")


class _Pass(NamedTuple):
    """A computation's request for `source.reduce(task, merge)`."""

    source: Source
    task: Callable[[Frame], Any]
    merge: Callable[[Any, Any], Any]


class _Finished(NamedTuple):
    result: Any


class _Computation(threading.Thread):
    """A function that runs as a coroutine, pausing whenever it needs a pass.

    It puts each request in `sent`, and waits for the answer in `received`. The last thing that it
    sends is its own result or error.
    """

    def __init__(self, compute: Callable[[], Any]) -> None:
        super().__init__(name="lsqformula", daemon=True)
        self.compute = compute
        self.sent: SimpleQueue[_Pass | _Finished | BaseException] = SimpleQueue()
        self.received: SimpleQueue[Any] = SimpleQueue()

    def run(self) -> None:
        """Run the function in this thread, and send back its result or its error."""
        try:
            self.sent.put(_Finished(self.compute()))
        except BaseException as error:
            self.sent.put(error)

    def resume(self, result: Any) -> _Pass | _Finished:
        """Hand over the result of the last pass, and run until the next request or the end."""
        if self.ident is None:
            self.start()
        else:
            self.received.put(result)
        sent = self.sent.get()
        if isinstance(sent, BaseException):
            raise sent
        return sent


def reduce(source: Source, task: Callable[[Frame], T], merge: Callable[[T, T], T]) -> T:
    """Call `source.reduce`, sharing the pass if the caller is one of several computations."""
    thread = threading.current_thread()
    if not isinstance(thread, _Computation):
        return source.reduce(task, merge)
    thread.sent.put(_Pass(source, task, merge))
    result = thread.received.get()
    if isinstance(result, BaseException):
        raise result
    return result


def run_sharing_passes(computations: Sequence[Callable[[], T]], lazy: bool = True) -> list[T]:
    """Return the result of each computation, from only as many passes as the longest needs.

    Rows that are not `lazy` have no passes to share, so the computations then run in turn.
    """
    if not lazy or len(computations) < 2:
        return [compute() for compute in computations]
    threads = [_Computation(compute) for compute in computations]
    try:
        states = [thread.resume(None) for thread in threads]
        while waiting := {i: state for i, state in enumerate(states) if isinstance(state, _Pass)}:
            # One pass serves all those that wait for the same source as the first.
            source = next(iter(waiting.values())).source
            served = {i: asked for i, asked in waiting.items() if asked.source is source}
            tasks = [asked.task for asked in served.values()]
            merges = [asked.merge for asked in served.values()]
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
    """Run each task on a partition. An error becomes a result, so that only its task fails."""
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
    """Merge two results for each task, keeping a task's first error in place of its result."""
    return [
        x if isinstance(x, LsqError) else y if isinstance(y, LsqError) else merge(x, y)
        for merge, x, y in zip(merges, a, b)
    ]
