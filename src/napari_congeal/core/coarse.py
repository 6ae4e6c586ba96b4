"""The first part of a joint alignment: locate the key images, search, and descend on the coarse levels."""

import copy
import math
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from .camera import Camera
from .ensemble import Ensemble
from .families import Linear
from .fit import Fit
from .flicker import flicker
from .groups import Features, join_groups, stretches
from .locate import FOUND, SURE, Located, locate, only_turned, turn
from .parallel import Steps, part
from .pyramid import Pyramid, Reader
from .ranks import median
from .retry import retry
from .schedule import Schedule
from .seams import mended
from .shading import shading
from .stack import Stack
from .strays import without_strays
from .warps import Warps

_KEY_PIXELS = 2**26


def key_count(stack: Stack) -> int:
    """How many images are aligned jointly. More would add little to the consensus, and cost memory."""
    most = int(np.clip(_KEY_PIXELS // (stack.channels * math.prod(stack.shape)), 32, 2048))
    return stack.count if stack.count <= 2 * most else most  # key images are aligned twice, which must pay


def _locate(
    pyramid: Pyramid, schedule: Schedule, camera: Camera
) -> Steps[tuple[Schedule, Warps, np.ndarray, Features]]:
    """First warps, from the coarsest level that is sure of them; which were found, and their features."""
    best: tuple[float, int, np.ndarray, Located] | None = None
    for level, even in product(range(schedule.located, -1, -1), (True, False)):
        if best and (best[0] > 2 * FOUND or math.prod(pyramid.levels[level].shape) > 300**2):
            break
        parts = yield from pyramid.map(level, partial(camera.features, even=even))
        found = yield from locate(images := np.concatenate(parts))
        if best is None or median(found.scores) > best[0] + 1:
            best = median(found.scores), level, images, found
    assert best
    _, level, images, (shifts, scores, ordered, evolving) = best
    if camera.shaded and best[0] < 1.2 * SURE and median(np.abs(shifts).max(1)) < 2:
        # The scene is faint and hardly moves. The light then does no harm, and holds weak images in place.
        return (yield from _locate(pyramid, schedule, replace(camera, shaded=False)))
    pixels, matrices = pyramid.levels[level], Warps.identity(len(scores)).matrices
    matrices[:, :3, 3] = shifts
    if evolving and schedule.angles > 1:
        evolving = not only_turned(images, schedule.spacing * pixels.step)
    if evolving:  # on coarse levels, distant images would find chance likenesses and drift towards them
        level = max(level - 2, 0)
    elif schedule.angles > 1:
        matrices, scores = yield from turn(images, matrices, scores, schedule.spacing * pixels.step)
    warps = Warps(pixels.matrix @ matrices @ pixels.inverse)
    return (
        replace(schedule, located=level, ordered=ordered, anchor=warps if evolving else None),
        warps,
        scores > FOUND,
        Features(images, pixels),
    )


def _blind_to_strays(ensemble: Ensemble) -> Steps[Reader]:
    trial = copy.copy(ensemble)
    trial.reports = dict(ensemble.reports)
    trial.go_to(0)
    yield from trial.expose()
    return (yield from without_strays(trial.pyramid, trial.fit, trial.consensus, trial.camera.use)).read


def _exposed(
    pyramid: Pyramid, schedule: Schedule, camera: Camera, warps: Warps, trusted: np.ndarray
) -> Steps[Ensemble]:
    """The images at their first warps, with their gains and backgrounds."""
    fit = Fit.plain(schedule.family.centred(warps, trusted), camera.low, camera.span)
    # Far apart, the images would make a mosaic of their uneven light, and match it wherever they lay.
    apart = median(np.abs(fit.warps.matrices[:, :3, 3] / pyramid.stack.shape).max(1)) > 0.08
    if camera.shaded and apart:
        call = partial(shading, pixels=pyramid.levels[schedule.searched])
        forms = np.concatenate((yield from pyramid.map(schedule.searched, call)))
        forms[..., 3, 3] -= camera.span / 2
        matrices = fit.warps.matrices[:, None]
        fit = replace(fit, background=matrices.swapaxes(2, 3) @ forms @ matrices)
    ensemble = Ensemble(
        pyramid, camera, fit, trusted, schedule.searched, bool(schedule.anchor), schedule.flicker
    )
    yield from ensemble.expose()
    return ensemble


def _descend(ensemble: Ensemble, schedule: Schedule, searches: bool) -> Steps[None]:
    """The coordinate search, and Gauss-Newton on the coarse levels."""
    family, rounds = schedule.family, 0
    if schedule.flicker:  # a few spots would let an image turn any way before it had found its place
        family = Linear.named("translation", schedule.levels[0].shape, schedule.spacing)
    while searches and rounds < 10 and (yield from part(0, 0.25, ensemble.search(family, 1.0))) > 0.5:
        rounds += 1
    # Images that are unlike each other, or were far apart, need the smoothest level's long reach.
    far = rounds or not searches or median(ensemble.report.match) < 0.9
    for level in dict.fromkeys([schedule.searched if far else schedule.located, schedule.located]):
        ensemble.go_to(level)
        if schedule.settings.stages != "search":
            yield from part(0.25, 1, ensemble.converge(family, 12))


def _spoiled(warps: Warps, first: Warps, seen: Features) -> bool:
    """Whether images have left the places where the search over all shifts put them, and agree less."""
    moves = ((warps.inverses - first.inverses) @ seen.pixels.middle)[:, :3] / seen.pixels.step
    if np.abs(moves - median(moves)).max() < 1:
        return False
    before = seen.agreement(first)
    # Unlike specimens agree little in their fine detail, and may do well to give up some of that.
    return seen.agreement(warps) < (0.97 if before > 0.3 else 0.7) * before


def _unite(ensemble: Ensemble, schedule: Schedule, seen: Features, first: Warps) -> Steps[Schedule]:
    """Bring together any groups that the images have fallen into, or else take note of them."""
    warps, pixels, trusted = ensemble.fit.warps, ensemble.pixels, ensemble.trusted
    compact = math.prod(warps[trusted].lattice(pixels).shape) < 1.4 * math.prod(pixels.shape)
    lack, ensemble.groups = 1 - ensemble.report.match[trusted], None
    if compact and lack.max() < min(0.05, 0.005 + 3 * median(lack)):
        return schedule
    whole = yield from mended(ensemble, schedule, seen)
    joined, ensemble.groups = join_groups(seen, whole, first if whole is warps else whole)
    if joined is not warps:
        # After a jump of the stage, distant images shared nothing only because of it.
        ensemble.evolving &= joined is whole
        schedule = replace(schedule, anchor=joined if ensemble.evolving else None)
        ensemble.fit = replace(ensemble.fit, warps=schedule.family.centred(joined, trusted))
        yield from ensemble.converge(schedule.family, 12)
    if schedule.ordered and ensemble.groups.any():
        ensemble.stretches = stretches(seen, joined)
    if schedule.anchor:
        ensemble.groups = ensemble.stretches
    return schedule


def _repaired(
    ensemble: Ensemble, schedule: Schedule, seen: Features, first: Warps
) -> Steps[tuple[Schedule, Ensemble]]:
    """Hold the descent against the features, and put right the whole, groups of images, and single ones."""
    # On coarse levels, uneven light and bright spots can outweigh a scene that the search saw clearly.
    finer, camera = schedule, replace(ensemble.camera, shaded=False)
    while finer.located and _spoiled(ensemble.fit.warps, first, seen):
        finer = replace(finer, located=finer.located - 1, smoothest=finer.located - 1)
        other = yield from _exposed(ensemble.pyramid, finer, camera, first, ensemble.trusted)
        yield from _descend(other, finer, searches=True)
        if seen.agreement(other.fit.warps) > seen.agreement(ensemble.fit.warps):
            schedule, ensemble = finer, other
    schedule = yield from _unite(ensemble, schedule, seen, first)
    if not schedule.anchor and (yield from retry(ensemble, schedule, seen, first)):
        yield from ensemble.converge(schedule.family, 12)
        schedule = yield from _unite(ensemble, schedule, seen, ensemble.fit.warps)
    if not schedule.anchor and (ensemble.groups is not None or not ensemble.trusted.all()):
        ensemble.fine = seen.scores(ensemble.fit.warps)
    return schedule, ensemble


def coarse(
    stack: Stack,
    schedule: Schedule,
    camera: Camera,
    reader: Reader,
    start: Warps | None,
    masked: bool = False,
) -> Steps[tuple[Schedule, Ensemble]]:
    """The key images, aligned on the coarse levels."""
    given, blocks = schedule, stack.blocks(key_count(stack))
    pyramid = yield from part(0, 0.3, Pyramid.build(stack, blocks, schedule.levels, reader))
    warps = Warps(start.matrices[pyramid.index]) if start else Warps.identity(len(pyramid.index))
    found, searches = np.ones(len(warps), bool), schedule.searches and not start
    if searches:
        schedule = replace(schedule, flicker=(yield from flicker(pyramid, schedule, camera)))
    if searches := searches and schedule.searches:
        schedule, warps, found, seen = yield from part(0.3, 0.5, _locate(pyramid, schedule, camera))
    trusted = found if found.sum() >= max(2, len(found) / 4) else np.ones_like(found)
    ensemble = yield from part(0.5, 0.6, _exposed(pyramid, schedule, camera, warps, trusted))
    # A faint scene would lose the first steps, and its gains, to anything bright that comes and goes.
    if not masked and ensemble.report.rejected.mean() > 0.01:
        reader = yield from part(0.6, 0.6, _blind_to_strays(ensemble))
        if reader is not pyramid.read:
            return (yield from coarse(stack, given, camera, reader, start, masked=True))
    yield from part(0.6, 1, _descend(ensemble, schedule, searches))
    if searches and schedule.settings.stages == "both":
        return (yield from part(1, 1, _repaired(ensemble, schedule, seen, warps)))
    return schedule, ensemble
