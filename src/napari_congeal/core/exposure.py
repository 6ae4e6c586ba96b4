"""An image's gain and smooth background, by regressing its residual on the mean and on a quadratic."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .fit import Fit
from .grid import Grid
from .jit import jit
from .lanes import LANES, lanes, padded, vectors
from .matrices import invert
from .shading import quadratics
from .simd import spread, total
from .tiles import Summary, Tiles


class Exposure(NamedTuple):
    change: np.ndarray  # (B, C): the regression of the residual on the mean
    level: np.ndarray  # (B, C, tiles): and on the quadratic
    gain: np.ndarray  # the new ones, as in a `Fit`
    background: np.ndarray


@lru_cache(8)
def _quadratics(tiles: Grid) -> tuple[np.ndarray, np.ndarray]:
    forms, terms = quadratics(tiles)
    return forms, padded(terms)


@jit
def _regress(
    means: np.ndarray, s: Summary, noise: np.ndarray, forms: np.ndarray, terms: np.ndarray,
    normal: np.ndarray, work: np.ndarray, changes: np.ndarray, levels: np.ndarray, gains: np.ndarray,
    backgrounds: np.ndarray,
) -> None:  # fmt: skip
    (images, channels, tiles), size = levels.shape[:3], len(forms)
    mean, term, level = lanes(means), lanes(terms), lanes(levels)
    for i in range(images):
        for c in range(channels):
            for a in range(size - 1, -1, -1):
                for b in range(a + 3):  # the last two are the residual and the mean
                    summed = spread(0, LANES)
                    for t in range(tiles):
                        summed += term[a, t] * (
                            mean[0, i, c, t] * term[b, t] if b <= a else mean[b - a, i, c, t]
                        )
                    if b <= a:
                        normal[a, b] = normal[b, a] = total(summed)
                    else:
                        work[b - a - 1, a] = total(summed)
                normal[a, a] += 1e-6 * normal[-1, -1] + 1e-9
            invert(normal)
            # The quadratics through the residual and through the mean; the gain is fitted to what they leave.
            rr, ru, uu = s.rr[i, c], s.ru[i, c], s.uu[i, c]
            for a in range(size):
                r = u = 0.0
                for b in range(size):
                    r, u = r + normal[a, b] * work[0, b], u + normal[a, b] * work[1, b]
                work[2, a], work[3, a] = r, u
                rr, ru, uu = rr - work[0, a] * r, ru - work[0, a] * u, uu - work[1, a] * u
            contrast = max(uu, 0.0) + 20 * s.variance[i, c]
            changes[i, c] = change = min(max(ru / contrast, -1.0), 3.0)
            # Regression gives an image that is unlike the others too low a gain, and dividing by that would
            # make it loud. So the gain also counts the image's own detail, as far as that is more than noise.
            unlike = max(rr - change * ru - 2 * noise[c] / gains[i, c] ** 2 * s.n[i, c], 0.0)
            squared = (1 + change) ** 2 + unlike / contrast
            if (
                s.heard[i, c] <= 0.4
            ):  # most of the detail was set aside as outlying: match the contrast instead
                squared = (s.mine[i, c] + 1e-9) / (s.others[i, c] + 1e-9)
            factor = min(max(np.sqrt(squared), 0.3), 4.0)
            for a in range(size):
                for t in range(tiles):
                    level[i, c, t] += term[a, t] * (work[2, a] - change * work[3, a])
                for k in range(16):
                    backgrounds[i, c, k] += (
                        gains[i, c] * (work[2, a] - (factor - 1) * work[3, a]) * forms[a, k]
                    )
            gains[i, c] *= factor


def exposure(tiles: Tiles, grid: Grid, fit: Fit, noise: np.ndarray) -> Exposure:
    """`grid` is that of the tiles, and `noise` (C,) the variance of the camera's, in the input's units."""
    forms, terms = _quadratics(grid)
    new = Exposure(
        np.empty(fit.gain.shape),
        np.zeros(tiles.trust.shape, np.float32),
        fit.gain.copy(),
        fit.background.copy(),
    )
    scratch = np.empty((len(forms), len(forms))), np.empty((4, len(forms)))
    _regress(
        vectors(tiles.means), tiles.summary, noise, forms, vectors(terms), *scratch,
        new.change, vectors(new.level), new.gain, new.background.reshape(*fit.gain.shape, 16),
    )  # fmt: skip
    return new
