"""Two corrections that treat the stack as a chain, for what a sweep against the consensus sees poorly."""

from functools import partial
from typing import Any

import numpy as np
from scipy import linalg

from .camera import Camera
from .consensus import Consensus
from .descent import descend, tile_side
from .families import Linear
from .fit import Fit
from .grid import Grid
from .matrices import advanced, logm
from .parallel import Steps, run
from .resample import Sampler
from .warps import Warps

_REACH = 5  # images: motion that is quicker than this comes from neighbours, slower from the consensus


def link(
    pair: np.ndarray,
    starts: np.ndarray,
    *,
    pixels: Grid,
    camera: Camera,
    family: Linear,
    variance: np.ndarray,
) -> tuple[np.ndarray, float]:
    """The warp from the first image of a pair to the second, from the better of two starts, and the match."""
    fit = Fit.plain(Warps(starts), camera.low, camera.span)
    first = Fit.plain(Warps.identity(1), camera.low, camera.span).patterns(
        Sampler.of(pair[:1], smooth=True), pixels, pixels
    )
    consensus = Consensus.around(first, pixels, variance, camera, pixels, tile_side(pixels))
    fit.weight[:] = 0
    fit, report = descend(
        pair[[1, 1]],
        fit,
        pixels=pixels,
        consensus=consensus,
        family=family,
        use=camera.use,
        endless=False,
        settled=0.05 * max(pixels.step),
    )
    best = np.argmax(report.match)
    return fit.warps.matrices[best], report.match[best]


def linked(images: np.ndarray, warps: Warps, anchor: Warps, match: np.ndarray, **shared: Any) -> Steps[Warps]:
    """Warps that keep each image in line with its neighbours, and stay near `anchor` in the long run.

    A specimen that changes resembles the consensus only loosely, and fitting it to that alone would add
    jitter to a smooth recording. A link counts as far as it beats the images' `match` with the consensus.
    """
    matrices = warps.matrices
    # From no motion and from the present guess, since either may be in the wrong basin.
    guesses = [np.array([np.eye(4), guess]) for guess in matrices[1:] @ np.linalg.inv(matrices[:-1])]
    pairs = [images[i : i + 2] for i in range(len(guesses))]
    links, matches = map(
        np.array, zip(*(yield from run(None, partial(link, **shared), pairs, guesses)), strict=True)
    )
    weights = _REACH**2 * (matches > np.maximum(match[1:], match[:-1]))
    bands = np.array([1.0 + np.r_[weights, 0] + np.r_[0, weights], np.r_[-weights, 0]])
    for _ in range(3):  # least squares on the logs, which are linear only for small motions
        inverse = np.linalg.inv(matrices)
        pulls = weights[:, None, None] * logm(inverse[1:] @ links @ matrices[:-1])
        right = logm(inverse @ anchor.matrices)
        right[1:] += pulls
        right[:-1] -= pulls
        matrices = advanced(matrices, linalg.solveh_banded(bands, right.reshape(-1, 16), lower=True))
    return Warps(matrices)


def carried_along(before: Warps, after: Warps, weights: np.ndarray, shape: tuple[int, ...]) -> Warps:
    """Lengthen a sweep's steps by what the images under each one have still to move.

    Under long drift an image sees only the part of the consensus that its neighbours make, so a bend in the
    whole path would creep out over hundreds of sweeps. Each step is the image's error less the mean error
    of those that it overlaps, which is a linear system.
    """
    middle = Grid(shape).middle
    centres, members = before.inverses @ middle, np.flatnonzero(weights)
    if after.spline or (np.ptp(centres[members, :3], axis=0) / shape).max() < 0.3:
        return after
    under = (
        np.maximum(1 - np.abs(centres[:, None, :3] - centres[members, :3]) / shape, 0).prod(-1)
        * weights[members]
    )
    under *= 0.98 / (under.sum(1, keepdims=True) + 1e-9)
    steps = np.einsum("kab,kb->ka", before.inverses @ after.matrices, centres) - centres
    steps -= np.average(steps, 0, weights)
    further = np.tile(np.eye(4), (len(before), 1, 1))
    further[:, :, 3] += under @ np.linalg.solve(np.eye(len(members)) - under[members], steps[members])
    further[:, :3, 3] /= max(1, np.abs(further[:, :3, 3]).max() / 4)  # the system holds for small errors only
    return Warps(after.matrices @ further)
