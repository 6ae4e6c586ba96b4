"""The modes of the combined model: x = x̄ + Q_s c and g = ḡ + Q_g c, and how they are learnt."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg import eigh

from napari_congeal.core.filters import fill
from napari_congeal.core.parallel import Steps, add_up, run
from napari_congeal.core.progress import staged
from napari_congeal.core.solution import Progress
from napari_congeal.core.stack import Block, Stack
from napari_congeal.core.warps import Warps
from napari_congeal.model.frame import Frame
from napari_congeal.model.pca import Pca

# Bytes of textures decomposed at once. More than that are streamed, and their weakest modes dropped.
BATCH_BYTES = {"memory": 2**29, "lazy": 2**26}
FEWEST_STREAMED = 24
_STILL = 1e-5  # of the intensity range: variation under this is rounding error


@dataclass(frozen=True)
class Modes:
    """A fitted model, in the solver's layout. Weights c are in standard deviations.

    Attributes:
        mean_shape: x̄, (3 * knots,): displacements of the control points, in pixels.
        shape_modes: Q_sᵀ, (n, 3 * knots).
        mean_texture: ḡ, (C, Z, Y, X), in the input's units.
        texture_modes: Q_gᵀ, (n, C, Z, Y, X).
        shape_weighting: W_s, which puts the shape weights b_s into intensity units.
        shape_filters: (n, 3 * knots): the part of c that comes from x - x̄.
        pixel_weights: (C, Z, Y, X): how much each value of a texture counts.
        knot_weights: (knots,): how much each control point counts in the pose.
        variances: (n,), in weighted intensity units.
        shape_share: (n,): the part of each mode's variance that is shape.
        total_variance: With the modes that were left out.
    """

    mean_shape: np.ndarray
    shape_modes: np.ndarray
    mean_texture: np.ndarray
    texture_modes: np.ndarray
    shape_weighting: np.ndarray
    shape_filters: np.ndarray
    pixel_weights: np.ndarray
    knot_weights: np.ndarray
    variances: np.ndarray
    shape_share: np.ndarray
    total_variance: np.ndarray

    def shapes(self, weights: np.ndarray) -> np.ndarray:
        """(B, m) weights of the first m modes to shapes."""
        return self.mean_shape + weights @ self.shape_modes[: weights.shape[1]]

    def textures(self, weights: np.ndarray) -> np.ndarray:
        """(B, m) weights of the first m modes to textures."""
        used = np.flatnonzero(weights.any(0)).max(initial=0) + 1  # a browser leaves most modes at rest
        change = np.tensordot(weights[:, :used].astype(np.float32), self.texture_modes[:used], 1)
        return self.mean_texture + change


def learn(
    stack: Stack,
    frame: Frame,
    warps: Warps,
    used: np.ndarray,
    span: np.ndarray,
    variance: float,
    balance: float,
) -> Generator[Progress, None, tuple[Modes, np.ndarray, np.ndarray]]:
    """Fit the modes to the `used` images in three reads. Returns them, and every image's scores and pose.

    `warps` are on the frame's knots, and `span` (C,) is the range of each channel.
    """
    count, blocks = int(used.sum()), stack.blocks()
    each = blocks, [warps[block.index] for block in blocks], [used[block.index] for block in blocks]
    scale = (1 / span).astype(np.float32)[:, None, None, None]
    sums = yield from staged("Mean texture", add_up(stack, partial(_sums, frame), *each))
    mean, coverage = (sums / count).astype(np.float32)
    # Pixels that few images saw hold mostly made-up values: they follow the modes, but hardly steer them.
    pixel_weights = scale * np.sqrt(np.maximum(coverage, 0.01))
    deviations = partial(_deviations, frame, mean, pixel_weights)
    rank = max(FEWEST_STREAMED, BATCH_BYTES["lazy" if stack.lazy else "memory"] // mean.nbytes)
    rank = count if variance == 1 else rank
    texture = yield from _stream(stack, deviations, each, rank, mean.size)
    parts = yield from staged("Scores", run(stack, partial(_texture_weights, texture, deviations), *each[:2]))

    # The mean's gradient, not each image's: moving noise, or detail that no mode draws, changes no shape.
    slopes = np.array(np.gradient(mean, axis=[1 + axis for axis in frame.axes])) * pixel_weights
    structure = np.einsum("ac...,bc...->ab...", slopes, slopes)
    energy = frame.gather(np.trace(structure)).astype(float) + _STILL**2
    knot_weights = energy / energy.sum()
    poses, shapes = frame.split(warps, knot_weights)
    mean_shape = shapes[used].mean(0)
    shape = yield from staged("Shape modes", Pca.fit(shapes[used] - mean_shape))
    shape = shape.above(count * shapes.shape[1] * _STILL**2)
    weighting, inverse = yield from staged("Shape modes", _weighting(frame, shape, structure, balance))

    joined = np.hstack([shape.project(shapes - mean_shape) @ weighting, np.concatenate(parts)])
    combined = yield from staged("Joining", Pca.fit(joined[used], rank))
    combined = combined.above(count * mean.size * _STILL**2)
    if not len(combined.axes):
        raise ValueError(
            "Once aligned, the images do not vary in shape or in intensity, so there is nothing to model. "
            "Give images of different specimens."
        )
    total = combined.total + texture.total - texture.energy.sum()
    kept = None if variance == 1 else np.searchsorted(np.cumsum(combined.energy) / total, variance) + 1
    axes, variances = combined.axes[:kept], combined.energy[:kept] / (count - 1)
    # The sign of a mode is arbitrary; making the scores' long tail positive fixes it on every machine.
    axes = axes * np.where(((joined[used] @ axes.T) ** 3).sum(0) < 0, -1, 1)[:, None]
    of_shape, of_texture = np.split(axes, [len(shape.axes)], axis=1)
    sd = np.sqrt(variances)[:, None]
    texture_modes = ((sd * of_texture).astype(np.float32) @ texture.axes).reshape(-1, *mean.shape)
    texture_modes /= pixel_weights
    modes = Modes(
        mean_shape=mean_shape,
        shape_modes=sd * of_shape @ inverse @ shape.axes,
        mean_texture=mean,
        texture_modes=texture_modes,
        shape_weighting=weighting,
        shape_filters=of_shape / sd @ weighting @ shape.axes,
        pixel_weights=pixel_weights,
        knot_weights=knot_weights,
        variances=variances,
        shape_share=(of_shape**2).sum(1),
        total_variance=np.asarray(total / (count - 1)),
    )
    return modes, joined @ (axes / sd).T, poses


def _sums(frame: Frame, block: Block, warps: Warps, used: np.ndarray) -> np.ndarray:
    """The sums of the textures, and of where they were seen."""
    pulled = warps.pull(block.read(), frame.grid)
    return np.array([fill(pulled)[used].sum(0, dtype=float), np.isfinite(pulled[used]).sum(0)])


def _deviations(
    frame: Frame, mean: np.ndarray, weights: np.ndarray, block: Block, warps: Warps
) -> np.ndarray:
    return ((frame.textures(block.read(), warps) - mean) * weights).reshape(len(warps), -1)


def _texture_weights(texture: Pca, deviations: partial, block: Block, warps: Warps) -> np.ndarray:
    return texture.project(deviations(block, warps))


def _stream(
    stack: Stack, deviations: partial, each: tuple[list, ...], rank: int, size: int
) -> Generator[Progress, None, Pca]:
    """The PCA of the textures, about `rank` at a time. It is exact if that is all of them."""
    pca = Pca(np.empty((0, size), np.float32), np.empty(0), 0.0)
    length = -(-rank * len(each[0]) // stack.count)
    starts = range(0, len(each[0]), length)
    for number, start in enumerate(starts, 1):
        blocks, warps, used = (items[start : start + length] for items in each)
        stage = f"Texture modes, part {number} of {len(starts)}" if len(starts) > 1 else "Texture modes"
        rows = yield from staged(stage, run(stack, deviations, blocks, warps))
        rows = [part if wanted.all() else part[wanted] for part, wanted in zip(rows, used, strict=True)]
        pca = yield from staged(stage, pca.extended(rows, rank))
    return pca


def _weighting(
    frame: Frame, shape: Pca, structure: np.ndarray, balance: float
) -> Steps[tuple[np.ndarray, np.ndarray]]:
    """W_s and its inverse, from W_sᵀ W_s = balance² P_sᵀ G P_s."""
    metric = np.zeros((len(shape.axes),) * 2)
    for row, axis in enumerate(shape.axes):
        metric[row] = shape.axes @ frame.intensity_change(axis, structure)
        yield row / len(metric)
    values, vectors = eigh(metric)
    roots = balance * np.sqrt(np.maximum(values, 1e-9 * values.max(initial=_STILL**2)))
    return (vectors * roots) @ vectors.T, (vectors / roots) @ vectors.T
