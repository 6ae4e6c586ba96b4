"""The normal equations of a B-spline's control points: their order, their bending energy and their band."""

import ctypes
from functools import cache, cached_property, lru_cache
from itertools import product
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address
from scipy import sparse

from .grid import Grid
from .jit import jit
from .spline import bases, separable

_TENSION = 2  # strain costs as much as bending does over this fraction of the image, inverted


@jit
def _assemble(
    energy: np.ndarray,
    stiffness: float,
    sums: np.ndarray,
    taken: np.ndarray,
    places: np.ndarray,
    band: np.ndarray,
) -> None:
    for n in range(len(band)):
        band[n] = stiffness * energy[n]
    for n in range(len(taken)):
        band[places[n]] += sums[taken[n]]


@cache
def _dpbsv() -> Any:
    address = get_cython_function_address("scipy.linalg.cython_lapack", "dpbsv")
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 9)(address)


def _solve_banded(band: np.ndarray, right: np.ndarray) -> None:
    """`right[:] = solveh_banded(band.T, right.T, lower=True).T`, which would hold the GIL."""
    (size, width), failed = band.shape, ctypes.c_int()
    n, kd, nrhs, ldab = (ctypes.byref(ctypes.c_int(each)) for each in (size, width - 1, len(right), width))
    _dpbsv()(b"L", n, kd, nrhs, band.ctypes, ldab, right.ctypes, n, ctypes.byref(failed))
    if failed.value:
        raise np.linalg.LinAlgError("The B-spline's equations are not positive definite.")


class System:
    """What a grid of control points decides, whatever the images. Get it from `system`."""

    def __init__(self, knots: Grid, spacing: tuple[float, ...]) -> None:
        self.knots, self.spacing = knots, np.array(spacing)
        self.axes = np.flatnonzero(np.array(knots.shape) > 1)
        # The row of each (component, knot). The longest axis runs slowest, for the narrowest band.
        slowest = np.argsort(knots.shape, kind="stable")[::-1]
        rows = np.arange(np.prod(knots.shape) * len(self.axes)).reshape(*np.take(knots.shape, slowest), -1)
        self.numbers = rows.transpose(3, *np.argsort(slowest))
        self.order = np.argsort(self.numbers, axis=None)

    @cached_property
    def energy(self) -> sparse.csr_array:
        """R, for which cᵀ R c is the bending energy, from second differences of the control points."""
        shape, axes, cell = self.knots.shape, self.axes, self.spacing * self.knots.step

        def squared(*along: Any) -> Any:
            steps = [np.diff(np.eye(n), along.count(k), axis=0) for k, n in enumerate(shape)]
            z, y, x = (each.T @ each for each in steps)
            return np.kron(np.kron(z, y), x) / cell[list(along)].prod() ** 2

        side = max(cell * (np.array(shape) - 3))
        bending = sum(squared(a, b) for a, b in product(axes, repeat=2))
        tension = sum(map(squared, axes)) * (_TENSION / side) ** 2  # so that even strain is not free
        one = sparse.csr_array((bending + tension) * cell[axes].prod() / side ** (len(axes) - 2))
        return sparse.csr_array(sparse.kron(np.diag(self.spacing[axes] ** 2), one))[self.order][:, self.order]

    @cached_property
    def _band(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of the data's sums lie in the lower band, where in it they go, and R in the same storage."""
        at, to = [], []  # a knot and a near one, on the axes (z, dz, y, dy, x, dx)
        for axis, count in enumerate(self.knots.shape):
            later = [1] * (4 - 2 * axis)
            at.append(np.arange(count).reshape(-1, 1, *later))
            to.append(at[-1] + (np.arange(7) if count > 1 else np.array([3])).reshape(-1, *later))
        padded = np.pad(self.numbers, [(0, 0), *[(3, 3)] * 3], constant_values=-1)
        columns, rows = np.broadcast_arrays(
            self.numbers[:, None, at[0], at[1], at[2]], padded[None, :, to[0], to[1], to[2]]
        )
        taken = np.flatnonzero(rows >= columns)
        rows, columns = rows.ravel()[taken], columns.ravel()[taken]
        band = np.zeros((len(self.order), (rows - columns).max() + 1))
        band[columns, rows - columns] = self.energy[rows, columns]
        return taken, columns * band.shape[1] + rows - columns, band

    @cached_property
    def _probes(self) -> tuple[np.ndarray, np.ndarray]:
        """16 sets of vectors z, for which Σ zᵀ A z estimates the trace of any A; and R times them.

        The data decide little but the affine part of a stiff spline, and random signs would measure that
        badly. So that part is taken exactly. Images take turns at the sets, so that errors average out.
        """
        linear = np.linalg.qr(self.knots.points()[:, [*self.axes, 3]])[0].T
        affine = np.kron(np.eye(len(self.axes)), linear)[:, self.order]
        signs = np.random.default_rng(0).choice([-1, 1], (16, 3, len(self.order))) / np.sqrt(3)
        probes = np.concatenate([np.tile(affine, (16, 1, 1)), signs - signs @ affine.T @ affine], 1)
        return probes, (probes.reshape(-1, len(self.order)) @ self.energy).reshape(probes.shape)

    def solve(
        self,
        tensors: np.ndarray,
        pulls: np.ndarray,
        now: np.ndarray,
        tiles: Grid,
        stiffness: float,
        cell: float,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each image's change of coefficients, how many of them the data decide, and its new bending.

        `tensors` is (B, axes, axes, *tiles.shape). `pulls` and `now` are (B, axes, *knots.shape).
        """
        (taken, places, energy), (sets, bent) = self._band, self._probes
        now, pulls = (each.reshape(len(now), -1)[:, self.order] for each in (now, pulls))
        change, decided = pulls - stiffness * (self.energy @ now.T).T, np.empty(len(now))
        band, right = np.empty_like(energy), np.empty((1 + sets.shape[1], len(self.order)))
        for i, tensor in enumerate(tensors):
            sums, probes = separable(tensor, _pairs(self.knots, tiles)), sets[i % len(sets)]
            _assemble(energy.ravel(), stiffness, sums.ravel(), taken, places, band.ravel())
            band[:, 0] += (damping := 1 / cell**2 + 1e-11 * band[:, 0].max())
            right[0], right[1:] = change[i], probes
            _solve_banded(band, right)
            prior = np.vdot(stiffness * bent[i % len(sets)] + damping * probes, right[1:])
            change[i], decided[i] = right[0], np.vdot(probes, probes) - prior
        after = (now + change).T
        return change[:, self.numbers], decided, (after * (self.energy @ after)).sum(0)


system = lru_cache(4)(System)


@lru_cache(8)
def _pairs(knots: Grid, tiles: Grid) -> list[np.ndarray]:
    """Along each axis, the products of a control point's weights with those of the seven around it."""
    pairs = []
    for basis in bases(knots, tiles):
        rim = 3 * (basis.shape[1] > 1)
        near = np.lib.stride_tricks.sliding_window_view(np.pad(basis, ((0, 0), (rim, rim))), 2 * rim + 1, 1)
        pairs.append((basis[..., None] * near).reshape(len(basis), -1).T)
    return pairs
