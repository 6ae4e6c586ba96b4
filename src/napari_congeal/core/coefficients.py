"""What a sampler reads: images padded by mirroring and, for cubic interpolation, prefiltered."""

from functools import lru_cache

import numpy as np

from .filters import SAME, in_plane, mirrored
from .gaps import readable
from .jit import jit
from .simd import WIDTH, load_some, store_some

PAD = 2
# The inverse of the cubic B-spline's [1, 4, 1] / 6, cut where it falls under float32's precision.
_POLE, REACH = np.sqrt(3) - 2, 12
PREFILTER = np.sqrt(3) * _POLE ** np.abs(np.arange(-REACH, REACH + 1))
PREFILTER /= PREFILTER.sum()


@jit
def _pad(
    block: np.ndarray, planes: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    (images, depth, height, width), at = block.shape, 0
    for i in range(images):
        for z in planes:
            for y in rows:
                first = ((i * depth + z) * height + y) * width
                for x in range(0, width, WIDTH):
                    store_some(out, at + PAD + x, load_some(block, first + x, width - x, 0), width - x)
                for x in range(PAD):
                    out[at + x] = block[i, z, y, columns[x]]
                    out[at + PAD + width + x] = block[i, z, y, columns[PAD + width + x]]
                at += len(columns)


def pad(block: np.ndarray) -> np.ndarray:
    """(B, C, Z, Y, X) images with PAD mirrored pixels around them. Flat ones stay flat."""
    depth, height, width = block.shape[2:]
    rim = PAD * (depth > 1)
    index = mirrored(depth, rim, rim), mirrored(height, PAD, PAD), mirrored(width, PAD, PAD)
    out = np.empty((*block.shape[:2], *map(len, index)), np.float32)
    _pad(readable(block).reshape(-1, depth, height, width), *index, out.reshape(-1))
    return out


@jit
def _blend(block: np.ndarray, steps: np.ndarray, factors: np.ndarray) -> None:
    """For each step (a, b, c) and its factors (p, q) in turn, block[:, a] = p block[:, b] + q block[:, c]."""
    outer, size, inner = block.shape
    for o in range(0, outer * size, size):
        for n in range(len(steps)):
            a, b, c = (o + steps[n, 0]) * inner, (o + steps[n, 1]) * inner, (o + steps[n, 2]) * inner
            p, q = factors[n, 0], factors[n, 1]
            for x in range(0, inner, WIDTH):
                value = load_some(block, b + x, inner - x, 0) * p + load_some(block, c + x, inner - x, 0) * q
                store_some(block, a + x, value, inner - x)


@lru_cache(16)
def _recursion(size: int) -> tuple[np.ndarray, np.ndarray]:
    """PREFILTER on the rows of a padded axis, as a sum that runs down them and one that runs back up."""
    row, end = mirrored(size, REACH + 1, PAD) + PAD, size + PAD - 1
    scale = _POLE / (_POLE**2 - 1)
    # The first sum runs in, in the padding, from far enough outside to have forgotten its start.
    steps = [(PAD - 1, row[k], PAD - 1, 6, _POLE * (k > 0)) for k in range(REACH + 1)]
    steps += [(j, j, j - 1, 6, _POLE) for j in range(PAD, end + 1)]
    steps += [(end, end, row[-PAD], scale, scale * _POLE)]
    steps += [(j, j, j + 1, -_POLE, _POLE) for j in range(end - 1, PAD - 1, -1)]
    steps += [(j, row[REACH + 1 - PAD + j], PAD, 1, 0) for j in (*range(PAD), *range(end + 1, end + 1 + PAD))]
    table = np.array(steps)
    return table[:, :3].astype(np.intp), table[:, 3:].astype(np.float32)


def prefiltered(block: np.ndarray) -> np.ndarray:
    """The padded B-spline coefficients. The recursive form is cheaper, but does not vectorise along x."""
    depth, height = block.shape[2:4]
    if depth > 1:
        block = block[:, :, mirrored(depth, PAD, PAD)]
    block = in_plane(block, SAME, PREFILTER, PAD)
    _blend(block.reshape(-1, *block.shape[3:]), *_recursion(height))
    if depth > 1:
        _blend(block.reshape(-1, block.shape[2], block[0, 0, 0].size), *_recursion(depth))
    return block
