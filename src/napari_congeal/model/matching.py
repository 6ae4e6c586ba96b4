"""Fits a model's weights and pose to an image, by Levenberg-Marquardt on the error in the image's frame."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import expm

from napari_congeal.core.grid import Grid
from napari_congeal.core.resample import Sampler
from napari_congeal.core.spline import Spline
from napari_congeal.core.stack import Block
from napari_congeal.core.warps import Warps
from napari_congeal.model.frame import Frame
from napari_congeal.model.modes import Modes

STEPS = 20
_SAMPLES = 2**16  # pixels enough to fit a few dozen numbers
_SETTLED = 1e-3  # a step that takes less than this off the error is the last


@dataclass(frozen=True)
class _Trial:
    cost: float
    weights: np.ndarray
    pose: np.ndarray
    spline: Spline
    texture: np.ndarray
    residual: np.ndarray  # (C, n), already weighted
    emphasis: np.ndarray  # (C, n): the root of each sample's share of the image, by the channel's scale


class Matcher:
    """Matches the first `count` modes to images."""

    def __init__(self, frame: Frame, modes: Modes, count: int, span: np.ndarray) -> None:
        self.frame, self.modes, self.scale = frame, modes, 1 / span[:, None]
        stride = math.ceil((math.prod(frame.grid.shape) / _SAMPLES) ** (1 / len(frame.axes)))
        self.every = np.s_[..., ::stride, ::stride, ::stride]
        self.grid = Grid(modes.mean_texture[self.every].shape[1:], frame.grid.origin, (stride,) * 3)
        self.points = self.grid.points().T.astype(np.float32)
        self.textures = modes.texture_modes[:count][self.every].reshape(count, len(span), -1)
        fields = frame.spline(modes.shape_modes[:count]).field(self.grid)
        self.fields = fields[:, frame.axes].reshape(count, len(frame.axes), -1)

    def match(self, block: Block, warps: Warps) -> tuple[np.ndarray, np.ndarray]:
        """The weights (count,) and pose (4, 4) of a block's one image, given its warp to the consensus."""
        image = block.read()
        # An unusual specimen can mislead the alignment, and is then better fitted from where it lies.
        fits = (self._descend(image, self.frame.adopt(start)) for start in (warps, Warps.identity(1)))
        best = min(fits, key=lambda fit: fit.cost)
        return best.weights, best.pose

    def _descend(self, image: np.ndarray, warps: Warps) -> _Trial:
        count = len(self.fields)
        (pose,), shapes = self.frame.split(warps, self.modes.knot_weights)
        (weights,) = self.modes.project(shapes, self.frame.textures(image, warps), count)
        sampler, damping = Sampler.of(image), 1e-3
        best, system = self._try(sampler, weights, pose), None
        for _ in range(STEPS):
            normal, gradient = system = system or self._linearise(best)
            step = np.linalg.lstsq(normal + damping * np.diag(normal.diagonal()), gradient)[0]
            turn = expm(np.tensordot(step[count:], self.frame.pose_generators, 1))
            trial = self._try(sampler, best.weights + step[:count], best.pose @ turn)
            if not trial.cost < best.cost:
                damping = max(10 * damping, 0.1)
                if damping > 10:
                    break
                continue
            gain, best, system, damping = 1 - trial.cost / best.cost, trial, None, damping / 10
            if gain < _SETTLED:
                break
        return best

    def _try(self, image: Sampler, weights: np.ndarray, pose: np.ndarray) -> _Trial:
        warps = self.frame.warps(pose[None], self.modes.shapes(weights[None]))
        assert warps.spline is not None
        texture = self.modes.textures(weights[None])[0]
        residual = (warps.sample(image, self.grid)[0] - texture[self.every]).reshape(len(texture), -1)
        # Counting each sample by the area that it covers in the image makes this the image's own error.
        area = np.abs(warps.spline.determinant(self.grid)).ravel() * np.isfinite(residual)
        emphasis = (np.sqrt(area / (area.sum() or np.nan)) * self.scale).astype(np.float32)
        residual = np.nan_to_num(residual) * emphasis
        return _Trial(
            float(np.square(residual).sum()), weights, pose, warps.spline, texture, residual, emphasis
        )

    def _linearise(self, at: _Trial) -> tuple[np.ndarray, np.ndarray]:
        """JᵀJ and Jᵀr, where J is how the drawn image changes with the weights, then the pose."""
        axes = self.frame.axes
        slopes = np.array(np.gradient(at.texture, axis=[1 + axis for axis in axes]))[self.every]
        stretch = at.spline.jacobian(self.grid)[axes[0] :, axes[0] :].reshape(len(axes), len(axes), -1)
        # ∇g (1 + ∇u)⁻¹ is the gradient after bending. The ridge keeps it finite where a trial shape folds.
        stretch = stretch.transpose(2, 0, 1)
        slopes = slopes.reshape(len(axes), len(at.texture), -1).transpose(2, 0, 1)
        square = stretch @ stretch.swapaxes(1, 2) + 1e-3 * np.eye(len(axes), dtype=np.float32)
        slopes = np.ascontiguousarray(np.linalg.solve(square, stretch @ slopes).T)
        bent = self.points.copy()
        bent[:3] += at.spline.field(self.grid).reshape(3, -1)
        moves = np.concatenate([self.fields, self.frame.pose_generators[:, axes].astype(np.float32) @ bent])
        jacobian = -np.einsum("cdn,pdn->pcn", slopes, moves)
        jacobian[: len(self.textures)] += self.textures
        jacobian = np.nan_to_num(jacobian * at.emphasis, copy=False).reshape(len(moves), -1)
        return (jacobian @ jacobian.T).astype(float), jacobian @ np.nan_to_num(at.residual).ravel()
