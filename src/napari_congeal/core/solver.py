"""The driver: survey the camera, locate the images, then search and descend from coarse to fine."""

import math
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from . import verdict
from .bending import Bending, reframed
from .camera import Camera, survey
from .ensemble import Ensemble, lattice
from .fit import Fit
from .follow import Course
from .gauss_newton import Report
from .locate import FOUND, features, locate
from .parallel import Steps, run
from .pyramid import Pyramid, plan
from .schedule import Schedule, coarsest_with_detail
from .settings import Settings
from .solution import Progress, Reference, Solution
from .stack import BLOCK_PIXELS, Stack
from .warps import Warps

Solving = Generator[Progress, None, Any]


def _stage(name: str, begin: float, end: float, steps: Steps[Any]) -> Solving:
    """Report a part of the work as the span from `begin` to `end` of the whole."""
    reached = begin
    try:
        while True:
            reached = max(reached, begin + next(steps) * (end - begin))
            yield Progress(name, reached)
    except StopIteration as stop:
        return stop.value
    finally:
        steps.close()


def _features(images: np.ndarray, use: np.ndarray) -> np.ndarray:
    return features(images[:, use > 0])


def _locate(pyramid: Pyramid, schedule: Schedule, use: np.ndarray) -> Steps[tuple[Schedule, Warps, np.ndarray]]:
    """Shifts from the coarsest level that is sure of them, and which images were found."""
    best = None
    for level in range(schedule.located, -1, -1):
        if best and math.prod(pyramid.levels[level].shape) > 300**2:
            break
        shifts, scores = locate(np.concatenate((yield from pyramid.map(level, partial(_features, use=use)))))
        if best is None or np.median(scores) > np.median(best[2]) + 1:
            best = level, shifts * pyramid.levels[level].step, scores
        if np.median(scores) > 2 * FOUND:
            break
    assert best
    warps = Warps.identity(len(scores))
    warps.matrices[:, :3, 3] = best[1]
    return replace(schedule, located=best[0]), warps, best[2] > FOUND


def _begin(
    stack: Stack, schedule: Schedule, camera: Camera, pattern: np.ndarray | None, use: np.ndarray, start: Warps | None
) -> Steps[tuple[Schedule, Ensemble]]:
    """The key images, aligned on the coarsest level."""
    keys = stack.blocks(int(np.clip(2**26 // (stack.channels * math.prod(stack.shape)), 32, 256)))
    index = np.concatenate([block.index for block in keys])
    pyramid = yield from Pyramid.build(stack, keys, schedule.levels, pattern)
    warps, found = Warps(start.matrices[index]) if start else Warps.identity(len(index)), np.ones(len(index), bool)
    searches, family = schedule.searches and not start, schedule.family
    if searches:
        schedule, warps, found = yield from _locate(pyramid, schedule, use)
    trusted = found if found.sum() >= max(2, len(found) / 4) else np.ones_like(found)
    fit = Fit.plain(family.centred(warps, trusted), camera.low, camera.span)
    ensemble = Ensemble(pyramid, fit, use, camera.noise, trusted, level=schedule.searched)
    yield from ensemble.gauss_newton(None)
    for _ in range(10 * searches):
        if (yield from ensemble.search(family, 1.0)) < 0.5:
            break
    ensemble.go_to(schedule.located)
    if schedule.settings.stages != "search":
        yield from ensemble.converge(family, 12)
    return schedule, ensemble


def _follows_scene(ensemble: Ensemble) -> Steps[bool]:
    """Whether the motion that was found explains at least half of what changes from image to image."""
    fit = replace(ensemble.fit, warps=Warps.identity(len(ensemble.fit)))
    still = Ensemble(ensemble.pyramid, fit, ensemble.use, ensemble.noise, ensemble.trusted, ensemble.level)
    for _ in range(2):
        yield from still.gauss_newton(None)
    noise = np.minimum(ensemble.expected_variance(ensemble.pixels), 0.9 * ensemble.variance)
    return bool((still.variance - noise) @ ensemble.use > 2 * (ensemble.variance - noise) @ ensemble.use)


def _refine(ensemble: Ensemble, schedule: Schedule) -> Steps[float | None]:
    """Take the ensemble to the finest level. Returns the B-spline's stiffness."""
    ensemble.trusted = _trust(ensemble, ensemble.trusted | ~verdict.lost(ensemble.report))
    if schedule.settings.stages == "search":
        for stage in schedule.linear:
            ensemble.go_to(stage.level)
            for size in (1 / 2, 1 / 4) if stage.level else (1 / 2, 1 / 2, 1 / 4, 1 / 4, 1 / 8, 1 / 16):
                yield from ensemble.search(schedule.family, size)
        fit = ensemble.fit
        yield from ensemble.gauss_newton(schedule.family)  # only for its report
        ensemble.fit = fit
        ensemble.sweeps.pop()
        return None
    bending = schedule.bending(lattice(ensemble.fit.warps, schedule.levels[0], ensemble.trusted), schedule.settings.stiffness)
    stages = [stage for stage in schedule.linear[1:] if not bending or stage.level >= bending[0].level] + bending
    costs = np.cumsum([0] + [math.prod(schedule.levels[stage.level].shape) for stage in stages])
    stiffness = None
    for (level, family, tile), begin, end in zip(stages, costs[:-1], costs[1:], strict=True):
        ensemble.go_to(level)
        if isinstance(family, Bending):
            ensemble.fit = replace(ensemble.fit, warps=family.adopt(ensemble.fit.warps))
            family = replace(family, stiffness=stiffness or family.stiffness)
        for progress in _stage("", begin / costs[-1], end / costs[-1], steps := _Kept(ensemble.converge(family, 6, tile))):
            yield progress.fraction
        stiffness = getattr(steps.value, "stiffness", None)
    return stiffness


class _Kept:
    def __init__(self, steps):
        self.steps = steps

    def __next__(self):
        try:
            return next(self.steps)
        except StopIteration as stop:
            self.value = stop.value
            raise

    def close(self):
        self.steps.close()


def _trust(ensemble: Ensemble, wanted: np.ndarray) -> np.ndarray:
    return wanted if wanted.sum() > 1 else ensemble.trusted


def _follow(stack: Stack, course: Course, fit: Fit) -> Steps[tuple[Fit, Report]]:
    blocks = stack.blocks()
    size = max(1, min(len(blocks) // 8, 8 * BLOCK_PIXELS // (len(blocks[0].index) * stack.channels * math.prod(stack.shape))))
    batches = [blocks[n : n + size] for n in range(0, len(blocks), size)]
    fits = [fit[batch[0].index[0] : batch[-1].index[-1] + 1] for batch in batches]
    done, reports = zip(*(yield from run(stack, course.run, batches, fits)), strict=True)
    return Fit.join(list(done)), Report.join(list(reports))


def _history(sweeps: list[tuple[str, int, float, float, float]], lam: float) -> dict[str, np.ndarray]:
    """Per pixel, at the templates that a sweep's step gives: α / (1 + α) of the way to the mean-shift point."""
    rows = [sweep for sweep in sweeps if sweep[0] != "exposure"]
    stage, level, sigma, shift, surprise = (np.array([row[n] for row in rows], kind) for n, kind in enumerate("Uiddd"))
    rest = 1 / (1 + lam / (2 * sigma**2))
    distortion, rate = (1 - rest) ** 2 * shift, surprise - (1 - rest**2) * shift / (2 * sigma**2)
    return {"stage": stage, "level": level, "distortion": distortion, "rate": rate, "cost": distortion + lam * rate}


def _whole_pixels(warps: Warps, used: np.ndarray) -> Warps:
    """Round the shifts about their common fraction, so that images a whole step apart stay so."""
    matrices = warps.matrices.copy()
    fraction = np.angle(np.exp(2j * np.pi * matrices[used, :3, 3]).sum(0)) / (2 * np.pi)
    matrices[:, :3, 3] = np.rint(matrices[:, :3, 3] - fraction)
    return Warps(matrices)


def solve(stack: Stack, settings: Settings, reference: Solution | None = None, start: Warps | None = None) -> Solving:
    """Align a stack jointly, or to an earlier `reference`. `start` gives linear warps to go on from."""
    spacing = np.ones(3)
    if settings.spacing:
        spacing[-stack.ndim :] = np.array(settings.spacing[-stack.ndim :]) / min(settings.spacing[-stack.ndim :])
    use = np.isin(np.arange(stack.channels), stack.select(settings.channels)).astype(np.float32)
    levels = plan(stack.shape, spacing)
    look = partial(survey, levels=levels, use=use)
    (camera,) = yield from _stage("Surveying", 0, 0.05, run(stack, look, [stack.blocks(24)]))
    schedule = Schedule(settings, levels, spacing, coarsest_with_detail(levels, camera.detail))
    pattern, fit = camera.pattern, Fit.plain(start or Warps.identity(stack.count), camera.low, camera.span)

    if reference:
        shared, sweeps, noise = reference.reference, [], camera.noise
        fit, report = yield from _stage("Aligning", 0.05, 1, _follow(stack, Course.to(shared, schedule, use, pattern), fit))
        missing = verdict.lost(report)
    else:
        share = 1 if stack.count <= 256 else max(0.1, 256 / stack.count / 1.5)
        ensemble = None
        if camera.frame is not None:
            masked = np.where(camera.frame, np.float32(np.nan), np.zeros(stack.channels, np.float32)[:, None, None, None] if pattern is None else pattern)
            tried, ensemble = yield from _stage("Searching", 0.05 * share, 0.15 * share, _begin(stack, schedule, camera, masked, use, start))
            if (yield from _stage("Searching", 0.15 * share, 0.15 * share, _follows_scene(ensemble))):
                schedule, pattern = tried, masked
            else:
                ensemble = None
        if ensemble is None:
            schedule, ensemble = yield from _stage("Searching", 0.15 * share, 0.3 * share, _begin(stack, schedule, camera, pattern, use, start))
        stiffness = yield from _stage("Refining", 0.3 * share, share, _refine(ensemble, schedule))
        consensus, sweeps, report = ensemble.consensus, ensemble.sweeps, ensemble.report
        noise = np.minimum(camera.noise, ensemble.variance * camera.noise / (ensemble.expected_variance(levels[0]) + 1e-30) * len(ensemble.fit) / (len(ensemble.fit) - 1))
        shared = Reference(np.ascontiguousarray(consensus.mean), consensus.grid, ensemble.variance, Warps.identity(1), stiffness)
        if len(ensemble.fit) < stack.count:
            keys = np.concatenate([block.index for block in ensemble.pyramid.blocks])[ensemble.trusted]
            fit = ensemble.fit[ensemble.trusted][np.rint(np.interp(np.arange(stack.count), keys, np.arange(len(keys)))).astype(int)]
            course = Course.to(shared, schedule, use, pattern, consensus)
            del ensemble
            fit, report = yield from _stage("Aligning", share, 1, _follow(stack, course, replace(fit, warps=Warps(fit.warps.matrices))))
        else:
            fit = ensemble.fit
        missing = verdict.lost(report)
        if (~missing).sum() < 2:
            missing[:] = True
        if not missing.all():
            frame = Warps(schedule.family.mean_pose(fit.warps, ~missing)[None])
            if settings.pin is not None:
                frame = verdict.stand_in(fit.warps, missing)[np.array([settings.pin])]
            shared = replace(shared, frame=frame)

    warps = verdict.stand_in(reframed(fit.warps, shared.frame), missing)
    if settings.pin is not None and not reference:
        warps.matrices[settings.pin] = np.eye(4)
    if settings.whole_pixels:
        warps = _whole_pixels(warps, ~missing if settings.pin is None and not reference else np.zeros_like(missing))
    used = ~missing if not missing.all() else np.ones_like(missing)
    back = np.linalg.inv(shared.frame.matrices[0])
    plain = Fit.plain(warps, camera.low, camera.span)
    gain = np.where(missing[:, None], plain.gain, fit.gain)
    background = np.where(missing[:, None, None, None], plain.background, back.T @ fit.background @ back)
    # Gain and background are told only relative to each other: let the typical image keep its own.
    scale = camera.span / np.median(gain[used], 0)
    gain = gain * scale
    background -= (background[used].mean(0) - plain.background[0]) * (gain / gain[used].mean(0))[..., None, None]
    sigma = max(math.sqrt(noise @ use / use.sum()), 1e-3)
    lam = 2 * sigma**2 if settings.lam is None else settings.lam
    reasons = verdict.reasons(report, missing)
    quality = {
        "match": report.match, "standard_error": np.where(missing, np.nan, report.error),
        "gain": (gain / camera.span) @ use / use.sum(), "flagged": reasons != "", "reason": reasons,
    }  # fmt: skip
    fit = Fit(warps, gain, background, used.astype(float))
    return Solution(fit, used, quality, _history(sweeps, lam), camera.low, camera.span, sigma, lam, camera.pattern, shared)
