"""Map and reduce over blocks. Each generator yields the fraction done, and stops its work when closed."""

import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import cache, cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import numba
import numpy as np
from threadpoolctl import ThreadpoolController

from .cluster import PATIENCE, Cluster, Sum

if TYPE_CHECKING:
    from .stack import Stack

T = TypeVar("T")
U = TypeVar("U")
Steps = Generator[float, None, T]
THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
# Values. On fewer, threads lose more by passing the interpreter's lock to and fro than they gain.
WORTH_SHARING = 2**18
_PREFIX = "congeal-pool"


def drain(steps: Generator[Any, None, T]) -> T:
    """Run a generator to its end, and return its value."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def relay(steps: Generator[Any, None, T], convert: Callable[[Any], U]) -> Generator[U, None, T]:
    """As `yield from steps`, with `convert` applied to what it yields."""
    with closing(steps):
        while True:
            try:
                step = next(steps)
            except StopIteration as stop:
                return stop.value
            yield convert(step)


def part(begin: float, end: float, steps: Steps[T]) -> Steps[T]:
    """Report `steps` as the stretch from `begin` to `end` of a larger job."""
    return relay(steps, lambda fraction: begin + fraction * (end - begin))


def client_for(stack: "Stack | None") -> Any:
    """The active dask.distributed client, if the stack is lazy. Pixels in memory are best worked on here."""
    if stack is not None and stack.lazy and "distributed" in sys.modules:
        with suppress(ValueError):
            return sys.modules["distributed"].default_client()
    return None


def run(
    stack: "Stack | None", fn: Callable[..., T], items: Sequence[Any], *more: Iterable[Any], total: Any = None
) -> Steps[list[T]]:
    """``list(map(fn, items, *more))`` on all cores. With `total`, each call also gets it, to add to."""
    calls = list(zip(items, *more, strict=True))
    if client := client_for(stack):
        return (yield from Cluster(client, fn, calls).run(total))
    results: list[T] = []
    yield from _on_threads(fn if total is None else partial(fn, total=total), calls, results.append, 8)
    return results


def each(fn: Callable[[Any], T], items: Sequence[Any], values: float = math.inf) -> list[T]:
    """A short map on this machine's cores, if it has enough `values` to work through in all.

    The pool's own threads do it alone: waiting could never end.
    """
    alone = values < WORTH_SHARING or threading.current_thread().name.startswith(_PREFIX)
    return list(map(fn, items) if alone or len(items) < 2 else _pool(os.getpid()).map(fn, items))


def hold(
    stack: "Stack", fn: Callable[..., Any], items: Sequence[Any], *more: Iterable[Any]
) -> Steps[list[Any]]:
    """As `run`, but the results stay where they were made. Pass them as the items of a later call."""
    if client := client_for(stack):
        return (yield from Cluster(client, fn, list(zip(items, *more, strict=True))).hold())
    return (yield from run(stack, fn, items, *more))


def add_up(
    stack: "Stack | None", fn: Callable[..., Any], items: Sequence[Any], *more: Iterable[Any]
) -> Steps[Any]:
    """The sum of the arrays that `fn` returns, added in the order of the items."""
    calls = list(zip(items, *more, strict=True))
    if client := client_for(stack):
        return (yield from Cluster(client, fn, calls).add_up())
    summed = Sum()
    yield from _on_threads(fn, calls, summed.add, 2)
    return summed.value


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    # glibc hands freed memory back to the system, to be faulted in again for the next block, until it has
    # seen so large an allocation freed: see mallopt(3) on the dynamic mmap threshold. It is never touched.
    np.empty(2**25 - 2**16, np.uint8)
    # Keyed by process, since a forked child inherits the pool but none of its threads.
    return ThreadPoolExecutor(THREADS, thread_name_prefix=_PREFIX)


class _SerialBlas:
    """Holds BLAS to one thread from the first job's start to the last one's end."""

    def __init__(self) -> None:
        self.lock, self.jobs = threading.RLock(), 0

    @cached_property
    def libraries(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self.lock:
            if not self.jobs:
                self.limit = self.libraries.limit(limits=1)
                self._let_go()
            self.jobs += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.jobs -= 1
            if not self.jobs:
                self.limit.restore_original_limits()
                self._let_go()

    def _let_go(self) -> None:
        """From 3.8, threadpoolctl obeys only the thread that last set a limit, until that leaves a `with`."""
        with self.libraries.limit():
            pass


SERIAL_BLAS = _SerialBlas()


def _on_threads(
    fn: Callable[..., T], calls: list[tuple[Any, ...]], take: Callable[[T], None], ahead: int
) -> Steps[None]:
    """Hand each result to `take`, in order, with at most `ahead` calls a thread waiting or done."""
    futures, done = (_pool(os.getpid()).submit(fn, *arguments) for arguments in calls), 0
    pending: deque[Future[T]] = deque()
    with SERIAL_BLAS:
        try:
            while done < len(calls):
                pending.extend(islice(futures, ahead * THREADS - len(pending)))
                # Waking takes a core from the pool, so it is not done for each result.
                wait(list(islice(pending, (ahead - 1) * THREADS)), PATIENCE)
                while pending and pending[0].done():
                    take(pending.popleft().result())
                    done += 1
                yield done / len(calls)
        finally:
            for future in pending:
                future.cancel()
