"""The linear warp families, and what the solver asks of any family."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, product
from typing import Any, NamedTuple, Protocol

import numpy as np

from .grid import Grid
from .jit import jit
from .warps import Warps


class Step(NamedTuple):
    """One Gauss-Newton step for a block of images. Lengths are RMS over the image, in pixels."""

    warps: Warps
    shifts: np.ndarray  # (B, tiles, 3): how far the step moves each tile
    error: np.ndarray  # (B,): the standard error of the warp
    evidence: np.ndarray  # (B, 2): for a prior, how many parameters the data decided, and their energy


class Family(Protocol):
    def step(self, warps: Warps, tensor: np.ndarray, force: np.ndarray, tiles: Grid) -> Step:
        """Minimise Σ_tiles ½ sᵀ tensor s − forceᵀ s over the family's small shifts s, and apply them."""

    def centred(self, warps: Warps, weights: np.ndarray) -> Warps:
        """The same correspondences, in the frame of the weighted mean pose."""

    def tuned(self, evidence: np.ndarray) -> "Family":
        """The family to use in the next sweep."""

    def like(self, other: Any) -> bool:
        """Whether tuning `other` into this family changed too little to sweep again for."""


@jit
def _product(left: np.ndarray, right: np.ndarray, scale: float, plus: float, out: np.ndarray) -> None:
    """out = scale · left @ right + plus · identity, for 4 x 4 matrices; `out` may be `right`."""
    for b in range(4):
        column = right[0, b], right[1, b], right[2, b], right[3, b]
        for a in range(4):
            total = (
                left[a, 0] * column[0]
                + left[a, 1] * column[1]
                + left[a, 2] * column[2]
                + left[a, 3] * column[3]
            )
            out[a, b] = scale * total + plus * (a == b)


@jit
def _exponentials(matrices: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(matrices)):
        for order in range(12, 0, -1):
            _product(matrices[i], out[i], 1 / order, 1.0, out[i])


def expm(matrices: np.ndarray) -> np.ndarray:
    """The exponentials of many small motions, by their series. scipy's takes them one at a time."""
    out = np.zeros(matrices.shape)
    _exponentials(matrices.reshape(-1, 4, 4), out.reshape(-1, 4, 4))
    return out


def logm(matrices: np.ndarray) -> np.ndarray:
    """sinh(log M), which stands in for log M: it stays in a family's algebra, and has no branch cut."""
    return (matrices - np.linalg.inv(matrices)) / 2


@jit
def _assemble(tensor: np.ndarray, jacobian: np.ndarray, out: np.ndarray) -> None:
    """out += Σ_tiles Jᵀ tensor J."""
    for i in range(len(tensor)):
        for t in range(len(jacobian)):
            s, j = tensor[i, t], jacobian[t]
            for p in range(j.shape[1]):
                z = s[0, 0] * j[0, p] + s[0, 1] * j[1, p] + s[0, 2] * j[2, p]
                y = s[1, 0] * j[0, p] + s[1, 1] * j[1, p] + s[1, 2] * j[2, p]
                x = s[2, 0] * j[0, p] + s[2, 1] * j[1, p] + s[2, 2] * j[2, p]
                for q in range(p + 1):
                    out[i, p, q] = out[i, q, p] = out[i, p, q] + z * j[0, q] + y * j[1, q] + x * j[2, q]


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
        matrices = warps.matrices @ expm((amounts @ self.generators.reshape(-1, 16)).reshape(-1, 4, 4))
        # An image that matches nothing is pushed about at random. This only keeps its numbers finite.
        sound = (np.abs(matrices[:, :3, :3]).max((1, 2)) < 10) & (np.linalg.det(matrices) > 0.01)
        return Warps(np.where(sound[:, None, None], matrices, warps.matrices), warps.spline)

    @lru_cache(8)  # noqa: B019 - the family is a few small matrices
    def jacobian(self, tiles: Grid) -> np.ndarray:
        """(tiles, 3, P): how each parameter shifts each tile."""
        return np.ascontiguousarray(
            (tiles.points() @ self.generators[:, :3].transpose(1, 2, 0)).swapaxes(0, 1)
        )

    def step(self, warps: Warps, tensor: np.ndarray, force: np.ndarray, tiles: Grid) -> Step:
        jacobian = self.jacobian(tiles)
        flat, count = jacobian.reshape(-1, len(self.generators)), len(self.generators)
        # Damping keeps an image with no texture still. It does not change where the steps come to rest.
        hessian = np.tile(np.eye(count) / max(*tiles.step, 4) ** 2, (len(warps), 1, 1))
        _assemble(tensor, jacobian, hessian)
        covariance = np.linalg.inv(hessian)
        amounts = (covariance @ (force.reshape(len(warps), -1) @ flat)[..., None])[..., 0]
        longest = min(max(tiles.step), max(np.multiply(tiles.shape, tiles.step)) / 10)
        amounts /= np.maximum(1, np.linalg.norm(amounts, axis=1, keepdims=True) / longest)
        error = np.sqrt(np.trace(covariance, axis1=1, axis2=2))
        shifts = (amounts @ flat.T).reshape(force.shape)
        return Step(self.moved(warps, amounts), shifts, error, np.zeros((len(warps), 2)))

    def mean_pose(self, warps: Warps, weights: np.ndarray) -> np.ndarray:
        """The matrix F for which the warps M F⁻¹ have a weighted mean log of zero."""
        pose = np.eye(4)
        for _ in range(30):
            drift = np.average(logm(warps.matrices @ np.linalg.inv(pose)), 0, weights)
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
