"""The modes of the combined model: x = x̄ + Q_s c and g = ḡ + Q_g c, and how they are learnt."""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import eigh

from napari_congeal.core.parallel import Steps, run
from napari_congeal.core.progress import staged
from napari_congeal.core.pyramid import plan, reduce
from napari_congeal.core.solution import Progress
from napari_congeal.core.stack import Stack
from napari_congeal.core.warps import Warps
from napari_congeal.model.frame import Frame
from napari_congeal.model.pca import Pca
from napari_congeal.model.textures import decompose

# Bytes of textures decomposed at once. More than that are streamed, and their weakest modes dropped.
BATCH_BYTES = {"memory": 2**29, "lazy": 2**26}
FEWEST_STREAMED, MOST_STREAMED = 24, 1024  # the time for a batch grows as the cube of its images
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
    """Fit the modes to the `used` images. Returns them, and every image's scores and pose.

    `warps` are on the frame's knots, and `span` (C,) is the range of each channel.
    """
    count = int(used.sum())
    size = 4 * stack.channels * math.prod(frame.grid.shape)
    rank = max(FEWEST_STREAMED, BATCH_BYTES["lazy" if stack.lazy else "memory"] // size)
    rank = stack.count if variance == 1 else min(rank, MOST_STREAMED)
    precision = (
        np.float64 if variance > 0.999 else np.float32
    )  # twice as fast, but blind to the faintest modes
    mean, pixel_weights, texture, parts = yield from decompose(
        stack, frame, warps, used, span, rank, precision
    )

    # The mean's gradient, not each image's: moving noise, or detail that no mode draws, changes no shape.
    slopes = np.array(np.gradient(mean, axis=[1 + axis for axis in frame.axes])) * pixel_weights
    structure = np.einsum("ac...,bc...->ab...", slopes, slopes)
    # A shape is smooth, so a few samples to a cell of its spline are enough to weigh it.
    bins = [level.step for level in plan(frame.grid.shape, frame.spacing)]
    grids = [
        frame.grid.binned(tuple(map(int, b)))
        for b in bins
        if (b <= np.maximum(1, np.divide(frame.knots.step, 4))).all()
    ]
    coarse, structure = (
        replace(frame, grid=grids[-1]),
        reduce(structure, grids)[-1] * math.prod(grids[-1].step),
    )
    energy = coarse.gather(np.trace(structure)).astype(float) + _STILL**2
    knot_weights = energy / energy.sum()
    poses, shapes = frame.split(warps, knot_weights)
    mean_shape = shapes[used].mean(0)
    shape = yield from staged("Shape modes", Pca.fit([shapes[used] - mean_shape]))
    shape = shape.above(count * shapes.shape[1] * _STILL**2)
    weighting, inverse = yield from staged("Shape modes", _weighting(coarse, shape, structure, balance))

    joined = np.hstack([shape.project(shapes - mean_shape) @ weighting, parts])
    combined = yield from staged("Joining", Pca.fit([joined[used]], rank))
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


def _weighting(
    frame: Frame, shape: Pca, structure: np.ndarray, balance: float
) -> Steps[tuple[np.ndarray, np.ndarray]]:
    """W_s and its inverse, from W_sᵀ W_s = balance² P_sᵀ G P_s."""
    runs = np.array_split(shape.axes, len(shape.axes) // 16 + 1)
    changes = yield from run(
        None, partial(frame.intensity_change, structure=structure), [r for r in runs if len(r)]
    )
    metric = np.concatenate([shape.axes[:0], *changes]) @ shape.axes.T
    values, vectors = eigh(metric, driver="evd")
    roots = balance * np.sqrt(np.maximum(values, 1e-9 * values.max(initial=_STILL**2)))
    return (vectors * roots) @ vectors.T, (vectors / roots) @ vectors.T
