"""The templates that minimise D + λR once the warps are known, and the maps that describe them.

Distortion is measured on the aligned lattice, so each pixel is a problem of its own over the K aligned
values. One pass over the data summarises those; λ and σ then act on the summary alone.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np

from . import parallel
from .grid import Grid
from .lanes import LANES
from .parallel import Steps, drain, part, run
from .simd import aligned
from .solution import Solution
from .stack import Block, Stack
from .templates_descent import fit, look_up
from .templates_summary import Few, Summary, components_for, tiled

GROUP = 256  # images to a summary: a cluster's workers make one each, and they are merged in order
BATCH = 8  # images pulled for each visit to the summary, which is slow to fetch
LARGE = 2**20  # pixels whose summary outgrows the processor's caches by far
MOST_LEVELS = 16
PAPER_SIGMA = 0.03


@dataclass(frozen=True)
class _Survey:
    """The pass over the data."""

    solution: Solution
    grid: Grid
    pixels: int
    components: int
    levels: Sequence[np.ndarray] = ()

    def pull(self, block: Block) -> np.ndarray:
        """Tiled values in the aligned frame, rounded to each channel's levels if there are any."""
        values = self.solution.pull(block.read(), block.index, self.grid)
        for c, levels in enumerate(self.levels):
            nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, values[:, c])]
            values[:, c] = np.where(np.isnan(values[:, c]), np.nan, nearest)
        return tiled(values)

    def steps(self, blocks: list[Block], kept: dict[bytes, np.ndarray] | None = None) -> Steps[Summary]:
        """Summarise on this machine's threads: they share out the images to pull, then the pixels."""
        summary = Summary(self.components, self.pixels)
        size = max(math.ceil(BATCH / len(blocks[-1].index) / 2) * 2, 4, parallel.THREADS)
        for start in range(0, len(blocks), size):
            batch = blocks[start : start + size]
            begin, middle, end = ((start + len(batch) * share) / len(blocks) for share in (0, 0.5, 1))
            pulled = yield from part(begin, middle, run(None, self.pull, batch))
            weights = [self.solution.used[block.index].astype(np.float32) for block in batch]
            yield from part(middle, end, run(None, partial(summary.add, pulled, weights), summary.shares()))
            if kept is not None:
                kept.update(zip((block.index.tobytes() for block in batch), pulled, strict=True))
            del pulled
        return summary

    def in_turn(self, groups: list[list[Block]], kept: dict[bytes, np.ndarray] | None) -> Steps[Summary]:
        share = 1 / len(groups)
        summary: Summary = yield from part(0, share, self.steps(groups[0], kept))
        for number, group in enumerate(groups[1:], 1):
            summary += yield from part(number * share, (number + 1) * share, self.steps(group, kept))
        return summary

    def __call__(self, blocks: list[Block]) -> Summary:
        return drain(self.steps(blocks))


def _distinct(block: Block) -> list[np.ndarray]:
    """Each channel's values, or enough of them to show that there are too many to be levels."""
    return [np.unique(each[np.isfinite(each)])[: MOST_LEVELS + 1] for each in block.read().swapaxes(0, 1)]


class Templates:
    """The templates and maps of a solved stack at one λ, computed on first use, in scaled units.

    Args:
        stack: The images.
        solution: Their warps, gains and scaling.
        grid: Where in the aligned frame to compute.
        lam: λ.
        sigma: The width of the Parzen kernel. By default the noise, or more for data that has none.
        density: "parzen", or "histogram" for data with a few discrete values.
    """

    def __init__(
        self,
        stack: Stack,
        solution: Solution,
        grid: Grid,
        lam: float,
        sigma: float | None = None,
        density: str = "parzen",
    ) -> None:
        self.stack, self.solution, self.grid, self.lam, self.density = stack, solution, grid, lam, density
        self._shape = (stack.channels, *grid.shape)
        self._sigma = sigma
        self._shared: dict[str, Any] = {}  # between all values of λ
        # The table to look images up in or, if they are `Few`, all their tiled templates; and the maps.
        self._fitted: tuple[np.ndarray | list[np.ndarray], np.ndarray] | None = None

    def with_lam(self, lam: float) -> "Templates":
        """The same for another λ. The maps need only the summary, if one is stored."""
        other = copy.copy(self)
        other.lam, other._fitted = lam, self._fitted if lam == self.lam else None
        return other

    def within(self, window: tuple[slice, ...]) -> "Templates":
        """The same on a (z, y, x) window of the grid, where a new λ is cheaper."""
        self._ready()
        index = np.arange(math.prod(self._shape)).reshape(self._shape)[:, *window]
        start, _, step = np.transpose(list(map(slice.indices, window, self.grid.shape)))
        grid = Grid(
            index.shape[1:], tuple(self.grid.origin + start * self.grid.step), tuple(step * self.grid.step)
        )
        parts, tile, lane = self._parts(index.ravel())
        summary = Summary(parts.shape[2], index.size)
        to, at = divmod(np.arange(index.size), LANES)
        summary.parts[to, ..., at] = parts[tile, ..., lane]
        other = Templates(self.stack, self.solution, grid, self.lam, self._sigma, self.density)
        survey = replace(self._shared["survey"], grid=grid, pixels=index.size)
        other._shared = self._shared | {"survey": survey, "summary": summary, "kept": {}}
        return other

    def prepare(self) -> Steps[None]:
        """Do the work now, yielding the fraction done. Closing the generator stops it."""
        if self._fitted is not None:
            return
        summary = yield from part(0, start := 0.8 * ("summary" not in self._shared), self._summary())
        shape = summary.tiles, 2, summary.components, LANES
        answer = summary.images if isinstance(summary, Few) else aligned(shape)
        if isinstance(answer, list) and summary is self._shared.get("summary"):
            answer = list(np.array(answer))
        maps = np.empty((3, summary.tiles, LANES), np.float32)

        def work(tiles: slice) -> None:
            parts = summary.at(tiles)
            table = aligned(parts[:, :2].shape) if isinstance(answer, list) else answer[tiles]
            maps[:, tiles] = self._fit(parts, table)
            if isinstance(answer, list):  # each template takes the place of its image
                values = np.array([image[tiles] for image in answer])
                for image, template in zip(answer, self._look_up(parts, table, values), strict=True):
                    image[tiles] = template

        yield from part(start, 1, run(None, work, summary.shares()))
        self._fitted = answer, self._untiled(maps)

    def keep(self, block: Block) -> None:
        """Resample a block once, for every λ."""
        self._shared["kept"][block.index.tobytes()] = self._shared["survey"].pull(block)

    def block(self, block: Block) -> np.ndarray:
        """The templates of a block's images, (B, C, *grid.shape), NaN where they were not seen."""
        answer, _ = self._ready()
        if isinstance(answer, list):
            return self._untiled(np.array([answer[i] for i in block.index]))
        values = self._shared["kept"].get(block.index.tobytes())
        values = self._shared["survey"].pull(block) if values is None else values
        return self._untiled(self._look_up(self._shared["summary"].parts, answer, values))

    def density_at(self, pixels: tuple[Any, ...], values: np.ndarray) -> np.ndarray:
        """The Parzen density p(T = value), (values, n), at n pixels given as (c, z, y, x) index arrays."""
        self._ready()
        parts, tile, lane = self._parts(np.ravel_multi_index(pixels, self._shape))
        self._fit(parts, table := np.empty_like(parts[:, :2]))
        count, _, scatter = parts[tile, ..., lane].swapaxes(0, 1)
        centre, slope = table[tile, ..., lane].swapaxes(0, 1)
        variance = self.sigma**2 + slope**2 * scatter / np.maximum(count, 1)
        kernels = np.exp(-((values[:, None, None] - centre) ** 2) / (2 * variance)) / np.sqrt(
            2 * np.pi * variance
        )
        return (kernels * count).sum(-1) / np.maximum(count.sum(-1), 1)

    @property
    def mean(self) -> np.ndarray:
        """The mean template, (C, *grid.shape), NaN where no image that counts was seen."""
        return self._ready()[1][0]

    @property
    def entropy(self) -> np.ndarray:
        """-mean_i log p(T_i), in nats. It sums to the rate R."""
        return self._ready()[1][1]

    @property
    def distortion(self) -> np.ndarray:
        """mean_i (I_i - T_i)². It sums to D."""
        return self._ready()[1][2]

    @property
    def sigma(self) -> float:
        """The width of the Parzen kernel."""
        if self._sigma is not None:
            return self._sigma
        if not self._shared:
            self._ready()
        return float(self._shared["sigma"])

    @property
    def deviation(self) -> float:
        """The RMS distance of the aligned images from their mean."""
        self._ready()
        return float(self._shared["deviation"])

    def __getstate__(self) -> dict[str, Any]:
        # A worker that looks blocks up needs the answer, but none of the pixels.
        return (
            {**vars(self), "stack": None, "_shared": {**self._shared, "kept": {}}}
            if self._fitted
            else vars(self)
        )

    def __copy__(self) -> "Templates":
        other = object.__new__(Templates)
        vars(other).update(vars(self))
        return other

    def _parts(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The summary of the tiles that hold some flat `pixels`, and the tile and lane of each in that."""
        tiles, place = np.unique(pixels // LANES, return_inverse=True)
        self._shared["summary"] = summary = drain(self._summary())  # a figure that asks once will ask again
        return summary.at(tiles), place, pixels % LANES

    def _fit(self, parts: np.ndarray, table: np.ndarray) -> np.ndarray:
        return fit(parts, table, float(self.lam), self.sigma if self.density == "parzen" else None)

    def _look_up(self, parts: np.ndarray, table: np.ndarray, values: np.ndarray) -> np.ndarray:
        reach = 3 * math.sqrt(self.sigma**2 + self.lam) if self.density == "parzen" else math.inf
        return look_up(parts, table, values, reach)

    def _ready(self) -> tuple[np.ndarray | list[np.ndarray], np.ndarray]:
        drain(self.prepare())
        assert self._fitted is not None
        return self._fitted

    def _untiled(self, tiles: np.ndarray) -> np.ndarray:
        flat = tiles.reshape(len(tiles), -1)[:, : math.prod(self._shape)]
        return np.ascontiguousarray(flat).reshape(-1, *self._shape)

    def _summary(self) -> Steps[Summary]:
        """Read the data, unless its summary is at hand. That of `Few` images is not kept."""
        if "summary" in self._shared:
            return self._shared["summary"]
        stack, pixels = self.stack, math.prod(self._shape)
        survey = _Survey(self.solution, self.grid, pixels, components_for(stack.count, pixels))
        if self.density == "histogram":
            levels = yield from self._levels()
            survey = replace(survey, levels=levels, components=min(stack.count, max(map(len, levels))))
        groups = [list(group) for _, group in groupby(stack.blocks(), lambda block: block.index[0] // GROUP)]
        # Resampling is the dearest step, so keep its result where that takes no more room than the input.
        small = not stack.lazy and 4 * stack.count * pixels <= min(max(stack.nbytes, 2**23), 2**28)
        kept: dict[bytes, np.ndarray] = {}
        if parallel.client_for(stack):
            summary = yield from parallel.add_up(stack, survey, groups)
        elif not stack.lazy and stack.count <= 3 * survey.components and pixels > LARGE:
            pulled = yield from run(None, survey.pull, stack.blocks())
            summary = Few(survey.components, list(chain(*pulled)), self.solution.used.astype(np.float32))
        else:
            summary = yield from survey.in_turn(groups, kept if small else None)
        # Where images differ by far more than their noise, as drawings do, so narrow a kernel would show
        # only separate samples. The factor gives handwritten digits about the paper's σ. The floor
        # gives way as the noise becomes visible, since a kernel wider than the noise removes little of it.
        noise, deviation = self.solution.noise, summary.deviation()
        sigma = self._sigma or max(noise, min(PAPER_SIGMA - 2 * noise, 0.15 * deviation))
        self._shared |= {"survey": survey, "sigma": float(sigma), "deviation": deviation, "kept": kept}
        if not isinstance(summary, Few):
            self._shared["summary"] = summary
        return summary

    def _levels(self) -> Steps[list[np.ndarray]]:
        """Each channel's distinct values in a sample of the images, or even steps if there are many."""
        parts = yield from part(0, 0, run(self.stack, _distinct, self.stack.blocks(32)))
        found = [np.unique(np.concatenate(channel)) for channel in zip(*parts, strict=True)]
        return [
            (levels - low) / span if 0 < len(levels) <= MOST_LEVELS else np.linspace(0, 1, MOST_LEVELS)
            for levels, low, span in zip(found, self.solution.low, self.solution.span, strict=True)
        ]
