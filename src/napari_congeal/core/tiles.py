"""From pixels to tiles: the few sums that a step needs of each tile, and how far each tile is trusted."""

from typing import Any, NamedTuple

import numpy as np

from .consensus import Consensus
from .jit import jit
from .simd import outer, quad, store, zeros

# A tile's sums are Σ aaᵀ, Σ baᵀ and Σ bbᵀ for a = (gradient g, mean u) and b = (1, s, r, 0), where s is the
# pattern less its mean-shift point and r the pattern less the mean. Two letters name the sum of a product.
_GG, _GU, _G, _GS = 0, 12, 16, 20
_UU, _U, _RU, _N, _S, _R, _SS, _SR, _RR = 15, 19, 27, 32, 33, 34, 37, 38, 42
_PIXELS_PER_SAMPLE = 2.08  # along each axis: the sampler's smoothing makes neighbours share their noise
_TINY = 1e-9


@jit
def _sum(
    patterns: np.ndarray,
    shift: np.ndarray,
    guide: tuple[np.ndarray, ...],
    tile: tuple[int, ...],
    out: np.ndarray,
) -> None:
    images, channels, depth, height, width = patterns.shape
    (gz, gy, gx, mean), flat = guide, patterns.shape[2] == 1
    volume, at = channels * depth * height * width, 0
    for i in range(images):
        for c in range(channels):
            for z0 in range(0, depth, tile[0]):
                for y0 in range(0, height, tile[1]):
                    for x0 in range(0, width, tile[2]):
                        aa, ba, bb = zeros(16), zeros(16), zeros(16)
                        for z in range(z0, min(z0 + tile[0], depth)):
                            for y in range(y0, min(y0 + tile[1], height)):
                                row = ((c * depth + z) * height + y) * width
                                for j in range(row + x0, row + min(x0 + tile[2], width)):
                                    own, k = np.uint64(i * volume + j), np.uint64(j)
                                    residual = patterns.flat[own] - mean.flat[k]
                                    if residual == residual:
                                        a = quad(
                                            np.float32(0) if flat else gz.flat[k],
                                            gy.flat[k],
                                            gx.flat[k],
                                            mean.flat[k],
                                        )
                                        b = quad(1, shift.flat[own], residual, 0)
                                        aa, ba, bb = aa + outer(a, a), ba + outer(b, a), bb + outer(b, b)
                        store(out, at, aa)
                        store(out, at + 16, ba)
                        store(out, at + 32, bb)
                        at += 48


class Summary(NamedTuple):
    """Of each image and channel. Sums are weighted by the tiles' trust, and allow for their offsets."""

    variance: Any  # of a residual, where the detail is
    offset: Any  # the part of a tile's mean residual that its own offset takes
    slope: Any  # the mean shift per unit of residual, under 1 as the density has a width
    n: Any
    uu: Any
    ru: Any
    rr: Any
    # These are not weighted.
    pixels: Any
    ss: Any
    share: Any  # the part that the image has in the mean
    rejected: Any  # the part of its tiles that holds something that the others do not
    heard: Any  # the part of the mean's detail that lies in trusted tiles
    # For the correlation of its detail with the others': Σ of the product, of each square, and the samples.
    both: Any
    mine: Any
    others: Any
    samples: Any


@jit
def _weigh(
    sums: np.ndarray, counts: np.ndarray, weight: np.ndarray, typical: np.ndarray,
    squared_step: tuple[float, ...], per_sample: float, trust: np.ndarray, means: np.ndarray,
    out: np.ndarray,
) -> None:  # fmt: skip
    images, channels, tiles = trust.shape
    for i in range(images):
        for c in range(channels):
            m, w = sums[i, c], trust[i, c]
            pixels = ss = share = inverse = detail = seen = 0.0
            for t in range(tiles):
                w[t] = (
                    m[t, _N] > 0 and weight[i] < 0.85 * counts[c, t]
                )  # a tile that no other image saw is mute
                if w[t]:
                    n = m[t, _N]
                    pixels, ss, share, seen = pixels + n, ss + m[t, _SS], share + n / counts[c, t], seen + 1
                    inverse += n / (m[t, _RR] / n + typical[c])
                    detail += m[t, _UU] + m[t, _RU] + m[t, _RR] / 2 - m[t, _U] * (m[t, _U] + m[t, _R]) / n
            usual = pixels / (inverse + _TINY)  # a harmonic mean, which outliers hardly raise

            total = kept = rr = between = busy = noise = wss = wsr = rejected = _TINY
            both = mine = others = said = said2 = steepness = 0.0
            for t in range(tiles):
                if not w[t]:
                    continue
                n, u, r = m[t, _N], m[t, _U], m[t, _R]
                steep = (
                    m[t, _GG] * squared_step[0]
                    + m[t, _GG + 5] * squared_step[1]
                    + m[t, _GG + 10] * squared_step[2]
                )
                # Where the scene is steep, a residual may be only the misalignment that the step will remove.
                w[t] = good = 1 / (1 + (m[t, _RR] / (3 * usual * n + steep)) ** 2)
                total, kept, rejected = total + good * n, kept + good, rejected + (good < 0.3)
                rr, between = rr + good * m[t, _RR], between + good * r * r / n
                busy, noise = busy + good * (steep + _TINY), noise + good * (steep + _TINY) * m[t, _RR] / n
                steepness += steep + _TINY
                wss, wsr = wss + good * m[t, _SS], wsr + good * m[t, _SR]

                own = weight[i] / (counts[c, t] - weight[i])  # the others' mean is u − own · r
                uu, ru, fine = m[t, _UU] - u * u / n, m[t, _RU] - r * u / n, m[t, _RR] - r * r / n
                here, there = max(uu + 2 * ru + fine, 0.0), max(uu - own * (2 * ru - own * fine), 0.0)
                # No tile may have much more say than a busy one, or one bright speck would decide.
                say = 1 / (here + there + 4 * max(detail, 0.0) / seen + 1e-7)
                both += say * (uu + (1 - own) * ru - own * fine)
                mine, others, said, said2 = (
                    mine + say * here,
                    others + say * there,
                    said + say * n,
                    said2 + say * say * n,
                )

            offset = min(max(1 - 1.5 * rr / total * per_sample * kept / between, 0.0), 0.98)
            uu = ru = 0.0
            for t in range(tiles):
                n, u, r = m[t, _N], m[t, _U], m[t, _R]
                uu += w[t] * (m[t, _UU] - offset * u * u / max(n, 1))
                ru += w[t] * (m[t, _RU] - offset * r * u / max(n, 1))
                part = w[t] * (1 - offset)
                means[0, i, c, t], means[1, i, c, t], means[2, i, c, t] = part * n, part * r, part * u
            summary = (
                noise / busy * (seen > 0) + _TINY, offset, min(max(wss / wsr, 0.4), 1.0),
                total, uu, ru, rr - offset * between,
                pixels, ss, share / (pixels + _TINY), rejected / (seen + 1), busy / (steepness + _TINY),
                both, mine, others, said * said / (said2 + 1e-30) / per_sample,
            )  # fmt: skip
            for k in range(len(summary)):
                out[k, i, c] = summary[k]


@jit
def _pull(
    sums: np.ndarray,
    trust: np.ndarray,
    level: np.ndarray,
    each: np.ndarray,
    tensor: np.ndarray,
    force: np.ndarray,
) -> None:
    images, channels, tiles = trust.shape
    for i in range(images):
        for c in range(channels):
            m, precision, offset, slope, change = (
                sums[i, c],
                each[0, i, c],
                each[1, i, c],
                each[2, i, c],
                each[3, i, c],
            )
            for t in range(tiles):
                w, taken = precision * trust[i, c, t], offset / max(m[t, _N], 1)
                # The residual is what is left of the mean shift once the new exposure is allowed for.
                total = m[t, _S] / slope - change * m[t, _U] - level[i, c, t] * m[t, _N]
                for a in range(3):
                    along = m[t, _GS + a] / slope - change * m[t, _GU + a] - level[i, c, t] * m[t, _G + a]
                    force[i, t, a] += w * (taken * m[t, _G + a] * total - along) / max(1 + change, 0.7)
                    for b in range(3):
                        tensor[i, t, a, b] += w * (
                            m[t, _GG + 4 * a + b] - taken * m[t, _G + a] * m[t, _G + b]
                        )


class Tiles(NamedTuple):
    """A block of patterns, reduced to its tiles."""

    sums: np.ndarray  # (B, C, tiles, 48)
    trust: np.ndarray  # (B, C, tiles), from 0 to 1
    means: np.ndarray  # (3, B, C, tiles): n, r and u, weighted as a smooth background sees them
    summary: Summary

    @classmethod
    def of(cls, patterns: np.ndarray, shift: np.ndarray, consensus: Consensus, weight: np.ndarray) -> "Tiles":
        """`shift` is each value less its mean-shift point, and `weight` each image's in the consensus."""
        shape, grid = (*patterns.shape[:2], consensus.counts.shape[1]), consensus.grid
        sums, trust, means = (np.empty(size, np.float32) for size in ((*shape, 48), shape, (3, *shape)))
        summary = np.empty((len(Summary._fields), *shape[:2]))
        _sum(patterns, shift, consensus.guide, consensus.tile, sums)
        squares, per_sample = tuple(float(step) ** 2 for step in grid.step), _PIXELS_PER_SAMPLE**grid.ndim
        _weigh(sums, consensus.counts, weight, consensus.variance, squares, per_sample, trust, means, summary)
        return cls(sums, trust, means, Summary(*summary))

    def pulls(
        self, precision: np.ndarray, change: np.ndarray, level: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cost of shifting a tile: its Hessian (B, tiles, 3, 3) and downhill gradient (B, tiles, 3).

        `precision` (B, C) weighs the channels. The patterns are taken to exceed the mean by `change` (B, C)
        times the mean, plus `level` (B, C, tiles).
        """
        shape = len(self.trust), self.trust.shape[2], 3
        tensor, force = np.zeros((*shape, 3)), np.zeros(shape)
        _pull(
            self.sums,
            self.trust,
            level,
            np.array([precision, self.summary.offset, self.summary.slope, change]),
            tensor,
            force,
        )
        return tensor, force
