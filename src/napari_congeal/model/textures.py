"""The PCA of a stack's textures: in one read if they can be held together, or else streamed in three."""

from collections.abc import Generator
from functools import partial

import numpy as np

from napari_congeal.core.gaps import fill
from napari_congeal.core.parallel import add_up, run
from napari_congeal.core.progress import staged
from napari_congeal.core.solution import Progress
from napari_congeal.core.stack import Block, Stack
from napari_congeal.core.warps import Warps
from napari_congeal.model.frame import Frame
from napari_congeal.model.pca import Pca


def decompose(
    stack: Stack, frame: Frame, warps: Warps, used: np.ndarray, span: np.ndarray, rank: int, precision: type
) -> Generator[Progress, None, tuple[np.ndarray, np.ndarray, Pca, np.ndarray]]:
    """The mean texture, the weight of each of its values, up to `rank` axes, and every image's b_g.

    About `rank` textures are in memory at a time. The PCA is exact if that is all of them.
    """
    blocks = stack.blocks()
    items, wanted = [(block, warps[block.index]) for block in blocks], [used[block.index] for block in blocks]
    read: partial = partial(_read, frame)
    where: Stack | None = stack
    if held := stack.count <= rank:
        items = yield from staged("Textures", run(stack, read, items))
        read, where = partial(tuple), None
    sums = yield from staged("Mean texture", add_up(where, partial(_sums, read), items, wanted))
    mean, coverage = (sums / used.sum()).astype(np.float32)
    # Pixels that few images saw hold mostly made-up values: they follow the modes, but hardly steer them.
    weights = (1 / span).astype(np.float32)[:, None, None, None] * np.sqrt(np.maximum(coverage, 0.01))
    deviations = partial(_deviations, read, mean, weights)

    pca = Pca(np.empty((0, mean.size), np.float32), np.empty(0), 0.0)
    length = -(-rank * len(blocks) // stack.count)
    starts = range(0, len(blocks), length)
    for number, start in enumerate(starts, 1):
        stage = "Texture modes" if held else f"Texture modes, part {number} of {len(starts)}"
        rows = yield from staged(stage, run(where, deviations, items[start : start + length]))
        kept = [part if ok.all() else part[ok] for part, ok in zip(rows, wanted[start:], strict=False)]
        pca = yield from staged(stage, pca.extended(kept, rank, precision))
    scores = run(None, pca.project, rows) if held else run(stack, partial(_scores, pca, deviations), items)
    return mean, weights, pca, np.concatenate((yield from staged("Scores", scores)))


def _read(frame: Frame, item: tuple[Block, Warps]) -> tuple[np.ndarray, np.ndarray]:
    """A block's textures, and where they were seen."""
    block, warps = item
    pulled = warps.pull(block.read(), frame.grid)
    return fill(pulled), np.isfinite(pulled)


def _sums(read: partial, item: tuple, used: np.ndarray) -> np.ndarray:
    return np.array([each[used].sum(0, dtype=float) for each in read(item)])


def _deviations(read: partial, mean: np.ndarray, weights: np.ndarray, item: tuple) -> np.ndarray:
    """In place, since held textures may take much of the memory."""
    textures, _ = read(item)
    textures -= mean
    textures *= weights
    return textures.reshape(len(textures), -1)


def _scores(pca: Pca, deviations: partial, item: tuple) -> np.ndarray:
    return pca.project(deviations(item))
