"""Groups of images that are aligned among themselves but not with each other, as after a stage jump.

Each group then matches its own part of the consensus, so no single image looks wrong.
"""

import math

import numpy as np
from scipy import fft
from scipy.sparse import csgraph

from .grid import Grid
from .resample import Sampler
from .warps import Warps


def _placed(features: np.ndarray, warps: Warps, pixels: Grid) -> np.ndarray:
    grid = warps.lattice(pixels, spare=0)
    return np.nan_to_num(warps.sample(Sampler.of(features, order=1), grid, pixels), copy=False)


def find_groups(features: np.ndarray, warps: Warps, pixels: Grid, bar: float = 0.6) -> np.ndarray:
    """A label for each image: 0 for the largest group, and for images too faint to tell."""
    flat = _placed(features, warps, pixels).reshape(len(features), -1)
    probes = np.unique(np.linspace(0, len(flat) - 1, 48).astype(int))
    squares, seen = flat**2, (flat != 0).astype(np.float32)
    shared = seen @ seen[probes].T
    alike = flat @ flat[probes].T / np.sqrt((squares @ seen[probes].T) * (seen @ squares[probes].T) + 1e-9)
    alike *= shared > 0.1 * features[0].size
    alike[probes, np.arange(len(probes))] = 0
    best = alike.max(1)
    clear = (alike * np.sqrt(shared)).max(1) > 20
    # Noise lowers all of an image's correlations alike, so each is judged against the best of its two images.
    joined = (alike > bar * np.sqrt(np.outer(best, best[probes]))) & np.outer(clear, clear[probes])
    _, labels = csgraph.connected_components(joined.T @ joined)
    labels = labels[joined.argmax(1)]
    clear &= joined.any(1)
    return np.where(clear & (labels != np.bincount(labels[clear], minlength=1).argmax()), labels + 1, 0)


def _best_overlay(main: np.ndarray, group: np.ndarray, least: float) -> np.ndarray:
    """The shift at which two (C, Z, Y, X) sums correlate best, however little beyond `least` they share."""
    size = np.array([2 * n - 1 for n in main.shape[1:]])

    def overlaid(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return fft.irfftn((fft.rfftn(a, size).conj() * fft.rfftn(b, size)).sum(0), size)

    here, there = ((each != 0).astype(np.float32) for each in (main, group))
    energy = np.maximum(overlaid(main**2, there) * overlaid(here, group**2), 1e-9)
    alike = overlaid(main, group) / np.sqrt(energy) * (overlaid(here, there) > least * len(main))
    shift = (np.unravel_index(alike.argmax(), alike.shape) + size // 2) % size - size // 2
    # Only the same scene correlates this well. A specimen that has changed is no reason to tear the stack.
    return shift * np.isin(range(3), Grid(main.shape[1:]).free) * (alike.max() > max(0.65, alike[0, 0, 0]))


def join_groups(features: np.ndarray, warps: Warps, pixels: Grid) -> tuple[Warps, np.ndarray]:
    """Shift each group onto the largest, where a shift unites them. Also returns the groups that are left."""
    strict = 0.8  # a scene of like objects still half matches when it is one object off
    labels = find_groups(features, warps, pixels, strict)
    if not labels.any():
        return warps, labels
    for members in [
        labels == label for label in np.argsort(-np.bincount(labels))[:5] if label and label in labels
    ]:
        placed = _placed(features, warps, pixels)
        shift = _best_overlay(
            placed[labels == 0].sum(0), placed[members].sum(0), 0.12 * math.prod(pixels.shape)
        )
        if np.abs(shift).max() > 1:
            move = np.eye(4)
            move[:3, 3] = shift * pixels.step
            moved = Warps(np.where(members[:, None, None], warps.matrices @ move, warps.matrices))
            after = find_groups(features, moved, pixels, strict)
            if np.count_nonzero(after) < np.count_nonzero(labels) - members.sum() / 2:
                warps, labels = moved, after
    return warps, find_groups(features, warps, pixels)
