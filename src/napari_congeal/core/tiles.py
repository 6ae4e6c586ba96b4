"""From pixels to tiles: the few sums that a step needs of each tile, and how far each tile is trusted.

An axis of tiles is padded with empty ones to a whole number of vectors.
"""

from typing import Any, NamedTuple

import numpy as np

from .consensus import Consensus
from .density import Scale, mean_shift
from .jit import jit
from .lanes import LANES, lanes, vectors
from .simd import WIDTH, every, if_less, joined, load, load_some, prefetch, spread, store, store_some, total

# A tile's sums, of the mean u, the pattern less the mean r, and the pattern less its mean-shift point s. Two
# letters name the sum of a product.
N, U, R, S, UU, RU, RR, SS, SR = range(9)
# Then for x, y and z: the sums of the gradient g along that axis, gu, gs, and g times each gradient so far.
AXES, G, GU, GS, GG = (9, 13, 18, 24), 0, 1, 2, 3
_PIXELS_PER_SAMPLE = 2.08  # along each axis: the sampler's smoothing makes neighbours share their noise
_TINY = 1e-9


@jit
def _sum(
    patterns: np.ndarray, weights: np.ndarray, table: np.ndarray, scale: Scale, guide: tuple[np.ndarray, ...],
    tile: tuple[int, ...], scratch: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """Sum a vector of columns down a row of tiles, then add up neighbouring lanes."""
    (images, channels, depth, height, width), (kinds, tiles) = patterns.shape, out.shape[2:]
    gz, gy, gx, mean = guide
    volume, across, abreast = channels * depth * height * width, -(-width // tile[2]), WIDTH // tile[2]
    for c in range(channels):
        number = 0
        for z0 in range(c * depth, (c + 1) * depth, tile[0]):
            for y0 in range(0, height, tile[1]):
                for i in range(images):
                    for x in range(0, width, WIDTH):
                        most, more, deep, count = spread(0, 256), spread(0, 32), spread(0, 128), width - x
                        for z in range(z0, min(z0 + tile[0], (c + 1) * depth)):
                            for row in range(z * height + y0, z * height + min(y0 + tile[1], height)):
                                at = row * width + x
                                p, u = (
                                    load_some(patterns, i * volume + at, count, np.nan),
                                    load_some(mean, at, count, 0),
                                )
                                n = if_less(abs(p - u), np.inf, 1, 0)
                                r, u = if_less(0, n, p - u, 0), if_less(0, n, u, 0)
                                s = n * mean_shift(table, row, x, scale, p, weights[i])
                                a, b = n * load_some(gx, at, count, 0), n * load_some(gy, at, count, 0)
                                most += joined((
                                    n, u, r, s, u * u, r * u, r * r, s * s, s * r,
                                    a, a * u, a * s, a * a, b, b * u, b * s,
                                ))  # fmt: skip
                                more += joined((b * a, b * b))
                                if depth > 1:
                                    g = n * load_some(gz, at, count, 0)
                                    deep += joined((g, g * u, g * s, g * a, g * b, g * g, n, n))
                                prefetch(patterns, i * volume + at + 2 * WIDTH)
                                prefetch(mean, at + 2 * WIDTH)
                                prefetch(gx, at + 2 * WIDTH)
                                prefetch(gy, at + 2 * WIDTH)
                        store(scratch, 0, most)
                        store(scratch, 16 * WIDTH, more)
                        store(scratch, AXES[2] * WIDTH, deep)
                        size = kinds * WIDTH
                        while size > kinds * abreast:
                            size //= 2
                            for k in range(0, size, WIDTH):
                                pairs = joined((load(scratch, 2 * k), load(scratch, 2 * k + WIDTH)))
                                store(scratch, k, every(pairs, 0, 2) + every(pairs, 1, 2))
                        done = x // WIDTH * abreast
                        first, count = (
                            (i * channels + c) * kinds * tiles + number + done,
                            min(abreast, across - done),
                        )
                        for k in range(kinds):
                            store_some(out, first + k * tiles, load(scratch, k * abreast), count)
                number += across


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
    sums: np.ndarray, counts: np.ndarray, weights: np.ndarray, typical: np.ndarray, steps: tuple[float, ...],
    per_sample: float, trust: np.ndarray, means: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    (images, channels, kinds, tiles), zero, smooth = sums.shape[:4], spread(0, LANES), lanes(means)
    for i in range(images):
        for c in range(channels):
            m, w, count, weight = lanes(sums[i, c]), lanes(trust[i, c]), lanes(counts[c]), weights[i]
            pixels = ss = share = inverse = detail = seen = zero
            for t in range(tiles):
                # A tile that no other image saw is mute.
                w[t] = heard = if_less(weight, 0.85 * count[t], min(m[N, t], 1), 0)
                n, u = max(m[N, t], 1), m[U, t]
                pixels, ss, seen = pixels + heard * n, ss + heard * m[SS, t], seen + heard
                share += heard * n / (count[t] + _TINY)
                inverse += heard * n * n / (m[RR, t] + n * typical[c])
                detail += heard * (m[UU, t] + m[RU, t] + m[RR, t] * 0.5 - u * (u + m[R, t]) / n)
            area, number = total(pixels), total(seen)
            usual = area / (total(inverse) + _TINY)  # a harmonic mean, which outliers hardly raise
            # No tile may have much more say than a busy one, or one bright speck would decide.
            loud = 4 * max(total(detail), 0.0) / (number + _TINY) + 1e-7

            trusted = kept = rr = between = busy = noise = wss = wsr = rejected = zero
            both = mine = others = said = said2 = steepness = zero
            for t in range(tiles):
                heard, n, u, r, square = w[t], max(m[N, t], 1), m[U, t], m[R, t], m[RR, t]
                steep = zero + _TINY
                for a in range(2 + (kinds > AXES[2])):
                    steep += m[AXES[a] + GG + a, t] * (steps[2 - a] * steps[2 - a])
                # Where the scene is steep, a residual may be only the misalignment that the step will remove.
                far = square / (3 * usual * n + steep)
                w[t] = good = heard / (1 + far * far)
                trusted, kept, rejected = (
                    trusted + good * n,
                    kept + good,
                    rejected + if_less(good, 0.3, heard, 0),
                )
                rr, between = rr + good * square, between + good * r * r / n
                busy, noise, steepness = (
                    busy + good * steep,
                    noise + good * steep * square / n,
                    steepness + heard * steep,
                )
                wss, wsr = wss + good * m[SS, t], wsr + good * m[SR, t]

                own = if_less(0, heard, weight / (count[t] - weight), 0)  # the others' mean is u − own · r
                uu, ru, fine = m[UU, t] - u * u / n, m[RU, t] - r * u / n, square - r * r / n
                here, there = max(uu + 2 * ru + fine, 0), max(uu - own * (2 * ru - own * fine), 0)
                # A low count is that of the lattice's rim, where it may not hold for the rest of the tile.
                say = heard / ((here + there + loud) * (1 + 4 * own * own))
                both += say * (uu + (1 - own) * ru - own * fine)
                mine, others = mine + say * here, others + say * there
                said, said2 = said + say * n, said2 + say * say * n

            counted, squares, apart = total(trusted) + _TINY, total(rr) + _TINY, total(between) + _TINY
            offset = min(
                max(1 - 1.5 * squares / counted * per_sample * (total(kept) + _TINY) / apart, 0.0), 0.98
            )
            uu = ru = zero
            for t in range(tiles):
                n, u, r, part = m[N, t], m[U, t], m[R, t], w[t] * (1 - offset)
                taken = offset * u / max(n, 1)
                uu, ru = uu + w[t] * (m[UU, t] - taken * u), ru + w[t] * (m[RU, t] - taken * r)
                smooth[0, i, c, t], smooth[1, i, c, t], smooth[2, i, c, t] = part * n, part * r, part * u
            active = total(busy) + _TINY
            summary = (
                (total(noise) + _TINY) / active * (number > 0) + _TINY, offset,
                min(max((total(wss) + _TINY) / (total(wsr) + _TINY), 0.4), 1.0),
                counted, total(uu), total(ru), squares - offset * apart,
                area, total(ss), total(share) / (area + _TINY), total(rejected) / (number + 1.0),
                active / (total(steepness) + _TINY), total(both), total(mine), total(others),
                total(said) * total(said) / (total(said2) + 1e-30) / per_sample,
            )  # fmt: skip
            for k in range(len(summary)):
                out[k, i, c] = summary[k]


class Tiles(NamedTuple):
    """A block of patterns, reduced to its tiles."""

    sums: np.ndarray  # (B, C, kinds, tiles)
    trust: np.ndarray  # (B, C, tiles), from 0 to 1
    means: np.ndarray  # (3, B, C, tiles): n, r and u, weighted as a smooth background sees them
    summary: Summary

    @classmethod
    def of(cls, patterns: np.ndarray, consensus: Consensus, weight: np.ndarray) -> "Tiles":
        """`weight` is each image's in the consensus."""
        grid, density, each = consensus.grid, consensus.density, patterns.shape[:2]
        tiles, kinds = consensus.counts.shape[1], AXES[2 + (grid.shape[0] > 1)]
        sums, trust = np.empty((*each, kinds, tiles), np.float32), np.empty((*each, tiles), np.float32)
        means, summary = np.empty((3, *trust.shape), np.float32), np.empty((len(Summary._fields), *each))
        sums[..., -LANES:] = 0
        scratch = np.zeros((AXES[3] + 2) * WIDTH, np.float32)
        _sum(patterns, weight, density.table, density.scale, consensus.guide, consensus.tile, scratch, sums)
        _weigh(
            vectors(sums), vectors(consensus.counts), weight, consensus.variance,
            tuple(map(float, grid.step)), _PIXELS_PER_SAMPLE**grid.ndim, vectors(trust), vectors(means),
            summary,
        )  # fmt: skip
        return cls(sums, trust, means, Summary(*summary))
