"""Sweeps over the images that are aligned jointly. Each is a sum into the density, then a map against it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .camera import Camera
from .consensus import Consensus
from .density import MOST_IMAGES, Density
from .descent import descend, tile_side
from .families import Family, Linear
from .fit import Fit
from .gauss_newton import Report
from .grid import Grid
from .order import carried_along
from .parallel import Steps, relay
from .pyramid import Pyramid
from .resample import Sampler
from .search import search
from .verdict import Verdict
from .warps import Warps

_TABLE_BYTES = 2**25


def lattice(warps: Warps, pixels: Grid, used: np.ndarray) -> Grid:
    """A grid with a level's step that holds whatever two or more of the images cover."""
    middle = pixels.corners().mean(0)
    centres = np.sort((np.linalg.inv(warps.matrices[used]) @ middle - middle)[:, :3] / pixels.step, 0)
    low, high = np.sort(np.rint(centres[[min(1, len(centres) - 1), max(-2, -len(centres))]]), 0).astype(int)
    return Grid(
        tuple((pixels.shape + high - low).tolist()), tuple(pixels.origin + low * pixels.step), pixels.step
    )


def _gather(images: np.ndarray, fit: Fit, *, pixels: Grid, endless: bool, total: Density) -> None:
    if not fit.weight.all():
        images, fit = images[fit.weight > 0], fit[fit.weight > 0]
    total.add(fit.patterns(Sampler.of(images, smooth=True, endless=endless), total.grid, pixels), fit.weight)


class Sweep(NamedTuple):
    stage: str
    level: int
    sigma: float  # of the density's kernel
    shift: float  # the mean squared distance to the mean-shift point
    surprise: float  # the mean of −log p
    warps: Warps  # afterwards


@dataclass(eq=False)
class Ensemble:
    pyramid: Pyramid
    camera: Camera
    fit: Fit
    trusted: np.ndarray  # (K,): the images that have a say
    level: int
    variance: np.ndarray = field(init=False)  # (C,): of a typical image about the mean, at the current level
    consensus: Consensus = field(init=False)
    reports: dict[int, Report] = field(default_factory=dict)  # the last of each level
    sweeps: list[Sweep] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.variance = np.full(
            len(self.camera.use), 0.25**2
        )  # σ is annealed from wide, as the residuals fall
        self.fit = replace(self.fit, weight=self.trusted.astype(float))

    @property
    def pixels(self) -> Grid:
        return self.pyramid.levels[self.level]

    @property
    def report(self) -> Report:
        return self.reports[self.level]

    def go_to(self, level: int) -> None:
        self.variance = self.camera.carried(self.variance, self.pixels, self.pyramid.levels[level])
        self.level = level

    def precise(self) -> bool:
        """Whether one step on the finest level would take the warps all the way."""
        report = self.report[self.trusted]
        near = np.quantile(np.maximum(report.error, report.moved / 10), 0.9) < 0.04
        return bool(near and np.median(report.match) > 0.95 and self.level < 3)

    def review(self) -> None:
        """Give a say to the images that now match, and take it from those that do not."""
        used = Verdict.of(self.reports).used
        if used.sum() > 1:
            weight = np.where(self.trusted, self.fit.weight, np.median(self.fit.weight[self.trusted]))
            self.trusted, self.fit = used, replace(self.fit, weight=weight * used)

    def _members(self) -> np.ndarray:
        """The weights of as many images as a clean density needs, spread evenly, and 0 for the rest."""
        last = self.reports[min(self.reports)] if self.reports else None
        # The noisier or more varied the images, the more it takes. Half a level finer, the match is worse.
        match = max(np.median(last.match[self.trusted]), 0.1) if last else 0.9
        noise = (1 / match**2 - 1) * 2 ** max(min(self.reports, default=0) - self.level, 0)
        fields = math.prod(lattice(self.fit.warps, self.pixels, self.trusted).shape) / math.prod(
            self.pixels.shape
        )
        wanted = min(
            round(max(100 * noise, np.clip(2**22 / math.prod(self.pixels.shape), 5, 64)) * fields),
            MOST_IMAGES,
        )
        rows = np.flatnonzero(self.fit.weight)
        # Multiples of the golden ratio fall into step with no period that the stack may have.
        chosen = rows[np.argsort(np.arange(len(rows)) * (math.sqrt(5) - 1) / 2 % 1, kind="stable")[:wanted]]
        weights = np.zeros(len(self.fit))
        weights[chosen] = self.fit.weight[chosen]
        return weights

    def _density(self, fit: Fit, breadth: float, endless: bool) -> Steps[Density]:
        grid, use = lattice(fit.warps, self.pixels, self.trusted), self.camera.use
        # Many bins are of use only to tell apart what some images hold and others do not.
        rejected = np.mean(self.reports[min(self.reports)].rejected[self.trusted]) if self.reports else 1
        room = _TABLE_BYTES // (8 * len(use) * math.prod(grid.shape))
        most = int(np.clip(room, 5, 12)) if rejected > 0.002 or breadth < 2 else 3
        density = Density.around(
            grid, len(use), breadth * math.sqrt(np.average(self.variance, weights=use)), most
        )
        call = partial(_gather, pixels=self.pixels, endless=endless)
        yield from relay(
            self.pyramid.map(self.level, call, fit, where=fit.weight > 0, total=density),
            lambda done: done / 2,
        )
        return density

    def _map(self, fn: Callable[..., Any], fit: Fit, **shared: Any) -> Steps[tuple[Fit, list[Any]]]:
        call = partial(fn, pixels=self.pixels, use=self.camera.use, **shared)
        parts = yield from relay(self.pyramid.map(self.level, call, fit), lambda done: (1 + done) / 2)
        return Fit.join([fit for fit, _ in parts]), [more for _, more in parts]

    def _aliasing(self) -> float:
        """The part of the sampling error that stays. It averages out if the sub-pixel phase varies."""
        warps = self.fit.warps[self.trusted]
        turned = np.median(np.abs(warps.matrices[:, :3, :3] - np.eye(3)).max((1, 2))) * max(self.pixels.shape)
        return 0.1 if warps.spline else 1 / (1 + turned)

    def search(self, family: Linear, size: float) -> Steps[float]:
        """One sweep of the coordinate search, with steps of `size` samples. Returns the share that moved."""
        fit = replace(self.fit, weight=self._members())
        density = yield from self._density(fit, 1.0, endless=False)
        fit, surprises = yield from self._map(
            search, fit, density=density, family=family, size=size * max(self.pixels.step[1:])
        )
        moved = (fit.warps.matrices != self.fit.warps.matrices).any((1, 2))[self.trusted].mean()
        self.fit = replace(self.fit, warps=family.centred(fit.warps, self.trusted))
        surprise = np.concatenate(surprises)[self.trusted].mean()
        self.sweeps.append(Sweep("search", self.level, density.sigma, 0.0, surprise, self.fit.warps))
        return float(moved)

    def gauss_newton(self, family: Family | None, tile: int | None = None, move: bool = True) -> Steps[None]:
        """One Gauss-Newton sweep. Unless a family is to `move` them, only gains and backgrounds change."""
        # A kernel a few times the residual's spread is as efficient as least squares on Gaussian noise.
        fit = replace(self.fit, weight=self._members())
        members = fit.weight
        density, camera = (yield from self._density(fit, 3.0, self.camera.endless)), self.camera
        noise = camera.noise_at(self.pixels) * camera.span**2
        self.consensus = Consensus.of(
            density,
            self.variance,
            noise,
            tile or tile_side(self.pixels),
            camera.stripes,
            self._aliasing(),
        )
        settled = 0.4 * max(self.pixels.step[1:]) if move else np.inf
        fit, reports = yield from self._map(
            descend, fit, consensus=self.consensus, family=family, endless=camera.endless, settled=settled
        )
        report, trusted, warps = Report.join(reports), self.trusted, self.fit.warps
        report.moved[:] *= move
        self.reports[self.level], self.variance = report, np.median(report.variance[trusted], 0)
        if family and move:
            carried = carried_along(warps, fit.warps, members, self.pyramid.stack.shape)
            report.moved[:] += np.linalg.norm((carried.matrices - fit.warps.matrices)[:, :3, 3], axis=1)
            warps = family.centred(carried, trusted)
            shift, surprise = report.shift[trusted].mean(), report.surprise[trusted].mean()
            self.sweeps.append(Sweep("gauss-newton", self.level, density.sigma, shift, surprise, warps))
        # Hold the common gain and background, which the data leave free, and keep a lost image's within bounds.
        change = fit.gain / self.fit.gain
        gain = fit.gain / np.median(change[trusted], 0)
        gain = np.clip(gain, *np.outer([1 / 50, 50], np.median(gain[trusted], 0)))
        drift = np.average((fit.background - self.fit.background) / gain[..., None, None], 0, trusted)
        # Weights by inverse variance give the cleanest mean, and keep an image's own noise out of its gain.
        # They keep near to what the gains explain, or a few images that happen to agree would take over.
        misfit = report.misfit / (change**2).mean(1)
        bright = (gain / np.median(gain[trusted], 0)) ** 2 @ camera.use / camera.use.sum()
        weight = trusted * np.clip(
            np.median(misfit[trusted]) / misfit, np.minimum(bright, 1) / 2, np.maximum(bright, 1)
        )
        weight = np.minimum(weight / np.quantile(weight[trusted], 0.85), 1)
        self.fit = Fit(warps, gain, fit.background - drift * gain[..., None, None], weight)

    def expose(self) -> Steps[None]:
        """Fit the gains and backgrounds, with the warps held."""
        for _ in range(5):
            before = self.fit.gain
            yield from self.gauss_newton(None)
            if np.quantile(np.abs(self.fit.gain / before - 1)[self.trusted], 0.9) < 0.1:
                break

    def converge(self, family: Family, most: int, tile: int | None = None) -> Steps[Family]:
        """Sweep until the steps are too small to matter at this level. Returns the family, as tuned."""
        for done in range(most):
            yield from relay(self.gauss_newton(family, tile), partial(_ever_nearer, done))
            report = self.report[self.trusted]
            family, before = family.tuned(report.evidence), family
            # A step leaves about a tenth of itself undone, which is to be small beside the standard error.
            enough = (
                0.08 * max(self.pixels.step[1:]) if self.level else np.clip(8 * report.error, 0.015, 0.04)
            )
            if np.mean(report.moved > enough) < 0.1 and family.like(before):
                break
        return family


def _ever_nearer(done: int, fraction: float) -> float:
    return 1 - 0.5**done * (1 - fraction / 2)
