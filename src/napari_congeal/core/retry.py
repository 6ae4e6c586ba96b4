"""A second try for the few images that fit far worse than the rest, once the rest make a clean consensus."""

from dataclasses import replace

import numpy as np

from .descent import descend
from .ensemble import Ensemble
from .groups import Features
from .locate import FOUND, Target
from .parallel import Steps
from .ranks import median, quantile
from .schedule import Schedule
from .verdict import Verdict
from .warps import Warps

_BEYOND_CHANCE = 7  # a score that noise does not reach, even as the best of all angles and shifts


def _suspects(ensemble: Ensemble, features: Features) -> np.ndarray:
    report, fit = ensemble.report, ensemble.fit
    # Dimness raises the residual in scaled units only, and brightness in the input's units only.
    scaled, raw = report.variance @ ensemble.camera.use, (report.variance * fit.gain**2) @ ensemble.camera.use
    loud = (scaled > 4 * quantile(scaled, 0.3)) & (raw > 4 * quantile(raw, 0.3))
    verdict = Verdict.of(ensemble.reports, fit.gain, ensemble.groups)
    poor = (loud & (report.match < 0.95)) | ~verdict.used
    # Uneven light or a few bright spots can keep up the match of an image whose fine detail is out of place.
    fine = features.matches(fit.warps)
    poor |= (fine < 0.6 * median(fine)) & (median(fine) > 0.4)
    poor[poor] = features.images[poor].any((1, 2, 3, 4))
    return poor


def _fine_matches(features: Features, warps: Warps, good: np.ndarray, i: int, tried: Warps) -> list[float]:
    """Image i's with its nearest good neighbours: as it lies, and at each warp tried. Last, their own."""
    company = good[np.argsort(np.abs(good - i))[:8]]
    seen, places = features[np.append(company, i)], Warps.join([warps[i : i + 1], tried])
    matches = [seen.matches(Warps.join([warps[company], places[n : n + 1]])) for n in range(len(places))]
    return [*(each[-1] for each in matches), median(matches[0][:-1])]


def retry(ensemble: Ensemble, schedule: Schedule, features: Features, first: Warps) -> Steps[bool]:
    """Start them afresh: from where they were at `first`, a neighbour's place, and a search at any angle.

    A fresh fit is kept only if it makes up most of what the image lacked of the usual match. True if any is.
    """
    if ensemble.report.match.min() > 0.95 and not ensemble.camera.shaded:
        return False
    suspects = _suspects(ensemble, features)
    if not suspects.any() or (~suspects).sum() < max(2, len(suspects) / 3):
        return False
    fit, match, camera, pixels = ensemble.fit, ensemble.report.match, ensemble.camera, features.pixels
    # A gain that has collapsed leaves no residual worth comparing with.
    residual, faded = ensemble.report.variance * fit.gain**2, (fit.gain < median(fit.gain) / 2).all(1)
    rows, good = np.flatnonzero(suspects), np.flatnonzero(~suspects)
    images = yield from ensemble.pyramid.images(ensemble.level, rows)
    placed = features[good].placed(fit.warps[good])
    origin = np.subtract(fit.warps[good].lattice(pixels, spare=0).origin, pixels.origin) / pixels.step
    target = Target.of(placed.sum(0)[None] / ((placed != 0).sum(0, np.float32) + 1), origin, pixels.shape)
    frame = median(first[good].inverses @ fit.warps.matrices[good])
    frame[:3, :3] = np.eye(3)
    matrices, gain, background = fit.warps.matrices.copy(), fit.gain.copy(), fit.background.copy()
    rescued, misses = np.zeros_like(suspects), 0
    for n in np.argsort(match[rows]):
        yield 0.5
        i = rows[n]
        near = good[np.abs(good - i).argmin()]
        found, score = schedule.at_any_angle(target, features.images[i : i + 1], pixels)
        starts = Warps(np.array([first.matrices[i] @ frame, fit.warps.matrices[near], found]))
        tried, report = descend(
            images[[n] * 3], replace(fit[np.full(3, near)], warps=starts, weight=np.zeros(3)),
            pixels=ensemble.pixels, consensus=ensemble.consensus, family=schedule.family, use=camera.use,
            endless=camera.endless, settled=0.05 * max(ensemble.pixels.step[1:]),
        )  # fmt: skip
        # The features judge too, since a few bright spots laid on others can make a better match.
        now, *fine, usual = _fine_matches(features, fit.warps, good, i, tried.warps)
        clear = usual > 0.4 and max(fine) > max((now + usual) / 2, now + 0.2)
        best = np.argmax(fine if clear else report.match)
        closer = faded[i] or (report.variance[best] * tried.gain[best] ** 2 - residual[i]) @ camera.use < 0
        enough = max(match[i] + 0.02, (match[i] + median(match[good])) / 2)
        # On a blank image, the neighbour's background would pass for a smooth scene, but not in the search.
        real = report.score[best] > _BEYOND_CHANCE and score > FOUND + 1.5
        if clear or (closer and real and report.match[best] > enough):
            matrices[i], gain[i] = tried.warps.matrices[best], tried.gain[best]
            background[i] = tried.background[best]
            rescued[i], misses = True, 0
        elif (misses := misses + 1) > 3:  # they are only noisy, or unlike
            break
    ensemble.fit = replace(fit, warps=Warps(matrices), gain=gain, background=background)
    return bool(rescued.any())
