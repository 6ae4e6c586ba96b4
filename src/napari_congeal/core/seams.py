"""Places in a recording where one image matches the next far worse than the pairs around them do.

The images on each side are then aligned among themselves, as after a dish was put back a little turned.
"""

import numpy as np
from scipy import ndimage

from .ensemble import Ensemble
from .groups import Features
from .locate import Target
from .order import link
from .parallel import Steps
from .ranks import median
from .schedule import Schedule
from .warps import Warps


def mended(ensemble: Ensemble, schedule: Schedule, features: Features) -> Steps[Warps]:
    """Align each such pair afresh, and move all later images with the second. New warps, if it paid."""
    warps, rows, pixels = ensemble.fit.warps, np.flatnonzero(ensemble.trusted), features.pixels
    if len(rows) < 4:
        return warps
    links = features[rows].links(warps[rows])
    lack = ndimage.median_filter(links, 9, mode="mirror") - links
    seams = np.flatnonzero(lack > max(0.03, 6 * median(np.abs(np.diff(links)))))
    matrices, misses = warps.matrices.copy(), 0
    for seam in sorted(seams, key=lambda n: -lack[n]):
        before, after = pair = rows[seam : seam + 2]
        images = yield from ensemble.pyramid.images(ensemble.level, pair)
        target = Target.of(features.images[before : before + 1], np.zeros(3), pixels.shape)
        found, _ = schedule.at_any_angle(target, features.images[after : after + 1], pixels)
        starts = np.array([matrices[after] @ np.linalg.inv(matrices[before]), found])
        step, _ = link(
            images, starts, pixels=ensemble.pixels, camera=ensemble.camera, family=schedule.family,
            variance=ensemble.variance,
        )  # fmt: skip
        if features[pair].links(Warps(np.array([np.eye(4), step])))[0] > links[seam] + lack[seam] / 4:
            matrices[after:] = matrices[after:] @ np.linalg.inv(matrices[after]) @ step @ matrices[before]
        elif (misses := misses + 1) > 3:  # the specimen changes in leaps
            break
    changed = Warps(matrices)
    better = misses < len(seams) and features.agreement(changed) > features.agreement(warps)
    return changed if better else warps
