"""Groups of images that are aligned among themselves but not with each other, as after a stage jump.

Each group then matches its own part of the consensus, so no single image looks wrong.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import fft
from scipy.sparse import csgraph

from .grid import Grid
from .locate import best_score
from .ranks import median
from .resample import Sampler
from .warps import Warps


@dataclass(frozen=True, eq=False)
class Features:
    """The band-passed images of the search over all shifts, and where their samples lie."""

    images: np.ndarray
    pixels: Grid

    def __getitem__(self, index: np.ndarray) -> "Features":
        return Features(self.images[index], self.pixels)

    def placed(self, warps: Warps) -> np.ndarray:
        grid = warps.lattice(self.pixels, spare=0)
        return np.nan_to_num(warps.sample(Sampler.of(self.images, order=1), grid, self.pixels), copy=False)

    def links(self, warps: Warps) -> np.ndarray:
        """The correlation of each image with the next, where they overlap."""
        first, steps = self.images[:-1], Warps(warps.matrices[1:] @ warps.inverses[:-1])
        second = steps.sample(Sampler.of(self.images[1:]), self.pixels, self.pixels)
        seen = np.isfinite(second) & (first != 0) & (second != 0)
        a, b = (np.where(seen, each, 0).reshape(len(first), -1) for each in (first, second))
        return np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b) + 1e-9)

    def matches(self, warps: Warps) -> np.ndarray:
        """The correlation of each image with the sum of the others."""
        own = self.placed(warps).reshape(len(warps), -1)
        others = (own.sum(0) - own) / np.maximum((own != 0).sum(0, np.float32) - 1, 1) * (own != 0)
        return np.vecdot(own, others) / np.sqrt(np.vecdot(own, own) * np.vecdot(others, others) + 1e-9)

    def scores(self, warps: Warps) -> np.ndarray:
        """Each image's best correlation, with the others or with a neighbour, in units of chance."""
        links = np.pad(self.links(warps), 1)
        return np.max([self.matches(warps), links[1:], links[:-1]], 0) * best_score(self.images)

    def agreement(self, warps: Warps) -> float:
        """The mean correlation of two images where they overlap."""
        placed = self.placed(warps)
        squares, count = (placed**2).sum(0), (placed != 0).sum(0)
        return float((placed.sum(0) ** 2 - squares).sum() / ((count - 1) * squares).sum().clip(1e-9))


def _from_largest(labels: np.ndarray, clear: np.ndarray) -> np.ndarray:
    return np.where(clear & (labels != np.bincount(labels[clear], minlength=1).argmax()), labels + 1, 0)


def _groups(features: Features, warps: Warps, strict: bool) -> np.ndarray:
    """A label for each image: 0 for the largest group, and for images too faint to tell.

    If `strict`, groups that half match count too, as a scene of like objects does when it is one object off.
    """
    flat, bar = features.placed(warps).reshape(len(warps), -1), 0.8 if strict else 0.6
    probes = np.unique(np.linspace(0, len(flat) - 1, 48).astype(int))
    squares, seen = flat**2, (flat != 0).astype(np.float32)
    shared = seen @ seen[probes].T
    alike = flat @ flat[probes].T / np.sqrt((squares @ seen[probes].T) * (seen @ squares[probes].T) + 1e-9)
    met = shared > 0.1 * features.images[0].size
    met[probes, np.arange(len(probes))] = False
    alike *= met
    clear = (alike * np.sqrt(shared)).max(1) > 20
    met &= np.outer(clear, clear[probes])
    # Noise lowers all of an image's correlations alike, so each is judged against the best of its two images.
    best = np.maximum(alike.max(1), 1e-6)
    alike /= np.sqrt(np.outer(best, best[probes]))
    joined = met & (alike > bar)
    _, labels = csgraph.connected_components(joined.T @ joined | joined[probes])
    labels = _from_largest(labels[joined.argmax(1)], joined.any(1))
    if strict and met.any() and not labels.any() and np.mean(shared > 0.1 * features.images[0].size) > 0.95:
        # A few images that match both can hold two groups together. The leading eigenvector cuts them apart.
        # It would cut a long drift in two as well, so nearly all images have to overlap.
        usual = alike[met].mean()
        contrast = met * (alike - usual)
        side = contrast @ np.linalg.eigh(contrast[probes])[1][:, -1] > 0
        across = met & (side[:, None] != side[probes])
        if (
            across.any()
            and (met & ~across).any()
            and alike[across].mean() < bar * alike[met & ~across].mean()
        ):
            return _from_largest(side.astype(int), clear)
    return labels


def _seamless(links: np.ndarray, members: np.ndarray) -> bool:
    """Whether a group's images match their neighbours outside it as well as the pairs nearby match."""
    seams, others = np.flatnonzero(np.diff(members)), np.flatnonzero(~np.diff(members))
    return len(others) > 0 and links[seams].sum() > 0.8 * np.interp(seams, others, links[others]).sum()


def stretches(features: Features, warps: Warps) -> np.ndarray:
    """Labels that change only where two neighbours share far less than the pairs before and after them."""
    links = features.links(warps)
    around = np.pad(links, 1, "reflect")
    around = np.minimum(around[2:], around[:-2])
    broken = around - links > np.maximum(0.6 * around, 12 * median(np.abs(np.diff(links))))
    return _from_largest(np.append(0, broken.cumsum()), np.ones(len(warps), bool))


def _best_overlay(main: np.ndarray, group: np.ndarray, least: float) -> tuple[np.ndarray, float]:
    """The shift at which two (C, Z, Y, X) sums correlate best, however little beyond `least` they share.

    Also returns the part of the way from their present correlation to 1 that it goes.
    """
    size = np.array([fft.next_fast_len(2 * n - 1, True) for n in main.shape[1:]])

    def overlaid(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return fft.irfftn((fft.rfftn(a, size).conj() * fft.rfftn(b, size)).sum(0), size)

    here, there = ((each != 0).astype(np.float32) for each in (main, group))
    energy = np.maximum(overlaid(main**2, there) * overlaid(here, group**2), 1e-9)
    alike = overlaid(main, group) / np.sqrt(energy) * (overlaid(here, there) > least * len(main))
    shift = (np.unravel_index(alike.argmax(), alike.shape) + size // 2) % size - size // 2
    # Only the same scene correlates this well. A specimen that has changed is no reason to tear the stack.
    shift *= np.isin(range(3), Grid(main.shape[1:]).free) * (alike.max() > 0.65)
    return shift, (alike.max() - alike[0, 0, 0]) / (1.001 - alike[0, 0, 0])


def join_groups(features: Features, warps: Warps, first: Warps) -> tuple[Warps, np.ndarray]:
    """Shift each group onto the largest, where a shift unites them. Also returns the groups that are left.

    The fit may have turned one group to suit the other, so the warps that it had at `first` are tried too.
    """
    labels, least = _groups(features, warps, True), 0.12 * math.prod(features.pixels.shape)
    if not labels.any():
        return warps, labels
    largest = [label for label in np.argsort(-np.bincount(labels))[:5] if label and label in labels]
    for members in [labels == label for label in largest]:
        for start in (first, warps):
            placed, move = features.placed(start), np.eye(4)
            shift, gain = _best_overlay(
                placed[(labels == 0) & ~members].sum(0), placed[members].sum(0), least
            )
            # A far shift that tears matching neighbours apart has only laid one spot upon another.
            far = np.maximum(1 - np.abs(shift) / features.pixels.shape, 0).prod() < 0.25
            torn = far and (np.diff(members).sum() > 2 or _seamless(features.links(warps), members))
            if np.abs(shift).max() <= 1 or torn:
                continue
            move[:3, 3] = shift * features.pixels.step
            moved = Warps(np.where(members[:, None, None], start.matrices @ move, start.matrices))
            after = _groups(features, moved, True)
            united = np.count_nonzero(after) < np.count_nonzero(labels) - members.sum() / 2
            # Debris that lingers keeps each group more like itself, even in the right place.
            if united or (gain > 0.25 and members.sum() > 4 and not far):
                first = warps = moved
                labels = after
                break
    return warps, _groups(features, warps, False)
