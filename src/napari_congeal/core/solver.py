"""The driver: from a stack and settings to a solution."""

import math
from collections.abc import Generator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .bending import reframed
from .camera import Camera, survey
from .coarse import key_count
from .ensemble import Sweep
from .fine import refine
from .fit import Fit
from .follow import Course
from .parallel import SERIAL_BLAS, Steps, relay
from .pyramid import plan
from .ranks import median
from .schedule import Schedule
from .settings import Settings
from .solution import Progress, Reference, Solution
from .stack import Stack
from .trials import begin
from .verdict import Verdict, stand_in
from .warps import Warps


class _Outcome(NamedTuple):
    """Every image's fit, still in the frame of the consensus."""

    fit: Fit
    verdict: Verdict
    reference: Reference
    pattern: np.ndarray | None
    sweeps: tuple[Sweep, ...] = ()
    keys: np.ndarray | None = None


class _Stages:
    """Turns the fractions of the parts of a job into progress that never goes back."""

    reached = 0.0

    def __call__(self, name: str, end: float, steps: Steps[Any]) -> Generator[Progress, None, Any]:
        begin = self.reached

        def report(fraction: float) -> Progress:
            self.reached = max(self.reached, begin + fraction * (end - begin))
            return Progress(name, self.reached)

        result = yield from relay(steps, report)
        yield report(1)
        return result


def solve(
    stack: Stack, settings: Settings, reference: Solution | None = None, start: Warps | None = None
) -> Generator[Progress, None, Solution]:
    """Align a stack jointly, or to an earlier `reference`. `start` gives linear warps to go on from."""
    with SERIAL_BLAS:  # or its idle threads would spin on the cores between one small product and the next
        return (yield from _solve(stack, settings, reference, start))


def _solve(
    stack: Stack, settings: Settings, reference: Solution | None, start: Warps | None
) -> Generator[Progress, None, Solution]:
    spacing, stage = np.ones(3), _Stages()
    if settings.spacing:
        spacing[-stack.ndim :] = np.array(settings.spacing) / min(settings.spacing)
    use = np.isin(np.arange(stack.channels), stack.select(settings.channels)).astype(np.float32)
    levels = plan(stack.shape, spacing)
    camera = yield from stage("Surveying", 0.03, survey(stack, levels, use))
    schedule = Schedule.of(settings, levels, spacing, camera.detail)
    if reference:
        course = Course.to(
            reference.reference, schedule, camera, camera.reader_for(reference.quality["match"])
        )
        fit = Fit.plain(start or Warps.identity(stack.count), camera.low, camera.span)
        fit, reports, fine = yield from stage("Aligning", 1, course.follow(stack, fit))
        noise = np.where(use, camera.noise_at(levels[0]) * (camera.span / fit.gain) ** 2, np.inf)
        verdict = Verdict.of(reports, fit.gain, fine=fine).beside(median(reference.quality["match"]), noise)
        outcome = _Outcome(fit, verdict, reference.reference, camera.pattern)
    else:
        outcome = yield from _jointly(stack, schedule, camera, start, stage)
    return _conclude(outcome, schedule, camera, framed=bool(reference))


def _jointly(
    stack: Stack, schedule: Schedule, camera: Camera, start: Warps | None, stage: _Stages
) -> Generator[Progress, None, _Outcome]:
    count = key_count(stack)
    share = 1 if count == stack.count else max(0.1, count / (count + stack.count))
    schedule, ensemble = yield from stage("Searching", 0.35 * share, begin(stack, schedule, camera, start))
    stiffness = yield from stage("Refining", share, refine(ensemble, schedule))
    fit, reports, consensus, pyramid = ensemble.fit, ensemble.reports, ensemble.consensus, ensemble.pyramid
    variance = ensemble.variance * len(fit) / max(len(fit) - 1, 1)
    reference = Reference(
        np.ascontiguousarray(consensus.mean), consensus.grid, variance, Warps.identity(1), stiffness
    )
    groups, fine = ensemble.groups, ensemble.fine
    if len(fit) < stack.count:
        rows = np.flatnonzero(ensemble.trusted)
        nearest = rows[
            np.rint(np.interp(range(stack.count), pyramid.index[rows], range(len(rows)))).astype(int)
        ]
        expected = replace(fit[nearest], warps=Warps(fit.warps.matrices[nearest]))
        course, groups = (
            Course.to(reference, schedule, camera, pyramid.read, consensus),
            None if groups is None else groups[nearest],
        )
        fit, reports, fine = yield from stage("Aligning", 1, course.follow(stack, expected))
    pattern, refined = camera.pattern, pyramid.read.pattern
    if pattern is not None and refined is not None:  # the camera's frame was left out of the fit only
        pattern = np.where(np.isnan(refined), pattern, refined)
    verdict, traced = (
        Verdict.of(reports, fit.gain, groups, fine).beyond(schedule.flicker),
        pyramid.index[ensemble.traced],
    )
    return _Outcome(fit, verdict, reference, pattern, tuple(ensemble.sweeps), traced)


def _conclude(outcome: _Outcome, schedule: Schedule, camera: Camera, framed: bool) -> Solution:
    """Judge the images, and put them in the frame asked for, unless a reference has `framed` them."""
    fit, reference, settings = outcome.fit, outcome.reference, schedule.settings
    verdict, pin = outcome.verdict, None if framed else settings.pin
    if not framed and (~verdict.lost).sum() < max(2, len(fit) / 20):  # a few may match by chance
        verdict = replace(verdict, lost=np.ones_like(verdict.lost))
    if not framed and verdict.used.any():
        mean = Warps(schedule.family.mean_pose(fit.warps, verdict.used)[None])
        reference = replace(
            reference, frame=mean if pin is None else stand_in(fit.warps, verdict.lost)[pin : pin + 1]
        )
    warps = stand_in(reframed(fit.warps, reference.frame), verdict.lost)
    if pin is not None:
        warps.matrices[pin] = np.eye(4)
    if settings.whole_pixels:
        warps = _whole_pixels(warps, verdict.used & (pin is None and not framed))

    used = verdict.used if verdict.used.any() else np.ones(len(fit), bool)
    plain, back = Fit.plain(warps, camera.low, camera.span), np.linalg.inv(reference.frame.matrices[0])
    # The data give gain and background only relative to the other images: let the typical one keep its own.
    gain = fit.gain * camera.span / median(fit.gain[used])
    background = back.T @ fit.background @ back
    background -= (background[used].mean(0) - plain.background[0]) * (gain / gain[used].mean(0))[
        ..., None, None
    ]
    gain[verdict.lost], background[verdict.lost] = plain.gain[0], plain.background[0]

    # Roughness overstates the noise of a sharp scene, and the residual that of a changing one.
    residual = median(verdict.finest.variance[used]) * (median(fit.gain[used]) / camera.span) ** 2
    excess = residual / (camera.noise_at(schedule.levels[0]) + 1e-12)
    noise = camera.noise * np.minimum(excess * len(fit) / max(len(fit) - (not framed), 1), 1)
    sigma = max(math.sqrt(np.average(noise, weights=camera.use)), 1e-3)
    reasons = verdict.reasons(np.average(excess, weights=camera.use) < 4, max(schedule.levels[0].shape))
    quality = {
        "match": verdict.match,
        "standard_error": np.where(verdict.lost, np.nan, verdict.error),
        "gain": np.average(gain / camera.span, 1, camera.use),
        "flagged": reasons != "",
        "reason": reasons,
    }
    return Solution(
        Fit(warps, gain, background, used.astype(float)), used, quality,
        _history(outcome.sweeps, 2 * sigma**2 if settings.lam is None else settings.lam),
        camera.low, camera.span, sigma, 2 * sigma**2, outcome.pattern, reference,
        tuple((sweep.stage, sweep.warps) for sweep in outcome.sweeps), outcome.keys,
    )  # fmt: skip


def _history(sweeps: tuple[Sweep, ...], lam: float) -> dict[str, np.ndarray]:
    """Per pixel, at a step's templates, which go α / (1 + α) of the way to the mean-shift point."""
    stage, level, sigma, shift, surprise = (
        np.array([row[n] for row in sweeps], kind) for n, kind in enumerate("Uiddd")
    )
    rest = 1 / (1 + lam / (2 * sigma**2))
    distortion, rate = (1 - rest) ** 2 * shift, surprise - (1 - rest**2) * shift / (2 * sigma**2)
    return {
        "stage": stage,
        "level": level,
        "distortion": distortion,
        "rate": rate,
        "cost": distortion + lam * rate,
    }


def _whole_pixels(warps: Warps, free: np.ndarray) -> Warps:
    """Round the shifts about the common fraction of the `free` ones, so that whole steps apart stay so."""
    matrices = warps.matrices.copy()
    fraction = np.angle(np.exp(2j * np.pi * matrices[free, :3, 3]).sum(0)) / (2 * np.pi)
    matrices[:, :3, 3] = np.rint(matrices[:, :3, 3] - fraction)
    return Warps(matrices)
