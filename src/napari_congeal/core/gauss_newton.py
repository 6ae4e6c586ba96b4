"""The Gauss-Newton step on an image's warp and template, with the density frozen.

With P the image pulled onto the lattice, m its mean-shift point and α = λ / 2σ², the step minimises

    Σ w [(P + J δq − b − T)² + α (T − m)²]

over the warp δq, a small offset b for each tile, and the template T. The block for T is diagonal, so T is
eliminated exactly, and leaves α / (1 + α) · Σ w (P + J δq − b − m)²: the warp does not depend on λ. J is the
consensus' gradient times the family's motion, which is taken as constant over a tile. So the pixels are
visited once, for a few sums a tile, and every family works from those.
"""

from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .consensus import Consensus
from .families import Family
from .fit import Fit
from .grid import Grid
from .tiles import Tiles


@dataclass(frozen=True)
class Report:
    """What a step saw of each image. Lengths are in pixels."""

    moved: np.ndarray
    error: np.ndarray  # the warp's standard error
    excess: np.ndarray  # how many times harder its tiles pull apart than noise would make them
    match: np.ndarray  # the correlation of fine detail with the mean of the other images
    score: np.ndarray  # the match, in standard deviations of what unrelated noise would give
    variance: np.ndarray  # (K, C): about the mean
    misfit: np.ndarray  # the variance about the mean of the other images
    rejected: np.ndarray  # the part of the image that holds something that the others do not
    shift: np.ndarray  # the mean squared distance to the mean-shift point
    surprise: np.ndarray  # the mean of −log p
    evidence: np.ndarray

    @classmethod
    def join(cls, parts: list["Report"]) -> "Report":
        return cls(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(cls)))

    def __getitem__(self, index: np.ndarray | slice) -> "Report":
        return Report(*(getattr(self, each.name)[index] for each in fields(self)))


class Exposure(NamedTuple):
    change: np.ndarray  # (B, C): the regression of the residual on the mean
    level: np.ndarray  # (B, C, tiles): and on a quadratic
    gain: np.ndarray  # (B, C): the factor for the image's gain
    form: np.ndarray  # (B, C, 4, 4): what to add to its background, in scaled units


@lru_cache(8)
def _quadratics(tiles: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A basis of quadratic forms (n, 16), their values on the tiles, and the products of those."""
    extent = np.array(tiles.shape) * tiles.step
    unit = np.linalg.inv(Grid(tiles.shape, tuple(tiles.origin + extent / 2), tuple(extent / 2)).matrix)
    axes = [*np.flatnonzero(np.array(tiles.shape) > 2), 3]
    rows, columns = np.array([(a, b) for a in axes for b in axes if a <= b]).T
    forms = unit[rows, :, None] * unit[columns, None, :]
    points = tiles.points() @ unit.T
    terms = points[:, rows] * points[:, columns]
    return (
        (forms + forms.swapaxes(1, 2)).reshape(-1, 16) / 2,
        terms,
        (terms[:, :, None] * terms[:, None]).reshape(len(terms), -1),
    )


def exposure(tiles: Tiles, grid: Grid, noise: np.ndarray) -> Exposure:
    """Regress the residual on the mean and on a quadratic. `noise` (B, C) is the variance of the camera's."""
    (forms, terms, products), s = _quadratics(grid), tiles.summary
    normal = (tiles.means[0] @ products).reshape(*s.n.shape, len(forms), -1)
    normal += np.eye(len(forms)) * (1e-6 * normal[..., -1:, -1:] + 1e-9)
    # The quadratics through the residual and through the mean; the gain is fitted to what they leave.
    right = (tiles.means[1:] @ terms).transpose(1, 2, 3, 0)
    smooth = np.linalg.solve(normal, right)
    taken = right.swapaxes(-1, -2) @ smooth
    covariance, contrast = s.ru - taken[..., 0, 1], np.maximum(s.uu - taken[..., 1, 1], 0) + 20 * s.variance
    change = (covariance / contrast).clip(-1, 3)
    # Regression gives an image that is unlike the others too low a gain, and dividing by that would make it
    # loud. So the gain that is kept also counts the image's own detail, as far as that is more than noise.
    unlike = np.maximum(s.rr - taken[..., 0, 0] - change * covariance - 2 * noise * s.n, 0)
    gain = np.sqrt((1 + change) ** 2 + unlike / contrast)
    # If most of the detail was set aside as outlying, what is left says little: match the contrast instead.
    gain = np.where(s.heard > 0.4, gain, np.sqrt((s.mine + 1e-9) / (s.others + 1e-9))).clip(0.3, 4)
    level = (smooth[..., 0] - change[..., None] * smooth[..., 1]) @ terms.T
    form = (smooth[..., 0] - (gain - 1)[..., None] * smooth[..., 1]) @ forms
    return Exposure(change, level, gain, form.reshape(*gain.shape, 4, 4))


def step(
    patterns: np.ndarray, fit: Fit, consensus: Consensus, family: Family | None, use: np.ndarray
) -> tuple[Fit, Report]:
    """Update the exposure of each of the (B, C, ...) patterns, and its warp if there is a `family`.

    `use` is 1 for the channels that steer the warp. The density holds each image with its `fit.weight`.
    """
    patterns = consensus.without_stripes(patterns)
    shift, surprise = consensus.density.shift(patterns, fit.weight)
    tiles = Tiles.of(patterns, shift, consensus, fit.weight)
    light, s = exposure(tiles, consensus.tiles, consensus.noise / fit.gain**2), tiles.summary

    warps, (moved, error), evidence = fit.warps, np.zeros((2, len(fit))), np.zeros((len(fit), 2))
    excess = np.ones(len(fit))
    if family:
        tensor, force = tiles.pulls(use / (s.variance * consensus.colour), light.change, light.level)
        # Residuals that are more than noise are smooth, and so hold less evidence than their pixels suggest.
        # It shows as tiles that pull apart harder than their variance allows.
        information = tensor[..., 0, 0] + tensor[..., 1, 1] + tensor[..., 2, 2]
        total = information.sum(1) + 1e-9
        excess = np.maximum(np.einsum("kta,kta->k", force, force) / total, 1)
        warps, shifts, error, evidence = family.step(
            warps, tensor / excess[:, None, None, None], force / excess[:, None, None], consensus.tiles
        )
        moved = np.sqrt(np.einsum("kta,kta,kt->k", shifts, shifts, information).clip(0) / total)

    match = (s.both @ use / np.sqrt((s.mine @ use) * (s.others @ use) + 1e-12)).clip(-1, 1)
    # Each parameter of a spline adds about one to the square of the score, even for noise.
    score = np.arctanh(0.999 * match) * np.sqrt(s.samples @ use)
    report = Report(
        moved=moved,
        error=error,
        excess=excess,
        match=match,
        score=np.sign(score) * np.sqrt((score**2 - evidence[:, 0].clip(0)).clip(0)),
        variance=s.variance,
        misfit=(s.variance / (1 - s.share * fit.weight[:, None]) ** 2) @ use,
        rejected=s.rejected @ use,
        shift=s.ss @ use / (s.pixels @ use + 1e-9),
        surprise=surprise,
        evidence=evidence,
    )
    background = fit.background + fit.gain[..., None, None] * light.form
    return replace(fit, warps=warps, gain=fit.gain * light.gain, background=background), report
