"""Which images were not aligned, why, and where to put them."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from .gauss_newton import Report
from .locate import SURE
from .ranks import median
from .spline import Spline
from .warps import Warps

_MATCHED = 4.5  # the score above which a match is not chance, even after the warp was fitted to raise it
_DOUBTFUL = 0.5  # pixels of standard error


def _far_below(match: np.ndarray, usual: np.ndarray | float, share: float) -> np.ndarray:
    """Under a `share` of the usual match, and well outside the scatter that the images have anyway."""
    drop = np.arctanh(0.999 * usual) - np.arctanh(0.999 * match)
    return (match < share * usual) & (drop > min(9 * median(np.abs(drop)), 1.5))


@dataclass(frozen=True)
class Verdict:
    match: np.ndarray
    blank: np.ndarray
    lost: np.ndarray  # shares no detail with the others, so that its warp means nothing
    unlike: np.ndarray  # shares far less than its neighbours do
    apart: np.ndarray  # belongs to a group that could not be aligned with the largest
    finest: Report
    error: np.ndarray  # the standard error, from the finest level on which the images match at all

    @classmethod
    def of(
        cls, reports: dict[int, Report], gain: np.ndarray, groups: np.ndarray | None = None,
        fine: np.ndarray | None = None,
    ) -> "Verdict":  # fmt: skip
        """From the last report of each level. The match is from the finest that noise does not drown.

        `fine` holds the scores of the band-passed features.
        """
        levels = [reports[level] for level in sorted(reports)]
        match = max(levels, key=lambda report: min(median(report.score), 12)).match
        error = max(levels, key=lambda report: min(median(report.score), 6)).error
        score = np.max([report.score for report in levels], 0)
        # Small images cannot score high. If most of them match, less is asked of each.
        typical = median(score)
        lost = ~(score > (min(_MATCHED, 0.3 * typical) if typical > _MATCHED + 1 else _MATCHED))
        blank = (match == 0) | (gain < median(gain) / 40).all(1)
        lost |= blank
        if fine is not None and median(fine) > SURE:  # a fitted background alone can match a smooth consensus
            lost |= fine < 0.2 * median(fine)
        around = np.minimum(ndimage.median_filter(match, 7, mode="mirror"), median(match))
        # A low match may only mean a dim image, unless its residual is more than noise.
        unlike = _far_below(match, around, 0.3)
        finest, residual = levels[0], levels[0].variance * gain**2
        loud = (finest.excess > 2 * median(finest.excess)) | (residual > 9 * median(residual)).any(1)
        unlike |= _far_below(match, median(match), 0.6) & loud
        groups = np.zeros(len(match), int) if groups is None else groups
        # A large group may be a second kind of specimen, which the maps are to show.
        unlike |= (groups > 0) & (np.bincount(groups)[groups] < len(groups) / 4)
        return cls(match, blank, lost, unlike & ~lost, groups > 0, levels[0], error)

    def beyond(self, chance: float) -> "Verdict":
        """For sparse spots, which reach a score by `chance` that noise would not. 0 changes nothing."""
        weak = self.finest.score < 2 * chance
        return replace(self, lost=self.lost | weak | (weak.mean() > 0.5)) if chance else self

    def beside(self, usual: float, noise: np.ndarray) -> "Verdict":
        """For images fitted to an earlier result, whose own had the `usual` match. They may all be unlike it.

        `noise` (K, C) is the variance that noise alone would leave, and infinite for unused channels.
        """
        unlike = (self.match < 0.25 * usual) & (self.finest.variance > 4 * noise).any(1)
        return replace(self, unlike=(self.unlike | unlike) & ~self.lost)

    @property
    def used(self) -> np.ndarray:
        return ~(self.lost | self.unlike)

    def reasons(self, noisy: bool, side: float) -> np.ndarray:
        """Why each image is flagged, or an empty string.

        Unless the images are merely `noisy`, there is no one true position to be far from. Then only an
        unusual uncertainty is worth a flag, or one that is large beside an image's `side`.
        """
        report = self.finest
        doubtful = _DOUBTFUL if noisy else max(_DOUBTFUL, min(3 * median(self.error), side / 12))
        causes = {
            "blank": self.blank,
            "matches no other image": self.lost,
            "not aligned with the largest group": self.apart,
            "matches the others poorly": self.unlike,
            "position uncertain": self.error > doubtful,
            "did not settle": report.moved > 2 * doubtful,
        }
        return np.select(list(causes.values()), list(causes), "")


def stand_in(warps: Warps, lost: np.ndarray) -> Warps:
    """Give lost images the mean pose or, if the motion runs smoothly along the stack, their neighbours'."""
    if not lost.any():
        return warps
    matrices, known, gaps = warps.matrices.copy(), np.flatnonzero(~lost), np.flatnonzero(lost)
    shifts = matrices[known, :3, 3]
    matrices[gaps] = np.eye(4)
    if len(known) > 3 and (np.diff(shifts, axis=0) ** 2).mean(0).sum() < shifts.var(0).sum():
        matrices[gaps] = matrices[known[np.rint(np.interp(gaps, known, np.arange(len(known)))).astype(int)]]
        matrices[gaps, :3, 3] = np.transpose([np.interp(gaps, known, shift) for shift in shifts.T])
    spline = warps.spline and Spline(
        warps.spline.coefficients * ~lost[:, None, None, None, None], warps.spline.knots
    )
    return Warps(matrices, spline)
