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
from .ranks import median, quantile
from .resample import Sampler
from .search import search
from .verdict import Verdict
from .warps import Warps

_TABLE_BYTES = 2**25


def _balanced(before: Fit, after: Fit, misfit: np.ndarray, trusted: np.ndarray, use: np.ndarray) -> Fit:
    """Hold the common gain and background, which the data leave free, and weigh the images anew."""
    change = after.gain / before.gain
    gain = after.gain / median(change[trusted])
    typical = median(gain[trusted])
    gain = gain.clip(typical / 50, typical * 50)  # a blank image's would fall without end
    shares = trusted[:, None] / (gain * trusted.sum())
    drift = np.einsum("kc,kcab->cab", shares, after.background - before.background)
    # Weights by inverse variance give the cleanest mean, and keep an image's own noise out of its gain.
    # They keep near to what the gains explain, or a few images that happen to agree would take over.
    misfit, bright = misfit / (change**2).mean(1), (gain / typical) ** 2 @ use / use.sum()
    weight = (median(misfit[trusted]) / misfit).clip(np.minimum(bright, 1) / 2, np.maximum(bright, 1))
    weight = trusted * np.minimum(weight / quantile(weight[trusted], 0.85), 1)
    return Fit(after.warps, gain, after.background - drift * gain[..., None, None], weight)


def _some(fit: Fit, count: int) -> Fit:
    """The fit with only `count` of its weights left, spread evenly."""
    rows, weight = np.flatnonzero(fit.weight), fit.weight.copy()
    # Multiples of the golden ratio fall into step with no period that the stack may have.
    weight[rows[np.argsort(np.arange(len(rows)) * (math.sqrt(5) - 1) / 2 % 1)[count:]]] = 0
    return replace(fit, weight=weight)


def _gather(images: np.ndarray, fit: Fit, *, pixels: Grid, endless: bool, total: Density) -> None:
    total.add(fit.patterns(Sampler.of(images, smooth=True, endless=endless), total.grid, pixels), fit.weight)


class Sweep(NamedTuple):
    stage: str
    level: int
    sigma: float  # of the density's kernel
    shift: float  # the mean squared distance to the mean-shift point
    surprise: float  # the mean of −log p
    warps: Warps  # afterwards, of the traced images


@dataclass(eq=False)
class Ensemble:
    pyramid: Pyramid
    camera: Camera
    fit: Fit
    trusted: np.ndarray  # (K,): the images that have a say
    level: int
    evolving: bool = False  # whether distant images share nothing, as in serial sections
    flicker: float = 0  # as in the schedule
    variance: np.ndarray = field(init=False)  # (C,): of a typical image about the mean, at the current level
    consensus: Consensus = field(init=False)
    reports: dict[int, Report] = field(default_factory=dict)  # the last of each level
    sweeps: list[Sweep] = field(default_factory=list)
    groups: np.ndarray | None = None  # (K,): not 0 for images that agree only with a group of their own
    stretches: np.ndarray | None = None  # the groups that still count if the specimen changes as it goes
    fine: np.ndarray | None = None  # (K,): the scores of the features, unless all are plainly in place

    def __post_init__(self) -> None:
        self.variance = np.full(len(self.camera.use), 0.25**2)  # σ is annealed from wide
        self.fit = replace(self.fit, weight=self.trusted.astype(float))

    @property
    def pixels(self) -> Grid:
        return self.pyramid.levels[self.level]

    @property
    def traced(self) -> np.ndarray:
        """The images whose warps are kept after each sweep. A few hundred show the path well enough."""
        return np.arange(0, len(self.fit), 1 + len(self.fit) // 512)

    @property
    def report(self) -> Report:
        """The last, which is that of the finest level so far."""
        return self.reports[min(self.reports)]

    def go_to(self, level: int) -> None:
        self.variance = self.camera.carried(self.variance, self.pixels, self.pyramid.levels[level])
        self.level = level

    def precise(self) -> bool:
        """Whether one step on the finest level would take the warps all the way."""
        report = self.report[self.trusted]
        near = quantile(np.maximum(report.error, report.moved / 10), 0.9) < 0.04
        return bool(near and median(report.match) > 0.95 and self.level < 3)

    def review(self) -> None:
        """Give a say to the images that now match, and take it from those that do not."""
        used = Verdict.of(self.reports, self.fit.gain, fine=self.fine).used
        if used.sum() > 1:
            weight = np.where(self.trusted, self.fit.weight, median(self.fit.weight[self.trusted]))
            self.trusted, self.fit = used, replace(self.fit, weight=weight * used)

    def _density(self, breadth: float, endless: bool) -> Steps[tuple[Density, Fit]]:
        """The density, with a kernel `breadth` times the residual's spread, and the fit that it holds."""
        grid, use = self.fit.warps[self.trusted].lattice(self.pixels), self.camera.use
        level, area = min(self.reports, default=self.level), math.prod(self.pixels.shape)
        last = self.reports[level][self.trusted] if self.reports else None
        # It takes as many images as make it clean: more if they are noisy, varied or spread out, or cheap.
        noise = 1 / max(median(last.match), 0.1) ** 2 - 1 if last else 0
        wanted = max(100 * noise * 2 ** max(level - self.level, 0), min(max(2**22 / area, 5), 64))
        fit = _some(self.fit, min(round(wanted * math.prod(grid.shape) / area), MOST_IMAGES))
        # Many bins are of use only to tell apart what some images hold and others do not.
        plain = last and last.rejected.mean() < 0.002 and breadth > 1
        most = 3 if plain else int(np.clip(_TABLE_BYTES / (8 * len(use) * math.prod(grid.shape)), 5, 12))
        sigma = breadth * math.sqrt(self.variance @ use / use.sum())
        density, call = (
            Density.around(grid, len(use), sigma, most),
            partial(_gather, pixels=self.pixels, endless=endless),
        )
        steps = self.pyramid.map(self.level, call, fit, where=fit.weight > 0, total=density)
        yield from relay(steps, lambda done: done / 2)
        return density, fit

    def _map(self, fn: Callable[..., Any], fit: Fit, **shared: Any) -> Steps[tuple[Fit, list[Any]]]:
        call = partial(fn, pixels=self.pixels, use=self.camera.use, **shared)
        steps = self.pyramid.map(self.level, call, fit, overhead=10**5 if fit.warps.spline else 1000)
        parts = yield from relay(steps, lambda done: (1 + done) / 2)
        return Fit.join([fit for fit, _ in parts]), [more for _, more in parts]

    def _aliasing(self) -> float:
        """The part of the sampling error that stays. It averages out if the sub-pixel phase varies."""
        warps = self.fit.warps[self.trusted]
        turned = median(np.abs(warps.matrices[:, :3, :3] - np.eye(3)).max((1, 2))) * max(self.pixels.shape)
        return 0.1 if warps.spline else 1 / (1 + turned)

    def search(self, family: Linear, size: float) -> Steps[float]:
        """One sweep of the coordinate search, with steps of `size` samples. Returns the share that moved."""
        density, fit = yield from self._density(1.0, endless=False)
        fit, surprises = yield from self._map(
            search, fit, density=density, family=family, size=size * max(self.pixels.step[1:])
        )
        moved = (fit.warps.matrices != self.fit.warps.matrices).any((1, 2))[self.trusted].mean()
        self.fit = replace(self.fit, warps=family.centred(fit.warps, self.trusted))
        surprise = np.concatenate(surprises)[self.trusted].mean()
        self.sweeps.append(
            Sweep("search", self.level, density.sigma, 0.0, surprise, self.fit.warps[self.traced])
        )
        return float(moved)

    def gauss_newton(self, family: Family | None, tile: int | None = None, move: bool = True) -> Steps[None]:
        """One Gauss-Newton sweep. Unless a family is to `move` them, only gains and backgrounds change."""
        camera, trusted = self.camera, self.trusted
        # A kernel a few times the residual's spread is as efficient as least squares on Gaussian noise.
        density, held = yield from self._density(1e3 if self.flicker else 3.0, camera.endless)
        tile = tile or tile_side(self.pixels)
        self.consensus = Consensus.of(density, self.variance, camera, self.pixels, tile, self._aliasing())
        if self.flicker:  # plain least squares: no value, and no tile, is an outlier
            self.consensus = replace(self.consensus, variance=1e3 * self.variance)
        settled = 0.4 * max(self.pixels.step[1:]) if move else np.inf
        fit, reports = yield from self._map(
            descend, held, consensus=self.consensus, family=family, endless=camera.endless, settled=settled
        )
        report, warps, moved = Report.join(reports), held.warps, np.zeros(len(fit))
        if family and move:
            warps = carried_along(warps, fit.warps, held.weight, self.pyramid.stack.shape)
            moved = report.moved + np.linalg.norm((warps.matrices - fit.warps.matrices)[:, :3, 3], axis=1)
            warps = family.centred(warps, trusted)
            shift, surprise = report.shift[trusted].mean(), report.surprise[trusted].mean()
            self.sweeps.append(
                Sweep("gauss-newton", self.level, density.sigma, shift, surprise, warps[self.traced])
            )
        self.reports[self.level] = replace(report, moved=moved)
        self.variance = median(report.variance[trusted])
        after = _balanced(held, replace(fit, warps=warps), report.misfit, trusted, camera.use)
        # Evolving images at the lattice's rim are all of the mean there, and would talk their gains down.
        self.fit = replace(self.fit, warps=warps) if self.flicker or (self.evolving and family) else after

    def expose(self) -> Steps[None]:
        """Fit the gains and backgrounds, with the warps held."""
        for _ in range(5):
            before = self.fit.gain
            yield from self.gauss_newton(None)
            if quantile(np.abs(self.fit.gain / before - 1)[self.trusted].ravel(), 0.9) < 0.1:
                break

    def converge(self, family: Family, most: int, tile: int | None = None) -> Steps[Family]:
        """Sweep until the steps are too small to matter at this level. Returns the family, as tuned."""
        for done in range(most):
            yield from relay(self.gauss_newton(family, tile), partial(_ever_nearer, done))
            report = self.report[self.trusted]
            family, before = family.tuned(report.evidence), family
            alike = median(report.match) > 0.93 and not tile  # then a step leaves least
            # A step leaves about a tenth of itself undone, which is to be small beside the standard error.
            enough = np.maximum(
                (8 * report.error).clip(0.015, 0.04), (3 * report.error).clip(0, 0.08) * alike
            )
            if self.level:
                enough = (0.2 if alike else 0.08) * max(self.pixels.step[1:])
            if (
                np.mean(report.moved > enough) < 0.1
                and np.mean(report.moved > 3 * enough) < 0.02
                and family.like(before)
            ):
                break
        return family


def _ever_nearer(done: int, fraction: float) -> float:
    return 1 - 0.5**done * (1 - fraction / 2)
