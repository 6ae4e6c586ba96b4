"""The coordinate search: for each image and parameter, try a step each way and keep the cheapest."""

from dataclasses import replace

import numpy as np

from .density import Density
from .families import Linear
from .fit import Fit
from .grid import Grid
from .resample import Sampler
from .warps import Warps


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

    Returns the new fit and each image's mean of −log p. The mean is over the pixels that the image has on the
    lattice, so a warp gains nothing by merely covering more or fewer of them.
    """
    grid, images = density.grid, Sampler.of(block, smooth=True)
    own = fit.patterns(images, grid, pixels)
    nats, seen = density.saving(own, own, fit.weight, use)
    # A step of one sample meets fresh noise, which moves the sum by about the root of the number of pixels.
    best, margin = -nats / np.maximum(seen, 1), size / max(grid.step[1:]) / np.sqrt(np.maximum(seen, 1))
    for direction in np.eye(len(family.generators)):
        start = fit.warps
        for sign in (-1, 1):
            trial = family.moved(start, sign * size * direction)
            nats, seen = density.saving(
                replace(fit, warps=trial).patterns(images, grid, pixels), own, fit.weight, use
            )
            rate = -nats / np.maximum(seen, 1)
            better = rate < best - margin
            best = np.where(better, rate, best)
            fit = replace(
                fit, warps=Warps(np.where(better[:, None, None], trial.matrices, fit.warps.matrices))
            )
    return fit, best
