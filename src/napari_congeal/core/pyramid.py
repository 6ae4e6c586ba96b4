"""The images at each resolution, and mapping a function over them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from .filters import halve, in_plane
from .grid import Grid
from .parallel import WORTH_SHARING, Steps, client_for, hold, run
from .stack import ALL, LARGE_BLOCK, Block, Rows, Stack

_HELD_BYTES = 2**27


def plan(shape: tuple[int, ...], spacing: np.ndarray) -> list[Grid]:
    """Where the pixels of each level lie, finest first. Each level halves the most finely sampled axes."""
    levels = [Grid(shape)]
    while math.prod(levels[-1].shape) >= 24**2:
        sizes, steps = np.array(levels[-1].shape), np.array(levels[-1].step) * spacing
        if not (long := sizes >= 20).any():
            break
        levels.append(levels[-1].binned(tuple((1 + (long & (steps < 1.5 * steps[long].min()))).tolist())))
    return levels


def reduce(pixels: np.ndarray, levels: Sequence[Grid]) -> list[np.ndarray]:
    """A block at the first of `levels`, and at each of the others."""
    reduced = [pixels]
    for fine, coarse in pairwise(levels):
        reduced.append(halve(reduced[-1], tuple(map(operator.gt, coarse.step, fine.step))))
    return reduced


@dataclass(frozen=True, eq=False)
class Reader:
    """Reads a block without what the camera, or an earlier program, has added."""

    pattern: np.ndarray | None = None  # (C, Z, Y, X): to subtract; NaN for a pixel to ignore
    padding: np.ndarray | None = None  # (C,): the value that borders were filled with
    # Each takes the pixels and which images they are, and returns them without some other fault.
    cleaners: tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], ...] = ()

    def __call__(self, block: Block, rows: Rows = ALL) -> np.ndarray:
        pixels = block.read(rows)
        if self.padding is not None:  # with the pixels beside it, which were interpolated with it
            filled = (pixels == self.padding[:, None, None, None]).all(1, keepdims=True)
            pixels = np.where(in_plane(filled, np.ones(5), np.ones(5)) > 2, np.float32(np.nan), pixels)
        pixels = pixels if self.pattern is None else pixels - self.pattern
        for clean in self.cleaners:
            pixels = clean(pixels, block.index[rows])
        return pixels


def _room(blocks: list[Block], levels: list[Grid]) -> tuple[list[np.ndarray], list[int]]:
    """An array for the blocks' images at each level, and the row at which each block starts."""
    *starts, count = accumulate((len(block.index) for block in blocks), initial=0)
    return [
        np.empty((count, blocks[0].layout.inner[1], *level.shape), np.float32) for level in levels
    ], starts


def _reduce_into(
    arrays: list[np.ndarray], read: Reader, levels: list[Grid], block: Block, start: int
) -> None:
    for array, pixels in zip(arrays[::-1], reduce(read(block), levels)[::-1], strict=False):
        array[start : start + len(pixels)] = pixels


def reduced(blocks: list[Block], read: Reader, levels: list[Grid], first: int = 0) -> list[np.ndarray]:
    """The images of several blocks, at each level from the `first`."""
    arrays, starts = _room(blocks, levels[first:])
    for block, start in zip(blocks, starts, strict=True):
        _reduce_into(arrays, read, levels, block, start)
    return arrays


def _on_held(
    held: list[np.ndarray], rows: Rows, *args: Any, fn: Callable[..., Any], place: int, **more: Any
) -> Any:
    return fn(held[place][rows], *args, **more)


def _on_read(
    block: Block,
    rows: Rows,
    *args: Any,
    fn: Callable[..., Any],
    read: Reader,
    levels: list[Grid],
    **more: Any,
) -> Any:
    return fn(reduce(read(block, rows), levels)[-1], *args, **more)


@dataclass(frozen=True, eq=False)
class Pyramid:
    """Some of a stack's images. The coarse levels are held, in batches; the fine ones are read anew."""

    stack: Stack
    blocks: list[Block]
    levels: list[Grid]
    read: Reader
    first_held: int
    batches: list[list[Block]]
    held: list[Any]

    @classmethod
    def build(cls, stack: Stack, blocks: list[Block], levels: list[Grid], read: Reader) -> Steps["Pyramid"]:
        values = sum(len(block.index) for block in blocks) * stack.channels
        room = min(_HELD_BYTES, max(stack.nbytes // 2, 2**21))
        first = max(1, sum(4 * values * math.prod(level.shape) > room for level in levels))
        if not client_for(stack):  # all in one batch, which each level can cut up as suits it
            arrays, starts = _room(blocks, levels[first:])
            yield from run(stack, partial(_reduce_into, arrays, read, levels), blocks, starts)
            return cls(stack, blocks, levels, read, first, [blocks], [arrays])
        number = min(len(blocks), 2 * math.ceil(values * math.prod(stack.shape) / (16 * LARGE_BLOCK)))
        batches = [blocks[a:b] for a, b in pairwise(np.arange(number + 1) * len(blocks) // number)]
        held = yield from hold(stack, partial(reduced, read=read, levels=levels, first=first), batches)
        return cls(stack, blocks, levels, read, first, batches, held)

    @cached_property
    def index(self) -> np.ndarray:
        """Which of the stack's images these are."""
        return np.concatenate([block.index for block in self.blocks])

    def images(self, level: int, rows: np.ndarray | None = None) -> Steps[np.ndarray]:
        """All of them, or the ascending `rows`."""
        where = None if rows is None else np.isin(range(len(self.index)), rows)
        return np.concatenate((yield from self.map(level, np.asarray, where=where)))

    def map(
        self,
        level: int,
        fn: Callable[..., Any],
        *columns: Any,
        where: np.ndarray | None = None,
        total: Any = None,
        overhead: int = 1000,
    ) -> Steps[list[Any]]:
        """`fn(pixels, *rows)` for each part of the images, where `rows` is that part of each column.

        With `where`, only the images that it marks are taken. `overhead` is what an image costs besides its
        pixels, counted in pixels.
        """
        calls: list[tuple[Any, ...]] = []
        held, first = level >= self.first_held, 0
        if held:
            call, sources = (
                partial(_on_held, fn=fn, place=level - self.first_held),
                zip(self.held, self.batches, strict=True),
            )
        else:
            call = partial(_on_read, fn=fn, read=self.read, levels=self.levels[: level + 1])
            sources = zip(self.blocks, ([block] for block in self.blocks), strict=True)
        cost = self.stack.channels * math.prod(self.levels[level].shape) + overhead
        for source, blocks in sources:
            count = sum(len(block.index) for block in blocks)
            chosen = np.arange(count) if where is None else np.flatnonzero(where[first : first + count])
            work = len(chosen) * cost
            pieces = min(
                len(chosen), 2 * math.ceil(work / LARGE_BLOCK / 2) if held and work > WORTH_SHARING else 1
            )
            for n in range(pieces):
                start, stop = n * len(chosen) // pieces, (n + 1) * len(chosen) // pieces
                rows = slice(start, stop) if len(chosen) == count else chosen[start:stop]
                calls.append((source, rows, *(column[first + chosen[start:stop]] for column in columns)))
            first += count
        if held and len(calls) == 1 and work <= WORTH_SHARING and not client_for(self.stack):
            result = call(*calls[0], **{} if total is None else {"total": total})
            yield 1
            return [result]
        return (yield from run(self.stack, call, *zip(*calls, strict=True), total=total))
