"""Map and reduce over blocks. Each generator yields the fraction done, and stops its work when closed."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import numba
from threadpoolctl import ThreadpoolController

if TYPE_CHECKING:
    from .stack import Stack

T = TypeVar("T")
Steps = Generator[float, None, T]
THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
PATIENCE = 0.1  # seconds between chances to cancel


def drain(steps: Generator[Any, None, T]) -> T:
    """Run a generator to its end, and return its value."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def run(
    stack: "Stack", fn: Callable[..., T], items: Sequence[Any], *more: Iterable[Any], total: Any = None
) -> Steps[list[T]]:
    """``list(map(fn, items, *more))`` on all cores. With `total`, each call also gets it, to add to."""
    results: list[T] = []
    call = fn if total is None else partial(fn, total=total)
    yield from _on_threads(call, list(zip(items, *more, strict=True)), results.append)
    return results


def hold(
    stack: "Stack", fn: Callable[..., Any], items: Sequence[Any], *more: Iterable[Any]
) -> Steps[list[Any]]:
    """As `run`, but the results stay where they were made. Pass them as the items of a later call."""
    return (yield from run(stack, fn, items, *more))


def add_up(stack: "Stack", fn: Callable[..., Any], items: Sequence[Any], *more: Iterable[Any]) -> Steps[Any]:
    """The sum of the arrays that `fn` returns, added in the order of the items."""
    summed = None

    def add(term: Any) -> None:
        nonlocal summed
        if summed is None:
            summed = term.copy()
        else:
            summed += term

    yield from _on_threads(fn, list(zip(items, *more, strict=True)), add)
    return summed


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    # Keyed by process, since a forked child inherits the pool but none of its threads.
    return ThreadPoolExecutor(THREADS, thread_name_prefix="congeal")


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _on_threads(fn: Callable[..., T], calls: list[tuple[Any, ...]], take: Callable[[T], None]) -> Steps[None]:
    """Hand each result to `take`, in order, with few calls ahead of it, so that memory stays bounded."""
    futures = (_pool(os.getpid()).submit(fn, *arguments) for arguments in calls)
    pending: deque[Future[T]] = deque()
    with _blas().limit(limits=1):
        try:
            for done in range(len(calls)):
                pending.extend(islice(futures, 2 * THREADS - len(pending)))
                while not (pending[0].done() or wait([pending[0]], PATIENCE).done):
                    yield done / len(calls)
                take(pending.popleft().result())
                yield (done + 1) / len(calls)
        finally:
            for future in pending:
                future.cancel()
