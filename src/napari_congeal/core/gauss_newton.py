"""The Gauss-Newton step on an image's warp and template, with the density frozen.

With P the image pulled onto the lattice, m its mean-shift point and α = λ / 2σ², the step minimises

    Σ w [(P + J δq − b − T)² + α (T − m)²]

over the warp δq, a small offset b for each tile, and the template T. The block for T is diagonal, so T is
eliminated exactly, and leaves α / (1 + α) · Σ w (P + J δq − b − m)²: the warp does not depend on λ. J is the
consensus' gradient times the family's motion, which is taken as constant over a tile. So the pixels are
visited once, for a few sums a tile, and every family works from those.
"""

from dataclasses import dataclass, fields

import numpy as np

from .consensus import Consensus
from .exposure import exposure
from .families import Family
from .fit import Fit
from .pulls import Pulls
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


def step(
    patterns: np.ndarray, fit: Fit, consensus: Consensus, family: Family | None, use: np.ndarray
) -> tuple[Fit, Report]:
    """Update the exposure of each of the (B, C, ...) patterns, and its warp if there is a `family`.

    `use` is 1 for the channels that steer the warp. The density holds each image with its `fit.weight`.
    """
    patterns = consensus.without_stripes(patterns)
    stride = len(consensus.density.table) // 5 | 1  # a few rows are enough for the history
    nats, seen = consensus.density.saving(patterns, patterns, fit.weight, use, stride)
    tiles = Tiles.of(patterns, consensus, fit.weight)
    light, s = exposure(tiles, consensus.tiles, fit, consensus.noise), tiles.summary

    warps, (moved, error), evidence = fit.warps, np.zeros((2, len(fit))), np.zeros((len(fit), 2))
    excess = np.ones(len(fit))
    if family:
        pulls = Pulls.of(tiles, use / (s.variance * consensus.colour), light.change, light.level)
        warps, shifts, error, evidence = family.step(warps, pulls.tensor, pulls.force, consensus.tiles)
        moved, excess = pulls.length(shifts), pulls.excess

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
        surprise=-nats / np.maximum(seen, 1),
        evidence=evidence,
    )
    return Fit(warps, light.gain, light.background, fit.weight), report
