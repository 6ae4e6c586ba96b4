"""Coarse alignments with and without what may be the camera's, and the choice between them."""

from dataclasses import replace

import numpy as np

from .camera import Camera
from .coarse import coarse
from .ensemble import Ensemble
from .groups import Features
from .locate import features
from .parallel import Steps
from .pyramid import Reader
from .ranks import median
from .ripple import Ripple
from .schedule import Schedule
from .stack import Stack
from .warps import Warps


def _follows_scene(ensemble: Ensemble) -> Steps[bool]:
    """Whether the motion that was found explains at least half of what changes from image to image."""
    if median(ensemble.report.score) < 5:  # what is left is only noise, which some motion always explains
        return False
    rows = np.flatnonzero(ensemble.trusted)
    rows, camera = rows[:: -(-len(rows) // 32)], ensemble.camera
    seen = Features(
        camera.features((yield from ensemble.pyramid.images(ensemble.level, rows))), ensemble.pixels
    )
    if seen.agreement(ensemble.fit.warps[rows]) < 0.95 * seen.agreement(Warps.identity(len(rows))):
        return False  # it has only laid some bright spots on others
    fit = replace(ensemble.fit, warps=Warps.identity(len(ensemble.fit)))
    still = Ensemble(ensemble.pyramid, camera, fit, ensemble.trusted, ensemble.level)
    yield from still.expose()
    noise = np.minimum(camera.noise_at(ensemble.pixels), 0.9 * ensemble.variance)
    before, after = (1 - median(each.report.match[each.trusted]) for each in (still, ensemble))
    # A bright counter or timestamp can swamp the variance, and noise the match: either is enough.
    return bool(
        before > 1.5 * after
        or 1 - after > 2 * (1 - before) + 0.1
        or (still.variance - noise) @ camera.use > 2 * (ensemble.variance - noise) @ camera.use
    )


def _leaves_ripple(ensemble: Ensemble, ripple: Ripple, plain: Warps) -> Steps[bool]:
    """Whether the images have been aligned without the ripple, and it does not move with them.

    The `plain` warps were found with it, and must not suit the rest of the images better.
    """
    pyramid, rows = ensemble.pyramid, np.flatnonzero(ensemble.trusted)
    if not (median(ensemble.report.error[rows]) < 0.3 and median(ensemble.report.score[rows]) > 8):
        return False
    rows, whole = rows[:: -(-len(rows) // 8)], replace(pyramid, read=replace(pyramid.read, cleaners=()))
    images, warps = (yield from whole.images(0, rows)), ensemble.fit.warps[rows]
    images[np.isinf(images)] = np.nan
    use, cleaned = ensemble.camera.use, ripple(images, rows)
    rest = Features(features(cleaned, use), pyramid.levels[0])
    share = Features(features(images - cleaned, use, even=False), pyramid.levels[0])
    moved, still = 1 - share.agreement(warps), 1 - share.agreement(Warps.identity(len(rows)))
    return moved > min(2 * still + 0.01, 0.4) and rest.agreement(warps) > 0.9 * rest.agreement(plain[rows])


def _unframed(
    stack: Stack, schedule: Schedule, camera: Camera, reader: Reader, start: Warps | None
) -> Steps[tuple[Schedule, Ensemble]]:
    """The coarse alignment, without the edges that stay put if the rest then moves as one."""
    if camera.frame is not None:
        pattern = (
            np.zeros((stack.channels, 1, 1, 1), np.float32) if camera.pattern is None else camera.pattern
        )
        masked = replace(reader, pattern=np.where(camera.frame, np.float32(np.nan), pattern))
        tried = yield from coarse(stack, schedule, camera, masked, start)
        if (yield from _follows_scene(tried[1])):
            return tried
    return (yield from coarse(stack, schedule, camera, reader, start))


def begin(
    stack: Stack, schedule: Schedule, camera: Camera, start: Warps | None
) -> Steps[tuple[Schedule, Ensemble]]:
    """The coarse alignment, without whatever proves to be the camera's."""
    _, ensemble = plain = yield from _unframed(stack, schedule, camera, camera.reader, start)
    whole = camera.reader_for(ensemble.report.match)
    if whole is not camera.reader and not (yield from _follows_scene(ensemble)):
        return (yield from coarse(stack, schedule, camera, whole, start))
    clean = median(ensemble.report.match) > 0.99 or camera.explains(ensemble.variance, ensemble.pixels)
    if (ripple := camera.ripple) and not (clean and ripple.striped):
        reader = replace(camera.reader, cleaners=(ripple,))
        tried = yield from _unframed(stack, schedule, camera, reader, start)
        if (yield from _leaves_ripple(tried[1], ripple, ensemble.fit.warps)):
            return tried
    return plain
