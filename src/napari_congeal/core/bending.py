"""The B-spline warp family: a displacement field under the affine warp, held back by its bending energy."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product

import numpy as np
from scipy import linalg, sparse

from .families import Step
from .grid import Grid
from .lanes import padded
from .spline import Spline, separable
from .warps import Warps

_LEAST_AREA = 0.2  # of a cell's own, so that no warp comes near folding
_MOST_KNOTS = 1000
_SOFTEST = 1 / 40  # per knot. Any softer, and a field that has gone astray would argue for being softer still
_TENSION = 2  # strain costs as much as bending does over this fraction of the image, inverted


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


def _through(field: np.ndarray, grid: Grid, knots: Grid) -> Spline:
    """The splines on `knots` that come nearest to a field on `grid`."""
    bases = Spline(field, knots).bases(grid)
    return Spline(separable(field.astype(float), [np.linalg.pinv(basis) for basis in bases]), knots)


def _unfolded(safe: np.ndarray, wanted: Spline) -> Spline:
    """`wanted`, with the control points near any fold drawn back towards `safe` coefficients."""
    grid = _inside(wanted.knots, 3)
    reach = [(basis > 0).T.astype(np.float32) for basis in wanted.bases(grid)]
    coefficients, rows = wanted.coefficients.copy(), np.arange(len(safe))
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
    moves = [warps.spline.at(np.full(len(points), i), before) for i in range(len(warps))]
    field = (before + moves) @ frame.matrices[0, :3, :3].T + frame.matrices[0, :3, 3] - points
    spline = _through(field.swapaxes(1, 2).reshape(len(warps), 3, *grid.shape), grid, knots)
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
        spline = _through(warps.spline.field(grid), grid, self.knots)
        return Warps(warps.matrices, _unfolded(np.zeros_like(spline.coefficients), spline))

    @cached_property
    def _axes(self) -> np.ndarray:
        return np.flatnonzero(np.array(self.knots.shape) > 1)

    @cached_property
    def _numbers(self) -> np.ndarray:
        """The row of each (component, knot). The longest axis runs slowest, for the narrowest band."""
        order = np.argsort(self.knots.shape, kind="stable")[::-1]
        rows = np.arange(np.prod(self.knots.shape) * len(self._axes)).reshape(
            *np.take(self.knots.shape, order), -1
        )
        return rows.transpose(3, *np.argsort(order))

    @cached_property
    def _energy(self) -> sparse.csr_array:
        """R, for which cᵀ R c is the bending energy, from second differences of the control points."""
        cell = self.spacing * self.knots.step
        terms = []
        for a, b in product(self._axes, repeat=2):
            steps = [
                np.diff(np.eye(n), int(k == a) + int(k == b), axis=0) for k, n in enumerate(self.knots.shape)
            ]
            terms.append(
                reduce(sparse.kron, [sparse.csr_array(s.T @ s) for s in steps]) / (cell[a] * cell[b]) ** 2
            )
        side = max(cell * (np.array(self.knots.shape) - 3))
        for a in self._axes:  # a little tension, so that even strain is not free
            steps = [np.diff(np.eye(n), int(k == a), axis=0) for k, n in enumerate(self.knots.shape)]
            terms.append(
                reduce(sparse.kron, [sparse.csr_array(s.T @ s) for s in steps])
                / (cell[a] * side / _TENSION) ** 2
            )
        energy = sparse.kron(
            np.diag(self.spacing[self._axes] ** 2),
            sum(terms) * cell[self._axes].prod() / side ** (len(self._axes) - 2),
        )
        order = np.argsort(self._numbers, axis=None)
        return sparse.csr_array(energy)[order][:, order]

    @cached_property
    def _band(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which sums of `step` lie in the lower band, where in it they go, and R in the same storage."""
        at, to = [], []  # a knot and a near one, on the axes (z, dz, y, dy, x, dx)
        for axis, count in enumerate(self.knots.shape):
            later = [1] * (4 - 2 * axis)
            at.append(np.arange(count).reshape(-1, 1, *later))
            to.append(at[-1] + (np.arange(7) if count > 1 else np.array([3])).reshape(-1, *later))
        padded = np.pad(self._numbers, [(0, 0), *[(3, 3)] * 3], constant_values=-1)
        columns, rows = np.broadcast_arrays(
            self._numbers[:, None, at[0], at[1], at[2]], padded[None, :, to[0], to[1], to[2]]
        )
        taken, size = np.flatnonzero(rows >= columns), self._numbers.size
        rows, columns = rows.ravel()[taken], columns.ravel()[taken]
        band = np.zeros((size, (rows - columns).max() + 1))
        band[columns, rows - columns] = self._energy[rows, columns]
        return taken, columns * band.shape[1] + rows - columns, band

    def step(self, warps: Warps, tensor: np.ndarray, force: np.ndarray, tiles: Grid) -> Step:
        assert warps.spline
        axes, (taken, places, energy) = self._axes, self._band
        bases = warps.spline.bases(tiles)
        # The basis is separable, so the Hessian's band is three small products of the tiles' tensors.
        windows = [
            np.lib.stride_tricks.sliding_window_view(np.pad(b, ((0, 0), (3, 3))), 7, 1)
            if b.shape[1] > 1
            else b[..., None]
            for b in bases
        ]
        pairs = [(b[..., None] * near).reshape(len(b), -1).T for b, near in zip(bases, windows, strict=True)]
        given, count = (
            axes - 3,
            math.prod(tiles.shape),
        )  # axes counted from the last, and tiles without padding
        tensor = (
            tensor[:, given[:, None], given, :count]
            .astype(float)
            .reshape(len(warps), len(axes), -1, *tiles.shape)
        )
        pulls = force[:, given, :count].astype(float).reshape(len(warps), -1, *tiles.shape)
        pulls = separable(pulls, [b.T for b in bases])

        order, cell = np.argsort(self._numbers, axis=None), min(self.knots.step[1:])
        rng = np.random.default_rng(0)
        change, error, evidence = (
            np.zeros_like(warps.spline.coefficients),
            np.zeros(len(warps)),
            np.zeros((len(warps), 2)),
        )
        for i, now in enumerate(warps.spline.coefficients[:, axes].reshape(len(warps), -1)[:, order]):
            probes = rng.choice([-1.0, 1.0], (len(order), 4))  # its own, so that their errors average out
            band = energy * self.stiffness
            band.flat[places] += separable(tensor[i], pairs).ravel()[taken]
            band[:, 0] += (damping := 1 / cell**2 + 1e-11 * band[:, 0].max())
            right = np.column_stack([pulls[i].ravel()[order] - self.stiffness * (self._energy @ now), probes])
            solved = linalg.solveh_banded(band.T, right, overwrite_ab=True, lower=True, check_finite=False)
            change[i, axes] = solved[self._numbers, 0]
            # Random probes give traces: here, of how many parameters the data and not the prior decide.
            held = (
                (probes * (self.stiffness * (self._energy @ solved[:, 1:]) + damping * solved[:, 1:]))
                .sum(0)
                .mean()
            )
            after = now + solved[:, 0]
            evidence[i] = len(order) - held - len(axes), after @ (self._energy @ after)
            # That count over the total information is the variance of a shift, where there is information.
            error[i] = np.sqrt(len(axes) * max(len(order) - held, 1) / (np.trace(tensor[i]).sum() + 1e-9))
        change /= np.maximum(1, np.linalg.norm(change, axis=1, keepdims=True) / (cell / 4))
        spline = _unfolded(warps.spline.coefficients, Spline(warps.spline.coefficients + change, self.knots))
        shifts = separable((spline.coefficients - warps.spline.coefficients)[:, -force.shape[1] :], bases)
        return Step(
            Warps(warps.matrices, spline),
            padded(shifts.reshape(*force.shape[:2], -1).astype(np.float32)),
            error,
            evidence,
        )

    def centred(self, warps: Warps, weights: np.ndarray) -> Warps:
        assert warps.spline
        now = warps.spline.coefficients
        return Warps(warps.matrices, _unfolded(now, Spline(now - np.average(now, 0, weights), self.knots)))

    def tuned(self, evidence: np.ndarray) -> "Bending":
        """MacKay's rule: the stiffness is the number of parameters that the data decide, over the bending."""
        decided, bending = evidence.mean(0)
        if self.chosen:
            return self
        best = np.clip(max(decided, 0.1) / (bending + 1e-30), self.stiffness / 10, self.stiffness * 10)
        return replace(self, stiffness=float(np.clip(best, _SOFTEST * np.prod(self.knots.shape), 1e6)))

    def like(self, other: "Bending") -> bool:
        return abs(np.log(self.stiffness / other.stiffness)) < 0.3
