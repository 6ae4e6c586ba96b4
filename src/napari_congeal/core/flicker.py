"""Sparse spots of which each image shows a different few, as blinking emitters do.

Some shift lays a spot or two of any image on those of any other, so the search over all shifts is no guide.
And what robust weights would set aside is all the signal there is.
"""

from itertools import pairwise

import numpy as np

from .camera import Camera
from .locate import FOUND, SURE, Target, link_scores
from .parallel import Steps
from .pyramid import Pyramid
from .ranks import median
from .schedule import Schedule


def flicker(pyramid: Pyramid, schedule: Schedule, camera: Camera) -> Steps[float]:
    """The score that the images reach by chance if they flicker, or else 0. A few neighbours tell."""
    pixels, rows = schedule.levels[schedule.located], len(pyramid.index) // 2 + np.arange(-3, 4)
    images = yield from pyramid.images(schedule.located, rows)
    plain = camera.features(images, even=False)
    if (sparse := ((plain**2) ** 2).mean((1, 2, 3, 4)) > 8).sum() < 4:
        return 0
    images, plain = images[sparse], plain[sparse]
    # Noise aside, the same few spots would match as well as an image matches itself.
    spots = plain * (np.abs(plain) > 6.5 * np.median(np.abs(plain)))
    itself, mirrored = median(link_scores(spots.repeat(2, 0))[::2]), plain.copy()
    mirrored[1::2] = plain[1::2, ..., ::-1, :]
    chance = max(median(link_scores(mirrored)), 0.8 * FOUND)
    if median(link_scores(spots)) > 0.6 * itself or median(link_scores(plain)) > 2 * chance:
        return 0

    def turned(features: np.ndarray) -> list[float]:
        return [
            schedule.at_any_angle(Target.of(one, np.zeros(3), pixels.shape), other, pixels)[1]
            for one, other in pairwise(features[:, None])
        ]

    # Steady spots match at some angle, and a fainter scene may hold flickering ones together.
    steady = (
        np.median(turned(spots)) > 0.65 * itself or np.median(turned(camera.features(images))) > 0.6 * SURE
    )
    return 0 if steady else float(chance)
