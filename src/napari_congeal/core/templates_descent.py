"""Minimise D + λR over the components of each pixel, and look images up in the answer.

Component a has a share w of the images, with mean μ and variance s². Its templates are t + c (value - μ):

    D = Σ_a w_a [(t_a - μ_a)² + (1 - c_a)² s_a²]
    R = -Σ_a w_a log p_a,   p_a = Σ_b w_b N(t_a - t_b; σ² + c_a² s_a² + c_b² s_b²)

With one image to a component, this is the paper's cost exactly. A table is (tiles, 2, components, LANES).
"""

from typing import Any

import numpy as np

from .jit import inlined, jit
from .lanes import LANES, lanes
from .simd import WIDTH, aligned, if_less, largest, prefetch, spread, sqrt
from .templates_summary import COUNT, MEAN, SCATTER, VACANT

CENTRE, SLOPE = range(2)
TINY = 1e-12
PEAK = (2 * np.pi) ** -0.5
ROUNDS = 40
TOLERANCE = 0.6  # in σ, over the number of components: a tile is done when no pixel moves by more, RMS
COOLING = 0.8  # of σ², each round


def fit(summary: np.ndarray, table: np.ndarray, lam: float, sigma: float | None) -> np.ndarray:
    """Fill `table`, and return the mean, entropy and distortion, tiled. With no `sigma`, by histogram."""
    density = np.empty_like(summary[:, COUNT])
    if sigma is None:
        _quantise(summary, table, density, lam)
    else:
        size = summary.shape[2]
        _descend(
            summary, table, density, lam, sigma, aligned((9, size, LANES)), aligned((2, size, size, LANES))
        )
    return _average(summary, table, np.log(density, out=density))


@jit
def _descend(
    summary: np.ndarray,
    table: np.ndarray,
    density: np.ndarray,
    lam: float,
    sigma: float,
    rows: np.ndarray,
    pairs: np.ndarray,
) -> None:
    size, parts, out, densities = summary.shape[2], lanes(summary), lanes(table), lanes(density)
    share, mean, variance, centre = lanes(rows[0]), lanes(rows[1]), lanes(rows[2]), lanes(rows[3])
    slope, blur, p, pull, ground = (
        lanes(rows[4]),
        lanes(rows[5]),
        lanes(rows[6]),
        lanes(rows[7]),
        lanes(rows[8]),
    )
    links, curves = lanes(pairs[0]), lanes(pairs[1])
    enough = (TOLERANCE * sigma / size) ** 2
    for tile in range(len(summary)):
        total = spread(TINY, LANES)
        for a in range(size):
            total += parts[tile, COUNT, a]
        for a in range(size):
            count = parts[tile, COUNT, a]
            share[a], variance[a] = count / total, parts[tile, SCATTER, a] / (count + TINY)
            mean[a] = centre[a] = if_less(0, count, parts[tile, MEAN, a], 0)
            slope[a] = 1
        # A kernel much narrower than √λ cannot see the neighbours that it would pay to join, so start wide.
        width, settled = max(sigma**2, lam / 2), lam == 0
        for turn in range(ROUNDS + 1):
            for a in range(size):
                blur[a] = slope[a] * slope[a] * variance[a] + width / 2
            _parzen(size, share, centre, blur, links, curves, p)
            if settled:
                break
            _bound(size, share, blur, p, links, curves, slope, lam, ground)
            moved = _solve(size, share, mean, links, centre, pull, ground)
            settled = turn == ROUNDS - 1 or (width == sigma**2 and moved < enough)
            width = sigma**2 if settled else max(sigma**2, width * (COOLING if turn < 16 else 0.1))
        for a in range(size):
            out[tile, CENTRE, a], out[tile, SLOPE, a], densities[tile, a] = centre[a], slope[a], p[a]


@inlined
def _parzen(size: int, share: Any, centre: Any, blur: Any, links: Any, curves: Any, p: Any) -> None:
    """The density at each component and, for each pair b > a, -N'/d and -N'' of their kernel N(d)."""
    for a in range(size):
        p[a] = share[a] * PEAK / sqrt(blur[a] * 2) + TINY
    for a in range(size):
        for b in range(a + 1, size):
            precision, gap = 1 / (blur[a] + blur[b]), centre[a] - centre[b]
            z2 = gap * gap * precision
            e = if_less(z2, 32, z2 * (z2 * 2.0**-15 - 2.0**-7) + 1, 0)  # exp(-z²/2) is its 64th power
            for _ in range(6):
                e *= e
            kernel = e * sqrt(precision) * PEAK
            p[a] += share[b] * kernel
            p[b] += share[a] * kernel
            links[a, b], curves[a, b] = kernel * precision, kernel * precision * (1 - z2)


@inlined
def _bound(
    size: int, share: Any, blur: Any, p: Any, links: Any, curves: Any, slope: Any, lam: float, curvature: Any
) -> None:
    """Bound λR by springs between the components, left in `links`, and update the slopes. Inverts `p`.

    Of each spring's 1/p_a + 1/p_b, the second term is a template's effect on the others' rate. It is the
    one that a frozen density drops, and it makes the slope of D(R) equal to -λ.
    """
    for a in range(size):
        p[a] = lam / 2 / p[a]
        curvature[a] = share[a] * p[a] * PEAK / (blur[a] * sqrt(blur[a] * 2))
    for a in range(size):
        for b in range(a + 1, size):
            stiffness = p[a] + p[b]
            links[a, b] *= stiffness * share[a] * share[b]
            curvature[a] += stiffness * curves[a, b] * share[b]
            curvature[b] += stiffness * curves[a, b] * share[a]
        slope[a] = 1 / if_less(0, curvature[a], curvature[a] + 1, 1)


@inlined
def _solve(size: int, share: Any, mean: Any, links: Any, centre: Any, pull: Any, ground: Any) -> float:
    """Solve (diag(share) + Laplacian(links)) centre = share · mean; return the largest squared movement.

    The elimination carries the row sums and never subtracts, so float32 is enough however stiff the links.
    """
    for a in range(size):
        ground[a], pull[a] = share[a] + TINY, share[a] * mean[a]
    for a in range(size):
        pivot = ground[a]
        for b in range(a + 1, size):
            pivot += links[a, b]
        links[a, a] = inverse = 1 / pivot
        for b in range(a + 1, size):
            factor = links[a, b] * inverse
            ground[b] += factor * ground[a]
            pull[b] += factor * pull[a]
            for c in range(b + 1, size):
                links[b, c] += factor * links[a, c]
    moved = spread(0, LANES)
    for a in range(size - 1, -1, -1):
        new = pull[a]
        for b in range(a + 1, size):
            new += links[a, b] * centre[b]
        new *= links[a, a]
        moved += share[a] * (new - centre[a]) * (new - centre[a])
        centre[a] = new
    return largest(moved)


@jit
def _quantise(summary: np.ndarray, table: np.ndarray, density: np.ndarray, lam: float) -> None:
    """Entropy-constrained quantisation: each level moves to the one that costs it least, in turn."""
    size = summary.shape[2]
    mass, choice = np.empty(size), np.empty(size, np.intp)
    for tile in range(len(summary)):
        for x in range(LANES):
            count, level = summary[tile, COUNT, :, x], summary[tile, MEAN, :, x]
            mass[:], total = 0, max(count.sum(), 1)
            for a in range(size):  # equal levels stand side by side until the summary is full
                choice[a] = choice[a - 1] if a and level[a] == level[a - 1] else a
                mass[choice[a]] += count[a]
            for _ in range(ROUNDS):
                moved = False
                for a in range(size):
                    now = choice[a]
                    for b in range(size):
                        if b != now and count[a] > 0 and mass[b] > 0:
                            loss = (level[a] - level[b]) ** 2 - (level[a] - level[now]) ** 2
                            if loss < lam * np.log(mass[b] / mass[now]):
                                mass[now] -= count[a]
                                mass[b] += count[a]
                                choice[a], now, moved = b, b, True
                if not moved:
                    break
            for a in range(size):
                table[tile, CENTRE, a, x], table[tile, SLOPE, a, x] = level[choice[a]], 0
                density[tile, a, x] = max(mass[choice[a]] / total, TINY)


@jit
def _average(summary: np.ndarray, table: np.ndarray, log_density: np.ndarray) -> np.ndarray:
    result = np.empty((3, len(summary), LANES), np.float32)
    parts, fitted, logs, maps = lanes(summary), lanes(table), lanes(log_density), lanes(result)
    for tile in range(len(summary)):
        total = mean = entropy = distortion = spread(0, LANES)
        for a in range(summary.shape[2]):
            count, centre, lost = parts[tile, COUNT, a], fitted[tile, CENTRE, a], 1 - fitted[tile, SLOPE, a]
            shift = centre - parts[tile, MEAN, a]
            total += count
            mean += count * centre
            entropy -= count * logs[tile, a]
            distortion += count * shift * shift + lost * lost * parts[tile, SCATTER, a]
        # 0 / 0 is the NaN of an unseen pixel.
        maps[0, tile], maps[1, tile], maps[2, tile] = mean / total, entropy / total, distortion / total
    return result


@jit
def look_up(summary: np.ndarray, table: np.ndarray, images: np.ndarray, reach: float) -> np.ndarray:
    """The templates of tiled images, by the nearest component. Only `reach` of the gap to it can be noise."""
    result = np.empty_like(images)
    parts, fitted, values, out = lanes(summary), lanes(table), lanes(images), lanes(result)
    size = summary.shape[2] * LANES
    for tile in range(len(summary)):
        for at in range(0, size, WIDTH):  # the wait for memory is most of the time, unless it is overlapped
            prefetch(summary, (3 * tile + 6 + MEAN) * size + at)
            prefetch(table, (2 * tile + 4) * size + at)
            prefetch(table, (2 * tile + 5) * size + at)
        for i in range(len(images)):
            # Where no image that counts was seen, a value stays as it is.
            centre = value = values[i, tile]
            nearest, gap, slope = spread(VACANT / 2, LANES), spread(0, LANES), spread(0, LANES)
            for a in range(summary.shape[2]):
                offset = value - parts[tile, MEAN, a]
                distance = abs(offset)
                centre = if_less(distance, nearest, fitted[tile, CENTRE, a], centre)
                slope = if_less(distance, nearest, fitted[tile, SLOPE, a], slope)
                gap = if_less(distance, nearest, offset, gap)
                nearest = if_less(distance, nearest, distance, nearest)
            within = if_less(gap, -reach, -reach, if_less(reach, gap, reach, gap))
            out[i, tile] = centre + slope * within + (gap - within)
    return result
