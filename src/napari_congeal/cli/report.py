"""One picture that answers "did it work?": the mean before and after, the motion and the flags."""

import math
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import napari_congeal as nc

from ..core.grid import Grid
from ..core.parallel import add_up, drain
from ..core.stack import Block
from ..core.warps import Warps

_IMAGES = 50  # enough for a mean, without reading a long recording again
_FLAG = "crimson"


def write_report(path: Path, result: nc.Alignment, name: str) -> None:
    figure = Figure((11, 8.5))
    # Fixed margins: a layout engine would draw everything twice.
    margins = {"left": 0.08, "right": 0.87, "bottom": 0.06, "top": 0.87, "wspace": 0.04, "hspace": 0.14}
    panels = figure.subplot_mosaic("AB;MM;QQ", height_ratios=(3.2, 1, 1), gridspec_kw=margins)
    # A file name is no formula, whatever dollar signs it holds.
    figure.suptitle(f"{name}\n{textwrap.fill(result.verdict, 115)}", parse_math=False)

    before, after, count = _means(result)
    seen = after[np.isfinite(after)]
    low, high = np.percentile(seen, (0.2, 99.8)) if seen.size else (0, 1)
    sample = "" if count == len(result.flagged) else f" ({count} of the images)"
    for key, mean, when in (("A", before, "before"), ("B", after, "after")):
        panels[key].imshow(mean, cmap="gray", vmin=low, vmax=high)
        panels[key].set(title=f"Mean {when}{sample}", xticks=[], yticks=[], facecolor="#dde6f0")

    quality, motion, match = result.quality, panels["M"], panels["Q"]
    style = {"marker": ".", "linewidth": 1} if len(quality) <= 200 else {"linewidth": 0.6}
    for column in quality.filter(like="shift_"):
        motion.plot(quality[column], label=column.replace("_", " "), **style)
    motion.plot(quality["motion"], color="0.3", label="all motion", **style)
    motion.set(ylabel="pixels")
    match.plot(quality["match"], color="0.3", **style)
    match.set(xlabel="image", ylabel="match")
    match.sharex(motion)
    match.xaxis.set_major_locator(MaxNLocator(integer=True))
    if result.flagged.any():
        for panel in (motion, match):
            where = np.flatnonzero(result.flagged)
            across = panel.get_xaxis_transform()
            panel.vlines(where, 0, 1, transform=across, color=_FLAG, alpha=0.5, linewidth=3, label="flagged")
    motion.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path, dpi=100, format="png", pil_kwargs={"compress_level": 1})


def _means(result: nc.Alignment) -> tuple[np.ndarray, np.ndarray, int]:
    """The same images averaged as recorded and as aligned, over the channels and projected along Z."""
    assert result.stack is not None
    stack = result.stack
    blocks = stack.blocks(_IMAGES)
    job = partial(_sums, stack.select(result.settings.channels), result.grid)
    warps = [result.solution.warps[block.index] for block in blocks]
    sums = drain(add_up(stack, job, blocks, warps))
    with np.errstate(invalid="ignore"):
        means = sums[0] / sums[1]
    parts = np.split(means, [math.prod(stack.shape)])
    before, after = (
        np.fmax.reduce(p.reshape(s)) for p, s in zip(parts, (stack.shape, result.grid.shape), strict=True)
    )
    return before, after, sum(len(block.index) for block in blocks)


def _sums(channels: list[int], grid: Grid, block: Block, warps: Warps) -> np.ndarray:
    """The sum and the count at each pixel, of the recorded images followed by the aligned ones."""
    images = block.read()
    images = images[:, channels].mean(axis=1, keepdims=True) if images.shape[1] > 1 else images
    both = np.hstack([each.reshape(len(each), -1) for each in (images, warps.pull(images, grid))])
    seen = np.isfinite(both)
    return np.array([both.sum(axis=0, where=seen), seen.sum(axis=0)])
