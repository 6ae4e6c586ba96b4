"""The linear warp families, and what the solver asks of any family."""

import operator
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, product
from typing import Any, NamedTuple, Protocol

import numpy as np

from .grid import Grid
from .jit import jit
from .lanes import LANES, lanes, padded, vectors
from .matrices import advanced, expm, invert
from .simd import spread, total
from .warps import Warps


class Step(NamedTuple):
    """One Gauss-Newton step for a block of images. Lengths are RMS over the image, in pixels."""

    warps: Warps
    shifts: np.ndarray  # (B, d, tiles): how far the step moves each tile
    error: np.ndarray  # (B,): the standard error of the warp
    evidence: np.ndarray  # (B, 2): for a prior, how many parameters the data decided, and their energy


class Family(Protocol):
    def step(self, warps: Warps, tensor: np.ndarray, force: np.ndarray, tiles: Grid) -> Step:
        """Minimise Σ_tiles ½ sᵀ tensor s − forceᵀ s over the family's small shifts s, and apply them.

        `tensor` is (B, d, d, tiles) and `force` is (B, d, tiles), along the last d axes and padded
        as `Tiles` are.
        """

    def centred(self, warps: Warps, weights: np.ndarray) -> Warps:
        """The same correspondences, in the frame of the weighted mean pose."""

    def tuned(self, evidence: np.ndarray) -> "Family":
        """The family to use in the next sweep."""

    def like(self, other: Any) -> bool:
        """Whether tuning `other` into this family changed too little to sweep again for."""


@jit
def _solve(
    tensors: np.ndarray, forces: np.ndarray, jacobians: np.ndarray, damping: float, longest: float,
    hessian: np.ndarray, downhill: np.ndarray, amounts: np.ndarray, shifts: np.ndarray, error: np.ndarray,
) -> None:  # fmt: skip
    """Solve Σ Jᵀ tensor J · amounts = Σ Jᵀ force, and cap the step's length."""
    size, axes, tiles = jacobians.shape[:3]
    tensor, force, jacobian, shift = lanes(tensors), lanes(forces), lanes(jacobians), lanes(shifts)
    for i in range(len(forces)):
        for p in range(size):
            for q in range(p + 1):
                curve = slope = spread(0, LANES)
                for a in range(axes):
                    for t in range(tiles):
                        slope += jacobian[p, a, t] * force[i, a, t]
                        for b in range(axes):
                            curve += jacobian[p, a, t] * tensor[i, a, b, t] * jacobian[q, b, t]
                hessian[p, q] = hessian[q, p] = total(curve) + damping * (p == q)
            downhill[p] = total(slope)
        invert(hessian)
        length = variance = 0.0
        for p in range(size):
            for q in range(size):
                amounts[i, p] += hessian[p, q] * downhill[q]
            length, variance = length + amounts[i, p] ** 2, variance + abs(hessian[p, p])
        error[i] = np.sqrt(variance)
        for p in range(size):
            amounts[i, p] /= max(1.0, np.sqrt(length) / longest)
            for a in range(axes):
                for t in range(tiles):
                    shift[i, a, t] += jacobian[p, a, t] * amounts[i, p]


def _generators(name: str, axes: list[int]) -> np.ndarray:
    """A basis of the family's infinitesimal motions, in physical coordinates."""
    unit = np.eye(16).reshape(4, 4, 4, 4)
    shifts = [unit[a, 3] for a in axes]
    turns = [unit[a, b] - unit[b, a] for a, b in combinations(axes, 2)]
    zoom = [sum(unit[a, a] for a in axes)]
    strains = [unit[a, b] + unit[b, a] for a, b in product(axes, axes) if a <= b]
    extra = {"translation": [], "rigid": turns, "similarity": turns + zoom, "affine": turns + strains}
    return np.array(shifts + extra[name])


@dataclass(frozen=True, eq=False)
class Linear:
    """A group of matrices. A step multiplies by the exponential of a sum of its generators."""

    generators: np.ndarray  # (P, 4, 4) in pixel coordinates; each moves the image by an RMS of one pixel

    @classmethod
    def named(cls, name: str, shape: tuple[int, ...], spacing: np.ndarray) -> "Linear":
        """The family `name` for images of `shape` whose pixels have the size `spacing`."""
        physical = Grid(shape, tuple((1 - np.array(shape)) / 2 * spacing), tuple(spacing)).matrix
        generators = _generators(name, Grid(shape).free)
        moves = np.linalg.inv(physical) @ generators * np.append(spacing * shape / np.sqrt(12), 1)
        generators /= np.linalg.norm(moves, axis=(1, 2), keepdims=True)
        return cls(np.linalg.inv(physical) @ generators @ physical)

    def moved(self, warps: Warps, amounts: np.ndarray) -> Warps:
        """The warps after going `amounts` (..., P) along the generators."""
        return Warps(advanced(warps.matrices, amounts @ self.generators.reshape(-1, 16)), warps.spline)

    @lru_cache(8)  # noqa: B019 - the family is a few small matrices
    def _jacobian(self, tiles: Grid, axes: int) -> np.ndarray:
        """(P, d, tiles): how each parameter shifts each tile."""
        return padded((self.generators[:, 3 - axes : 3] @ tiles.points().T).astype(np.float32))

    def step(self, warps: Warps, tensor: np.ndarray, force: np.ndarray, tiles: Grid) -> Step:
        jacobian, size = self._jacobian(tiles, force.shape[1]), len(self.generators)
        # Damping keeps an image with no texture still. It does not change where the steps come to rest.
        damping = 1 / max(*tiles.step, 4) ** 2
        longest = float(min(max(tiles.step), max(map(operator.mul, tiles.shape, tiles.step)) / 10))
        amounts, shifts, error = (
            np.zeros((len(warps), size)),
            np.zeros(force.shape, np.float32),
            np.empty(len(warps)),
        )
        scratch = np.empty((size, size)), np.empty(size)
        _solve(
            *map(vectors, (tensor, force, jacobian)),
            damping,
            longest,
            *scratch,
            amounts,
            vectors(shifts),
            error,
        )
        return Step(self.moved(warps, amounts), shifts, error, np.zeros((len(warps), 2)))

    def mean_pose(self, warps: Warps, weights: np.ndarray) -> np.ndarray:
        """The matrix F for which the warps M F⁻¹ have a weighted mean `logm` of zero."""
        pose, share = np.eye(4), weights / weights.sum()
        there, back = (np.tensordot(share, each, 1) for each in (warps.matrices, warps.inverses))
        for _ in range(30):
            drift = (there @ np.linalg.inv(pose) - pose @ back) / 2
            pose = expm(drift / max(1, 2 * np.abs(drift[:3, :3]).max())) @ pose
            if np.abs(drift).max() < 1e-7:
                break
        return pose

    def centred(self, warps: Warps, weights: np.ndarray) -> Warps:
        return Warps(warps.matrices @ np.linalg.inv(self.mean_pose(warps, weights)))

    def tuned(self, evidence: np.ndarray) -> "Linear":
        return self

    def like(self, other: "Linear") -> bool:
        return True
