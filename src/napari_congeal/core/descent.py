"""Gauss-Newton steps on a block of images against one consensus, each image until it has settled."""

import math

import numpy as np

from .consensus import Consensus
from .families import Family
from .fit import Fit
from .gauss_newton import Report, step
from .grid import Grid
from .resample import Sampler


def tile_side(pixels: Grid) -> int:
    """About ten tiles across an image, so that one shift a tile describes any linear warp."""
    return int(
        np.clip(round(math.sqrt(pixels.shape[1] * pixels.shape[2]) / 9), 2, 16 if pixels.shape[0] == 1 else 8)
    )


def descend(
    images: np.ndarray, fit: Fit, *, pixels: Grid, consensus: Consensus, family: Family | None,
    use: np.ndarray, endless: bool, settled: float,
) -> tuple[Fit, Report]:  # fmt: skip
    """Step each image until its own step is under `settled` pixels."""
    sampler, rows = Sampler.of(images, smooth=True, endless=endless), np.arange(len(fit))
    fits: list[Fit] = []
    reports, order = [], []
    for remaining in range(7, -1, -1):
        fit, report = step(fit.patterns(sampler, consensus.grid, pixels), fit, consensus, family, use)
        again = (report.moved > np.maximum(settled, 2 * report.error)) & (remaining > 0)
        if not again.any() and not fits:
            return fit, report
        fits.append(fit[~again])
        reports.append(report[~again])
        order.append(rows[~again])
        if not again.any():
            break
        sampler, fit, rows = sampler[again], fit[again], rows[again]
    back = np.argsort(np.concatenate(order))
    return Fit.join(fits)[back], Report.join(reports)[back]
