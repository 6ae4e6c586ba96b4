"""The same map and reduce on a dask.distributed client, which does the scheduling and the recovery."""

import copy
import math
import pickle
import time
import warnings
import zlib
from collections.abc import Callable, Generator, Iterable
from operator import getitem
from typing import Any

PATIENCE = 0.1  # seconds between chances to cancel
FEWEST_TASKS, LONGEST_TASK, FAN_IN = 16, 64, 4


class Sum:
    """A running sum that never writes to its terms."""

    value: Any = None

    def add(self, term: Any) -> None:
        if self.value is None:
            self.value = copy.deepcopy(term)
        else:
            self.value += term


class Cluster:
    """The calls of one function, in batches of neighbours, which share their reads and their sums.

    The batches do not depend on the workers, so losing one cannot change how a sum is rounded.
    """

    def __init__(self, client: Any, fn: Callable[..., Any], calls: list[tuple[Any, ...]]) -> None:
        import cloudpickle

        self.client = client
        size = min(LONGEST_TASK, math.ceil(len(calls) / FEWEST_TASKS) or 1)
        self.batches = [calls[start : start + size] for start in range(0, len(calls), size)]
        with warnings.catch_warnings():
            # As a task it is sent once, and outlives any worker. Scattered data would die with its holder.
            warnings.filterwarnings("ignore", "Sending large graph")
            self.fn = self._submit(pickle.loads, cloudpickle.dumps(fn))

    def run(self, total: Any) -> Generator[float, None, list[Any]]:
        if total is None or not self.batches:
            tasks = [self._submit(_map, self.fn, batch) for batch in self.batches]
        else:
            import cloudpickle

            # An empty accumulator is large, and all zeros.
            empty = self._submit(_unpack, zlib.compress(cloudpickle.dumps(total.empty()), 1))
            tasks = [self._submit(_accumulate, self.fn, batch, empty) for batch in self.batches]
            merged = self._reduce([self._submit(getitem, task, 1, priority=1) for task in tasks])
            tasks = [self._submit(getitem, task, 0, priority=1) for task in tasks]
            yield from self._wait([*tasks, merged])
            total += merged.result()
        yield from self._wait(tasks)
        return [result for batch in self.client.gather(tasks) for result in batch]

    def hold(self) -> Generator[float, None, list[Any]]:
        held = []
        for batch in self.batches:
            task = self._submit(_map, self.fn, batch)
            held += self.client.map(getitem, [task] * len(batch), range(len(batch)), pure=False, priority=1)
        yield from self._wait(held)
        return held

    def add_up(self) -> Generator[float, None, Any]:
        tasks = [self._submit(_map_and_sum, self.fn, batch) for batch in self.batches]
        # Watching the terms themselves would keep them all in the workers' memory.
        receipts = self.client.map(_receipt, tasks, pure=False, priority=1)
        summed = self._reduce(tasks)
        del tasks
        yield from self._wait([*receipts, summed])
        return summed.result()

    def _submit(self, fn: Callable[..., Any], *arguments: Any, priority: int = 0) -> Any:
        return self.client.submit(fn, *arguments, pure=False, priority=priority)

    def _reduce(self, terms: list[Any]) -> Any:
        while len(terms) > 1:
            terms = [
                self._submit(_sum, terms[i : i + FAN_IN], priority=1) for i in range(0, len(terms), FAN_IN)
            ]
        return terms[0]

    def _wait(self, futures: list[Any]) -> Generator[float, None, None]:
        pending, pause = futures, 0.002
        try:
            while pending := [future for future in pending if future.status != "finished"]:
                for future in pending:
                    if future.status in ("error", "cancelled"):
                        future.result()  # raises
                yield 1 - len(pending) / len(futures)
                time.sleep(pause := min(1.2 * pause, PATIENCE))
        finally:
            if pending:
                self.client.cancel(futures)
        yield 1.0


def _map(fn: Callable[..., Any], batch: list[tuple[Any, ...]]) -> list[Any]:
    return [fn(*arguments) for arguments in batch]


def _accumulate(fn: Callable[..., Any], batch: list[tuple[Any, ...]], like: Any) -> tuple[list[Any], Any]:
    total = like.empty()
    return [fn(*arguments, total=total) for arguments in batch], total


def _map_and_sum(fn: Callable[..., Any], batch: list[tuple[Any, ...]]) -> Any:
    return _sum(fn(*arguments) for arguments in batch)


def _sum(terms: Iterable[Any]) -> Any:
    summed = Sum()
    for term in terms:
        summed.add(term)
    return summed.value


def _unpack(packed: bytes) -> Any:
    return pickle.loads(zlib.decompress(packed))


def _receipt(_: Any) -> None:
    return None
