"""Sweeps over the images that are aligned jointly. Each is a sum into the density, then a map against it."""

import math
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from .camera import noise_gain
from .consensus import Consensus
from .density import Density
from .families import Family, Linear
from .fit import Fit
from .gauss_newton import Report, step
from .grid import Grid
from .parallel import Steps
from .pyramid import Pyramid
from .resample import Sampler
from .search import search
from .warps import Warps

_TABLE_BYTES = 2**24


def lattice(warps: Warps, pixels: Grid, used: np.ndarray) -> Grid:
    """A grid with a level's step that holds whatever two or more of the images cover."""
    middle = pixels.corners().mean(0)
    centres = np.sort((np.linalg.inv(warps.matrices[used]) @ middle - middle)[:, :3] / pixels.step, 0)
    low, high = np.sort(np.rint(centres[[min(1, len(centres) - 1), max(-2, -len(centres))]]), 0).astype(int)
    return Grid(tuple((pixels.shape + high - low).tolist()), tuple(pixels.origin + low * pixels.step), pixels.step)


def tile_side(pixels: Grid) -> int:
    """About ten tiles across an image, so that one shift a tile describes any linear warp."""
    return int(np.clip(round(math.sqrt(pixels.shape[1] * pixels.shape[2]) / 9), 2, 16 if pixels.shape[0] == 1 else 8))


def descend(
    images: np.ndarray, fit: Fit, *, pixels: Grid, consensus: Consensus, family: Family | None, use: np.ndarray,
    member: bool, settled: float,
) -> tuple[Fit, Report]:  # fmt: skip
    """Step each image until its own step is under `settled` pixels."""
    sampler, rows = Sampler.of(images, smooth=True), np.arange(len(fit))
    fits, reports, order = [], [], []
    for remaining in range(7, -1, -1):
        fit, report = step(fit.patterns(sampler, consensus.grid, pixels), fit, consensus, family, use, member)
        again = (report.moved > settled) & (remaining > 0)
        if not again.any() and not fits:
            return fit, report
        fits.append(fit[~again])
        reports.append(report[~again])
        order.append(rows[~again])
        if not again.any():
            break
        sampler, fit, rows = sampler[again], fit[again], rows[again]
    back = np.argsort(np.concatenate(order))
    return Fit.join(fits)[back], Report.join(reports)[back]


def _gather(images: np.ndarray, fit: Fit, *, pixels: Grid, total: Density) -> None:
    total.add(fit.patterns(Sampler.of(images, smooth=True), total.grid, pixels), fit.weight)


def _search(images: np.ndarray, fit: Fit, **shared: object) -> tuple[Fit, np.ndarray]:
    return search(Sampler.of(images, smooth=True), fit, **shared)  # type: ignore[arg-type]


@dataclass(eq=False)
class Ensemble:
    pyramid: Pyramid
    fit: Fit
    use: np.ndarray  # (C,): 1 for the channels that steer the warps
    noise: np.ndarray  # (C,): the variance of one pixel's noise
    trusted: np.ndarray  # (K,): the images that have a say
    variance: np.ndarray = field(init=False)  # (C,): of a typical image about the mean, at the current level
    level: int = 0
    consensus: Consensus = field(init=False)
    report: Report = field(init=False)
    # For each sweep: its stage and level, the kernel's σ, the mean squared mean shift and the mean of −log p.
    sweeps: list[tuple[str, int, float, float, float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.variance = np.full(len(self.use), 0.25**2)  # σ is annealed from wide, as the residuals fall
        self.fit = replace(self.fit, weight=self.trusted.astype(float))

    @property
    def pixels(self) -> Grid:
        return self.pyramid.levels[self.level]

    def expected_variance(self, pixels: Grid) -> np.ndarray:
        """What noise alone leaves of a residual at a level, after the sampler's smoothing."""
        smoothing = [0.48 if step == 1 else 0.65 for step, n in zip(pixels.step, pixels.shape, strict=True) if n > 1]
        return self.noise * noise_gain(pixels) * math.prod(smoothing)

    def go_to(self, level: int) -> None:
        if self.sweeps:
            before, after = (self.expected_variance(self.pyramid.levels[n]) for n in (self.level, level))
            self.variance = np.minimum(self.variance + np.maximum(after - before, 0), self.variance * 8 ** abs(self.level - level))
        self.level = level

    def _density(self, breadth: float) -> Steps[Density]:
        grid = lattice(self.fit.warps, self.pixels, self.trusted)
        room = _TABLE_BYTES // (8 * len(self.use) * math.prod(grid.shape))
        most = int(np.clip(min(room, self.trusted.sum() // 2), 3, 12))
        density = Density.around(grid, len(self.use), breadth * math.sqrt(self.variance @ self.use / self.use.sum()), most)
        yield from self.pyramid.map(self.level, partial(_gather, pixels=self.pixels), self.fit, total=density)
        return density

    def search(self, family: Linear, size: float) -> Steps[float]:
        """One sweep of the coordinate search, with steps of `size` samples. Returns the share that moved."""
        density = yield from self._density(1.0)
        call = partial(_search, pixels=self.pixels, density=density, family=family, size=size * max(self.pixels.step[1:]), use=self.use)
        fits, surprises = zip(*(yield from self.pyramid.map(self.level, call, self.fit)), strict=True)
        fit = Fit.join(list(fits))
        moved = (fit.warps.matrices != self.fit.warps.matrices).any((1, 2))[self.trusted].mean()
        self.fit = replace(fit, warps=family.centred(fit.warps, self.trusted))
        self.sweeps.append(("search", self.level, density.sigma, 0.0, np.concatenate(surprises)[self.trusted].mean()))
        return float(moved)

    def gauss_newton(self, family: Family | None, tile: int | None = None) -> Steps[None]:
        """One Gauss-Newton sweep. With no family, only the gains and backgrounds change."""
        # Twice the residual's spread keeps the fit as efficient as least squares when the noise is Gaussian.
        density = yield from self._density(2.0)
        self.consensus = Consensus.of(density, self.variance, tile or tile_side(self.pixels))
        call = partial(
            descend, pixels=self.pixels, consensus=self.consensus, family=family, use=self.use, member=True,
            settled=0.4 * max(self.pixels.step[1:]),
        )  # fmt: skip
        fits, reports = zip(*(yield from self.pyramid.map(self.level, call, self.fit)), strict=True)
        fit, self.report, trusted = Fit.join(list(fits)), Report.join(list(reports)), self.trusted
        self.variance = np.median(self.report.variance[trusted], 0)
        excess = (self.report.variance / self.variance) @ self.use / self.use.sum()
        # Hold the scale of the gains, which the data leave free, and keep a lost image's within bounds.
        gain = fit.gain / np.median((fit.gain / self.fit.gain)[trusted], 0)
        gain = np.clip(gain, *np.outer([1 / 50, 50], np.median(gain[trusted], 0)))
        warps = family.centred(fit.warps, trusted) if family else fit.warps
        self.fit = Fit(warps, gain, fit.background, trusted * np.clip(2 / excess, 0.05, 1))
        shift, surprise = self.report.shift[trusted].mean(), self.report.surprise[trusted].mean()
        self.sweeps.append(("gauss-newton" if family else "exposure", self.level, density.sigma, shift, surprise))

    def converge(self, family: Family, most: int, tile: int | None = None) -> Generator[float, None, Family]:
        """Sweep until the steps are too small to matter at this level. Returns the family, as tuned."""
        for done in range(most):
            for fraction in self.gauss_newton(family, tile):
                yield 1 - 0.5**done * (1 - fraction / 4)
            report = self.report[self.trusted]
            family, before = family.tuned(report.evidence), family
            # A step leaves about a tenth of itself undone, which is to be small beside the standard error.
            enough = 0.08 * max(self.pixels.step[1:]) if self.level else np.clip(3 * report.error, 0.005, 0.04)
            if np.mean(report.moved > enough) < 0.1 and family.like(before):
                break
        return family
