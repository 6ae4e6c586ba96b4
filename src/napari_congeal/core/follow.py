"""Aligning images to a frozen consensus: an earlier result's, or that of a long stack's key images."""

from dataclasses import dataclass, replace

import numpy as np

from .bending import Bending
from .consensus import Consensus
from .density import Density
from .ensemble import descend, tile_side
from .families import Linear
from .fit import Fit
from .gauss_newton import Report
from .grid import Grid
from .locate import Target, features
from .pyramid import read, reduce
from .resample import Sampler
from .schedule import Schedule, Stage
from .search import search
from .solution import Reference
from .stack import Block
from .warps import Warps


def _frozen(mean: np.ndarray, grid: Grid, sigma: float, bins: int) -> Density:
    density = Density.around(grid, mean.shape[1], sigma, bins)
    density.add(mean, np.ones(1))
    density.table *= 32  # as if many images agreed
    return density


@dataclass(frozen=True, eq=False)
class Course:
    """The steps that take an image to the consensus, with all that they need."""

    schedule: Schedule
    target: Target
    density: Density  # for the coordinate search
    stages: list[tuple[Stage, Consensus]]
    use: np.ndarray
    pattern: np.ndarray | None

    @classmethod
    def to(
        cls, reference: Reference, schedule: Schedule, use: np.ndarray, pattern: np.ndarray | None, last: Consensus | None = None
    ) -> "Course":
        """Coarse levels are made from the reference's mean. `last` is the finest consensus, if it is at hand."""
        grids = [reference.lattice.binned(tuple(map(int, level.step))) for level in schedule.levels]
        means = reduce(reference.mean[None], grids)
        shape, grid = schedule.levels[schedule.located].shape, grids[schedule.located]
        origin = (np.array(grid.origin) - schedule.levels[schedule.located].origin) / grid.step
        target = Target.of(features(means[schedule.located][:, use > 0]), origin, shape)
        means[1:] = [Sampler.of(m, smooth=True)(np.eye(4)[None], m.shape[2:]) for m in means[1:]]
        stages = []
        for stage in schedule.linear + schedule.bending(reference.lattice, reference.stiffness):
            density = _frozen(means[stage.level], grids[stage.level], 10, 2)
            tile = stage.tile or tile_side(schedule.levels[stage.level])
            stages.append((stage, Consensus.of(density, reference.variance * (stage.level == 0), tile)))
        stages[-1] = stages[-1][0], last or stages[-1][1]
        sigma = 2 * np.sqrt(reference.variance.max())
        return cls(schedule, target, _frozen(means[schedule.searched], grids[schedule.searched], sigma, 6), stages, use, pattern)

    def run(self, blocks: list[Block], fit: Fit) -> tuple[Fit, Report]:
        """Align the images of `blocks`, reading them once. `fit` says where they are expected."""
        schedule = self.schedule
        parts = [reduce(read(block, self.pattern), schedule.levels) for block in blocks]
        images = [np.concatenate(level) for level in zip(*parts, strict=True)]
        if schedule.searches:
            matrices, step = fit.warps.matrices.copy(), schedule.levels[schedule.located].step
            shifts, _ = self.target.find(features(images[schedule.located][:, self.use > 0]), matrices[:, :3, 3] / step)
            matrices[:, :3, 3] = shifts * step
            fit = replace(fit, warps=Warps(matrices))
        for number, (stage, consensus) in enumerate(self.stages):
            pixels, family = schedule.levels[stage.level], stage.family
            shared = {"pixels": pixels, "consensus": consensus, "use": self.use, "member": False}
            if not number:
                fit, _ = descend(images[stage.level], fit, family=None, settled=np.inf, **shared)
                if schedule.searches and isinstance(family, Linear):
                    coarse = schedule.levels[schedule.searched]
                    sampler = Sampler.of(images[schedule.searched], smooth=True)
                    fit = replace(fit, weight=np.zeros(len(fit)))
                    fit, _ = search(sampler, fit, coarse, self.density, family, max(coarse.step[1:]), self.use)
            if isinstance(family, Bending):
                fit = replace(fit, warps=family.adopt(fit.warps))
            settled = 0.1 * max(pixels.step[1:]) if stage.level else 0.04
            fit, report = descend(images[stage.level], fit, family=family, settled=settled, **shared)
        return replace(fit, weight=np.ones(len(fit))), report
