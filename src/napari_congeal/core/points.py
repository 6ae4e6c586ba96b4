"""Joint alignment of point sets: move each so that all points together have the least entropy.

The sets need not be of one size, and no point is matched to another. One Parzen density serves all points.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.spatial import KDTree

from .jit import jit
from .parallel import THREADS, drain
from .settings import Settings, Stages

REACH = 4.0  # of the kernel, in σ
FLOOR = float(np.exp(-(REACH**2) / 2))  # under the density, so that a point with no partner does not pull
KEY_POINTS = 2000  # the density is estimated from whole sets, about this many points in all
TRIES = np.array([0, 1, -1, 2, -2, 3, -3, 4, -4]) / 4
TURN = np.pi / 6  # the widest try: more would confuse the like sides of a blurred set
SEARCHES, STEPS = 10, 60


@dataclass(frozen=True, eq=False)
class PointAlignment:
    """What `align_points` found. Points are rows of (set, [z,] y, x), in the order given.

    Attributes:
        matrices: (K, d+1, d+1), from each set to the aligned frame, which is the sets' mean pose.
        aligned: The moved points.
        templates: The same, drawn towards the density's modes as far as λ allows.
        path: The matrices at the start and after each sweep, (sweeps + 1, K, d+1, d+1).
        sigma: The final width of the kernel, in the points' units.
        lam: λ, in their units squared.
    """

    matrices: np.ndarray
    aligned: np.ndarray
    templates: np.ndarray
    path: np.ndarray
    sigma: float
    lam: float


def align_points(
    points: Any,
    transform: Literal["translation", "rigid"] = "translation",
    lam: float | None = None,
    *,
    sigma: float | None = None,
    stages: Stages = "both",
) -> PointAlignment:
    """Align sets of 2-D or 3-D points jointly, with no correspondences and no reference set.

    Args:
        points: Rows of (set, [z,] y, x), as in a Points layer, or a sequence of (n, d) arrays.
        transform: "translation" or "rigid".
        lam: λ, which acts on `templates` only. By default 2σ².
        sigma: A fixed kernel width. By default it narrows, from the size of a set to the points' scatter.
        stages: The coordinate search, the gradient steps ("gauss-newton"), or both.

    Examples:
        >>> shape = np.array([[0.0, 0], [0, 9], [4, 1], [7, 7]])
        >>> align_points([shape, shape + [6, -2]]).matrices[:, :2, 2].round(2).tolist()
        [[3.0, -1.0], [-3.0, 1.0]]
    """
    return drain(point_steps(points, Settings(transform, lam, sigma=sigma, stages=stages)))


def point_steps(points: Any, settings: Settings) -> Generator[float, None, PointAlignment]:
    """The work of `align_points`, yielding the fraction done."""
    if settings.transform not in ("translation", "rigid"):
        raise ValueError('Points would shrink to one spot under that warp: use "translation" or "rigid".')
    rows = _rows(points)
    sets = _Sets(rows, settings.transform == "rigid")
    sigma = settings.sigma or sets.radius / 2
    path = [sets.matrices.copy()]
    plan = ["search"] * SEARCHES * (settings.stages != "gauss-newton")
    if plan and not settings.sigma:
        # A wide kernel sees only the outline of a set, which a field of view holds still. If the sets are
        # the same points over again, the shift that most pairs agree on is a better start.
        voted = _Sets(rows, sets.rigid)
        run = math.isqrt(len(sets.present))  # sets that share an anchor, so that errors add up slowly
        for n, i in enumerate(sets.present[1:]):
            last = sets.present[n // run * run]
            voted.move(i, np.eye(sets.ndim), _commonest_shift(voted.moved[i], voted.moved[last]))
            yield 0.0
        if voted.scatter() < voted.spacing() / 4:
            sets, sigma, plan = voted, 3 * voted.scatter(), []
    plan += ["gradient"] * STEPS * (settings.stages != "search")
    for sweep, stage in enumerate(plan):
        before = np.concatenate(sets.moved)
        for i in sets.present:
            if stage == "search":
                sets.search(i, sigma, 0.7**sweep)
            else:
                sets.descend(i, sigma)
            yield (sweep + i / len(sets.moved)) / len(plan)
        sets.centre()
        path.append(sets.matrices.copy())
        wider, sigma = sigma, settings.sigma or min(sigma, max(0.7 * sigma, sets.scatter()))
        still = np.abs(np.concatenate(sets.moved) - before).max() < 0.003 * sigma
        if stage == "gradient" and still and sigma > 0.95 * wider:
            break
    lam = 2 * sigma**2 if settings.lam is None else settings.lam
    aligned, templates = rows.copy(), rows.copy()
    for i in sets.present:
        mine, modes = rows[:, 0] == i, _mean_shift(sets.moved[i], sets.others(i), sigma)[1]
        aligned[mine, 1:] = sets.moved[i]
        templates[mine, 1:] = sets.moved[i] + (modes - sets.moved[i]) * lam / (lam + 2 * sigma**2)
    return PointAlignment(sets.matrices, aligned, templates, np.array(path), float(sigma), float(lam))


def _rows(points: Any) -> np.ndarray:
    advice = "Give rows of (set, y, x) or (set, z, y, x), or a list of (n, 2) or (n, 3) arrays."
    try:
        if np.ndim(points[0]) == 2:
            points = np.concatenate(
                [np.insert(np.array(each, float), 0, i, 1) for i, each in enumerate(points)]
            )
        rows = np.array(points, float)
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(f"These are not sets of points. {advice}") from error
    if rows.ndim != 2 or rows.shape[1] not in (3, 4):
        raise ValueError(f"Points shaped {rows.shape} are not sets of 2-D or 3-D points. {advice}")
    if not np.isfinite(rows).all():
        raise ValueError("Some coordinates are NaN or infinite. Remove those points.")
    if (rows[:, 0] % 1).any() or not 0 <= rows[:, 0].min() <= rows[:, 0].max() < 10**6:
        raise ValueError(f"The first column must count the sets, from 0 and up to a million. {advice}")
    if np.ptp(rows[:, 0]) == 0:
        raise ValueError("All the points are in one set. Give two or more sets.")
    return rows


class _Sets:
    """The sets as they move. Each move is seen by the next set at once, so two sets cannot swap places."""

    def __init__(self, rows: np.ndarray, rigid: bool) -> None:
        index, self.rigid, self.ndim = rows[:, 0].astype(int), rigid, rows.shape[1] - 1
        self.present = np.unique(index)
        self.moved = np.split(rows[np.argsort(index, kind="stable"), 1:], np.cumsum(np.bincount(index))[:-1])
        self.matrices = np.tile(np.eye(self.ndim + 1), (len(self.moved), 1, 1))
        self.centres = np.array([self.moved[i].mean(0) for i in self.present])
        self.extent = float(np.ptp(self.centres, axis=0).max())
        self.radius = float(np.sqrt(rows[:, 1:].var(0).mean())) or 1.0
        keys = int(np.clip(len(self.present) * KEY_POINTS / len(rows), 2, len(self.present)))
        self.keys = self.present[np.linspace(0, len(self.present) - 1, keys).round().astype(int)]

    def others(self, i: int) -> np.ndarray:
        points = np.concatenate([self.moved[key] for key in self.keys if key != i])
        return points[np.argsort(points[:, 0])]

    def move(self, i: int, rotation: np.ndarray, shift: np.ndarray) -> None:
        self.moved[i] = self.moved[i] @ rotation.T + shift
        self.matrices[i, :-1] = rotation @ self.matrices[i, :-1]
        self.matrices[i, :-1, -1] += shift

    def search(self, i: int, sigma: float, scale: float) -> None:
        """For each parameter in turn, try a few values and keep the one of least rate."""
        others, eye = self.others(i), np.eye(self.ndim)
        for a, b in zip(*np.triu_indices(self.ndim), strict=True):
            if a == b:
                moves = [(eye, eye[a] * step) for step in TRIES * scale * max(self.extent, self.radius)]
            elif self.rigid:
                centre, turn = self.moved[i].mean(0), np.outer(eye[a], eye[b]) - np.outer(eye[b], eye[a])
                turns = (eye + np.sin(t) * turn + (1 - np.cos(t)) * turn @ turn for t in TRIES * scale * TURN)
                moves = [(rotation, centre - rotation @ centre) for rotation in turns]
            else:
                continue
            probes = self.moved[i][:: len(self.moved[i]) // 200 + 1]
            tried = np.concatenate([probes @ rotation.T + shift for rotation, shift in moves])
            log_density = np.log(_mean_shift(tried, others, sigma)[0]).reshape(len(moves), -1).sum(1)
            self.move(i, *moves[log_density.argmax()])

    def descend(self, i: int, sigma: float) -> None:
        """Fit the set to its mean-shift points, which is Gauss-Newton with the templates eliminated."""
        density, modes = _mean_shift(self.moved[i], self.others(i), sigma)
        weights = (1 - FLOOR / density + 1e-12)[:, None]
        here, there = (np.sum(weights * each, 0) / weights.sum() for each in (self.moved[i], modes))
        rotation = np.eye(self.ndim)
        if self.rigid:  # the last term leaves a set that has no orientation as it is
            rotation = _nearest_rotation(
                (modes - there).T @ (weights * (self.moved[i] - here)) + 1e-9 * sigma**2 * rotation
            )
        self.move(i, rotation, there - rotation @ here)

    def centre(self) -> None:
        """Remove the mean motion, or all sets would drift together."""
        matrices = self.matrices[self.present]
        rotation = _nearest_rotation(matrices[:, :-1, :-1].sum(0)).T
        now = np.mean([self.moved[i].mean(0) for i in self.present], 0)
        for i in self.present:
            self.move(i, rotation, self.centres.mean(0) - rotation @ now)

    def spacing(self) -> float:
        """The typical distance between neighbours in a set."""
        sets = (self.moved[key] for key in self.keys[:20])
        return float(np.median(np.concatenate([KDTree(each).query(each, [2])[0] for each in sets])))

    def scatter(self) -> float:
        """The typical distance from a point to the nearest one of the next set."""
        pairs = zip(self.keys[:20], self.keys[1:21], strict=False)
        distances = np.concatenate([KDTree(self.moved[b]).query(self.moved[a])[0] for a, b in pairs])
        return max(float(np.quantile(distances, 0.4)), 1e-3 * self.radius)


def _commonest_shift(points: np.ndarray, onto: np.ndarray) -> np.ndarray:
    """The place where the differences between all pairs lie closest together."""
    inner = np.argsort(np.square(points - points.mean(0)).sum(1))[: max(12, 10_000 // len(onto))]
    shifts = (onto - points[inner, None]).reshape(-1, points.shape[1])
    votes = max(1, min(len(inner), len(onto)) // 3)
    # Most points have a pair there, so the pairs of a few are enough to look at.
    tried = shifts.reshape(len(inner), -1)[:: len(inner) // 24 + 1].reshape(-1, points.shape[1])
    distances, nearest = KDTree(shifts, balanced_tree=False).query(
        tried, range(1, votes + 1), workers=THREADS
    )
    return shifts[nearest[distances[:, -1].argmin()]].mean(0)


def _nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    u, _, vt = np.linalg.svd(matrix)
    u[:, -1] *= np.sign(np.linalg.det(u @ vt))
    return u @ vt


@jit
def _mean_shift(points: np.ndarray, others: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """The unscaled density at `points`, and its local means. `others` are sorted by their first axis."""
    density, modes = np.full(len(points), FLOOR), points * FLOOR
    starts = np.searchsorted(others[:, 0], points[:, 0] - REACH * sigma)
    for i in range(len(points)):
        for j in range(starts[i], len(others)):
            if others[j, 0] > points[i, 0] + REACH * sigma:
                break
            square = 0.0
            for axis in range(points.shape[1]):
                square += ((points[i, axis] - others[j, axis]) / sigma) ** 2
            if square < REACH**2:
                kernel = np.exp(-square / 2) - FLOOR
                density[i] += kernel
                for axis in range(points.shape[1]):
                    modes[i, axis] += kernel * others[j, axis]
        for axis in range(points.shape[1]):
            modes[i, axis] /= density[i]
    return density, modes
