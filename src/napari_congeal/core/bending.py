"""The B-spline warp family: a displacement field under the affine warp, held back by its bending energy."""

import math
from dataclasses import dataclass, replace

import numpy as np

from .families import Step
from .grid import Grid
from .knots import system
from .lanes import padded
from .spline import Spline, bases, separable
from .warps import Warps

_LEAST_AREA = 0.2  # of a cell's own, so that no warp comes near folding
_MOST_KNOTS = 1000
_SOFTEST = 1 / 40  # per knot. Any softer, and a field that has gone astray would argue for being softer still


def knot_grids(shape: tuple[int, ...], spacing: np.ndarray, lattice: Grid) -> list[Grid]:
    """Control points over a lattice: 4, 8 and 16 cells along an image, at least 6 pixels apart."""
    size, extent = np.array(shape), np.array(lattice.shape) * lattice.step
    grids: list[Grid] = []
    for cells in (4, 8, 16):
        step = np.maximum((size * spacing)[size > 1].max() / cells / spacing, 1)
        counts = np.where(
            np.isin(range(3), Grid(shape).free), np.ceil(extent / step - 1e-6).astype(int) + 3, 1
        )
        if grids and (step[1:].max() < 6 or counts.prod() > _MOST_KNOTS):
            break
        origin = lattice.middle[:3] - step * (counts - 1) / 2
        grids.append(Grid(tuple(counts.tolist()), tuple(origin), tuple(step)))
    return grids


def _inside(knots: Grid, per_cell: int) -> Grid:
    """Points over the part of the frame that the knots span."""
    shape = tuple(max(n - 3, 0) * per_cell + 1 for n in knots.shape)
    origin = tuple(o + s * (n > 1) for o, s, n in zip(knots.origin, knots.step, knots.shape, strict=True))
    return Grid(shape, origin, tuple(s / per_cell for s in knots.step))


def _nearest(knots: Grid, grid: Grid) -> list[np.ndarray]:
    """Along each axis, from a field on `grid` to the spline on `knots` that comes nearest to it."""
    return [np.linalg.pinv(basis) for basis in bases(knots, grid)]


def _unfolded(safe: np.ndarray, wanted: Spline) -> Spline:
    """`wanted`, with the control points near any fold drawn back towards `safe` coefficients."""
    # A derivative is a mean of the control points' differences. If none is over ε, no area is under 1 − 3ε.
    steep = [
        np.abs(np.diff(wanted.coefficients, axis=axis)).max((1, 2, 3, 4), initial=0) / step
        for axis, step in enumerate(wanted.knots.step, 2)
    ]
    if not len(rows := np.flatnonzero(1 - 3 * np.max(steep, 0) < _LEAST_AREA)):
        return wanted
    grid, coefficients = _inside(wanted.knots, 3), wanted.coefficients.copy()
    reach = [(basis > 0).T.astype(np.float32) for basis in bases(wanted.knots, grid)]
    for attempt in range(40):
        folds = Spline(coefficients[rows], wanted.knots).determinant(grid) < _LEAST_AREA
        rows, folds = rows[folds.any((1, 2, 3))], folds[folds.any((1, 2, 3))]
        if not len(rows):
            break
        near = separable(folds.astype(np.float32), reach)[:, None] > 0
        coefficients[rows] -= near * (coefficients[rows] - safe[rows]) * (0.5 if attempt < 4 else 1)
    return Spline(coefficients, wanted.knots)


def reframed(warps: Warps, frame: Warps) -> Warps:
    """The same correspondences in a new aligned frame. `frame` maps the old one to it."""
    matrices = warps.matrices @ frame.inverses
    if not warps.spline:
        return Warps(matrices)
    old = warps.spline.knots
    knots = replace(
        old,
        origin=tuple(old.origin + (frame.matrices[0] @ old.middle - old.middle)[:3]),
    )
    grid = _inside(knots, 2)
    points = grid.points()[:, :3]
    before = frame.to_aligned(np.zeros(len(points), int), points)
    there, nearest, (linear, shift) = (
        warps.spline.weights(before),
        _nearest(knots, grid),
        np.hsplit(frame.matrices[0, :3], [3]),
    )
    spline = Spline(np.empty_like(warps.spline.coefficients), knots)
    for coefficients, new in zip(warps.spline.coefficients, spline.coefficients, strict=True):
        field = linear @ (before + there @ coefficients.reshape(3, -1).T).T + shift - points.T
        new[:] = separable(field.reshape(3, *grid.shape), nearest)
    return Warps(matrices, _unfolded(np.zeros_like(spline.coefficients), spline))


@dataclass(frozen=True, eq=False)
class Bending:
    """The prior on a field u is exp(−stiffness / 2 · ∫ |∇∇u|²), with lengths in the finest pixel size."""

    knots: Grid
    spacing: np.ndarray
    stiffness: float
    chosen: bool  # by the user, so that it is not tuned

    def adopt(self, warps: Warps) -> Warps:
        """The same warps on this family's knots."""
        if not warps.spline:
            return Warps(warps.matrices, Spline(np.zeros((len(warps), 3, *self.knots.shape)), self.knots))
        grid = _inside(self.knots, 2)
        through = list(map(np.matmul, _nearest(self.knots, grid), warps.spline.bases(grid)))
        spline = Spline(separable(warps.spline.coefficients, through), self.knots)
        return Warps(warps.matrices, _unfolded(np.zeros_like(spline.coefficients), spline))

    def step(self, warps: Warps, tensor: np.ndarray, force: np.ndarray, tiles: Grid) -> Step:
        assert warps.spline
        equations, count = system(self.knots, tuple(self.spacing)), len(warps)
        axes, weights, cell = equations.axes, bases(self.knots, tiles), min(self.knots.step[1:])
        # The tiles' axes are counted from the last, and their padding is cut off.
        given, area, shape = axes - 3, math.prod(tiles.shape), (count, len(axes), -1, *tiles.shape)
        tensor = tensor[:, given[:, None], given, :area].astype(float).reshape(shape)
        pulls = separable(force[:, given, :area].astype(float).reshape(shape), [w.T for w in weights])
        now, change = warps.spline.coefficients[:, axes], np.zeros_like(warps.spline.coefficients)
        change[:, axes], decided, bending = equations.solve(tensor, pulls, now, tiles, self.stiffness, cell)
        evidence = np.column_stack([decided - len(axes), bending])
        # That count over the total information is the variance of a shift, where there is information.
        error = np.sqrt(len(axes) * np.maximum(decided, 1) / (np.einsum("kaazyx->k", tensor) + 1e-9))
        change /= np.maximum(1, np.linalg.norm(change, axis=1, keepdims=True) / (cell / 4))
        spline = _unfolded(warps.spline.coefficients, Spline(warps.spline.coefficients + change, self.knots))
        moves = (spline.coefficients - warps.spline.coefficients)[:, -force.shape[1] :].astype(np.float32)
        shifts = padded(separable(moves, weights).reshape(*force.shape[:2], -1))
        return Step(Warps(warps.matrices, spline), shifts, error, evidence)

    def centred(self, warps: Warps, weights: np.ndarray) -> Warps:
        assert warps.spline
        now = warps.spline.coefficients
        return Warps(warps.matrices, _unfolded(now, Spline(now - np.average(now, 0, weights), self.knots)))

    def tuned(self, evidence: np.ndarray) -> "Bending":
        """MacKay's rule: the stiffness is the number of parameters that the data decide, over the bending."""
        decided, bending = evidence.mean(0)
        if self.chosen:
            return self
        # Noise alone scatters the bending like a χ². Within a standard deviation of that, prefer the stiffer.
        decided = max(decided, 0.1) + math.sqrt(2 * max(decided, 0) / len(evidence))
        best = np.clip(decided / (bending + 1e-30), self.stiffness / 10, self.stiffness * 10)
        return replace(self, stiffness=float(np.clip(best, _SOFTEST * np.prod(self.knots.shape), 1e6)))

    def like(self, other: "Bending") -> bool:
        return abs(np.log(self.stiffness / other.stiffness)) < 0.3
