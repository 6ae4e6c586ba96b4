"""Fits a model's weights and pose to images, from coarse to fine, by BFGS on each image's own error."""

import math

import numpy as np

from napari_congeal.core.grid import Grid
from napari_congeal.core.matrices import expm
from napari_congeal.core.pyramid import plan, reduce
from napari_congeal.core.resample import Sampler
from napari_congeal.core.stack import Block
from napari_congeal.core.warps import Warps
from napari_congeal.model.frame import Frame
from napari_congeal.model.mismatch import Mismatch
from napari_congeal.model.modes import Modes

STEPS = 60
_PIXELS_TO_A_MODE = 16  # with fewer, a coarse level would fit the weaker modes to nothing
_SETTLED = 1e-3  # an image is done when a step promises less than this part of its error


class Matcher:
    """Matches the first `count` modes to images."""

    def __init__(self, frame: Frame, modes: Modes, count: int, span: np.ndarray) -> None:
        levels = plan(frame.shape, frame.spacing)
        sizes = [math.prod(level.shape) for level in levels]
        self.bins = [tuple(map(int, level.step)) for level in levels]
        grids = [frame.grid.binned(each) for each in self.bins]
        shapes = np.vstack([modes.mean_shape, modes.shape_modes[:count]])
        textures = reduce(np.concatenate([modes.mean_texture[None], modes.texture_modes[:count]]), grids)
        coverage = reduce(np.square(modes.pixel_weights * span[:, None, None, None])[None], grids)
        self.levels: dict[int, Mismatch] = {}
        for n in range(len(levels)):
            free = np.s_[: 1 + (sizes[n] // _PIXELS_TO_A_MODE if n else count)]
            self.levels[n] = Mismatch(frame, grids[n], shapes[free], textures[n][free], coverage[n][0], span)
        self.frame, self.count, self.knot_weights = frame, count, modes.knot_weights
        # A step may change a weight by 1 sd, and move a corner by a tenth of the image.
        moves = np.abs(frame.pose_generators @ Grid(frame.shape).corners().T).max((1, 2))
        self.reach = np.concatenate([np.ones(count), max(frame.shape) / 10 / moves])

    def match(self, block: Block, warps: Warps) -> tuple[np.ndarray, np.ndarray]:
        """The weights (B, count) and poses (B, 4, 4) of a block's images, given warps to the consensus."""
        images, count = block.read(), len(warps)
        pixels = [Grid(images.shape[2:]).binned(each) for each in self.bins]
        pyramid = reduce(images, pixels)
        # An unusual specimen can mislead the alignment, so each is also fitted from where it lies.
        placed, _ = self.frame.split(self.frame.adopt(warps), self.knot_weights)
        poses, weights = (
            np.concatenate([placed, Warps.identity(count).matrices]),
            np.zeros((2 * count, self.count)),
        )
        for number, level in reversed(self.levels.items()):
            sampler = Sampler.of(pyramid[number])[np.arange(len(poses)) % count]
            poses = pixels[number].inverse @ poses
            errors = self._descend(level, sampler, weights[:, : len(level.points) - 1], poses)
            poses = pixels[number].matrix @ poses
            if number - 2 not in self.levels:  # only the better start goes on to the dearest level
                best = errors.reshape(-1, count).argmin(0) * count + np.arange(count)
                weights, poses = weights[best], poses[best]
        return weights, poses

    def _descend(
        self, level: Mismatch, images: Sampler, weights: np.ndarray, poses: np.ndarray
    ) -> np.ndarray:
        """Improve the weights and poses in place, and return the errors."""
        error, gradient = level(images, weights, poses)
        inverse = np.tile(level.inverse_hessian, (len(error), 1, 1))
        count = weights.shape[1]
        reach = self.reach[self.count - count :]
        rows, length = np.arange(len(error)), np.ones(len(error))
        for _ in range(STEPS):
            step = -length[rows, None] * (inverse @ gradient[rows, :, None])[..., 0]
            step /= np.maximum(1, np.abs(step / reach).max(1, keepdims=True))
            going = -(step * gradient[rows]).sum(1) > _SETTLED * error[rows]
            if not going.any():
                break
            if not going.all():
                rows, step, inverse, images = rows[going], step[going], inverse[going], images[going]
            turn = expm(np.tensordot(step[:, count:], self.frame.pose_generators, 1))
            trial = weights[rows] + step[:, :count], poses[rows] @ turn
            new_error, new_gradient = level(images, *trial)
            _learn_curvature(inverse, step, new_gradient - gradient[rows])
            better = new_error < error[rows]
            length[rows] = np.where(better, np.minimum(2 * length[rows], 1), length[rows] / 3)
            for now, new in zip(
                (error, gradient, weights, poses), (new_error, new_gradient, *trial), strict=True
            ):
                now[rows[better]] = new[better]
        return error


def _learn_curvature(inverse: np.ndarray, step: np.ndarray, change: np.ndarray) -> None:
    """The BFGS update of inverse Hessians, in place, where the gradient's change shows a minimum ahead."""
    curvature = (step * change).sum(1, keepdims=True)
    scaled = step / np.where(curvature > 0, curvature, np.inf)
    bent = (inverse @ change[..., None])[..., 0]
    other = (curvature + (bent * change).sum(1, keepdims=True)) / 2 * scaled - bent
    inverse += np.stack([scaled, other], 2) @ np.stack([other, scaled], 1)
