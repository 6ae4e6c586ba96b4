"""The coordinate search: for each image and parameter, try a step each way and keep the cheapest."""

from dataclasses import replace

import numpy as np

from .density import Density
from .families import Linear
from .fit import Fit
from .grid import Grid
from .resample import Sampler
from .warps import Warps

_WORTH_A_MOVE = 3.0  # nats; less is within what noise gives


def search(
    block: np.ndarray,
    fit: Fit,
    *,
    pixels: Grid,
    density: Density,
    family: Linear,
    size: float,
    use: np.ndarray,
) -> tuple[Fit, np.ndarray]:
    """One sweep with steps of `size` pixels, against a density that holds the images where they are now.

    Returns the new fit and each image's mean of −log p. An image is scored by the nats that the density
    saves on coding it, against a flat one. The sum is over the image's own area, so a warp gains nothing by
    shrinking the image or by pushing it off the lattice: what is not coded is distortion.
    """
    grid, images = density.grid, Sampler.of(block, smooth=True)
    own = fit.patterns(images, grid, pixels)

    def saving(patterns: np.ndarray, warps: Warps) -> tuple[np.ndarray, np.ndarray]:
        nats, seen = density.saving(patterns, own, fit.weight, use)
        return nats * np.linalg.det(warps.matrices), -nats / np.maximum(seen, 1)

    best, surprise = saving(own, fit.warps)
    for direction in np.eye(len(family.generators)):
        start = fit.warps
        for sign in (-1, 1):
            trial = family.moved(start, sign * size * direction)
            nats, rate = saving(replace(fit, warps=trial).patterns(images, grid, pixels), trial)
            better = nats > best + _WORTH_A_MOVE
            best, surprise = np.where(better, nats, best), np.where(better, rate, surprise)
            fit = replace(
                fit, warps=Warps(np.where(better[:, None, None], trial.matrices, fit.warps.matrices))
            )
    return fit, surprise
