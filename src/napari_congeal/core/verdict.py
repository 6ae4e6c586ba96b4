"""Which images were not aligned, why, and where to put them."""

import numpy as np
from scipy import ndimage

from .gauss_newton import Report
from .spline import Spline
from .warps import Warps

MATCHED = 4.5  # the score above which a match is not chance, even after the warp was fitted to raise it


def lost(report: Report) -> np.ndarray:
    """The images that share no detail with the others, or far less than the images around them do."""
    usual = ndimage.median_filter(report.match, 7, mode="mirror")
    return ~(report.score > MATCHED) | (report.match < 0.35 * np.minimum(usual, np.median(report.match)))


def reasons(report: Report, missing: np.ndarray) -> np.ndarray:
    """Why each image is flagged, or an empty string."""
    causes = {
        "blank or featureless": missing & (report.match == 0),
        "matches no other image": missing,
        "position uncertain": report.error > 0.6,
        "did not settle": report.moved > 0.7,
    }
    return np.select(list(causes.values()), list(causes), "")


def stand_in(warps: Warps, missing: np.ndarray) -> Warps:
    """Give missing images the mean pose or, if the motion runs smoothly along the stack, their neighbours'."""
    if not missing.any():
        return warps
    matrices, known, gaps = warps.matrices.copy(), np.flatnonzero(~missing), np.flatnonzero(missing)
    shifts = matrices[known, :3, 3]
    matrices[gaps] = np.eye(4)
    if len(known) > 3 and (np.diff(shifts, axis=0) ** 2).mean(0).sum() < shifts.var(0).sum():
        matrices[gaps] = matrices[known[np.rint(np.interp(gaps, known, np.arange(len(known)))).astype(int)]]
        matrices[gaps, :3, 3] = np.transpose([np.interp(gaps, known, shift) for shift in shifts.T])
    spline = warps.spline and Spline(warps.spline.coefficients * ~missing[:, None, None, None, None], warps.spline.knots)
    return Warps(matrices, spline)
