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
from .stack import LARGE_BLOCK, SMALL_BLOCK, Block, Stack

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

    def __call__(self, block: Block) -> np.ndarray:
        pixels = block.read()
        if self.padding is not None:  # with the pixels beside it, which were interpolated with it
            filled = (pixels == self.padding[:, None, None, None]).all(1, keepdims=True)
            pixels = np.where(in_plane(filled, np.ones(5), np.ones(5)) > 2, np.float32(np.nan), pixels)
        return pixels if self.pattern is None else pixels - self.pattern


def reduced(blocks: list[Block], read: Reader, levels: list[Grid], first: int = 0) -> list[np.ndarray]:
    """The images of several blocks, at each level from the `first`."""
    parts = [reduce(read(block), levels)[first:] for block in blocks]
    return [np.concatenate(level) for level in zip(*parts, strict=True)]


def _on_held(
    held: list[np.ndarray], part: slice, *args: Any, fn: Callable[..., Any], place: int, **more: Any
) -> Any:
    return fn(held[place][part], *args, **more)


def _on_read(
    block: Block, *args: Any, fn: Callable[..., Any], read: Reader, levels: list[Grid], **more: Any
) -> Any:
    return fn(reduce(read(block), levels)[-1], *args, **more)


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
        # Small levels go many images to a call, so that the time is spent in kernels.
        number = min(len(blocks), 2 * math.ceil(values * math.prod(stack.shape) / (16 * LARGE_BLOCK)))
        batches = [blocks[a:b] for a, b in pairwise(np.arange(number + 1) * len(blocks) // number)]
        held = yield from hold(stack, partial(reduced, read=read, levels=levels, first=first), batches)
        return cls(stack, blocks, levels, read, first, batches, held)

    @cached_property
    def index(self) -> np.ndarray:
        """Which of the stack's images these are."""
        return np.concatenate([block.index for block in self.blocks])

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

        Parts that have none of the images `where` marks are passed over. `overhead` is what an image costs
        besides its pixels, counted in pixels.
        """
        tasks: list[tuple[Any, ...]]
        size = self.stack.channels * math.prod(self.levels[level].shape)
        if (
            level >= self.first_held
            and len(self.index) * (size + overhead) < WORTH_SHARING
            and not client_for(self.stack)
        ):
            images = np.concatenate([held[level - self.first_held] for held in self.held])
            result = fn(images, *columns, **{} if total is None else {"total": total})
            yield 1
            return [result]
        if level >= self.first_held:
            call, tasks, sizes = partial(_on_held, fn=fn, place=level - self.first_held), [], []
            most = max(1, SMALL_BLOCK // size)
            for held, batch in zip(self.held, self.batches, strict=True):
                count = sum(len(block.index) for block in batch)
                pieces = math.ceil(count / most)
                edges = [n * count // pieces for n in range(pieces + 1)]
                tasks += [(held, slice(a, b)) for a, b in pairwise(edges)]
                sizes += [b - a for a, b in pairwise(edges)]
        else:
            call = partial(_on_read, fn=fn, read=self.read, levels=self.levels[: level + 1])
            tasks, sizes = [(block,) for block in self.blocks], [len(block.index) for block in self.blocks]
        parts = [slice(a, b) for a, b in pairwise(accumulate(sizes, initial=0))]
        calls = [
            (*task, *(column[part] for column in columns))
            for task, part in zip(tasks, parts, strict=True)
            if where is None or where[part].any()
        ]
        return (yield from run(self.stack, call, *zip(*calls, strict=True), total=total))
