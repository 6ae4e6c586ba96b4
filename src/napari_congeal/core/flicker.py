"""Sparse spots of which each image shows a different few, as blinking emitters do.

Some shift lays a spot or two of any image on those of any other, so the search over all shifts is no guide.
And what robust weights would set aside is all the signal there is.
"""

from itertools import pairwise

import numpy as np

from .camera import Camera
from .locate import SURE, Target, at_any_angle, link_scores
from .parallel import Steps
from .pyramid import Pyramid
from .ranks import median
from .schedule import Schedule


def flicker(pyramid: Pyramid, schedule: Schedule, camera: Camera) -> Steps[float]:
    """The score that the images reach by chance if they flicker, or else 0. A few neighbours tell."""
    pixels, rows = schedule.levels[schedule.located], len(pyramid.index) // 2 + np.arange(-3, 4)
    images = yield from pyramid.images(schedule.located, rows)
    plain = camera.features(images, even=False)
    if len(images) < 4 or median(((plain**2) ** 2).mean((1, 2, 3, 4))) < 20:
        return 0
    # Noise aside, the same few spots would match as well as an image matches itself.
    spots = plain * (np.abs(plain) > 5 * np.median(np.abs(plain)))
    itself, mirrored = median(link_scores(spots.repeat(2, 0))[::2]), plain.copy()
    mirrored[1::2] = plain[1::2, ..., ::-1, :]
    chance = median(link_scores(mirrored))
    if median(link_scores(spots)) > 0.6 * itself or median(link_scores(plain)) > 2 * chance:
        return 0
    if median(link_scores(camera.features(images))) > SURE / 2:  # a fainter scene holds them together
        return 0
    spacing, origin = schedule.spacing * pixels.step, np.zeros(3)
    turned = [
        at_any_angle(Target.of(one, origin, pixels.shape), other, spacing, schedule.angles)[1]
        for one, other in pairwise(spots[:4, None])
    ]
    return float(chance) if np.median(turned) < 0.65 * itself else 0
