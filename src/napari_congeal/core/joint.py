"""Joint alignment of the key images: locate them, search, then descend from coarse to fine."""

import math
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from .bending import Bending
from .camera import Camera
from .ensemble import Ensemble
from .families import Linear
from .fit import Fit
from .flicker import flicker
from .grid import Grid
from .groups import Features, join_groups, stretches
from .locate import FOUND, SURE, Located, features, locate, only_turned, turn
from .order import linked
from .parallel import Steps, part
from .pattern import refined
from .pyramid import Pyramid, Reader
from .ranks import median
from .retry import retry
from .ripple import Ripple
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
    ensemble.go_to(0)
    yield from ensemble.expose()
    return (
        yield from without_strays(ensemble.pyramid, ensemble.fit, ensemble.consensus, ensemble.camera.use)
    ).read


def _begin(
    stack: Stack,
    schedule: Schedule,
    camera: Camera,
    reader: Reader,
    start: Warps | None,
    masked: bool = False,
) -> Steps[tuple[Schedule, Ensemble]]:
    """The key images, aligned on the coarse levels."""
    given = schedule
    pyramid = yield from part(
        0, 0.3, Pyramid.build(stack, stack.blocks(key_count(stack)), schedule.levels, reader)
    )
    warps = Warps(start.matrices[pyramid.index]) if start else Warps.identity(len(pyramid.index))
    found, searches = np.ones(len(warps), bool), schedule.searches and not start
    if searches:
        some = np.abs(np.arange(len(warps)) - len(warps) // 2) < 4
        images, step = (
            (yield from pyramid.images(schedule.located, some)),
            schedule.levels[schedule.located].step,
        )
        schedule = replace(
            schedule, flicker=flicker(images, camera, schedule.spacing * step, schedule.angles)
        )
    if searches := searches and not schedule.flicker:
        schedule, warps, found, seen = yield from part(0.3, 0.5, _locate(pyramid, schedule, camera))
    trusted = found if found.sum() >= max(2, len(found) / 4) else np.ones_like(found)
    ensemble = yield from part(0.5, 0.6, _exposed(pyramid, schedule, camera, warps, trusted))
    # A scene that the camera's pattern half hides would lose the first steps to anything bright that moves.
    if camera.spectra and not masked and ensemble.report.rejected.mean() > 0.02:
        reader = yield from part(0.6, 0.6, _blind_to_strays(ensemble))
        return (yield from _begin(stack, given, camera, reader, start, masked=True))
    yield from part(0.6, 1, _descend(ensemble, schedule, searches))
    if searches and schedule.settings.stages == "both":
        # On coarse levels, uneven light and bright spots can outweigh a scene that the search saw clearly.
        finer = schedule
        while finer.located and _spoiled(ensemble.fit.warps, warps, seen):
            finer = replace(finer, located=finer.located - 1, smoothest=finer.located - 1)
            other = yield from part(
                1, 1, _exposed(pyramid, finer, replace(camera, shaded=False), warps, trusted)
            )
            yield from part(1, 1, _descend(other, finer, searches))
            if seen.agreement(other.fit.warps) > seen.agreement(ensemble.fit.warps):
                schedule, ensemble = finer, other
        schedule = yield from part(1, 1, _unite(ensemble, schedule, seen, warps))
        if not schedule.anchor and (yield from part(1, 1, retry(ensemble, schedule, seen, warps))):
            yield from part(1, 1, ensemble.converge(schedule.family, 12))
            schedule = yield from part(1, 1, _unite(ensemble, schedule, seen, ensemble.fit.warps))
    return schedule, ensemble


def _compact(warps: Warps, pixels: Grid) -> bool:
    return math.prod(warps.lattice(pixels).shape) < 1.4 * math.prod(pixels.shape)


def _exposed(
    pyramid: Pyramid, schedule: Schedule, camera: Camera, warps: Warps, trusted: np.ndarray
) -> Steps[Ensemble]:
    """The images at their first warps, with their gains and backgrounds."""
    fit = Fit.plain(schedule.family.centred(warps, trusted), camera.low, camera.span)
    # Far apart, the images would make a mosaic of their uneven light, and match it wherever they lay.
    if camera.shaded and not _compact(fit.warps[trusted], pyramid.levels[0]):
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
    # A few spots would let a flickering image turn any way before it had found its place.
    family = (
        Linear.named("translation", schedule.levels[0].shape, schedule.spacing)
        if schedule.flicker
        else schedule.family
    )
    rounds = 0
    while (
        searches and rounds < 10 and (yield from part(0, 0.25, ensemble.search(schedule.family, 1.0))) > 0.5
    ):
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
    return np.abs(moves - median(moves)).max() > 1 and seen.agreement(warps) < 0.97 * seen.agreement(first)


def _unite(ensemble: Ensemble, schedule: Schedule, seen: Features, first: Warps) -> Steps[Schedule]:
    """Bring together any groups that the images have fallen into, or else take note of them."""
    warps, trusted = ensemble.fit.warps, ensemble.trusted
    lack, ensemble.groups = 1 - ensemble.report.match[trusted], None
    if _compact(warps[trusted], ensemble.pixels) and lack.max() < min(0.05, 0.005 + 3 * median(lack)):
        return schedule
    whole = yield from mended(ensemble, schedule, seen)
    joined, ensemble.groups = join_groups(seen, whole, first if whole is warps else whole)
    if joined is not warps:
        schedule = replace(schedule, anchor=None)  # distant images shared nothing only because of the jump
        ensemble.evolving = False
        ensemble.fit = replace(ensemble.fit, warps=schedule.family.centred(joined, trusted))
        yield from ensemble.converge(schedule.family, 12)
    if schedule.ordered and ensemble.groups.any():
        ensemble.stretches = stretches(seen, joined)
    if schedule.anchor:
        ensemble.groups = ensemble.stretches
    return schedule


def _follows_scene(ensemble: Ensemble) -> Steps[bool]:
    """Whether the motion that was found explains at least half of what changes from image to image."""
    fit, camera = replace(ensemble.fit, warps=Warps.identity(len(ensemble.fit))), ensemble.camera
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


def _leaves_ripple(ensemble: Ensemble, ripple: Ripple) -> Steps[bool]:
    """Whether the images have been aligned without the ripple, and it does not move with them."""
    pyramid, report, rows = (
        ensemble.pyramid,
        ensemble.report[ensemble.trusted],
        np.flatnonzero(ensemble.trusted),
    )
    if not (median(report.error) < 0.3 and median(report.score) > 8):
        return False
    rows = rows[:: -(-len(rows) // 8)]
    whole = replace(pyramid, read=replace(pyramid.read, cleaners=()))
    images = yield from whole.images(0, np.isin(range(len(ensemble.fit)), rows))
    seen = Features(
        features(images - ripple(images, rows), ensemble.camera.use, even=False), pyramid.levels[0]
    )
    moved, still = (
        1 - seen.agreement(warps) for warps in (ensemble.fit.warps[rows], Warps.identity(len(rows)))
    )
    return moved > min(2 * still + 0.01, 0.4)


def _unframed(
    stack: Stack, schedule: Schedule, camera: Camera, reader: Reader, start: Warps | None
) -> Steps[tuple[Schedule, Ensemble]]:
    """The coarse alignment, without the edges that stay put if the rest then moves as one."""
    if camera.frame is not None:
        pattern = (
            np.zeros((stack.channels, 1, 1, 1), np.float32) if camera.pattern is None else camera.pattern
        )
        masked = replace(reader, pattern=np.where(camera.frame, np.float32(np.nan), pattern))
        tried = yield from _begin(stack, schedule, camera, masked, start)
        if (yield from _follows_scene(tried[1])):
            return tried
    return (yield from _begin(stack, schedule, camera, reader, start))


def begin(
    stack: Stack, schedule: Schedule, camera: Camera, start: Warps | None
) -> Steps[tuple[Schedule, Ensemble]]:
    """The coarse alignment, without whatever proves to be the camera's."""
    if ripple := camera.ripple:
        tried = yield from _unframed(
            stack, schedule, camera, replace(camera.reader, cleaners=(ripple,)), start
        )
        if (yield from _leaves_ripple(tried[1], ripple)):
            return tried
    return (yield from _unframed(stack, schedule, camera, camera.reader, start))


def _search_alone(ensemble: Ensemble, schedule: Schedule) -> Steps[None]:
    for level, _, _ in schedule.linear:
        ensemble.go_to(level)
        for size in (1 / 2, 1 / 4) if level else (1, 1 / 2, 1 / 2, 1 / 4, 1 / 4, 1 / 8, 1 / 8, 1 / 16):
            yield from ensemble.search(schedule.family, size)
    yield from ensemble.gauss_newton(schedule.family, move=False)


def _link_neighbours(ensemble: Ensemble, schedule: Schedule) -> Steps[None]:
    """Let neighbours correct each other, if the specimen changes so much that the consensus is vague."""
    pyramid, camera, warps = ensemble.pyramid, ensemble.camera, ensemble.fit.warps
    changing = not camera.explains(ensemble.variance, ensemble.pixels)
    # Distant images that now match had only turned too far for the search over shifts.
    anchor = schedule.anchor if median(ensemble.reports[schedule.located].match) < 0.6 else None
    vague = anchor or (changing and median(ensemble.report.error) > 0.25)
    level = min(
        schedule.located,
        max(pyramid.first_held, sum(math.prod(grid.shape) > 200**2 for grid in pyramid.levels)),
    )
    if vague and len(warps) == pyramid.stack.count:
        images, report = (yield from pyramid.images(level)), ensemble.reports[level]
        shared = {
            "pixels": pyramid.levels[level],
            "camera": camera,
            "family": schedule.family,
            "variance": median(report.variance),
        }
        warps = yield from linked(images, warps, anchor or warps, report.match, **shared)
        ensemble.fit, ensemble.groups = replace(ensemble.fit, warps=warps), ensemble.stretches
        yield from ensemble.gauss_newton(schedule.family, move=False)


def _polish(ensemble: Ensemble) -> Steps[None]:
    """Correct the camera's pattern by what the aligned images leave over."""
    camera = ensemble.camera
    if ensemble.report.rejected.mean() > 0.002:
        ensemble.pyramid = yield from without_strays(
            ensemble.pyramid, ensemble.fit, ensemble.consensus, camera.use
        )
        yield from ensemble.gauss_newton(None)
    pyramid, noise = ensemble.pyramid, camera.noise * camera.span**2
    pattern = yield from refined(pyramid, ensemble.fit, ensemble.consensus, camera.spectra, noise)
    ensemble.pyramid = replace(pyramid, read=replace(pyramid.read, pattern=pattern))


def refine(ensemble: Ensemble, schedule: Schedule) -> Steps[float | None]:
    """Take a coarse alignment to the finest level. Returns the B-spline's stiffness, if there is one."""
    if schedule.settings.stages == "search":
        yield from _search_alone(ensemble, schedule)
        return None
    warps = ensemble.fit.warps[ensemble.trusted]
    covered = warps.lattice(schedule.levels[0], spare=1 + len(warps) // 25)
    stages = schedule.stages(covered, schedule.settings.stiffness)[1:]
    # The camera's pattern is the clearer the better the images are aligned, and the other way round.
    # It takes a pixel or so of motion to tell the two apart.
    polish = 3 * bool(ensemble.camera.spectra and np.linalg.norm(warps.matrices[:, :3, 3].std(0)) > 1)
    stages += (stages or schedule.linear)[-1:] * polish
    done = np.cumsum([0.0] + [math.prod(schedule.levels[stage.level].shape) for stage in stages])
    stiffness = None
    for number, (level, family, tile) in enumerate(stages):
        here, end = done[number : number + 2] / done[-1]
        if level and not isinstance(family, Bending) and ensemble.precise():
            continue
        ensemble.review()
        if number >= len(stages) - polish:
            yield from part(here, here, _polish(ensemble))
        ensemble.go_to(level)
        if isinstance(family, Bending):
            ensemble.fit = replace(ensemble.fit, warps=family.adopt(ensemble.fit.warps))
            if stiffness and not family.chosen:  # not so stiff that finer knots get no hearing
                family = replace(family, stiffness=min(stiffness, 1e4))
        # A spline on unlike specimens creeps on for ever. Levels much finer than its knots only polish it.
        most = min(20 // tile, 6) if tile else 10
        family = yield from part(here, end, ensemble.converge(family, most, tile))
        stiffness = family.stiffness if isinstance(family, Bending) else None
    if schedule.ordered and stiffness is None:
        yield from part(1, 1, _link_neighbours(ensemble, schedule))
    return stiffness
