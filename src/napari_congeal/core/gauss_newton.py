"""The Gauss-Newton step on an image's warp and template, with the density frozen.

With P the image pulled onto the lattice, m its mean-shift point and α = λ / 2σ², the step minimises

    Σ w [(P + J δq − b − T)² + α (T − m)²]

over the warp δq, a small offset b for each tile, and the template T. The block for T is diagonal, so T is
eliminated exactly, and leaves α / (1 + α) · Σ w (P + J δq − b − m)²: the warp does not depend on λ. J is the
consensus' gradient times the family's motion, which is taken as constant over a tile. So the pixels are
visited once, for a few sums a tile, and every family works from those.
"""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from .consensus import Consensus
from .families import Family
from .fit import Fit
from .grid import Grid
from .jit import jit
from .simd import load, outer, quad, store, zeros

_PIXELS_PER_SAMPLE = 2.08  # along each axis: the B-spline's smoothing makes neighbours share their noise
_LEAST_VARIANCE = 1e-9


@jit
def _sums(
    patterns: np.ndarray, shift: np.ndarray, guide: np.ndarray, tile: tuple[int, ...], out: np.ndarray
) -> None:
    """Σ aaᵀ, Σ baᵀ and Σ bbᵀ over each tile, for a = (gradient, mean) and b = (1, shift, residual, 0)."""
    images, channels, depth, height, width = patterns.shape
    values, shifts, shared = patterns.reshape(-1), shift.reshape(-1), guide.reshape(-1)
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
                                    own = np.uint64(i * volume + j)
                                    residual = values[own] - shared[np.uint64(4 * j + 3)]
                                    if residual == residual:
                                        a, b = load(guide, 4 * j, 4), quad(1, shifts[own], residual, 0)
                                        aa, ba, bb = aa + outer(a, a), ba + outer(b, a), bb + outer(b, b)
                        store(out, at, aa)
                        store(out, at + 16, ba)
                        store(out, at + 32, bb)
                        at += 48


class Moments(NamedTuple):
    """Sums over the seen pixels of each tile, (..., B, C, tiles).

    n counts them. g is the gradient (3, ...), u the mean, r the pattern less the mean, and s the pattern
    less its mean-shift point; two letters are the sum of a product.
    """

    n: np.ndarray
    g: np.ndarray
    u: np.ndarray
    s: np.ndarray
    r: np.ndarray
    gg: np.ndarray
    gu: np.ndarray
    gs: np.ndarray
    uu: np.ndarray
    ru: np.ndarray
    ss: np.ndarray
    sr: np.ndarray
    rr: np.ndarray

    @classmethod
    def of(
        cls, patterns: np.ndarray, shift: np.ndarray, consensus: Consensus, wanted: np.ndarray
    ) -> "Moments":
        out = np.empty((*patterns.shape[:2], consensus.share.shape[1], 3, 4, 4), np.float32)
        _sums(patterns, shift, consensus.guide, consensus.tile, out)
        out[~wanted] = 0
        aa, ba, bb = np.ascontiguousarray(np.moveaxis(out, (3, 4, 5), (0, 1, 2)))
        singles = bb[0, 0], ba[0, :3], ba[0, 3], bb[0, 1], bb[0, 2]
        return cls(
            *singles, aa[:3, :3], aa[3, :3], ba[1, :3], aa[3, 3], ba[2, 3], bb[1, 1], bb[1, 2], bb[2, 2]
        )


class Weights(NamedTuple):
    tile: np.ndarray  # (B, C, tiles): near 0 where the image holds something that the others do not
    offset: (
        np.ndarray
    )  # (B, C, tiles): the part of a tile's summed residual that its own offset takes, per pixel
    variance: np.ndarray  # (B, C): of a residual
    slope: np.ndarray  # (B, C): the mean shift per unit of residual, under 1 as the density has a width


@dataclass(frozen=True)
class Report:
    """What a step saw of each image. Lengths are in pixels."""

    moved: np.ndarray
    error: np.ndarray  # the warp's standard error
    match: np.ndarray  # the correlation of fine detail with the mean of the other images
    score: np.ndarray  # the match, in standard deviations of what unrelated noise would give
    variance: np.ndarray  # (K, C): about the mean
    misfit: np.ndarray  # the variance about the mean of the other images
    shift: np.ndarray  # the mean squared distance to the mean-shift point
    surprise: np.ndarray  # the mean of −log p
    evidence: np.ndarray

    @classmethod
    def join(cls, parts: list["Report"]) -> "Report":
        return cls(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(cls)))

    def __getitem__(self, index: np.ndarray | slice) -> "Report":
        return Report(*(getattr(self, each.name)[index] for each in fields(self)))


def _median(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    ordered = np.sort(np.where(counted, values, np.inf), -1)
    return np.nan_to_num(np.take_along_axis(ordered, counted.sum(-1, keepdims=True) // 2, -1), posinf=0)


def weigh(m: Moments, consensus: Consensus) -> Weights:
    """Trust each tile by its residual, and let tiles have offsets as far as their residuals are smooth."""
    grid, count = consensus.grid, np.maximum(m.n, 1)
    steep = sum(m.gg[axis, axis] * np.float32(grid.step[axis] ** 2) for axis in range(3)) / count
    energy = m.rr / count
    usual = _median(energy, 2 * m.n >= m.n.max(-1, keepdims=True)) + np.float32(_LEAST_VARIANCE)
    usual += consensus.variance[:, None].astype(np.float32)  # an empty background makes the median too low
    # Where the scene is steep, a residual may be only the misalignment that this step is about to remove.
    tile = 1 / (1 + np.minimum(energy / (3 * usual + steep), 1e6) ** 2)
    scatter = (tile * m.rr).sum(-1) / ((tile * m.n).sum(-1) + 1e-9) + _LEAST_VARIANCE
    by_chance = scatter * _PIXELS_PER_SAMPLE**grid.ndim * (tile * (m.n > 0)).sum(-1)
    offset = np.clip(1 - 1.5 * by_chance / ((tile * m.r**2 / count).sum(-1) + 1e-30), 0, 0.98)
    busy = tile * (steep * m.n + np.float32(1e-20))  # the noise that counts is that where the detail is
    variance = (busy * energy).sum(-1) / (busy.sum(-1) + 1e-30) + _LEAST_VARIANCE
    slope = np.clip((tile * m.ss).sum(-1) / np.maximum((tile * m.sr).sum(-1), 1e-30), 0.4, 1)
    return Weights(tile, offset[..., None].astype(np.float32) / count, variance, slope.astype(np.float32))


def _exposure(m: Moments, w: Weights, noise: np.ndarray, tiles: Grid) -> tuple[np.ndarray, ...]:
    """Regress the residual on the others' mean and on a quadratic: the gain, the form, and its tile values."""
    extent = np.array(tiles.shape) * tiles.step
    unit = np.linalg.inv(Grid(tiles.shape, tuple(tiles.origin + extent / 2), tuple(extent / 2)).matrix)
    axes = [*np.flatnonzero(np.array(tiles.shape) > 2), 3]
    rows, columns = np.array([(a, b) for a in axes for b in axes if a <= b]).T
    points = (tiles.points() @ unit.T).astype(np.float32)
    terms = points[:, rows] * points[:, columns]

    u, ru, uu = m.u, m.ru, m.uu
    kept = w.tile * (1 - w.offset * m.n)
    normal = np.empty((*m.n.shape[:2], len(rows) + 1, len(rows) + 1))
    normal[..., 0, 0] = (w.tile * (uu - w.offset * u * u)).sum(-1) + 20 * w.variance
    normal[..., 0, 1:] = normal[..., 1:, 0] = (kept * u) @ terms
    normal[..., 1:, 1:] = terms.T * (kept * m.n)[..., None, :] @ terms
    normal += np.eye(len(rows) + 1) * (1e-6 * normal[..., -1:, -1:] + 1e-9)
    right = np.concatenate(
        [(w.tile * (ru - w.offset * m.r * u)).sum(-1, keepdims=True), (kept * m.r) @ terms], -1
    )
    # The quadratics through the residual and through the mean; the gain is fitted to what they leave.
    smooth = np.linalg.solve(normal[..., 1:, 1:], np.stack([right[..., 1:], normal[..., 1:, 0]], -1))
    covariance, contrast = (
        v[..., 0] - (normal[..., 0, 1:] * smooth[..., n]).sum(-1)
        for n, v in enumerate((right, normal[..., 0]))
    )
    contrast = np.maximum(contrast, 20 * w.variance)
    change = np.clip(covariance / contrast, -1, 3)
    # Regression gives an image that is unlike the others too low a gain, and dividing by that would make it
    # loud. So the gain that is kept also counts the image's own detail, as far as that is more than noise.
    left = (
        (w.tile * (m.rr - w.offset * m.r**2)).sum(-1)
        - (right[..., 1:] * smooth[..., 0]).sum(-1)
        - change * covariance
    )
    unlike = np.maximum(left - 2 * noise * (w.tile * m.n).sum(-1), 0)
    gain = np.clip(np.sqrt((1 + change) ** 2 + unlike / contrast), 0.3, 4)
    form = np.zeros((*gain.shape, 4, 4))
    form[..., rows, columns] = (smooth[..., 0] - (gain - 1)[..., None] * smooth[..., 1]) / 2
    level = (smooth[..., 0] - change[..., None] * smooth[..., 1]).astype(np.float32) @ terms.T
    return change, level, gain, unit.T @ (form + form.swapaxes(-1, -2)) @ unit


def _match(m: Moments, share: np.ndarray, use: np.ndarray, ndim: int) -> tuple[np.ndarray, np.ndarray]:
    count, own = np.maximum(m.n, 1), share / (1 - share)
    uu, ru, rr = m.uu - m.u * m.u / count, m.ru - m.r * m.u / count, m.rr - m.r * m.r / count
    both, mine = uu + (1 - own) * ru - own * rr, np.maximum(uu + 2 * ru + rr, 0)
    others = np.maximum(uu - own * (2 * ru - own * rr), 0)
    # No tile may have much more say than a busy one, or one bright speck would decide.
    say = use[:, None] / (mine + others + 2 * (mine + others).mean(-1, keepdims=True) + np.float32(1e-9))
    both, mine, others, pixels = ((say * sums).sum((1, 2)) for sums in (both, mine, others, m.n))
    match = np.clip(both / np.sqrt(mine * others + 1e-12), -1, 1)
    samples = pixels**2 / ((say**2 * m.n).sum((1, 2)) + 1e-30) / _PIXELS_PER_SAMPLE**ndim
    return match, np.arctanh(0.999 * match) * np.sqrt(samples)


def step(
    patterns: np.ndarray, fit: Fit, consensus: Consensus, family: Family | None, use: np.ndarray
) -> tuple[Fit, Report]:
    """Update the exposure of each of the (B, C, ...) patterns, and its warp if there is a `family`.

    `use` is 1 for the channels that steer the warp. The density holds each image with its `fit.weight`.
    """
    density, tiles = consensus.density, consensus.tiles
    patterns = consensus.without_stripes(patterns)
    shift, mass = density.read(patterns, 0.7 * (1 - fit.weight) + 0.001)
    share = consensus.share * fit.weight[:, None, None].astype(np.float32)
    m = Moments.of(patterns, shift, consensus, share < 0.85)  # a tile that no other image saw says nothing
    share = np.minimum(share, np.float32(0.85))
    w = weigh(m, consensus)
    change, level, gain, form = _exposure(m, w, consensus.noise / fit.gain**2, tiles)

    moved, error, evidence = np.zeros(len(fit)), np.zeros(len(fit)), np.zeros((len(fit), 2))
    warps = fit.warps
    if family:
        # The residual is what is left of the mean shift once the new exposure is allowed for.
        change, slope = change[..., None].astype(np.float32), w.slope[..., None]
        total = m.s / slope - change * m.u - level * m.n
        force = w.offset * m.g * total - (m.gs / slope - change * m.gu - level * m.g)
        tensor = m.gg - w.offset * m.g * m.g[:, None]
        force /= np.maximum(1 + change, 0.7)
        trust = w.tile * (use / (w.variance * consensus.colour))[..., None]
        tensor, force = np.einsum("abkct,kct->ktab", tensor, trust), np.einsum("akct,kct->kta", force, trust)
        # Residuals that are more than noise are smooth, and so hold less evidence than their pixels suggest.
        # It shows as tiles that pull apart harder than their variance allows.
        seen = np.einsum("ktaa->kt", tensor)  # what has no detail may wander without harm
        excess = np.maximum((force**2).sum((1, 2)) / (seen.sum(1) + 1e-9), 1)[:, None, None]
        warps, shifts, error, evidence = family.step(warps, tensor / excess[..., None], force / excess, tiles)
        moved = np.sqrt(((shifts**2).sum(-1) * seen).sum(-1) / (seen.sum(-1) + 1e-9))

    count = np.maximum(m.n.sum((1, 2)), 1)
    sample = mass.reshape(len(fit), -1)[:, :: 1 + 2 * (mass[0].size // 2048)]
    surprise = -np.log(np.where(sample > 0, sample, 1)).sum(1) / np.maximum((sample > 0).sum(1), 1)
    surprise += np.log(density.width) - (np.log(consensus.share) * m.n).sum((1, 2)) / count
    match, score = _match(m, share, use.astype(np.float32), consensus.grid.ndim)
    others = 1 - (share * m.n).sum(-1) / np.maximum(m.n.sum(-1), 1)
    report = Report(
        moved,
        error,
        match,
        score,
        w.variance,
        (w.variance / others**2) @ use,
        m.ss.sum((1, 2)) / count,
        surprise,
        evidence,
    )
    background = fit.background + fit.gain[..., None, None] * form
    return replace(fit, warps=warps, gain=fit.gain * gain, background=background), report
