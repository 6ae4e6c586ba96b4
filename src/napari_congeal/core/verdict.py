"""Which images were not aligned, why, and where to put them."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from .gauss_newton import Report
from .spline import Spline
from .warps import Warps

_MATCHED = 4.5  # the score above which a match is not chance, even after the warp was fitted to raise it
_DOUBTFUL = 0.6  # pixels of standard error


@dataclass(frozen=True)
class Verdict:
    match: np.ndarray
    lost: np.ndarray  # shares no detail with the others, so that its warp means nothing
    unlike: np.ndarray  # shares far less than its neighbours do
    finest: Report

    @classmethod
    def of(cls, reports: dict[int, Report]) -> "Verdict":
        """From the last report of each level. The match is from the finest that noise does not drown."""
        levels = [reports[level] for level in sorted(reports)]
        match = max(levels, key=lambda report: min(np.median(report.score), 12)).match
        score = np.max([report.score for report in levels], 0)
        # Small images cannot score high. If most of them match, less is asked of each.
        typical = np.median(score)
        lost = ~(score > (min(_MATCHED, 0.3 * typical) if typical > _MATCHED + 1 else _MATCHED))
        around = np.minimum(ndimage.median_filter(match, 7, mode="mirror"), np.median(match))
        # How low is too low depends on how much the images differ anyway.
        drop = np.arctanh(0.999 * around) - np.arctanh(0.999 * match)
        unlike = (match < 0.6 * around) & (drop > 9 * np.median(np.abs(drop)))
        return cls(match, lost, unlike & ~lost, levels[0])

    @property
    def used(self) -> np.ndarray:
        return ~(self.lost | self.unlike)

    def reasons(self, noisy: bool, side: float) -> np.ndarray:
        """Why each image is flagged, or an empty string.

        `noisy` says that the images differ by little more than noise. If they are different specimens
        there is no true position to be far from, and only an unusual uncertainty is worth a flag, or one
        that is large beside an image's `side`.
        """
        report = self.finest
        doubtful = _DOUBTFUL if noisy else max(_DOUBTFUL, min(3 * np.median(report.error), side / 12))
        causes = {
            "blank": self.lost & (self.match == 0),
            "matches no other image": self.lost,
            "matches the others poorly": self.unlike,
            "position uncertain": report.error > doubtful,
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
