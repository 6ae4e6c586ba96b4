"""The last part of a joint alignment: from the coarse levels to the finest."""

import math
from dataclasses import replace

import numpy as np

from .bending import Bending
from .ensemble import Ensemble
from .order import linked
from .parallel import Steps, part
from .pattern import refined
from .ranks import median
from .schedule import Schedule
from .strays import without_strays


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
