"""One picture that answers "did it work?": the mean before and after, the motion and the flags."""

import math
import textwrap
from functools import partial, reduce

import numpy as np

import napari_congeal as nc

from ..core.colours import BLUE, GREEN, PINK
from ..core.grid import Grid
from ..core.jit import jit
from ..core.parallel import add_up, drain
from ..core.result import quality_columns
from ..core.stack import Block
from ..core.warps import Warps
from .page import Page

Means = tuple[np.ndarray, np.ndarray, int]
_FEWEST, _MOST = 16, 50  # images: enough for a mean, without reading a long recording again
_CHEAP = 2**21  # values that take next to no time
_GRAIN = 0.01  # noise that the eye overlooks, as a share of the range
_SIDE = 386  # of a picture on the page
_DARK, _FLAG = "#4d4d4d", "#ee8a9e"
_CURVES = {"shift_z": PINK, "shift_y": BLUE, "shift_x": GREEN, "motion": _DARK}


def report_png(result: nc.Alignment, name: str, means: Means | None = None) -> bytes:
    """The bytes of the picture. Given the `means`, it does not use the pool or the cluster."""
    page, (before, after, count) = Page(1100, 850), means or means_of(result)
    page.text(550, 14, f"{name}\n{textwrap.fill(result.verdict, 115)}", "ma", 17)

    seen = after[np.isfinite(after)]
    low, high = np.percentile(seen[:: seen.size // 20_000 | 1], (0.2, 99.8)).tolist() if seen.size else (0, 1)
    sample = "" if count == len(result.flagged) else f" ({count} of the images)"
    for left, mean, when in ((108, before, "before"), (551, after, "after")):
        page.picture((left, 116, _SIDE, _SIDE), (mean - low) / (high - low or 1), f"Mean {when}{sample}")

    quality = quality_columns(result)
    shown = {column: colour for column, colour in _CURVES.items() if column in quality}
    curves = {colour: quality[column] for column, colour in shown.items()}
    page.plot((88, 526, 868, 118), "pixels", curves, result.flagged, _FLAG)
    page.plot((88, 680, 868, 118), "match", {_DARK: quality["match"]}, result.flagged, _FLAG)
    page.text(522, 834, "image")
    key = {
        column.replace("_", " ").replace("motion", "all motion"): colour for column, colour in shown.items()
    }
    key |= {"flagged": _FLAG} if result.flagged.any() else {}
    for row, (label, colour) in enumerate(key.items()):
        y = 595 + 21 * row - 21 * len(key) // 2
        page.draw.line((970, y, 997, y), colour, 4 if colour == _FLAG else 2)
        page.text(1008, y, label, "lm")
    return page.png()


def means_of(result: nc.Alignment) -> Means:
    """The same images averaged as recorded and as aligned, over the channels and projected along Z."""
    assert result.stack is not None
    stack, full = result.stack, result.grid
    # No finer than the page can show, or twice that if there are pixels enough to average.
    longest = max(full.shape[1:])
    step = max(1, longest / (_SIDE if longest < 2 * _SIDE else 2 * _SIDE))
    shape = (full.shape[0], *(max(1, math.floor(side / step + 1e-6)) for side in full.shape[1:]))
    grid = Grid(shape, tuple(full.origin + np.array([0, 1, 1]) * (step - 1) / 2), (1, step, step))
    wanted = max(_FEWEST, _CHEAP / stack.layout.image_size, (result.solution.noise / _GRAIN) ** 2)
    blocks = stack.blocks(int(min(_MOST, wanted)))
    # Each run of blocks has sums of its own, which cost time to add up. Reading a file costs far more.
    runs = len(blocks) if stack.lazy else min(4, len(blocks))
    groups = [blocks[first::runs] for first in range(runs)]
    warps = [[result.solution.warps[block.index] for block in group] for group in groups]
    job = partial(_sums, stack.select(result.settings.channels), stack.shape, grid)
    total, count = drain(add_up(stack, job, groups, warps))
    with np.errstate(invalid="ignore"):
        before, after = np.split(total / count, [math.prod(stack.shape)])
    before, after = np.fmax.reduce(before.reshape(stack.shape)), np.fmax.reduce(after.reshape(shape))
    return before, after, sum(len(block.index) for block in blocks)


def _sums(
    channels: list[int], shape: tuple[int, ...], grid: Grid, blocks: list[Block], warps: list[Warps]
) -> np.ndarray:
    """The sum and the count at each pixel, of the recorded images followed by the aligned ones."""
    sums = np.zeros((2, math.prod(shape) + math.prod(grid.shape)), np.float32)
    parts = np.split(sums, [math.prod(shape)], axis=1)
    for block, warp in zip(blocks, warps, strict=True):
        images = block.read()
        if images.shape[1] > 1:
            images = reduce(np.add, (images[:, channel, None] for channel in channels)) / len(channels)
        for part, each in zip(parts, (images, warp.pull(images, grid, order=1)), strict=True):
            _add(np.ascontiguousarray(each).reshape(len(each), -1), *part)
    return sums


@jit
def _add(images: np.ndarray, total: np.ndarray, count: np.ndarray) -> None:
    for image in range(len(images)):
        for at in range(len(total)):
            value = images[image, at]
            seen = abs(value) < np.inf
            total[at] += value if seen else np.float32(0)
            count[at] += np.float32(seen)
