"""What was lately read from lazy arrays, within one budget for the whole process."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Key(NamedTuple):
    """What a slab of pixels is kept under."""

    array: str
    cycle: Hashable  # the same for the slabs that a pass reads in turn
    place: Hashable
    share: float  # of the cache


@dataclass
class _Entry:
    loading: threading.Lock = field(default_factory=threading.Lock)
    pixels: np.ndarray | None = None


class Cache:
    """Loads a slab once for all the threads that want it, and keeps what the next pass will want first.

    Passes go round and round, so the slab used longest ago is the next one needed: dropping that, as is
    usual, would leave nothing to find in a cycle larger than the cache. Slabs of other cycles go first,
    and then the newest, but for the `in_use` latest, which other threads may not have finished with.
    """

    def __init__(self, in_use: int) -> None:
        self.in_use = in_use
        self._entries: dict[Key, _Entry] = {}  # by last use
        self._lock = threading.RLock()  # the garbage collector may call `forget` at any time

    def get(self, key: Key, load: Callable[[], np.ndarray], wait: bool = True) -> np.ndarray | None:
        """The pixels, or None if another thread is loading them and we are not to `wait`."""
        with self._lock:
            known = self._entries.pop(key, None)
            entry = self._entries[key] = known or _Entry()
            if not known:
                self._make_room(key)
        if entry.pixels is None and entry.loading.acquire(wait):
            try:
                if entry.pixels is None:
                    entry.pixels = load()
            finally:
                entry.loading.release()
        return entry.pixels

    def drop(self, key: Key) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def forget(self, array: str) -> None:
        with self._lock:
            for key in list(self._entries):
                if key.array == array:
                    self._entries.pop(key, None)

    def _make_room(self, new: Key) -> None:
        keys = list(self._entries)
        excess = sum(key.share for key in keys) - 1
        latest = min(self.in_use, max(3, len(keys) // 2))  # many threads must not leave it all in use
        idle, busy = keys[:-latest], keys[-latest:]
        others = [key for key in idle if key[:2] != new[:2]]
        own = [key for key in idle if key[:2] == new[:2]]
        for key in others + own[::-1] + busy:
            if excess < 1e-9:
                break
            self._entries.pop(key, None)
            excess -= key.share
