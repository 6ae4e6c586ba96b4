"""Sparse spots of which each image shows a different few, as blinking emitters do.

Some shift lays a spot or two of any image on those of any other, so the search over all shifts is no guide.
And what robust weights would set aside is all the signal there is.
"""

import numpy as np

from .camera import Camera
from .locate import SURE, Target, at_any_angle, link_scores
from .ranks import median


def flicker(images: np.ndarray, camera: Camera, spacing: np.ndarray, angles: int) -> float:
    """The score that a few consecutive images reach by chance if they flicker, or else 0."""
    plain = camera.features(images, even=False)
    if len(images) < 4 or median((plain**4).mean((1, 2, 3, 4))) < 20:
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
    targets = (Target.of(each, np.zeros(3), spots.shape[2:]) for each in spots[:3, None])
    turned = [
        at_any_angle(target, each, spacing, angles)[1]
        for target, each in zip(targets, spots[1:4, None], strict=True)
    ]
    return float(chance) if median(np.array(turned)) < 0.65 * itself else 0
