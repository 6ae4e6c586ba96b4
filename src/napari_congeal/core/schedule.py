"""Which family is fitted at which level, in what order."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .bending import Bending, knot_grids
from .families import Family, Linear
from .grid import Grid
from .locate import Target, at_any_angle
from .settings import Settings
from .warps import Warps


class Stage(NamedTuple):
    level: int
    family: Family
    tile: int | None = None


@dataclass(frozen=True, eq=False)
class Schedule:
    settings: Settings
    levels: list[Grid]
    spacing: np.ndarray
    smoothest: int  # the coarsest level that still shows the scene, which for a fine lattice is a fine one
    located: int  # the level of the search over all shifts, and Gauss-Newton's first
    ordered: bool = False  # whether neighbours are more alike than distant images
    anchor: Warps | None = None  # where the images stay in the long run, if the consensus cannot tell
    flicker: float = 0  # the score of chance, if each image shows a different few of some sparse spots

    @classmethod
    def of(
        cls, settings: Settings, levels: list[Grid], spacing: np.ndarray, detail: np.ndarray
    ) -> "Schedule":
        """`detail` is the scene's gradient energy on each level."""
        smoothest = max(
            n for n in range(len(levels)) if not detail[n] < 0.1 * detail[:n].max(initial=-np.inf)
        )
        small = 96**2 if levels[0].ndim < 3 else 32**3
        located = max(
            sum(math.prod(grid.shape) >= small for grid in levels), int(math.prod(levels[0].shape) >= 64**2)
        )
        return cls(settings, levels, spacing, smoothest, min(located, smoothest))

    @property
    def searches(self) -> bool:
        return self.settings.stages != "gauss-newton" and not self.flicker

    @property
    def angles(self) -> int:
        """How many turns in the plane an image that matches poorly is tried at."""
        return 1 if self.settings.transform == "translation" else 48

    def at_any_angle(self, target: Target, image: np.ndarray, pixels: Grid) -> tuple[np.ndarray, float]:
        """The warp that lays one image's features, sampled at `pixels`, best on a target, and its score."""
        matrix, score = at_any_angle(target, image, self.spacing * pixels.step, self.angles)
        return pixels.matrix @ matrix @ pixels.inverse, score

    @property
    def searched(self) -> int:
        """The level of the coordinate search."""
        return min(self.located + 1, self.smoothest)

    @cached_property
    def family(self) -> Linear:
        name = self.settings.transform.replace("bspline", "similarity")
        return Linear.named(name, self.levels[0].shape, self.spacing)

    @property
    def linear(self) -> list[Stage]:
        family = self.family
        return [Stage(level, family) for level in range(self.located, -1, -1)]

    def stages(self, lattice: Grid, stiffness: float | None) -> list[Stage]:
        """All of Gauss-Newton's stages, for images that cover a lattice."""
        bending = self._bending(lattice, stiffness)
        return [stage for stage in self.linear if not bending or stage.level >= bending[0].level] + bending

    def _bending(self, lattice: Grid, stiffness: float | None) -> list[Stage]:
        """Ever finer knots, each on the level where a cell spans 8 to 16 samples, then the finer levels."""
        if self.settings.transform != "bspline":
            return []
        # Few pixels cannot argue a stiff start down in the sweeps that they get.
        first, stages = min(100.0, math.prod(self.levels[0].shape) / 400), []
        for knots in knot_grids(self.levels[0].shape, self.spacing, lattice):
            level = max(sum(knots.step[2] >= 8 * grid.step[2] for grid in self.levels) - 1, 0)
            family = Bending(knots, self.spacing, stiffness or first, stiffness is not None)
            stages.append((min(level, self.located), family))
        stages += [(level, family) for level in range(stages[-1][0] - 1, -1, -1)]
        # Four tiles to a cell follow the spline closely enough.
        return [
            Stage(level, family, int(np.clip(family.knots.step[2] / self.levels[level].step[2] / 4, 2, 16)))
            for level, family in stages
        ]
