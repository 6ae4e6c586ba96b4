"""Aligning images to a frozen consensus: an earlier result's, or that of a long stack's key images."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from .bending import Bending
from .camera import Camera
from .consensus import Consensus
from .descent import descend, tile_side
from .fit import Fit
from .gauss_newton import Report
from .locate import FOUND, SURE, Target
from .parallel import Steps, run
from .pyramid import Reader, reduce, reduced
from .resample import Sampler
from .schedule import Schedule, Stage
from .search import search
from .solution import Reference
from .stack import LARGE_BLOCK, Block, Stack
from .warps import Warps

Followed = tuple[Fit, dict[int, Report], np.ndarray]  # with each level's report, and the search's scores


@dataclass(frozen=True, eq=False)
class Course:
    """The steps that take an image to the consensus, with all that they need."""

    schedule: Schedule
    target: Target
    enough: float  # the score from which the search over all shifts is believed
    stages: list[tuple[Stage, Consensus]]
    camera: Camera
    read: Reader

    @classmethod
    def to(
        cls,
        reference: Reference,
        schedule: Schedule,
        camera: Camera,
        read: Reader,
        last: Consensus | None = None,
    ) -> "Course":
        """Each level is made from the reference's mean, but for the `last` consensus if that is at hand."""
        grids = [reference.lattice.binned(tuple(map(int, level.step))) for level in schedule.levels]
        means = reduce(reference.mean[None], grids)
        shape, grid = schedule.levels[schedule.located].shape, grids[schedule.located]
        origin = (np.array(grid.origin) - schedule.levels[schedule.located].origin) / grid.step
        target = Target.of(camera.features(means[schedule.located]), origin, shape)
        means[1:] = [Sampler.of(m, smooth=True)(np.eye(4)[None], m.shape[2:]) for m in means[1:]]
        wanted = schedule.stages(reference.lattice, reference.stiffness)
        stages = []
        for stage in [Stage(schedule.searched, schedule.family)] * (
            schedule.searched > schedule.located
        ) + wanted:
            pixels = schedule.levels[stage.level]
            variance = camera.carried(reference.variance, schedule.levels[0], pixels)
            mean, tile = means[stage.level], stage.tile or tile_side(pixels)
            stages.append((stage, Consensus.around(mean, grids[stage.level], variance, camera, pixels, tile)))
        stages[-1] = stages[-1][0], last or stages[-1][1]
        if schedule.flicker:  # only the keys' own consensus has no outliers, and they give a close start
            stages = stages[-1:]
        # Against a consensus of specimens, as among them, a weak peak is more often a likeness of parts.
        alike = camera.explains(reference.variance, schedule.levels[0])
        return cls(schedule, target, FOUND if alike else SURE, stages, camera, read)

    def follow(self, stack: Stack, fit: Fit) -> Steps[Followed]:
        """Align every image, reading the stack once. `fit` says where they are expected."""
        blocks = stack.blocks()
        most = 4 * LARGE_BLOCK // (len(blocks[0].index) * stack.channels * math.prod(stack.shape))
        size = max(1, min(len(blocks) // 8, most))
        batches = [blocks[n : n + size] for n in range(0, len(blocks), size)]
        parts = yield from run(
            stack, self._run, batches, [fit[batch[0].index[0] : batch[-1].index[-1] + 1] for batch in batches]
        )
        fits, reports, scores = zip(*parts, strict=True)
        joined = {level: Report.join([each[level] for each in reports]) for level in reports[0]}
        return Fit.join(list(fits)), joined, np.concatenate(scores)

    def _run(self, blocks: list[Block], fit: Fit) -> Followed:
        schedule, pixels = self.schedule, self.schedule.levels[self.schedule.located]
        images = reduced(blocks, self.read, schedule.levels)
        first = replace(fit, weight=np.zeros(len(fit)))  # they have no part in the consensus
        if not schedule.searches:
            return *self._descend(images, first), np.zeros(len(fit))
        seen, matrices = self.camera.features(images[schedule.located]), fit.warps.matrices.copy()
        expected = ((matrices - np.eye(4)) @ pixels.middle)[:, :3] / pixels.step
        shifts, score = self.target.find(seen, expected)
        matrices[:, :3, 3] += (shifts - expected) * pixels.step * (score > self.enough)[:, None]
        fit, reports = self._descend(images, replace(first, warps=Warps(matrices)))
        if schedule.angles == 1 or not (astray := self._astray(reports)).any():
            return fit, reports, score
        found = (schedule.at_any_angle(self.target, each, pixels) for each in seen[astray, None])
        turns, scores = map(np.array, zip(*found, strict=True))
        astray[astray] = better = scores > np.maximum(score[astray] - 1, 0.8 * SURE)
        if not better.any():
            return fit, reports, score
        matrices[astray] = turns[better]
        score[astray] = scores[better]
        return *self._descend(images, replace(first, warps=Warps(matrices))), score

    def _astray(self, reports: dict[int, Report]) -> np.ndarray:
        """The images that lie much further from the consensus than noise, or its own images, would."""
        level, use = max(reports), self.camera.use
        usual = next(consensus.variance for stage, consensus in self.stages if stage.level == level)
        usual = np.maximum(usual, self.camera.noise_at(self.schedule.levels[level]))
        return (reports[level].variance @ use > 3 * usual @ use) & (reports[level].match < 0.9)

    def _descend(self, images: list[np.ndarray], fit: Fit) -> tuple[Fit, dict[int, Report]]:
        schedule, use, reports = self.schedule, self.camera.use, {}
        for number, ((level, family, _), consensus) in enumerate(self.stages):
            pixels = schedule.levels[level]
            steps = partial(
                descend,
                images[level],
                pixels=pixels,
                consensus=consensus,
                use=use,
                endless=self.camera.endless,
            )
            if not number:
                fit, _ = steps(fit, family=None, settled=np.inf)
                if schedule.searches:
                    fit, _ = search(
                        images[level],
                        fit,
                        pixels=pixels,
                        density=consensus.density,
                        family=schedule.family,
                        size=max(pixels.step[1:]),
                        use=use,
                    )
            if isinstance(family, Bending):
                fit = replace(fit, warps=family.adopt(fit.warps))
            fit, reports[level] = steps(
                fit, family=family, settled=0.1 * max(pixels.step[1:]) if level else 0.04
            )
        return fit, reports
